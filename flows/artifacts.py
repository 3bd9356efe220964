"""What a flow run shows in Prefect: live progress, reports and links."""

import logging
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

import orjson
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate

from ddpipe.data.progress import Progress
from ddpipe.data.snapshot import Snapshot
from ddpipe.flows.supervision import current, patiently
from ddpipe.jobs.pipeline import Pipeline
from ddpipe.layout.layout import Layout
from ddpipe.recipe import Site
from ddpipe.runs.run import REPORT, Run
from ddpipe.schedule.plan import Plan
from ddpipe.services.environment import redact
from ddpipe.services.flow_runs import UNANSWERED
from ddpipe.store.files import Store

if TYPE_CHECKING:
    from ddpipe.report import Report

log = logging.getLogger(__name__)

UPDATE_SECONDS = 2


def show(key: str, data: Any, description: str, kind: str = "markdown") -> None:
    """Add an artifact. Prefect lists those of one key as versions of one thing."""
    client, flow_run = current()
    artifact = ArtifactCreate(
        key=re.sub(r"[^a-z0-9]+", "-", key.lower()).strip("-"),
        type=kind,
        data=data if isinstance(data, str) else orjson.dumps(data).decode(),
        description=description,
        flow_run_id=flow_run.id,
    )
    patiently(lambda: client.create_artifact(artifact))


def show_link(client: SyncPrefectClient, flow_run: UUID, url: str) -> None:
    log.info("MLflow: %s", url)  # a click on the card only opens the artifact, and one on the log opens MLflow
    text = f"[Open this run in MLflow]({redact(url)})"
    artifact = ArtifactCreate(key="mlflow-run", type="markdown", data=text, description=text, flow_run_id=flow_run)
    patiently(lambda: client.create_artifact(artifact))


@contextmanager
def live_progress() -> Iterator[Progress]:
    """A progress artifact for each stage. A thread sends them, so work never waits for Prefect."""
    client, flow_run = current()
    latest: dict[str, tuple[int, int]] = {}
    shown: dict[str, tuple[int, int]] = {}
    artifacts: dict[str, UUID] = {}
    over = threading.Event()

    def send(stage: str, done: int, total: int) -> None:
        percent = 100 * done / total if total else 100.0
        values: dict[str, Any] = {"data": percent, "description": f"{stage}: {done:,} of {total:,}"}
        values["metadata_"] = {"stage": stage, "done": str(done), "total": str(total)}  # for the terminal
        if stage in artifacts:  # directly, since the client's method would also store an event each time
            client.request("PATCH", "/artifacts/{id}", path_params={"id": artifacts[stage]}, json=values)
        else:
            artifact = ArtifactCreate(type="progress", flow_run_id=flow_run.id, **values)
            artifacts[stage] = client.create_artifact(artifact).id
        shown[stage] = done, total

    def keep_sending() -> None:
        last = False
        while not last:
            last = over.wait(UPDATE_SECONDS)
            for stage, counts in list(latest.items()):
                if shown.get(stage) != counts:
                    with suppress(*UNANSWERED):
                        send(stage, *counts)

    thread = threading.Thread(target=keep_sending, daemon=True)
    thread.start()
    try:
        yield lambda stage, done, total: latest.__setitem__(stage, (done, total))
    finally:
        over.set()
        thread.join(5)


def report_data(run: Run, stages: Pipeline) -> None:
    """Show the run's dataset and plan in Prefect, and leave them in the store for MLflow."""
    from ddpipe.report import dataset_report, plan_report  # matplotlib is slow to import

    site, store, name = stages.site, stages.store, run.recipe.name
    snapshot, plan = Snapshot.load(store, run.snapshot), Plan.load(store, run.plan)
    histogram, layout = stages.histograms(snapshot), Layout.load(store, plan.layout)
    marks = stages.duplicates(snapshot), stages.contamination(run.recipe, snapshot)
    rows = [
        {"length": length, **counts, "steps": plan.bucket_steps.get(length, 0)}
        for length, counts in layout.buckets().items()
    ]
    show(f"buckets-{name}", rows, "Sequences, tokens and planned steps by length.", "table")
    for kind, made, about in (
        (
            "dataset",
            dataset_report(site, snapshot, layout, histogram, *marks),
            "Sources, length histogram and buckets.",
        ),
        ("plan", plan_report(run.recipe, plan, site), "Steps, curriculum and ledger."),
    ):
        show(f"{kind}-{name}", made.markdown, about)
        for path, content in report_files(kind, made).items():
            store.write(f"{run.key}/artifacts/{path}", content)
    log.info("Run %s: %s steps of %s tokens.", run.name, f"{plan.steps:,}", f"{plan.tokens_per_step:,}")


def report_run(run: Run, site: Site) -> dict[str, bytes | Path]:
    """Write the run's report and show it in Prefect. Return all its reports' files, for MLflow."""
    from ddpipe.report import run_report

    store, made = Store.of(site), run_report(run, site)
    store.upload(f"{run.key}/{REPORT}", made.save(run.folder(site) / REPORT))
    show(f"run-{run.recipe.name}", made.markdown, "Loss, throughput and scores.")
    prefix = f"{run.key}/artifacts/"
    stored = {key.removeprefix(prefix): store.read(key) for key in store.sizes(prefix.rstrip("/"))}
    return {**stored, **report_files("run", made)}


def report_files(kind: str, report: "Report") -> dict[str, bytes]:
    figures = {f"figures/{kind}/{name}.png": png for name, png in report.figures.items()}
    return {f"reports/{kind}.html": report.html.encode(), **figures}
