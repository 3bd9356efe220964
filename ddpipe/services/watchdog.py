"""Detects what a flow cannot report itself, such as its own death, and corrects the states in Prefect and MLflow.

The time without a heartbeat is counted in checks that reached the server, not by the clock. A Prefect automation
that expects heartbeats would mistake the server's own downtime for the death of every run.
"""

import itertools
import logging
import math
import os
import threading
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.filters import LogFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import LogSort
from prefect.states import Cancelled, Crashed

from ddpipe.services import flow_runs
from ddpipe.services.environment import redact
from ddpipe.services.pools import pool_name

log = logging.getLogger(__name__)

CHECK_SECONDS = 5
SILENT_MINUTES = 2
"""A flow run on another machine counts as dead after this long without a heartbeat."""
PENDING_HOURS = 24
"""A flow run that has been Pending for this long is cancelled."""
CANCELLING_CHECKS = 4
"""How long a worker gets to mark a run Cancelled after stopping its process. The worker forces that state, so if the
watchdog set it first, the worker could undo a Retry made in between."""
CLEANUP_CHECKS = 6
"""While no run starts or ends, orphans and ended runs are handled only once in this many checks."""

WEBHOOK_SENT_LABEL = "ddpipe.notified"
MLFLOW_CLOSED_LABEL = "ddpipe.settled"


class Watchdog:
    """A thread that checks all of ddpipe's unfinished flow runs every few seconds."""

    def __init__(self, timeout_checks: int | None = None) -> None:
        """`timeout_checks` is the heartbeat timeout as a number of checks. Default: from `DDPIPE_SILENT_MINUTES`."""
        minutes = float(os.environ.get("DDPIPE_SILENT_MINUTES") or SILENT_MINUTES)
        self.timeout_checks = timeout_checks or math.ceil(60 * minutes / CHECK_SECONDS)
        # For each flow run, what the last check saw, and for how many checks that has not changed.
        self._observations: dict[UUID, tuple[object, int]] = {}
        self._active_states: set[UUID] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        with get_client(sync_client=True) as client:
            _run_steps(client, self.mark_dead, skip_scheduled)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(10)

    def _watch(self) -> None:
        with get_client(sync_client=True) as client:
            for number in itertools.count():
                stopping, active_before = self._stopping.wait(CHECK_SECONDS), self._active_states
                _run_steps(client, self.mark_dead, keep_pauses_resumable, skip_scheduled)
                if stopping or self._active_states != active_before or not number % CLEANUP_CHECKS:
                    _run_steps(client, cancel_orphans, report_ended_runs)
                if stopping:  # this last check covered the flows that the worker's shutdown ended
                    return

    def mark_dead(self, client: SyncPrefectClient) -> None:
        """End the flow runs whose process is gone or has stopped sending heartbeats."""
        observations: dict[UUID, tuple[object, int]] = {}
        active_states = set()
        for run in flow_runs.find(client, "PENDING", "RUNNING", "CANCELLING"):
            assert run.state
            cancelling, alive = run.state.is_cancelling(), flow_runs.process_is_alive(run)
            # Heartbeats do not count for a Cancelling run: it must end even if its worker missed the request.
            observed = (run.state.id, alive if cancelling else run.labels.get(flow_runs.HEARTBEAT_LABEL))
            previous, unchanged = self._observations.get(run.id, (None, 0))
            unchanged = unchanged + 1 if observed == previous else 0
            observations[run.id] = observed, unchanged
            if run.state.is_pending():
                # Its labels are from an earlier attempt. A pod, unlike a process, may be pending for hours.
                dead = unchanged >= 3 * self.timeout_checks and (run.infrastructure_pid or "0").isdigit()
                due = unchanged and not unchanged % self.timeout_checks
                if due and not dead and (reason := _why_it_cannot_start(client, run, unchanged)):
                    flow_runs.cancel(client, run, reason)
            elif alive is False:
                dead = not (cancelling and run.deployment_id) or unchanged >= CANCELLING_CHECKS
            else:  # if the process is alive, its heartbeats are only delayed, for example by a rate limit
                dead = unchanged >= self.timeout_checks and (cancelling or not alive)
            if dead:
                state = Cancelled if cancelling else Crashed
                client.set_flow_run_state(run.id, state(message="Its process is gone, or sends no heartbeats."))
            else:
                active_states.add(run.state.id)
        self._observations, self._active_states = observations, active_states


def _run_steps(client: SyncPrefectClient, *steps: Callable[[SyncPrefectClient], None]) -> None:
    """A step that fails is logged, and does not stop the others."""
    for step in steps:
        try:
            step(client)
        except Exception as error:
            log.warning("The watchdog's %s failed: %s", step.__name__, redact(repr(error)))


def _why_it_cannot_start(client: SyncPrefectClient, run: FlowRun, pending_checks: int) -> str | None:
    """The reason to cancel a Pending run, if there is one. Cancelling also deletes its Kubernetes job.

    prefect-kubernetes only logs why a pod is pending, and would wait forever.
    """
    lines = client.read_logs(
        LogFilter.model_validate({"flow_run_id": {"any_": [run.id]}}), 1, sort=LogSort.TIMESTAMP_DESC
    )
    if lines and "Image pull failed" in lines[0].message:
        return lines[0].message
    hours = float(os.environ.get("DDPIPE_PENDING_HOURS") or PENDING_HOURS)
    if pending_checks * CHECK_SECONDS > 3600 * hours and _in_our_pools(run):
        return f"It did not start in {hours:g} hours (DDPIPE_PENDING_HOURS)."
    return None


