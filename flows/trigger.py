"""Having the "gpu" pool train a run, from inside another flow."""

import logging
import time
from contextlib import suppress
from typing import Any, cast

import httpx
from prefect.client.schemas.objects import FlowRun
from prefect.deployments import run_deployment
from prefect.states import Cancelled, Crashed

from ddpipe.errors import UserError
from ddpipe.flows.harness import Ended, current, patiently
from ddpipe.flows.site import SiteFlags
from ddpipe.runs import Run
from ddpipe.services import flow_runs
from ddpipe.services.pools import TEMPORARY

log = logging.getLogger(__name__)

TRAINING = "train/any-run"


def train_on_gpu(run: Run, site: SiteFlags, mlflow_parent: str | None = None, export: bool = True) -> None:
    """Trigger the training deployment as a child of this flow run, and wait. A crash is retried.

    Afterwards the store has the run's `Outcome`. Otherwise this raises, and the flow ends as the child did.
    """
    parameters = {
        "run": run.name,
        "site": site.model_dump(mode="json", exclude_none=True),
        "mlflow_parent": mlflow_parent,
        "export": export,
    }
    retries = run.recipe.operations.retries
    for attempt in range(retries + 1):
        state = _wait(_start(run, parameters, attempt)).state
        assert state
        if state.is_completed():
            return
        if state.is_cancelled():
            raise Ended(Cancelled(message=f"The training of {run.name} was cancelled."))
        if state.is_failed():
            raise UserError(state.message)
        if attempt < retries:
            log.warning(
                "Training crashed; retry %d of %d, from its checkpoint. %s", attempt + 1, retries, state.message
            )
    assert state
    raise Ended(Crashed(message=f"Training crashed, with no retry left of {retries}. {state.message}"))


def _start(run: Run, parameters: dict[str, Any], attempt: int) -> FlowRun:
    _, parent = current()
    queue = parent.work_queue_name or ""
    started = patiently(
        lambda: run_deployment(
            TRAINING,
            parameters=parameters,
            flow_run_name=run.name,
            timeout=0,
            # A request that is sent twice, because its answer was lost, must not train twice.
            idempotency_key=f"{parent.id}/{parent.run_count}/{run.name}/{attempt}",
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
                log.info('Waiting for a free worker of the "gpu" pool.')
                told = True
            time.sleep(min(1 + waited / 300, 10))
            child = patiently(lambda: client.read_flow_run(child.id))  # noqa: B023
    except BaseException:
        with suppress(httpx.HTTPError):
            flow_runs.cancel(client, client.read_flow_run(child.id), "Its parent was stopped.")
        raise
    return child
