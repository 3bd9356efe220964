"""What every flow needs around its work: heartbeats, log forwarding, Prefect tasks, and the right final state."""

import functools
import inspect
import logging
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any, ParamSpec, TypeVar

import psutil
from prefect import get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.exceptions import CancelledRun, CrashedRun, FailedRun, Pause, TerminationSignal
from prefect.states import Cancelled, Crashed, Failed, Suspended
from prefect.types import KeyValueLabels
from tenacity import RetryCallState, Retrying, retry_if_exception

from ddpipe.errors import UserError, printable
from ddpipe.flows.parameters import effective_parameters, parse_arguments, store_effective_parameters
from ddpipe.services import flow_runs
from ddpipe.services.environment import redact
from ddpipe.services.exit_with_parent import WORKER_PID_VARIABLE, exit_with_parent, terminate_self

log = logging.getLogger(__name__)

LOGGER = "prefect.flow_runs.ddpipe"
"""The logger name under which Prefect stores ddpipe's log lines."""
HEARTBEAT_SECONDS = 10
STATE_POLL_SECONDS = 4

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class EndFlowRun(Exception):
    """Raise this to end the flow run in the given state."""

    def __init__(self, state: State[Any]) -> None:
        super().__init__(state.message)
        self.state = state


class PauseRequested(BaseException):
    """Raised in the main thread when a user pauses the flow run. As it propagates, the trainer saves and stops."""


def run_name(from_parameters: Callable[[Mapping[str, Any]], str]) -> Callable[[], str]:
    """For `flow_run_name`: names scheduled runs and in-process subflows after their parameters.

    Any other run keeps its name, because Prefect does not record whether a user typed it.
    """

    def name() -> str:
        client, flow_run = current_flow_run()
        if flow_run.auto_scheduled or not flow_run.deployment_id:
            with suppress(UserError):  # the flow reports it
                return from_parameters(retry_prefect(lambda: effective_parameters(client, flow_run)))
        return flow_run.name

    return name


def current_flow_run() -> tuple[SyncPrefectClient, FlowRun]:
    """The Prefect client and the flow run of the calling flow."""
    context = FlowRunContext.get()
    assert context and context.flow_run and isinstance(context.client, SyncPrefectClient)
    return context.client, context.flow_run


def retry_prefect(call: Callable[[], Result], fatal_statuses: tuple[int, ...] = (400, 409, 413, 422)) -> Result:
    """Retry a Prefect call for as long as the server is down, overloaded or cut off by a proxy.

    There is no time limit, because giving up could cost days of training.
    """

    def is_transient(error: BaseException) -> bool:
        status = getattr(flow_runs.response_of(error), "status_code", None)
        fatal = status in fatal_statuses or flow_runs.is_deleted(error)
        return isinstance(error, flow_runs.REQUEST_ERRORS) and not fatal

    def wait(state: RetryCallState) -> float:
        return max(5, flow_runs.retry_after(state.outcome.exception() if state.outcome else None))

    return Retrying(retry=retry_if_exception(is_transient), wait=wait)(call)


def supervised(body: Callable[Parameters, State[Any]]) -> Callable[Parameters, State[Any]]:
    """Give a flow checked arguments, heartbeats and log forwarding, and turn its exceptions into states.

    Apply it below `@flow(validate_parameters=False)`.
    """

    @functools.wraps(body)
    def run(*args: Parameters.args, **kwargs: Parameters.kwargs) -> State[Any]:
        client, flow_run = current_flow_run()
        with _logging_to_prefect(), _heartbeat(flow_run):
            try:
                state = _call(body, inspect.signature(body).bind_partial(*args, **kwargs).arguments)
            except (PauseRequested, Pause):  # Prefect raises its own when a task starts or ends
                if not flow_run.deployment_id:  # an in-process subflow leaves the pause to its parent
                    raise
                log.info("Paused. Resume continues from the last checkpoint.")
                raise Pause(state=Suspended()) from None
            except Exception as error:
                state = _state_for(error)
                if isinstance(error, UserError):
                    log.error("%s", error)
                elif not isinstance(error, EndFlowRun):
                    log.error("%s", traceback.format_exc())
            # Wait for the server here, because Prefect's engine gives up on reporting the state within a minute.
            retry_prefect(client.hello)
        return state

    return run


def _call(body: Callable[..., State[Any]], given: dict[str, Any]) -> State[Any]:
    client, flow_run = current_flow_run()
    if flow_run.auto_scheduled:
        given = retry_prefect(lambda: store_effective_parameters(client, flow_run))
    return body(**parse_arguments(body, given))


