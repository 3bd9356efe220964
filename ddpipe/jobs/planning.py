"""All that `ddpipe plan` does: plans a recipe, estimates its cost, and reports on both."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ddpipe.data.progress import Progress, silent
from ddpipe.data.snapshot import Snapshot
from ddpipe.jobs.pipeline import plan_or_outlook, plan_recipe
from ddpipe.recipe import Recipe, Site
from ddpipe.report.cost import CostEstimate, Rental
from ddpipe.report.page import Report
from ddpipe.report.plan import plan_report, plan_summary
from ddpipe.runs.branches import with_parents_defaults
from ddpipe.runs.models import check_model, check_pretrained_weights
from ddpipe.runs.settings import for_corpus
from ddpipe.store.files import Store
from ddpipe.train.gpus import gpu_named
from ddpipe.train.launch import time_steps
from ddpipe.train.setup import check_ranks, check_whole_rows


class PlanSummary(NamedTuple):
    """The fields of `ddpipe plan --json`, which leaves out those with a default where they do not apply."""

    plan: str | None
    """None if the corpus cannot fill the budget, and this is only an estimate. Then so is all from `cycles` on."""
    snapshot: str
    steps: int
    tokens_per_step: int
    parameters: int | None
    cost: dict[str, dict[str, float | None]]
    """The mean `context`, the `flops` and the calibrated `hours`, of the plan and of its baselines."""
    calibration: dict[str, Any] | None
    grouping: dict[str, dict[str, Any]]
    warnings: list[str]
    buckets: dict[int, dict[str, Any]]
    """The `steps` of each length, and its `supply` and `budget` in tokens."""
    report: Path
    estimate: dict[str, Any] | None = None
    """Time and memory on the GPUs that were named."""
    cycles: int | None = None
    average_sequence_length: float | None = None
    average_context_length: float | None = None
    ledger: dict[str, int] | None = None
    sources: dict[str, dict[str, int]] | None = None
    """Each source's ledger."""
    mix_through_cycle: dict[str, list[float]] | None = None
    mean_length_through_run: list[float] | None = None
    lr_through_run: list[float] | None = None
    cooldown_steps: int | None = None


def plan_and_report(
    recipe: Recipe,
    site: Site,
    gpus: int | None = None,
    gpu: str | None = None,
    calibrate: bool = False,
    progress: Progress = silent,
) -> tuple[PlanSummary, Report]:
    """With `gpus` or `gpu`, the cost is estimated for those. `calibrate` times some steps on this machine."""
    rental = Rental(gpus or site.nproc or 1, gpu_named(gpu or "h100")) if gpus or gpu else None
    step = recipe.schedule.tokens_per_step, recipe.layout.max_length
    if rental:  # the groups are then meant for those GPUs, and all that are here may be timed
        check_ranks(*step, rental.gpus, site)
    here = site.model_copy(
        update={"shard_group": None, "ranks_per_row": None} if rental else {"nproc": site.nproc or 1}
    )
    if site.nproc or (calibrate and not rental):
        check_ranks(*step, here.nproc or 1, here)
    if recipe.train.branch:
        recipe = with_parents_defaults(recipe, site)
    else:
        check_whole_rows(check_model(recipe), *step, rental.gpus if rental else site.nproc or 1, site)
        if calibrate:
            check_pretrained_weights(recipe.model)
    planned = (plan_or_outlook if rental else plan_recipe)(recipe, site, progress)
    recipe = for_corpus(recipe, Snapshot.load(Store.of(site), planned.snapshot).tokens)
    cost = CostEstimate.of(recipe, planned, site, rental)
    if calibrate:
        work = replace(cost.works["concat-masked"], steps=planned.bucket_steps)
        cost = replace(cost, measured=time_steps(recipe, work, here, progress))
    report = plan_report(recipe, planned, site, cost)
    path = report.save(site.workspace / "reports" / f"{recipe.name}-plan.html")
    return PlanSummary(**plan_summary(recipe, planned, site, cost), report=path), report
