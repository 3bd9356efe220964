"""`ddpipe train`."""

import logging
from typing import TYPE_CHECKING

from ddpipe.cli.app import DASK, TRAINER, Fresh, Json, command

if TYPE_CHECKING:
    from ddpipe.progress import Progress
    from ddpipe.recipe import Recipe, Site
    from ddpipe.runs import Run
    from ddpipe.train.launch import TrainResult


@command(*DASK, *TRAINER)
def train(recipe: "Recipe", site: "Site", fresh: Fresh = False, as_json: Json = False) -> None:
    """Train with no server. Prepares first if needed, and resumes if it can."""
    from ddpipe.cli.output import fail, progress
    from ddpipe.train.launch import Stopped, launch
    from ddpipe.train.processes import STOPPED, given_rank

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
    from ddpipe.train import loop
    from ddpipe.train.world import join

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