def keep_pauses_resumable(client: SyncPrefectClient) -> None:
    """A flow does this itself, unless it ends or dies first."""
    for run in flow_runs.find(client, "PAUSED", deployment_id={"is_null_": False}):
        flow_runs.keep_resumable(client, run)


def skip_scheduled(client: SyncPrefectClient) -> None:
    """Of the due runs that would do the same job, skip all but the newest. Skip that too while the job is going.

    This only spares the start of a process. `prepare` itself finds a run that gives its recipe in other words.
    """
    now = datetime.now(UTC)
    soon = {"before_": now + timedelta(seconds=2 * CHECK_SECONDS)}  # look ahead, or the worker would start them first
    scheduled = flow_runs.find(client, "SCHEDULED", expected_start_time=soon)
    due = [run for run in scheduled if run.auto_scheduled and not run.start_time]  # a user resumed or retried the rest
    active = flow_runs.find(client, "PENDING", "RUNNING", "PAUSED") if due else []
    later: list[FlowRun] = []
    for run in sorted(due, key=lambda run: run.expected_start_time or now, reverse=True):
        if any(other.id == run.id for other in active):
            pass  # a worker took it between the two requests
        elif any(_same_job(run, other) for other in later):
            client.set_flow_run_state(run.id, Cancelled(name="Skipped", message="A later run is due too."))
        elif any(_same_job(run, other) for other in active):
            client.set_flow_run_state(run.id, flow_runs.skipped_state())
        if (run.expected_start_time or now) <= now:
            later.append(run)


def _same_job(run: FlowRun, other: FlowRun) -> bool:
    return (run.deployment_id, run.parameters) == (other.deployment_id, other.parameters)


def cancel_orphans(client: SyncPrefectClient) -> None:
    """Cancel the child flow runs whose parent has ended, except those that a user has retried since."""
    states = "SCHEDULED", "PENDING", "RUNNING", "PAUSED"
    for run in flow_runs.find(client, *states, parent_task_run_id={"is_null_": False}):
        parent = flow_runs.parent_of(client, run)
        if parent and flow_runs.has_ended(parent) and not _was_retried(client, run):
            flow_runs.cancel(client, run, f"Its parent ended as {parent.state_name}.")


def _was_retried(client: SyncPrefectClient, run: FlowRun) -> bool:
    return any(state.is_final() for state in client.read_flow_run_states(run.id))


def _in_our_pools(run: FlowRun) -> bool:
    """Another team's pools have their own watchdog, with its own settings."""
    return run.work_pool_name in (pool_name("cpu"), pool_name("gpu"), None)


def report_ended_runs(client: SyncPrefectClient) -> None:
    """Post failures to the webhook, and close the MLflow runs of flow runs that stopped early."""
    recent = {"after_": datetime.now(UTC) - timedelta(days=3)}
    failed = flow_runs.find(client, "FAILED", "CRASHED", end_time=recent)
    for run in failed:
        # When a child fails, its parent retries it or fails too.
        if _in_our_pools(run) and not run.parent_task_run_id and os.environ.get("DDPIPE_WEBHOOK_URL"):
            _once_per_state(client, run, WEBHOOK_SENT_LABEL, _post_to_webhook)
    cancelled = flow_runs.find(client, end_time=recent, state={"name": {"any_": ["Cancelled"]}})
    for run in failed + cancelled + flow_runs.find(client, "PAUSED"):
        if "run" in run.parameters and (_in_our_pools(run) or _mlflow_url_parameter(run)):
            _once_per_state(client, run, MLFLOW_CLOSED_LABEL, _close_mlflow_run)


def _once_per_state(client: SyncPrefectClient, run: FlowRun, label: str, action: Callable[[FlowRun], None]) -> None:
    """The label records the state for which the action last succeeded."""
    if run.labels.get(label) != str(run.state_id):
        try:
            action(run)
        except Exception as error:  # it is tried again within CLEANUP_CHECKS
            log.warning("Cannot report the end of %s: %s", run.name, redact(repr(error)))
        else:
            client.update_flow_run_labels(run.id, {label: str(run.state_id)})


def _post_to_webhook(run: FlowRun) -> None:
    assert run.state
    fields = {"name": run.name, "state": run.state.name, "message": redact(run.state.message or "")}
    fields |= {"id": str(run.id), "url": flow_runs.ui_url(run.id)}
    text = "ddpipe: {name} ended as {state}: {message} {url}".format_map(fields)
    response = httpx.post(os.environ["DDPIPE_WEBHOOK_URL"], json={"text": text, **fields}, timeout=5)
    if response.is_server_error:
        raise RuntimeError(f"the webhook answered with status {response.status_code}")
    if not response.is_success:  # a retry would get the same answer
        log.warning("The webhook refused the message with status %s.", response.status_code)


def _mlflow_url_parameter(run: FlowRun) -> str | None:
    return (run.parameters.get("site") or {}).get("mlflow_url")


def _close_mlflow_run(run: FlowRun) -> None:
    from ddpipe.tracking.runs import close_abandoned

    assert run.state
    if url := _mlflow_url_parameter(run) or os.environ.get("MLFLOW_TRACKING_URI"):
        close_abandoned(url, str(run.id), "KILLED" if run.state.is_cancelled() or run.state.is_paused() else "FAILED")
