"""The artifacts that a flow run shows in Prefect: live progress, reports and links."""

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
from prefect.client.schemas.filters import ArtifactFilter

from ddpipe.data.progress import Progress
from ddpipe.data.snapshot import Snapshot
from ddpipe.flows.supervision import current_flow_run, retry_prefect
from ddpipe.jobs.pipeline import Stages
from ddpipe.layout.layout import Layout
from ddpipe.recipe import Site
from ddpipe.runs.run import REPORT, Run
from ddpipe.schedule.plan import Plan
from ddpipe.services.environment import redact
from ddpipe.services.flow_runs import REQUEST_ERRORS
from ddpipe.store.files import Store

if TYPE_CHECKING:
    from ddpipe.report import Report

log = logging.getLogger(__name__)

UPDATE_SECONDS = 2


def show(key: str, data: Any, description: str, kind: str = "markdown") -> None:
    """Add an artifact to the current flow run. Prefect lists artifacts with the same key as versions."""
    client, flow_run = current_flow_run()
    artifact = ArtifactCreate(
        key=re.sub(r"[^a-z0-9]+", "-", key.lower()).strip("-"),
        type=kind,
        data=data if isinstance(data, str) else orjson.dumps(data).decode(),
        description=description,
        flow_run_id=flow_run.id,
    )
    retry_prefect(lambda: _create_or_update(client, artifact))


def show_link(client: SyncPrefectClient, flow_run: UUID, url: str) -> None:
    log.info("MLflow: %s", url)  # the log's link takes one click, whereas the artifact's takes two
    text = f"[Open this run in MLflow]({redact(url)})"
    artifact = ArtifactCreate(key="mlflow-run", type="markdown", data=text, description=text, flow_run_id=flow_run)
    retry_prefect(lambda: _create_or_update(client, artifact))


def _create_or_update(client: SyncPrefectClient, artifact: ArtifactCreate) -> UUID:
    """A flow run that is resumed or retried updates its cards, and does not show them twice."""
    conditions = {"flow_run_id": {"any_": [artifact.flow_run_id]}, "type": {"any_": [artifact.type]}}
    conditions |= {"key": {"any_": [artifact.key]}} if artifact.key else {}
    for earlier in client.read_artifacts(artifact_filter=ArtifactFilter.model_validate(conditions)):
        if (earlier.metadata_ or {}).get("stage") == (artifact.metadata_ or {}).get("stage"):
            _update(client, earlier.id, artifact)
            return earlier.id
    return client.create_artifact(artifact).id


def _update(client: SyncPrefectClient, stored: UUID, artifact: ArtifactCreate) -> None:
    """A plain request, because `update_artifact` also stores an event each time."""
    values = artifact.model_dump(mode="json", include={"data", "description", "metadata_"})
    client.request("PATCH", "/artifacts/{id}", path_params={"id": stored}, json=values)


@contextmanager
def live_progress() -> Iterator[Progress]:
    """Show a progress artifact for each stage. A thread updates them, so the work never waits for Prefect."""
    client, flow_run = current_flow_run()
    latest: dict[str, tuple[int, int]] = {}
    sent: dict[str, tuple[int, int]] = {}
    artifacts: dict[str, UUID] = {}
    finished = threading.Event()

    def send(stage: str, done: int, total: int) -> None:
        artifact = ArtifactCreate(
            type="progress",
            data=100 * done / total if total else 100.0,
            description=f"{stage}: {done:,} of {total:,}",
            metadata_={"stage": stage, "done": str(done), "total": str(total)},  # read by `follow`
            flow_run_id=flow_run.id,
        )
        if stage in artifacts:
            _update(client, artifacts[stage], artifact)
        else:
            artifacts[stage] = _create_or_update(client, artifact)
        sent[stage] = done, total

    def keep_sending() -> None:
        last = False
        while not last:
            last = finished.wait(UPDATE_SECONDS)
            for stage, counts in list(latest.items()):
                if sent.get(stage) != counts:
                    with suppress(*REQUEST_ERRORS):
                        send(stage, *counts)

    thread = threading.Thread(target=keep_sending, daemon=True)
    thread.start()
    try:
        yield lambda stage, done, total: latest.__setitem__(stage, (done, total))
    finally:
        finished.set()
        thread.join(5)


def report_data(run: Run, stages: Stages) -> None:
    """Show the run's dataset and plan reports in Prefect, and store their files for the upload to MLflow."""
    from ddpipe.report import dataset_report, plan_report  # matplotlib is slow to import

    site, store, name = stages.site, stages.store, run.recipe.name
    snapshot, plan = Snapshot.load(store, run.snapshot), Plan.load(store, run.plan)
    histogram, layout = stages.histograms(snapshot), Layout.load(store, plan.layout)
    filtering = stages.filtering(run.recipe, snapshot, plan.laid_out_after)
    exclusions = stages.duplicates(snapshot), stages.contamination(run.recipe, snapshot), filtering
    rows = [
        {"length": length, **counts, "steps": plan.bucket_steps.get(length, 0)}
        for length, counts in layout.buckets().items()
    ]
    show(f"buckets-{name}", rows, "Sequences, tokens and planned steps by length.", "table")
    for kind, report, description in (
        (
            "dataset",
            dataset_report(site, snapshot, layout, histogram, *exclusions),
            "Sources, length histogram and buckets.",
        ),
        ("plan", plan_report(run.recipe, plan, site), "Steps, curriculum and ledger."),
    ):
        show(f"{kind}-{name}", report.markdown, description)
        for path, content in report_files(kind, report).items():
            store.write(f"{run.key}/artifacts/{path}", content)
    log.info("Run %s: %s steps of %s tokens.", run.name, f"{plan.steps:,}", f"{plan.tokens_per_step:,}")


def report_run(run: Run, site: Site) -> dict[str, bytes | Path]:
    """Write the run's report and show it in Prefect. Return the files of all its reports, for MLflow."""
    from ddpipe.report import run_report

    store, report = Store.of(site), run_report(run, site)
    store.upload(f"{run.key}/{REPORT}", report.save(run.folder(site) / REPORT))
    show(f"run-{run.recipe.name}", report.markdown, "Loss, throughput and scores.")
    prefix = f"{run.key}/artifacts/"
    stored = {key.removeprefix(prefix): store.read(key) for key in store.sizes(prefix.rstrip("/"))}
    return {**stored, **report_files("run", report)}


def report_files(kind: str, report: "Report") -> dict[str, bytes]:
    figures = {f"figures/{kind}/{name}.png": png for name, png in report.figures.items()}
    return {f"reports/{kind}.html": report.html.encode(), **figures}
