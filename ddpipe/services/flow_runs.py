"""Finds, cancels and links to ddpipe's Prefect flow runs, and tells whether a flow run's process is alive."""

import functools
import json
import os
import re
import socket
import time
import uuid
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any
from uuid import UUID

import httpx
import psutil
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.states import Cancelled, Cancelling, Failed, Suspended

from ddpipe.services.environment import without_login
from ddpipe.services.supervisor import is_alive

TAG = "ddpipe"
"""The tag of every ddpipe deployment, and so of its flow runs. ddpipe never touches a run without it."""

HEARTBEAT_LABEL = "ddpipe.heartbeat"
"""The time of the flow run's last heartbeat."""
PROCESS_LABEL = "ddpipe.process"
"""The process that runs the flow, as `process_identity` gives it."""
STATE_LABEL = "ddpipe.state"
"""The id of the Running state that this process belongs to. A retry starts with the previous attempt's labels."""
RUN_LABEL = "ddpipe.run"
"""The name of the training run that a `prepare` flow run chose."""
ALREADY_TRAINED_LABEL = "ddpipe.already_trained"
"""Whether that run had finished its training before this flow run chose it."""
SKIPPED_FOR_LABEL = "ddpipe.yielded_to"
"""On a skipped flow run, the id of the earlier run of the same recipe that was still going."""

REJECTED = "Rejected"
"""The name of the Failed state of a flow run whose model was trained and logged, and then not accepted."""

REQUEST_ERRORS = httpx.HTTPError, ObjectNotFound, json.JSONDecodeError
"""What Prefect's client raises when the server, or a proxy in front of it, returns no result."""

_PAGE_SIZE = 200


def response_of(error: BaseException) -> httpx.Response | None:
    return getattr(getattr(error, "http_exc", error), "response", None)


def is_deleted(error: BaseException) -> bool:
    """Whether Prefect itself reported a missing object. A proxy that has lost its route also answers 404."""
    if (response := response_of(error)) is not None and response.status_code == 404:
        with suppress(ValueError, AttributeError, TypeError):
            detail = response.json().get("detail") or response.json().get("exception_message")
            return bool(re.search(r"(?i)(flow.?run|task|deployment)\b[^/]*not found", detail))
    return False


def retry_after(error: BaseException | None) -> float:
    """The seconds to wait according to the response's Retry-After header: 0 without one, and at most an hour."""
    response = response_of(error) if error else None
    header = response.headers.get("Retry-After", "") if response is not None else ""
    with suppress(ValueError, TypeError):
        seconds = int(header) if header.isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
        return min(max(seconds, 0), 3600)
    return 0


def find(client: SyncPrefectClient, *state_types: str, **conditions: Any) -> list[FlowRun]:
    """All of ddpipe's flow runs that have one of these state types and meet these `FlowRunFilter` conditions."""
    conditions = {"tags": {"all_": [TAG]}, **conditions}
    if state_types:
        conditions["state"] = {"type": {"any_": state_types}}
    runs: list[FlowRun] = []
    while True:
        page = client.read_flow_runs(flow_run_filter=FlowRunFilter(**conditions), limit=_PAGE_SIZE, offset=len(runs))
        runs += page
        if len(page) < _PAGE_SIZE:
            return runs


def with_descendants(client: SyncPrefectClient, root: UUID) -> list[FlowRun]:
    """A flow run and all its descendants, parents first."""
    runs = level = [client.read_flow_run(root)]
    while level := find(client, parent_flow_run_id={"any_": [run.id for run in level]}):
        runs = runs + level
    return runs


def parent_of(client: SyncPrefectClient, run: FlowRun) -> FlowRun | None:
    try:
        if run.parent_task_run_id and (parent := client.read_task_run(run.parent_task_run_id).flow_run_id):
            return client.read_flow_run(parent)
    except REQUEST_ERRORS as error:
        if not is_deleted(error):
            raise
    return None


def has_ended(run: FlowRun) -> bool:
    return bool(run.state and run.state.is_final())


def rejected_state(reason: str) -> State[Any]:
    return Failed(name=REJECTED, message=reason)


def skipped_state() -> State[Any]:
    return Cancelled(name="Skipped", message="An earlier run of this recipe is still going.")


def cancel(client: SyncPrefectClient, run: FlowRun, reason: str) -> None:
    """Cancel as the UI's button does: a run that has a process becomes Cancelling, and its worker stops it."""
    if run.state and not (run.state.is_final() or run.state.is_cancelling()):
        state = Cancelled if run.state.is_scheduled() or run.state.is_paused() else Cancelling
        client.set_flow_run_state(run.id, state(message=reason))


def keep_resumable(client: SyncPrefectClient, run: FlowRun) -> None:
    """If the run is paused, let it wait for Resume without a time limit, and have Resume start a new process.

    The UI's dialog insists on a timeout, and says that the run resumes after it. The server fails the run instead.
    """
    if run.state and run.state.is_paused():
        details = run.state.state_details
        if details.pause_timeout or not details.pause_reschedule:
            message = "Paused until you choose Resume. The dialog's timeout does not apply."
            client.set_flow_run_state(run.id, Suspended(message=message), force=True)


def ui_url(flow_run: UUID | None = None) -> str:
    """The address of Prefect's UI, or of a flow run's page in it."""
    base = without_login(str(get_current_settings().ui_url)).rstrip("/")
    base = base.removesuffix(_ui_path()) + _ui_path()
    return f"{base}/runs/flow-run/{flow_run}" if flow_run else base


@functools.cache
def _ui_path() -> str:
    """The path of the server's default UI. A server that has two UI versions serves the old one at its root."""
    api = str(get_current_settings().api.url).rstrip("/")
    with suppress(httpx.HTTPError, ValueError, KeyError):
        if api.endswith("/api"):
            settings = httpx.get(f"{api.removesuffix('/api')}/ui-settings", timeout=20).json()
            return str(settings[f"{settings['default_ui']}_base_url"] or "").rstrip("/")
    return ""


def _pid_namespace() -> str:
    """Identifies where a process id is valid. The host name is not enough, because containers may share it."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{uuid.getnode():x}/{namespace.stat().st_ino if namespace.exists() else 0}"


def _start_time(process: psutil.Process) -> int:
    """In seconds since boot, which does not change when the clock is set."""
    return round(process.create_time() - psutil.boot_time())


def process_identity() -> str:
    """Identifies this process across machines, and even after its id is reused."""
    return f"{_pid_namespace()} {os.getpid()} {_start_time(psutil.Process())}"


def is_known_dead(run: FlowRun) -> bool:
    return process_is_alive(run) is False


def process_is_alive(run: FlowRun) -> bool | None:
    """Whether a flow run's process exists. None if it runs on another machine, where only heartbeats can tell."""
    namespace, _, rest = str(run.labels.get(PROCESS_LABEL, "")).partition(" ")
    labels_are_stale = run.state and run.state.is_running() and run.labels.get(STATE_LABEL) != str(run.state_id)
    if namespace != _pid_namespace() or labels_are_stale:
        return None
    pid, start_time = map(int, rest.split())
    try:
        process = psutil.Process(pid)
        return is_alive(process) and abs(_start_time(process) - start_time) <= 2
    except psutil.NoSuchProcess:
        return False