def run_as_task(name: str, work: Callable[[], Result]) -> Result:
    """Run `work` as a Prefect task. Its result or exception bypasses Prefect, which would copy and log it."""
    results: list[Result] = []
    errors: list[BaseException] = []

    def body() -> State[Any] | None:
        try:
            results.append(work())
        except (PauseRequested, TerminationSignal) as error:
            errors.append(error)
            return Cancelled(message="Paused." if isinstance(error, PauseRequested) else "Stopped.")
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
    if isinstance(error, EndFlowRun):
        return error.state
    if isinstance(error, UserError):
        return Failed(message=redact(str(error)))
    return Crashed(message=printable(redact(f"{type(error).__name__}: {error}")))


class _PrefectLogHandler(logging.Handler):
    """Sends records to the flow run's log. It keeps the logger, because other threads have no Prefect run context."""

    def __init__(self) -> None:
        super().__init__()
        self.target = logging.LoggerAdapter(logging.getLogger(LOGGER), getattr(get_run_logger(), "extra", {}))

    def emit(self, record: logging.LogRecord) -> None:
        self.target.log(record.levelno, "%s", printable(redact(record.getMessage())))


def _drop_redundant_traceback(record: logging.LogRecord) -> bool:
    """A log filter. Prefect adds a traceback to a state that already gives the cause, and an empty one to a task."""
    error = record.exc_info[1] if record.exc_info else None
    record.exc_info = record.exc_info if error else None
    return not isinstance(error, FailedRun | CrashedRun | CancelledRun | TerminationSignal)


def _stopping_is_no_error(record: logging.LogRecord) -> bool:
    """A log filter. Prefect logs a cancelled task as an error, and a cancelled flow as finished in state Running."""
    if str(record.msg).startswith("Finished in state Cancelled"):
        record.levelno, record.levelname = logging.INFO, "INFO"
    return record.msg != "Finished in state Running()"


@contextmanager
def _logging_to_prefect() -> Iterator[None]:
    # The filters are never removed, because Prefect's engine still logs after the flow has returned.
    for name in ("flow_runs", "task_runs", "engine"):
        logging.getLogger(f"prefect.{name}").addFilter(_drop_redundant_traceback)
        logging.getLogger(f"prefect.{name}").addFilter(_stopping_is_no_error)
    logger = logging.getLogger("ddpipe")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_PrefectLogHandler()], False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


@contextmanager
def _heartbeat(flow_run: FlowRun) -> Iterator[None]:
    """Send heartbeats from a thread. Stop the flow if its worker dies, or its run is paused, ended or deleted."""
    done, in_main_thread = threading.Event(), threading.current_thread() is threading.main_thread()

    def poll(client: SyncPrefectClient, send_heartbeat: bool) -> None:
        current = client.read_flow_run(flow_run.id)
        if done.is_set() or not (state := current.state):
            return
        if state.is_final():
            terminate_self()
        elif state.id != flow_run.state_id and not state.is_cancelling() and flow_run.deployment_id and in_main_thread:
            flow_runs.keep_resumable(client, current)  # the run was paused, and may already be resumed
            done.set()
            os.kill(os.getpid(), signal.SIGUSR1)
        elif send_heartbeat:
            labels: KeyValueLabels = {
                flow_runs.PROCESS_LABEL: flow_runs.process_identity(),
                flow_runs.STATE_LABEL: str(flow_run.state_id),
                flow_runs.HEARTBEAT_LABEL: datetime.now(UTC).isoformat(timespec="seconds"),
            }
            client.update_flow_run_labels(flow_run.id, labels)

    def keep_polling() -> None:
        with get_client(sync_client=True) as client:
            last_heartbeat, delay = float("-inf"), 0.0
            while not done.wait(delay):
                due, delay = time.monotonic() - last_heartbeat > HEARTBEAT_SECONDS, STATE_POLL_SECONDS
                try:
                    poll(client, due)
                    last_heartbeat = time.monotonic() if due else last_heartbeat
                except Exception as error:  # a proxy may answer with any status, or with HTML in place of JSON
                    if flow_runs.is_deleted(error) and not done.is_set():
                        terminate_self()
                    delay = max(delay, flow_runs.retry_after(error))

    def raise_pause(*_: object) -> None:
        raise PauseRequested

    if flow_run.deployment_id:
        worker = int(os.environ.get(WORKER_PID_VARIABLE, os.getpid()))
        # If the worker died while this process started, waiting on its id ends this process at once.
        exit_with_parent(os.getppid() if psutil.pid_exists(worker) else worker)
        if in_main_thread:
            signal.signal(signal.SIGUSR1, raise_pause)
    threading.Thread(target=keep_polling, daemon=True).start()
    try:
        yield
    finally:
        done.set()
