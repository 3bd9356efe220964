"""What every flow has around it: signs of life, logs, tasks, and a state for each way to end."""

import functools
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, ParamSpec, TypeVar

import httpx
import psutil
from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.states import Crashed, Failed
from tenacity import Retrying, retry_if_exception, wait_fixed

from ddpipe.errors import UserError
from ddpipe.services import flow_runs
from ddpipe.services.environment import redact
from ddpipe.services.tether import WORKER_VARIABLE, end_with, terminate_self

log = logging.getLogger(__name__)

LOGGER = "prefect.flow_runs.ddpipe"
"""The name under which Prefect keeps ddpipe's own log lines."""
HEARTBEAT_SECONDS = 10

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Ended(Exception):
    """Ends the flow run in this state."""

    def __init__(self, state: State[Any]) -> None:
        super().__init__(state.message)
        self.state = state


def current() -> tuple[SyncPrefectClient, FlowRun]:
    context = FlowRunContext.get()
    assert context and context.flow_run and isinstance(context.client, SyncPrefectClient)
    return context.client, context.flow_run


def patiently(call: Callable[[], Result]) -> Result:
    """Call Prefect, however long its server is away: days of training outweigh any outage."""

    def away(error: BaseException) -> bool:
        refused = isinstance(error, httpx.HTTPStatusError) and not error.response.is_server_error
        return isinstance(error, httpx.HTTPError) and not refused

    return Retrying(retry=retry_if_exception(away), wait=wait_fixed(5))(call)


def supervised(body: Callable[Parameters, State[Any]]) -> Callable[Parameters, State[Any]]:
    """Goes under `@flow`."""

    @functools.wraps(body)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> State[Any]:
        client, flow_run = current()
        with _logging_to_prefect(), _beating(flow_run):
            try:
                state = body(*args, **kwargs)
            except Exception as error:
                state = _state_for(error)
                if not isinstance(error, Ended | UserError):
                    log.error("%s", traceback.format_exc())
            patiently(client.hello)  # the engine would give up on reporting the state within a minute
        return state

    return run


def stage(name: str, work: Callable[[], Result]) -> Result:
    """Do some work as a Prefect task. Values and errors bypass Prefect, which would copy and log them."""
    results: list[Result] = []
    errors: list[Exception] = []

    def body() -> State[Any] | None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)
            return Failed(message=_state_for(error).message)
        return None

    started = time.monotonic()
    as_task = task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False)(body)
    as_task(return_state=True)
    if errors:
        raise errors[0]
    log.info("%s took %.1f s.", name, time.monotonic() - started)
    return results[0]


def _state_for(error: Exception) -> State[Any]:
    if isinstance(error, Ended):
        return error.state
    if isinstance(error, UserError):
        return Failed(message=redact(str(error)))
    return Crashed(message=redact(f"{type(error).__name__}: {error}"))


class _Forward(logging.Handler):
    """Holds the flow's logger, because threads of ours have no run context to find it by."""

    def __init__(self) -> None:
        super().__init__()
        self.target = logging.LoggerAdapter(logging.getLogger(LOGGER), getattr(get_run_logger(), "extra", {}))

    def emit(self, record: logging.LogRecord) -> None:
        self.target.log(record.levelno, "%s", redact(record.getMessage()))


@contextmanager
def _logging_to_prefect() -> Iterator[None]:
    logger = logging.getLogger("ddpipe")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_Forward()], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


@contextmanager
def _beating(flow_run: FlowRun) -> Iterator[None]:
    """Give signs of life, and end this process when its worker or its flow run is no more."""
    done = threading.Event()

    def beat() -> None:
        with get_client(sync_client=True) as client:
            while not done.is_set():
                labels = {flow_runs.PROCESS: flow_runs.this_process(), flow_runs.HEARTBEAT: _now()}
                with suppress(httpx.HTTPError):
                    try:
                        over = flow_runs.ended(client.read_flow_run(flow_run.id))
                    except ObjectNotFound:  # deleted in the UI
                        over = True
                    if not over:
                        client.update_flow_run_labels(flow_run.id, dict(labels))
                    elif not done.is_set():
                        terminate_self()
                done.wait(HEARTBEAT_SECONDS)

    if flow_run.deployment_id:
        worker = int(os.environ.get(WORKER_VARIABLE, os.getpid()))
        end_with(os.getppid() if psutil.pid_exists(worker) else worker)  # it may have died as we started
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
