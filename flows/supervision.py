"""What every flow has around it: signs of life, logs, tasks, and a state for each way to end."""

import functools
import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, ParamSpec, TypeVar

import psutil
from prefect import get_run_logger, runtime, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import CancelledRun, CrashedRun, FailedRun, Pause, TerminationSignal
from prefect.states import Cancelled, Crashed, Failed, Suspended
from tenacity import RetryCallState, Retrying, retry_if_exception

from ddpipe.errors import UserError
from ddpipe.services import flow_runs
from ddpipe.services.environment import redact
from ddpipe.services.tether import WORKER_VARIABLE, end_with, terminate_self

log = logging.getLogger(__name__)

LOGGER = "prefect.flow_runs.ddpipe"
"""The name under which Prefect keeps ddpipe's own log lines."""
HEARTBEAT_SECONDS, LOOK_SECONDS = 10, 4

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Ended(Exception):
    """Ends the flow run in this state."""

    def __init__(self, state: State[Any]) -> None:
        super().__init__(state.message)
        self.state = state


class Paused(BaseException):
    """Raised in the main thread when someone pauses the flow run. On its way out, a trainer saves and stops."""


def named(from_parameters: Callable[[Mapping[str, Any]], str]) -> Callable[[], str]:
    """For `flow_run_name`: names scheduled runs and in-process subflows after their parameters.

    Any other run keeps its name, because Prefect does not record whether a user typed it.
    """

    def name() -> str:
        _, flow_run = current()
        unnamed = flow_run.auto_scheduled or not flow_run.deployment_id
        return from_parameters(runtime.flow_run.parameters) if unnamed else flow_run.name

    return name


def current() -> tuple[SyncPrefectClient, FlowRun]:
    context = FlowRunContext.get()
    assert context and context.flow_run and isinstance(context.client, SyncPrefectClient)
    return context.client, context.flow_run


def patiently(call: Callable[[], Result], refusals: tuple[int, ...] = (400, 409, 413, 422)) -> Result:
    """Call Prefect, however long it is away, overloaded or shut off by a proxy: days of training outweigh that."""

    def passing(error: BaseException) -> bool:
        status = getattr(flow_runs.response_of(error), "status_code", None)
        return isinstance(error, flow_runs.UNANSWERED) and status not in refusals and not flow_runs.is_deleted(error)

    def wait(state: RetryCallState) -> float:
        return max(5, flow_runs.retry_after(state.outcome.exception() if state.outcome else None))

    return Retrying(retry=retry_if_exception(passing), wait=wait)(call)


def supervised(body: Callable[Parameters, State[Any]]) -> Callable[Parameters, State[Any]]:
    """Goes under `@flow`."""

    @functools.wraps(body)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> State[Any]:
        client, flow_run = current()
        with _logging_to_prefect(), _beating(flow_run):
            try:
                state = body(*args, **kwargs)
            except Paused:
                if not flow_run.deployment_id:  # it runs inside the flow that was paused
                    raise
                log.info("Paused. Resume goes on from the last checkpoint.")
                raise Pause(state=Suspended()) from None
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
    errors: list[BaseException] = []

    def body() -> State[Any] | None:
        try:
            results.append(work())
        except Paused as error:
            errors.append(error)
            return Cancelled(message="Paused.")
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


def _without_needless_traceback(record: logging.LogRecord) -> bool:
    """Prefect follows a state that has said all with a traceback of its own, and a failed task with an empty one."""
    error = record.exc_info[1] if record.exc_info else None
    record.exc_info = record.exc_info if error else None
    return not isinstance(error, FailedRun | CrashedRun | CancelledRun | TerminationSignal)


@contextmanager
def _logging_to_prefect() -> Iterator[None]:
    for name in ("flow_runs", "task_runs", "engine"):  # for good, since the engine logs after the flow has returned
        logging.getLogger(f"prefect.{name}").addFilter(_without_needless_traceback)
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
    """Give signs of life, and leave when the worker is gone, or the flow run is no longer this process's."""
    done, main = threading.Event(), threading.current_thread() is threading.main_thread()

    def look(client: SyncPrefectClient, beat: bool) -> None:
        state = client.read_flow_run(flow_run.id).state
        if done.is_set() or not state:
            return
        if state.is_final():
            terminate_self()
        elif state.id != flow_run.state_id and not state.is_cancelling() and flow_run.deployment_id and main:
            if state.is_paused() and not state.state_details.pause_reschedule:  # or Resume would start no process
                client.set_flow_run_state(flow_run.id, Suspended(), force=True)
            done.set()  # it was paused, and perhaps resumed already
            os.kill(os.getpid(), signal.SIGUSR1)
        elif beat:
            labels = {flow_runs.PROCESS: flow_runs.this_process(), flow_runs.STATE: str(flow_run.state_id)}
            client.update_flow_run_labels(flow_run.id, {**labels, flow_runs.HEARTBEAT: _now()})

    def keep_looking() -> None:
        with get_client(sync_client=True) as client:
            beaten, pause = float("-inf"), 0.0
            while not done.wait(pause):
                due, pause = time.monotonic() - beaten > HEARTBEAT_SECONDS, LOOK_SECONDS
                try:
                    look(client, due)
                    beaten = time.monotonic() if due else beaten
                except Exception as error:  # a proxy's page may come with any status, also in place of JSON
                    if flow_runs.is_deleted(error) and not done.is_set():
                        terminate_self()
                    pause = max(pause, flow_runs.retry_after(error))

    def leave(*_: object) -> None:
        raise Paused

    if flow_run.deployment_id:
        worker = int(os.environ.get(WORKER_VARIABLE, os.getpid()))
        end_with(os.getppid() if psutil.pid_exists(worker) else worker)  # it may have died as we started
        if main:
            signal.signal(signal.SIGUSR1, leave)
    threading.Thread(target=keep_looking, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
