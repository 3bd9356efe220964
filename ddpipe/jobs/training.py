"""All that `ddpipe train` does: chooses the run, trains it, compares its model with earlier ones, and reports."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ddpipe.data.progress import Progress, silent
from ddpipe.jobs.evaluation import before_and_after
from ddpipe.jobs.gate import judge, judge_as_rank
from ddpipe.jobs.pages import save_run_page
from ddpipe.jobs.pipeline import choose_run
from ddpipe.ranks.launch import Job, given_rank
from ddpipe.recipe import Recipe, Site
from ddpipe.runs import metrics
from ddpipe.runs.models import check_runs_here
from ddpipe.runs.run import Run
from ddpipe.train.launch import TrainResult, launch

if TYPE_CHECKING:
    from ddpipe.ranks.world import World


class Trained(NamedTuple):
    """The fields of `ddpipe train --json`."""

    run: str
    run_dir: Path
    steps: int
    checkpoint: Path
    buckets: dict[int, dict[str, float]]
    """By sequence length: the number of steps, the first and last loss, and the tokens per second."""
    held_out_loss: float | None
    bits_per_byte: float | None
    validation: dict[str, float]
    """The loss on each validation set."""
    changes: str | None
    """How the run changed the model that it started from, if `eval.before` applies."""
    rejected: str | None
    """Why the model was rejected, if it was."""
    report: Path


def train_recipe(recipe: Recipe, site: Site, fresh: bool = False, progress: Progress = silent) -> Trained:
    """Prepares the data if needed, and resumes an unfinished run. Under torchrun or Slurm, every rank calls this."""
    check_runs_here(recipe.model)
    if given_rank():
        trained: Trained = Job(f"{__name__}:_train_as_rank", (recipe, site, fresh)).run_here(progress)
        return trained
    result = launch(run := choose_run(recipe, site, fresh, progress), site, progress)
    rejected = judge(run, site, progress)
    return _summary(run, site, result, before_and_after(run, site, result.checkpoint, progress), rejected)


def _train_as_rank(recipe: Recipe, site: Site, fresh: bool, world: "World", progress: Progress) -> Trained:
    from ddpipe.train import loop

    run = world.on_rank_0(lambda: choose_run(recipe, site, fresh, progress))
    result = loop.train(run, site, world, progress)
    rejected = judge_as_rank(run, site, False, world, progress)
    return world.on_rank_0(lambda: _summary(run, site, result, None, rejected))


def _summary(run: Run, site: Site, result: TrainResult, changes: str | None, rejected: str | None) -> Trained:
    scores = metrics.read(result.run_dir / metrics.HELD_OUT)
    final: dict[str, Any] = next((line for line in scores if line["step"] == result.steps), {})
    return Trained(
        result.run_dir.name,
        *result,
        buckets=metrics.by_length(metrics.read(result.run_dir / metrics.METRICS)),
        held_out_loss=final.get("loss"),
        bits_per_byte=final.get("bits_per_byte"),
        validation={name: figures["loss"] for name, figures in final.get("validation", {}).items()},
        changes=changes,
        rejected=rejected,
        report=save_run_page(run, site),
    )
