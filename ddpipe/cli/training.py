"""`ddpipe train` and `ddpipe check`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ddpipe.cli import output
from ddpipe.cli.app import DASK, TRAINER, Fresh, Json, command
from ddpipe.cli.output import print_result, progress, table
from ddpipe.errors import UserError

if TYPE_CHECKING:
    from ddpipe.data.progress import Progress
    from ddpipe.ranks.world import World
    from ddpipe.recipe import Recipe, Site
    from ddpipe.train.launch import TrainResult


@command(*DASK, *TRAINER)
def train(recipe: "Recipe", site: "Site", fresh: Fresh = False, as_json: Json = False) -> None:
    """Train a recipe without any server. Prepares the data if needed, and resumes an unfinished run."""
    from ddpipe.jobs.evaluation import before_and_after
    from ddpipe.jobs.pipeline import choose_run
    from ddpipe.ranks.launch import Job, given_rank
    from ddpipe.runs.models import check_runs_here
    from ddpipe.train.launch import launch

    check_runs_here(recipe.model)
    changes = None
    with progress() as update:
        if rank := given_rank():  # torchrun or Slurm started this command once for each rank
            result = Job("ddpipe.cli.training:_train_as_rank", (recipe, site, fresh)).run_here(update)
        else:
            result = launch(run := choose_run(recipe, site, fresh, update), site, update)
            changes = before_and_after(run, site, result.checkpoint, update)
    if not rank or rank[0] == 0:
        _show(result, changes, as_json)


def _train_as_rank(recipe: "Recipe", site: "Site", fresh: bool, world: "World", progress: "Progress") -> "TrainResult":
    from ddpipe.jobs.pipeline import choose_run
    from ddpipe.train import loop

    return loop.train(world.on_rank_0(lambda: choose_run(recipe, site, fresh, progress)), site, world, progress)


def _show(result: "TrainResult", changes: str | None, as_json: bool) -> None:
    from ddpipe.runs import metrics

    buckets = metrics.by_length(metrics.read(result.run_dir / metrics.METRICS))
    scores = [line for line in metrics.read(result.run_dir / metrics.HELD_OUT) if line["step"] == result.steps]
    rows = [
        (length, row["steps"], f"{row['first_loss']:.3f}", f"{row['last_loss']:.3f}", round(row["tokens_per_s"]))
        for length, row in buckets.items()
    ]
    print_result(
        as_json,
        result._asdict() | {"buckets": buckets, "held_out_loss": scores[0].get("loss") if scores else None},
        table(["Length", "Steps", "First loss", "Last loss", "Tokens/s"], rows),
        *(f"Held-out loss: {s['loss']:.4f} ({s['bits_per_byte']:.4f} bits per byte)" for s in scores if "loss" in s),
        *(f"Loss on {name}: {one['loss']:.4f}" for s in scores for name, one in s.get("validation", {}).items()),
        *filter(None, [changes]),
        f"Trained {result.steps:,} steps. Metrics: {result.run_dir / metrics.METRICS}",
        f"Checkpoint: {result.checkpoint}",
    )


class Precision(StrEnum):
    auto = "auto"
    fp32 = "fp32"
    bf16 = "bf16"
    fp8 = "fp8"


@command("nproc", "micro_batch", "ranks_per_row", "shard_group", "attention", "recompute", "compile")
def check(
    site: "Site",
    presets: Annotated[
        str, Option(metavar="A,B", help="The model presets to time. Default: 160m,1b, or tiny on a CPU.")
    ] = "",
    precision: Annotated[Precision, Option(help="The precision to train in, as train.precision.")] = Precision.auto,
    profile: Annotated[bool, Option("--profile", help="Print the kernels that take the most time.")] = False,
    as_json: Json = False,
) -> None:
    """Check this machine's kernels, and time the trainer. Needs no data."""
    from ddpipe.jobs.evaluation import on_all_ranks
    from ddpipe.model.config import PRESETS
    from ddpipe.ranks.launch import Job

    names = list(dict.fromkeys(name.strip() for name in presets.split(",") if name.strip()))
    if unknown := [name for name in names if name not in PRESETS]:
        raise UserError(f"--presets: there is no preset {unknown[0]!r}; use {', '.join(PRESETS)}")
    job = Job("ddpipe.jobs.check:check", (site, names, precision.value, profile), label=("ddpipe", "check"))
    console = output.err if as_json else output.out
    if result := on_all_ranks(job, site, lambda line: console.print(line, soft_wrap=True)):
        output.print_result(as_json, result, *["All checks passed."] * (not result["failures"]))
        if result["failures"]:
            output.fail("\n".join(["these checks failed:", *result["failures"]]), 1)
