"""Notices what no flow can report itself, and makes Prefect and MLflow show the true state.

Silence is counted in rounds that reached the server, never by the clock: an automation that
expects heartbeats would take a server's own downtime for the death of every run.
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

ROUND_SECONDS = 5
SILENT_MINUTES = 2
"""Without a heartbeat, after which a run on another machine counts as dead."""
PENDING_HOURS = 24
CANCEL_ROUNDS = 4
"""Left to a worker to end a run whose process it has stopped. It does so by force, and would undo an earlier Retry."""
TIDY_ROUNDS = 6
"""While no run starts or ends, what follows from an end is seen to only once in so many rounds."""

NOTIFIED = "ddpipe.notified"
SETTLED = "ddpipe.settled"


class Watchdog:
    def __init__(self, patience: int | None = None) -> None:
        minutes = float(os.environ.get("DDPIPE_SILENT_MINUTES") or SILENT_MINUTES)
        self.patience = patience or math.ceil(60 * minutes / ROUND_SECONDS)
        self._silence: dict[UUID, tuple[object, int]] = {}
        self._going: set[UUID] = set()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        with get_client(sync_client=True) as client:
            _attempt(client, self.mark_dead, skip_scheduled)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(10)

    def _watch(self) -> None:
        with get_client(sync_client=True) as client:
            for number in itertools.count():
                last, before = self._stopping.wait(ROUND_SECONDS), self._going
                _attempt(client, self.mark_dead, skip_scheduled)
                if last or self._going != before or not number % TIDY_ROUNDS:
                    _attempt(client, cancel_orphans, report_ends)
                if last:  # one more round after the stop, for the flows that it ended
                    return

    def mark_dead(self, client: SyncPrefectClient) -> None:
        silence: dict[UUID, tuple[object, int]] = {}
        going = set()
        for run in flow_runs.find(client, "PENDING", "RUNNING", "CANCELLING"):
            assert run.state
            cancelling, lives = run.state.is_cancelling(), flow_runs.lives(run)
            # A run that is being cancelled has to end, whether or not its worker heard of it.
            sign = (run.state.id, lives if cancelling else run.labels.get(flow_runs.HEARTBEAT))
            last, rounds = self._silence.get(run.id, (None, 0))
            rounds = rounds + 1 if sign == last else 0
            silence[run.id] = sign, rounds
            if run.state.is_pending():
                # Its labels are an earlier attempt's. A pod, unlike a process, may rightly wait for hours.
                dead = rounds >= 3 * self.patience and (run.infrastructure_pid or "0").isdigit()
                if rounds and not rounds % self.patience and not dead and (cause := _never_starts(client, run, rounds)):
                    flow_runs.cancel(client, run, cause)
            elif lives is False:
                dead = not (cancelling and run.deployment_id) or rounds >= CANCEL_ROUNDS
            else:  # if it lives, only its heartbeats are held up, as by a rate limit
                dead = rounds >= self.patience and (cancelling or not lives)
            if dead:
                state = Cancelled if cancelling else Crashed
                client.set_flow_run_state(run.id, state(message="Its process is gone, or gives no sign of life."))
            else:
                going.add(run.state.id)
        self._silence, self._going = silence, going


def _attempt(client: SyncPrefectClient, *duties: Callable[[SyncPrefectClient], None]) -> None:
    for duty in duties:
        try:
            duty(client)
        except Exception as error:
            log.warning("The watchdog's %s failed: %s", duty.__name__, redact(repr(error)))


def _never_starts(client: SyncPrefectClient, run: FlowRun, rounds: int) -> str | None:
    """prefect-kubernetes only logs why a pod is pending, and would wait for ever. Cancelling deletes its job."""
    lines = client.read_logs(
        LogFilter.model_validate({"flow_run_id": {"any_": [run.id]}}), 1, sort=LogSort.TIMESTAMP_DESC
    )
    if lines and "Image pull failed" in lines[0].message:
        return lines[0].message
    hours = float(os.environ.get("DDPIPE_PENDING_HOURS") or PENDING_HOURS)
    return (
        f"It did not start in {hours:g} hours (DDPIPE_PENDING_HOURS)."
        if rounds * ROUND_SECONDS > 3600 * hours and _is_ours(run)
        else None
    )


def skip_scheduled(client: SyncPrefectClient) -> None:
    """Of a schedule's runs that are due, keep the newest, or none while an earlier one is going."""
    now = datetime.now(UTC)
    soon = {"before_": now + timedelta(seconds=2 * ROUND_SECONDS)}  # or the worker would be there first
    runs = [run for run in flow_runs.find(client, "SCHEDULED", expected_start_time=soon) if run.auto_scheduled]
    busy = {run.deployment_id for run in flow_runs.find(client, "PENDING", "RUNNING", "PAUSED")} if runs else set()
    has_later: set[UUID | None] = set()
    for run in sorted(runs, key=lambda run: run.expected_start_time or now, reverse=True):
        if run.deployment_id in has_later:
            client.set_flow_run_state(run.id, Cancelled(name="Skipped", message="A later run is due too."))
        elif run.deployment_id in busy:
            client.set_flow_run_state(run.id, flow_runs.skipped())
        if (run.expected_start_time or now) <= now:
            has_later.add(run.deployment_id)


