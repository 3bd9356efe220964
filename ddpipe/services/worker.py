"""Runs Prefect's process worker in a polling loop that survives server outages and stops its flows gracefully.

`prefect worker start` exits after a few failed polls, and its running flows die with it.
"""

import asyncio
import functools
import logging
import math
import os
import shlex
import signal
import socket
import sys
import time
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

import psutil
from prefect.client.orchestration import PrefectClient
from prefect.client.orchestration.routes import ServerRoutes
from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.responses import DeploymentResponse, WorkerFlowRunResponse
from prefect.settings import get_current_settings
from prefect.workers.process import ProcessJobConfiguration, ProcessWorker

from ddpipe.services.environment import redact
from ddpipe.services.exit_with_parent import WORKER_PID_VARIABLE
from ddpipe.services.flow_runs import TAG
from ddpipe.services.pools import TEMPORARY, Kind, create_pools, create_queue, pool_name
from ddpipe.services.supervisor import stop_process_trees
from ddpipe.services.watchdog import Watchdog

log = logging.getLogger(__name__)

CONCURRENCY = {"cpu": 16, "gpu": 1}
"""Concurrent flow runs per worker. A `prepare` flow holds its slot while it waits for its `train` flow."""

POLL_SECONDS = 2
HEARTBEAT_SECONDS = 15
FLOW_GRACE_SECONDS = 30
EVENT_REPLAY_WINDOW = timedelta(minutes=1)
"""Prefect replays events up to this age when it starts a flow, so a Cancel would also stop an immediate Retry."""


class JobConfiguration(ProcessJobConfiguration):
    """Starts ddpipe's installed flows directly. By default Prefect starts an extra process that fetches their code."""

    def prepare_for_flow_run(
        self, flow_run: FlowRun, deployment: DeploymentResponse | None = None, *args: Any, **kwargs: Any
    ) -> None:
        installed = (
            deployment and (deployment.entrypoint or "").startswith("ddpipe.flows.") and not deployment.pull_steps
        )
        if installed and self.command is None:
            self.command = shlex.join([sys.executable, "-P", "-m", "ddpipe.services.engine"])
        super().prepare_for_flow_run(flow_run, deployment, *args, **kwargs)


class FilteringClient(PrefectClient):
    """Shows a worker only the scheduled flow runs that it may start now."""

    async def get_scheduled_flow_runs_for_work_pool(self, *args: Any, **kwargs: Any) -> list[WorkerFlowRunResponse]:
        scheduled = await super().get_scheduled_flow_runs_for_work_pool(*args, **kwargs)
        # On a shared server, another team may use a pool of the same name.
        tagged = [entry for entry in scheduled if TAG in entry.flow_run.tags]
        return [entry for entry in tagged if not await self._just_cancelled(entry.flow_run)]

    async def _just_cancelled(self, run: FlowRun) -> bool:
        states = await self.read_flow_run_states(run.id) if run.infrastructure_pid else []
        return any(
            state.is_cancelling() and datetime.now(UTC) - state.timestamp <= EVENT_REPLAY_WINDOW for state in states
        )


class Worker(ProcessWorker):
    """Prefect's process worker, with ddpipe's job command and a `FilteringClient`."""

    job_configuration = JobConfiguration

    @classmethod
    def __dispatch_key__(cls) -> str:
        return "ddpipe"  # Prefect registers each worker class under a key, and "process" is taken

    @functools.cached_property
    def client(self) -> PrefectClient:
        api = get_current_settings().api
        auth_string, key = (secret.get_secret_value() if secret else None for secret in (api.auth_string, api.key))
        return FilteringClient(str(api.url), auth_string=auth_string, api_key=key)


async def work(kind: Kind, queue: str | None = None) -> None:
    """Run a pool's flow runs until SIGTERM or Ctrl-C."""
    stopping, pool = asyncio.Event(), pool_name(kind)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    await asyncio.to_thread(create_pools)
    if queue:
        await asyncio.to_thread(create_queue, pool, queue)
    os.environ[WORKER_PID_VARIABLE] = str(os.getpid())
    name = f"{TEMPORARY if queue else 'ddpipe'}-{pool}-{socket.gethostname()}-{os.getpid()}"
    worker = Worker(
        pool,
        [queue] if queue else None,
        name,
        prefetch_seconds=0,
        limit=CONCURRENCY[kind],
        heartbeat_interval_seconds=HEARTBEAT_SECONDS,
    )
    watchdog = Watchdog() if kind == "cpu" else None
    async with worker.client, worker:
        polling = asyncio.create_task(_poll(worker, watchdog))
        await stopping.wait()
        polling.cancel()
        flows = [child.pid for child in psutil.Process().children()]
        await asyncio.to_thread(stop_process_trees, flows, FLOW_GRACE_SECONDS)
        if watchdog:
            await asyncio.to_thread(watchdog.stop)
        with suppress(Exception):  # deregister, or the worker would look online until it misses a heartbeat
            route: ServerRoutes = "/work_pools/{work_pool_name}/workers/{name}"
            params = {"work_pool_name": pool, "name": name}
            await asyncio.wait_for(worker.client.request("DELETE", route, path_params=params), 3)


async def any_due(client: PrefectClient, pool: str) -> bool:
    """Whether a run of this pool is due. This only reads, while a poll writes to the pool's queues and deployments."""
    due = {"state": {"type": {"any_": ["SCHEDULED"]}}, "next_scheduled_start_time": {"before_": datetime.now(UTC)}}
    runs, pools = FlowRunFilter.model_validate(due), WorkPoolFilter.model_validate({"name": {"any_": [pool]}})
    return bool(await client.read_flow_runs(flow_run_filter=runs, work_pool_filter=pools, limit=1))


async def _poll(worker: ProcessWorker, watchdog: Watchdog | None) -> None:
    if watchdog:  # before the first poll, or every run missed during downtime would start
        await asyncio.to_thread(watchdog.start)
    synced = -math.inf
    while True:
        try:
            if heartbeat_due := time.monotonic() - synced > HEARTBEAT_SECONDS:
                await worker.sync_with_backend()
                synced = time.monotonic()
            # Poll at each heartbeat anyway, because Prefect shows a queue that is never polled as not ready.
            if heartbeat_due or await any_due(worker.client, worker.work_pool.name):
                await worker.get_and_submit_flow_runs()
        except Exception as error:
            log.warning("Cannot poll Prefect: %s", redact(repr(error)))
        await asyncio.sleep(POLL_SECONDS)
