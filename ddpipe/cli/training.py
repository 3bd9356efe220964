"""`ddpipe train` and `ddpipe check`."""

import logging
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ddpipe.cli.app import DASK, TRAINER, Fresh, Json, command
from ddpipe.errors import UserError

if TYPE_CHECKING:
    from ddpipe.progress import Progress
    from ddpipe.recipe import Recipe, Site
    from ddpipe.runs import Run
    from ddpipe.train.launch import TrainResult


@command(*DASK, *TRAINER)
def train(recipe: "Recipe", site: "Site", fresh: Fresh = False, as_json: Json = False) -> None:
    """Train with no server. Prepares first if needed, and resumes if it can."""
    from ddpipe.cli.output import fail, progress
    from ddpipe.ranks.launch import STOPPED, given_rank
    from ddpipe.train.launch import Stopped, launch

    rank = given_rank()
    try:
        with progress() as shown:
            if rank:
                result = _train_as_rank(recipe, site, fresh, shown)
            else:
                result = launch(_choose(recipe, site, fresh, shown), site, shown)
    except Stopped as error:
        fail(str(error), STOPPED)
    except RuntimeError as error:
        if rank:
            raise
        fail(str(error), 1)
    if not rank or rank[0] == 0:
        _show(result, as_json)


def _choose(recipe: "Recipe", site: "Site", fresh: bool, progress: "Progress") -> "Run":
    from ddpipe.eval.tasks import check_tasks
    from ddpipe.pipeline import choose_run

    check_tasks(recipe.eval, site)
    return choose_run(recipe, site, fresh, progress)


def _train_as_rank(recipe: "Recipe", site: "Site", fresh: bool, progress: "Progress") -> "TrainResult":
    """torchrun or Slurm started this command once for each rank."""
    from ddpipe.ranks.world import join
    from ddpipe.train import loop

    with join() as world:
        if world.rank:
            logging.getLogger("ddpipe").setLevel(logging.ERROR)
        run = world.first(lambda: _choose(recipe, site, fresh, progress))
        return loop.train(run, site, world, progress)


def _show(result: "TrainResult", as_json: bool) -> None:
    from ddpipe.cli.output import emit, table
    from ddpipe.train import journal

    buckets = journal.by_length(journal.read(result.run_dir / journal.METRICS))
    scores = [line for line in journal.read(result.run_dir / journal.HELD_OUT) if line["step"] == result.steps]
    rows = [
        (length, row["steps"], f"{row['first_loss']:.3f}", f"{row['last_loss']:.3f}", round(row["tokens_per_s"]))
        for length, row in buckets.items()
    ]
    emit(
        as_json,
        result._asdict() | {"buckets": buckets, "held_out_loss": scores[0]["loss"] if scores else None},
        table(["Length", "Steps", "First loss", "Last loss", "Tokens/s"], rows),
        *(f"Held-out loss: {s['loss']:.4f} ({s['bits_per_byte']:.4f} bits per byte)" for s in scores),
        f"Trained {result.steps:,} steps. Metrics: {result.run_dir / journal.METRICS}",
        f"Checkpoint: {result.checkpoint}",
    )


class Matmuls(StrEnum):
    bf16 = "bf16"
    fp8 = "fp8"


@command("nproc", "micro_batch", "attention", "recompute", "compile")
def check(
    site: "Site",
    presets: Annotated[str, Option(metavar="A,B", help="What to time. Default: 160m,1b, or tiny on a CPU.")] = "",
    precision: Annotated[Matmuls, Option(help="As train.precision.")] = Matmuls.bf16,
    profile: Annotated[bool, Option("--profile", help="Print each preset's costliest kernels.")] = False,
    as_json: Json = False,
) -> None:
    """Check this machine's kernels, and time the trainer. Needs no data."""
    from ddpipe.cli import output
    from ddpipe.model.config import PRESETS
    from ddpipe.ranks.launch import STOPPED, Job, count_ranks, given_rank, gpu_memory, on_ranks
    from ddpipe.ranks.stopping import Stopped

    names = list(dict.fromkeys(name.strip() for name in presets.split(",") if name.strip()))
    if unknown := [name for name in names if name not in PRESETS]:
        raise UserError(f"--presets: there is no preset {unknown[0]!r}; use {', '.join(PRESETS)}")
    job = Job("ddpipe.jobs.check:check", (site, names, precision == "fp8", profile), label=("ddpipe", "check"))
    console, rank = output.err if as_json else output.out, given_rank()

    def say(line: str) -> None:
        console.print(line, soft_wrap=True)

    try:
        result = job.run_here(say) if rank else on_ranks(job, count_ranks(site.nproc, len(gpu_memory())), say)
    except RuntimeError as error:
        output.fail(str(error), STOPPED if isinstance(error, Stopped) else 1)
    if not rank or rank[0] == 0:
        output.emit(as_json, result, *["All checks passed."] * (not result["failures"]))
        if result["failures"]:
            output.fail("\n".join(["these checks failed:", *result["failures"]]), 1)