def cancel_orphans(client: SyncPrefectClient) -> None:
    states = "SCHEDULED", "PENDING", "RUNNING", "PAUSED"
    for run in flow_runs.find(client, *states, parent_task_run_id={"is_null_": False}):
        parent = flow_runs.parent_of(client, run)
        # A run that was retried by hand, after its parent's end, is the user's wish.
        if parent and flow_runs.ended(parent) and not _has_ended_before(client, run):
            flow_runs.cancel(client, run, f"Its parent ended as {parent.state_name}.")


def _has_ended_before(client: SyncPrefectClient, run: FlowRun) -> bool:
    return any(state.is_final() for state in client.read_flow_run_states(run.id))


def _recently() -> dict[str, datetime]:
    return {"after_": datetime.now(UTC) - timedelta(days=3)}


def _is_ours(run: FlowRun) -> bool:
    """Another team's pools have their own watchdog, with its own settings."""
    return run.work_pool_name in (pool_name("cpu"), pool_name("gpu"), None)


def report_ends(client: SyncPrefectClient) -> None:
    """Tell the webhook and MLflow of runs that ended badly, once for each such end."""
    recent = _recently()
    runs = flow_runs.find(client, "FAILED", "CRASHED", end_time=recent)
    for run in runs:
        # A child's failure is its parent's to retry or report.
        if _is_ours(run) and not run.parent_task_run_id and os.environ.get("DDPIPE_WEBHOOK_URL"):
            _once(client, run, NOTIFIED, _notify)
    cancelled = {"name": {"any_": ["Cancelled"]}}
    for run in runs + flow_runs.find(client, end_time=recent, state=cancelled) + flow_runs.find(client, "PAUSED"):
        if "run" in run.parameters and (_is_ours(run) or _mlflow_given(run)):
            _once(client, run, SETTLED, _settle)


def _once(client: SyncPrefectClient, run: FlowRun, label: str, action: Callable[[FlowRun], None]) -> None:
    if run.labels.get(label) != str(run.state_id):
        try:
            action(run)
        except Exception as error:  # tried again within TIDY_ROUNDS
            log.warning("Cannot report the end of %s: %s", run.name, redact(repr(error)))
        else:
            client.update_flow_run_labels(run.id, {label: str(run.state_id)})


def _notify(run: FlowRun) -> None:
    assert run.state
    facts = {"name": run.name, "state": run.state.name, "message": redact(run.state.message or "")}
    facts |= {"id": str(run.id), "url": flow_runs.link(run.id)}
    text = "ddpipe: {name} ended as {state}: {message} {url}".format_map(facts)
    response = httpx.post(os.environ["DDPIPE_WEBHOOK_URL"], json={"text": text, **facts}, timeout=5)
    if response.is_server_error:
        raise RuntimeError(f"the webhook answered with status {response.status_code}")
    if not response.is_success:  # asking again would get the same answer
        log.warning("The webhook refused the message with status %s.", response.status_code)


def _mlflow_given(run: FlowRun) -> str | None:
    return (run.parameters.get("site") or {}).get("mlflow_url")


def _settle(run: FlowRun) -> None:
    from ddpipe.tracking.runs import close_abandoned

    assert run.state
    if url := _mlflow_given(run) or os.environ.get("MLFLOW_TRACKING_URI"):
        close_abandoned(url, str(run.id), "KILLED" if run.state.is_cancelled() or run.state.is_paused() else "FAILED")
