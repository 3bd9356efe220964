"""Reports, from the flow that can make each to the places that show it."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ddpipe import pipeline
from ddpipe.cluster import Cluster
from ddpipe.data.snapshot import Snapshot
from ddpipe.flows import artifacts
from ddpipe.flows.harness import stage
from ddpipe.flows.outcome import REPORT
from ddpipe.progress import Progress
from ddpipe.recipe import Site
from ddpipe.runs import Run
from ddpipe.schedule.plan import Plan
from ddpipe.storage import Store

if TYPE_CHECKING:
    from ddpipe.report import Report

log = logging.getLogger(__name__)


def report_data(run: Run, site: Site, cluster: Cluster, progress: Progress) -> None:
    """Show the run's dataset and plan in Prefect, and leave them in the store for MLflow."""
    store, name = Store.of(site), run.recipe.name
    snapshot, plan = Snapshot.load(store, run.snapshot), Plan.load(store, run.plan)
    histogram = stage("histograms", lambda: pipeline.histograms(site, snapshot, cluster, progress))

    def report() -> None:
        from ddpipe.report import dataset_report, plan_report  # matplotlib is slow to import

        layout = pipeline.decompose(run.recipe, site, snapshot, cluster, progress)  # stored by now
        rows = [
            {"length": length, **counts, "steps": plan.bucket_steps.get(length, 0)}
            for length, counts in layout.buckets().items()
        ]
        artifacts.show(f"buckets-{name}", rows, "Sequences, tokens and planned steps by length.", "table")
        for kind, made, about in (
            ("dataset", dataset_report(site, snapshot, layout, histogram), "Sources, length histogram and buckets."),
            ("plan", plan_report(run.recipe, plan, site), "Steps, curriculum and ledger."),
        ):
            artifacts.show(f"{kind}-{name}", made.markdown, about)
            for path, content in report_files(kind, made).items():
                store.write(f"{run.key}/artifacts/{path}", content)

    stage("report", report)
    for warning in plan.warnings:
        log.warning("%s", warning)
    log.info("Run %s: %s steps of %s tokens.", run.name, f"{plan.steps:,}", f"{plan.tokens_per_step:,}")


def report_run(run: Run, site: Site) -> dict[str, bytes | Path]:
    """Write the run's report and show it in Prefect. Return all its reports' files, for MLflow."""
    from ddpipe.report import run_report

    store, made = Store.of(site), run_report(run, site)
    store.upload(f"{run.key}/{REPORT}", made.save(run.folder(site) / REPORT))
    artifacts.show(f"run-{run.recipe.name}", made.markdown, "Loss, throughput and scores.")
    prefix = f"{run.key}/artifacts/"
    stored = {key.removeprefix(prefix): store.read(key) for key in store.sizes(prefix.rstrip("/"))}
    return {**stored, **report_files("run", made)}


def report_files(kind: str, report: "Report") -> dict[str, bytes]:
    figures = {f"figures/{kind}/{name}.png": png for name, png in report.figures.items()}
    return {f"reports/{kind}.html": report.html.encode(), **figures}
