"""Starting a deployment and following its flow run to the end: from the terminal, or from inside another flow."""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, cast
from uuid import UUID, uuid4

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import ArtifactFilter, LogFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import ArtifactSort, LogSort
from prefect.deployments import run_deployment
from prefect.states import Cancelled, Crashed

from ddpipe.data.progress import Progress
from ddpipe.errors import UserError
from ddpipe.flows.publish import publish_run
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.supervision import LOGGER, Ended, current, patiently
from ddpipe.runs.run import Outcome, Run
from ddpipe.services import flow_runs
from ddpipe.services.pools import TEMPORARY, pool_name, standing
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

OUTAGE_SECONDS = 300
CANCEL_SECONDS = 45
_CLOCKS_DIFFER = timedelta(seconds=30)  # between workers, at most


class FlowCrashed(RuntimeError):
    """A flow run crashed or was cancelled."""


def run_and_follow(
    deployment: str, parameters: Mapping[str, Any], name: str, queue: str | None, progress: Progress
) -> FlowRun:
    """Return the completed flow run, or raise with the cause of its end. Ctrl-C cancels it."""
    with get_client(sync_client=True) as client:
        while True:
            started = client.create_flow_run_from_deployment(
                client.read_deployment_by_name(deployment).id,
                parameters=dict(parameters),
                name=name,
                work_queue_name=queue,
                idempotency_key=str(uuid4()),
            )
            log.info("Flow run: %s", flow_runs.link(started.id))
            try:
                flow_run = follow(client, started.id, progress)
            except KeyboardInterrupt:
                _cancel(client, started.id)
                raise
            if not (earlier := flow_run.labels.get(flow_runs.YIELDED_TO)):
                return _completed(flow_run)
            log.info(
                "This recipe is running already, or paused; following %s first.", flow_runs.link(UUID(str(earlier)))
            )
            follow(client, UUID(str(earlier)), progress)


def follow(client: SyncPrefectClient, root: UUID, progress: Progress) -> FlowRun:
    """Relay the logs and progress of a flow run and its descendants, and return it once it has ended."""
    view = _View(client, progress)
    started = answered = time.monotonic()
    told = False
    while True:
        try:
            family = flow_runs.family(client, root)
            if over := flow_runs.ended(family[0]):
                time.sleep(0.6)  # logs travel in batches, apart from states
            view.update([run.id for run in family])
        except flow_runs.UNANSWERED as error:
            if flow_runs.is_deleted(error):
                raise FlowCrashed("The flow run was deleted.") from None
            time.sleep(flow_runs.retry_after(error))
            if time.monotonic() - answered > OUTAGE_SECONDS:  # giving up would stop this command's workers
                log.warning("Prefect has not answered for 5 minutes (%r). Still waiting; Ctrl-C stops.", error)
                answered = time.monotonic()
        else:
            answered = time.monotonic()
            if over:
                return family[0]
            if answered - started > 30 and not told and family[0].state and family[0].state.is_scheduled():
                log.info('Waiting for a free worker of the "%s" pool.', pool_name("cpu"))
                told = True
        time.sleep(min(1 + (time.monotonic() - started) / 20, 4))  # each look is five or six requests


class _View:
    def __init__(self, client: SyncPrefectClient, progress: Progress) -> None:
        self.client, self.progress = client, progress
        self.seen: set[UUID] = set()
        self.since: datetime | None = None
        self.counts: dict[UUID, object] = {}

    def update(self, runs: list[UUID]) -> None:
        wanted: dict[str, Any] = {"flow_run_id": {"any_": runs}}
        artifacts = ArtifactFilter.model_validate(wanted | {"type": {"any_": ["progress"]}})
        # The most recently changed, in the order in which they appeared.
        found = self.client.read_artifacts(artifact_filter=artifacts, sort=ArtifactSort.UPDATED_DESC, limit=20)
        for artifact in sorted(found, key=lambda artifact: str(artifact.created)):
            counts = artifact.metadata_
            if counts and self.counts.get(artifact.id) != counts:
                self.counts[artifact.id] = counts
                self.progress(counts["stage"], int(counts["done"]), int(counts["total"]))
        logs = LogFilter.model_validate(wanted | {"timestamp": {"after_": self.since}})
        for line in reversed(self.client.read_logs(logs, limit=200, sort=LogSort.TIMESTAMP_DESC)):
            if line.name == LOGGER and line.id not in self.seen:
                self.seen.add(line.id)
                self.since = line.timestamp - _CLOCKS_DIFFER
                if line.level < logging.ERROR:  # tracebacks stay in Prefect; the cause comes with the state
                    log.log(line.level, "%s", line.message)


