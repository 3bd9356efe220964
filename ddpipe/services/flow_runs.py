"""Questions about ddpipe's flow runs, and the sign of life that each gives."""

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
from prefect.states import Cancelled, Cancelling

from ddpipe.services.environment import without_login
from ddpipe.services.supervisor import alive

TAG = "ddpipe"
"""On every deployment, and so on every flow run. Nobody else's runs are touched."""

HEARTBEAT = "ddpipe.heartbeat"
PROCESS = "ddpipe.process"
STATE = "ddpipe.state"
"""The id of the Running state that the process belongs to. A retry starts with the labels of the attempt before."""
RUN = "ddpipe.run"
YIELDED_TO = "ddpipe.yielded_to"
_PAGE = 200


UNANSWERED = httpx.HTTPError, ObjectNotFound, json.JSONDecodeError
"""What Prefect's client raises for a server, or a proxy, that gives no result."""


def response_of(error: BaseException) -> httpx.Response | None:
    return getattr(getattr(error, "http_exc", error), "response", None)


def is_deleted(error: BaseException) -> bool:
    """Prefect says what it has not found. A proxy that has lost its route answers 404 too."""
    if (response := response_of(error)) is not None and response.status_code == 404:
        with suppress(ValueError, AttributeError, TypeError):
            about = response.json().get("detail") or response.json().get("exception_message")
            return bool(re.search(r"(?i)(flow.?run|task|deployment)\b[^/]*not found", about))
    return False


def retry_after(error: BaseException | None) -> float:
    """The seconds that a server asked for, up to an hour."""
    response = response_of(error) if error else None
    with suppress(ValueError, TypeError):
        asked = response.headers.get("Retry-After", "") if response is not None else ""
        return min(
            3600, int(asked) if asked.isdigit() else max(0, parsedate_to_datetime(asked).timestamp() - time.time())
        )
    return 0


def find(client: SyncPrefectClient, *states: str, **conditions: Any) -> list[FlowRun]:
    """ddpipe's flow runs, in any of these types of state."""
    wanted: dict[str, Any] = {"tags": {"all_": [TAG]}, **conditions}
    if states:
        wanted["state"] = {"type": {"any_": states}}
    found: list[FlowRun] = []
    while True:
        page = client.read_flow_runs(flow_run_filter=FlowRunFilter(**wanted), limit=_PAGE, offset=len(found))
        found += page
        if len(page) < _PAGE:
            return found


def family(client: SyncPrefectClient, root: UUID) -> list[FlowRun]:
    """A flow run and all its descendants, parents first."""
    found = level = [client.read_flow_run(root)]
    while level := find(client, parent_flow_run_id={"any_": [run.id for run in level]}):
        found = found + level
    return found


def parent_of(client: SyncPrefectClient, run: FlowRun) -> FlowRun | None:
    try:
        if run.parent_task_run_id and (parent := client.read_task_run(run.parent_task_run_id).flow_run_id):
            return client.read_flow_run(parent)
    except UNANSWERED as error:
        if not is_deleted(error):
            raise
    return None


def ended(run: FlowRun) -> bool:
    return bool(run.state and run.state.is_final())


def skipped() -> State[Any]:
    return Cancelled(name="Skipped", message="An earlier run of this recipe is still going.")


def cancel(client: SyncPrefectClient, run: FlowRun, reason: str) -> None:
    """As the UI's button does: a run that has a process is left for its worker to stop."""
    if run.state and not (run.state.is_final() or run.state.is_cancelling()):
        state = Cancelled if run.state.is_scheduled() or run.state.is_paused() else Cancelling
        client.set_flow_run_state(run.id, state(message=reason))


def link(flow_run: UUID | None = None) -> str:
    """The Prefect UI's address, or a flow run's there."""
    base = without_login(str(get_current_settings().ui_url)).rstrip("/")
    base = base.removesuffix(_ui_path()) + _ui_path()
    return f"{base}/runs/flow-run/{flow_run}" if flow_run else base


@functools.cache
def _ui_path() -> str:
    """A server with two generations of UI keeps the old one at its root."""
    api = str(get_current_settings().api.url).rstrip("/")
    with suppress(httpx.HTTPError, ValueError, KeyError):
        if api.endswith("/api"):
            settings = httpx.get(f"{api.removesuffix('/api')}/ui-settings", timeout=20).json()
            return str(settings[f"{settings['default_ui']}_base_url"] or "").rstrip("/")
    return ""


def _machine() -> str:
    """Equal where process ids mean the same. Containers may share a host name, but not that."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{uuid.getnode():x}/{namespace.stat().st_ino if namespace.exists() else 0}"


def _birth(process: psutil.Process) -> int:
    return round(process.create_time() - psutil.boot_time())  # unmoved when the clock is set


def this_process() -> str:
    return f"{_machine()} {os.getpid()} {_birth(psutil.Process())}"


def known_dead(run: FlowRun) -> bool:
    return lives(run) is False


def lives(run: FlowRun) -> bool | None:
    """Whether a run's process is there. None if it is on another machine, where only its silence tells."""
    machine, _, rest = str(run.labels.get(PROCESS, "")).partition(" ")
    earlier = run.state and run.state.is_running() and run.labels.get(STATE) != str(run.state_id)
    if machine != _machine() or earlier:
        return None
    pid, birth = map(int, rest.split())
    try:
        process = psutil.Process(pid)
        return alive(process) and abs(_birth(process) - birth) <= 2
    except psutil.NoSuchProcess:
        return False
