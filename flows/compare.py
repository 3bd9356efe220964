"""Decomposition against its baselines, on one corpus."""

import functools
import logging
from typing import TYPE_CHECKING, Any

from prefect import flow
from prefect.client.schemas.objects import State
from prefect.states import Completed

from ddpipe.data.progress import Progress
from ddpipe.flows import artifacts
from ddpipe.flows.artifacts import report_files
from ddpipe.flows.follow import train_on_gpu
from ddpipe.flows.prepare import recipe_name
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import current, named, patiently, stage, supervised
from ddpipe.flows.tracked import check_tracking, insistently, take_up
from ddpipe.jobs.comparison import arm_recipes, design
from ddpipe.jobs.pipeline import pipeline
from ddpipe.recipe import Recipe, Site
from ddpipe.runs.run import Comparison, Run, is_done
from ddpipe.store.files import Store

if TYPE_CHECKING:
    from ddpipe.tracking.runs import TrackedRun

log = logging.getLogger(__name__)

LABEL = "ddpipe.comparison"


@flow(flow_run_name=named(lambda given: f"compare {recipe_name(given)}"), persist_result=False)
@supervised
def compare(
    recipe: Recipe,
    site: SiteFlags = SiteFlags(),  # noqa: B008
    arms: list[str] | None = None,
    seeds: int | None = None,
) -> State[Any]:
    """Tokenize once, then have the "gpu" pool train each arm with each seed.

    Args:
        recipe: The experiment. Give paths in full, as the worker sees them.
        site: Where to run it. What is left empty comes from the worker.
        arms: The arms' names. Default: the recipe's, or the built-in ones.
        seeds: How many seeds each arm is trained with. Default: the recipe's.
    """
    from ddpipe.tracking.runs import TrackedRun

    client, flow_run = current()
    here, url, recipes = site.here(), site.tracking_url(), arm_recipes(recipe, arms or (), seeds)
    flags = site.model_copy(update={"store": Store.of(here).address})

    def train(comparison: Comparison, progress: Progress) -> "TrackedRun":
        patiently(lambda: client.update_flow_run_labels(flow_run.id, {LABEL: comparison.id}))
        name = f"compare-{comparison.id}"
        parent = insistently(lambda: TrackedRun.open(url, comparison.name, name, None, flow_run.id))
        insistently(lambda: take_up(parent, flow_run.id))
        if link := parent.link():
            artifacts.show_link(client, flow_run.id, link)
        _train_arms(comparison, flags, parent, progress)
        return parent

    check_tracking(url, recipe.name, export=False)
    with artifacts.live_progress() as progress:
        with pipeline(here, progress, stage) as stages:
            planned = design(recipe, recipes, stages)
            planned.announce(here)
            if recipe.compare.match == "time":
                log.info("A short pilot of each arm comes first, to time its steps.")
                timed = train(pilots := planned.pilots(stages).start(stages), progress)
                insistently(lambda: timed.set_status("FINISHED"))
                planned = planned.in_equal_time(pilots, stages)
                planned.announce(here)
            comparison = planned.start(stages)
        parent = train(comparison, progress)
    return Completed(message=stage("report", lambda: _report(comparison, here, parent)))


def _train_arms(comparison: Comparison, site: SiteFlags, parent: "TrackedRun", progress: Progress) -> None:
    store, jobs = Store.of(site.here()), list(comparison.in_order())

    def adopt(run: Run, arm: str) -> None:
        child = parent.open(site.tracking_url(), comparison.name, run.name, parent.id, current()[1].id)
        child.describe(tags={"ddpipe.arm": arm, "mlflow.runName": f"{arm}, seed {run.recipe.seed}"})

    for done, (arm, name) in enumerate(jobs):
        progress("runs", done, len(jobs))
        run = Run.load(store, name)
        finished = is_done(store, run, export=False)
        log.info(f"Run {done + 1} of {len(jobs)}: {arm}, seed {run.recipe.seed}{', is finished' * finished}.")
        insistently(functools.partial(adopt, run, arm))
        if not finished:
            train_on_gpu(run, site, mlflow_parent=parent.id, export=False)
    progress("runs", len(jobs), len(jobs))


def _report(comparison: Comparison, site: Site, parent: "TrackedRun") -> str:
    """Show the report in Prefect and MLflow, and return the verdict's first line."""
    from ddpipe.report.comparison import arm_summaries, comparison_report, load_arms

    arms = load_arms(comparison, site)
    report = comparison_report(comparison, arms)
    artifacts.show(f"comparison-{comparison.name}", report.markdown, "The verdict, and the curves behind it.")
    summaries = arm_summaries(arms)
    metrics = {
        f"{key}/{name.replace('+', '_')}": own[key]
        for name, own in summaries.items()
        for key in ("held_out_loss", "seconds")
    }
    insistently(lambda: parent.describe({"arms": ", ".join(arms), "baseline": comparison.baseline}))
    insistently(lambda: parent.log_metrics(metrics, 0))
    insistently(lambda: parent.log_files(report_files("comparison", report)))
    insistently(lambda: parent.set_status("FINISHED"))
    return report.sections[0].text[0]