def _completed(flow_run: FlowRun) -> FlowRun:
    state = flow_run.state
    assert state
    if state.is_failed():
        raise UserError(state.message)
    if not state.is_completed():
        raise FlowCrashed(f"The flow run ended as {state.name}: {state.message}\nRun again to resume.")
    return flow_run


def _cancel(client: SyncPrefectClient, root: UUID) -> None:
    log.info("Cancelling; the trainer saves first. Press Ctrl-C again not to wait.")
    deadline = time.monotonic() + CANCEL_SECONDS
    with suppress(*flow_runs.UNANSWERED):
        while time.monotonic() < deadline:
            if not (active := [run for run in flow_runs.family(client, root) if not flow_runs.ended(run)]):
                return
            for run in active:
                flow_runs.cancel(client, run, "Interrupted at the terminal.")
            time.sleep(0.5)


def train_on_gpu(run: Run, site: SiteFlags, mlflow_parent: str | None = None, export: bool = True) -> Outcome:
    """Trigger the training deployment as a child of this flow run, and wait. A crash is retried.

    The uploads follow here, where they hold no GPU. If the training fails, the flow ends as the child did.
    """
    parameters = {
        "run": run.name,
        "site": site.model_dump(mode="json", exclude_none=True),
        "mlflow_parent": mlflow_parent,
        "export": export,
        "publish": not site.known_tracking_url(),
    }
    retries = run.recipe.operations.retries
    for attempt in range(retries + 1):
        state = _wait(_start(run, standing("train", site.here().gpu_pool), parameters, attempt)).state
        assert state
        if state.is_completed():
            published = parameters["publish"] and Outcome.find(Store.of(site.here()), run)
            return published if isinstance(published, Outcome) else publish_run(run, site, mlflow_parent, export)
        if state.is_cancelled():
            raise Ended(Cancelled(message=f"The training of {run.name} was cancelled. {state.message or ''}".strip()))
        if state.is_failed():
            raise UserError(state.message)
        if attempt < retries:
            log.warning(
                "Training crashed; retry %d of %d, from its checkpoint. %s", attempt + 1, retries, state.message
            )
    assert state
    raise Ended(Crashed(message=f"Training crashed, with no retry left of {retries}. {state.message}"))


def _start(run: Run, deployment: str, parameters: dict[str, Any], attempt: int) -> FlowRun:
    _, parent = current()
    queue = parent.work_queue_name or ""
    started = patiently(
        lambda: run_deployment(
            deployment,
            parameters=parameters,
            flow_run_name=run.name,
            timeout=0,
            # A request that is sent twice, because its answer was lost, must not train twice.
            idempotency_key=f"{parent.id}/{parent.state_id}/{run.name}/{attempt}",
            work_queue_name=queue if queue.startswith(TEMPORARY) else None,
        )
    )
    return cast(FlowRun, started)


def _wait(child: FlowRun) -> FlowRun:
    client, _ = current()
    started, told = time.monotonic(), False
    try:
        while not flow_runs.ended(child):
            waited = time.monotonic() - started
            if waited > 20 and not told and child.state and child.state.is_scheduled():
                log.info('Waiting for a free worker of the "%s" pool.', child.work_pool_name)
                told = True
            time.sleep(min(1 + waited / 300, 10))
            child = patiently(lambda: client.read_flow_run(child.id), refusals=())  # noqa: B023
    except BaseException:
        with suppress(*flow_runs.UNANSWERED):
            flow_runs.cancel(client, client.read_flow_run(child.id), "Its parent was stopped.")
        raise
    return child
