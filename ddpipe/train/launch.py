"""Starts a run's ranks on this machine. Does not import torch."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from ddpipe.data.progress import Progress, silent
from ddpipe.ranks.launch import Job, Stopped, count_ranks, gpu_memory, on_ranks
from ddpipe.recipe import Recipe, Site
from ddpipe.runs import metrics
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.divergence import refuse_if_diverged
from ddpipe.runs.run import Run
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train.setup import Work, check_ranks

__all__ = ["Stopped", "TrainResult", "launch"]

log = logging.getLogger(__name__)


class TrainResult(NamedTuple):
    run_dir: Path
    steps: int
    checkpoint: Path


def finished_result(run: Run, site: Site) -> TrainResult | None:
    """The result of a finished run that still has its model, which is fetched to this machine. Otherwise None."""
    checkpoints = Checkpoints(run, site)
    if not Run.load(checkpoints.store, run.name).finished:
        return None
    steps = Plan.load(checkpoints.store, run.plan).steps
    if not (folder := checkpoints.model(steps)):
        return None
    checkpoints.fetch_metrics()
    return TrainResult(checkpoints.run_dir, steps, folder)


def training_job(run: Run, site: Site) -> Job:
    return Job("ddpipe.train.loop:train", (run, site), label=("ddpipe.train", run.name))


def launch(run: Run, site: Site, progress: Progress = silent, apart: bool = False) -> TrainResult:
    """Trains the run to its end. Raises `Diverged` if it diverges or has before; `on_ranks` describes other errors."""
    if (result := finished_result(run, site)) and not run.stale_scores:
        log.info("%s has already been trained.", run.name)
    else:
        refuse_if_diverged(store := Store.of(site), run)
        plan = Plan.load(store, run.plan)
        count = ranks_for(run.recipe, site, len(gpu_memory()))
        progress("train", metrics.last_step(run.folder(site) / metrics.METRICS) + 1, plan.steps)
        result = on_ranks(training_job(run, site), count, progress, apart)
    run.finished, run.stale_scores = True, False
    return result


def time_steps(recipe: Recipe, work: Work, site: Site, progress: Progress = silent) -> Any:
    """Runs `calibrate` on the ranks that would train here."""
    job = Job("ddpipe.train.calibrate:calibrate", (recipe, work, site), label=("ddpipe", "plan"))
    return on_ranks(job, ranks_for(recipe, site, len(gpu_memory())), progress)


def ranks_for(recipe: Recipe, site: Site, gpus: int) -> int:
    tokens, most = recipe.schedule.tokens_per_step, count_ranks(site.nproc, gpus)
    count = site.nproc or max(size for size in range(1, most + 1) if tokens % size == 0)
    check_ranks(tokens, recipe.layout.max_length, count, site)
    if gpus and not site.nproc:
        log.info("Using %d of %d GPUs, the most that divide schedule.tokens_per_step.", count, gpus)
    return count
