"""The two Prefect work pools: "cpu" prepares data, and "gpu" trains and evaluates."""

import os
import time
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import WorkPoolCreate
from prefect.exceptions import ObjectAlreadyExists, ObjectNotFound

from ddpipe.errors import UserError

TEMPORARY = "temporary"
"""The name prefix of a worker, and of its work queue, that serves only the command that started it."""

Kind = Literal["cpu", "gpu"]
_DESCRIPTIONS: dict[Kind, str] = {
    "cpu": "Prepares corpora, on Dask.",
    "gpu": "Trains and evaluates, one run per worker.",
}


def pool_name(kind: Kind) -> str:
    """The site's name for the pool. `configure` must have run in this process or in a parent."""
    return os.environ.get(f"DDPIPE_{kind.upper()}_POOL") or kind


def generic_deployment(flow: str, pool: str) -> str:
    """The name of the deployment that runs a flow on any recipe or run.

    A renamed pool gets a deployment of its own, so that teams on one server do not share one.
    """
    name = "any-run" if flow in ("train", "evaluate") else "any-recipe"
    return f"{flow}/{name}" if pool in _DESCRIPTIONS else f"{flow}/{name} on {pool}"


def create_pools() -> None:
    """Create the missing pools. An existing pool is left unchanged, whatever its type."""
    with get_client(sync_client=True) as client:
        for kind, description in _DESCRIPTIONS.items():
            with suppress(ObjectAlreadyExists):
                client.create_work_pool(WorkPoolCreate(name=pool_name(kind), type="process", description=description))


def create_queue(pool: str, queue: str) -> None:
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_queue(queue, description="For flow runs started from one terminal.", work_pool_name=pool)


def has_worker(kind: Kind) -> bool:
    """Whether a permanent worker is online for the pool. A pool of any type but `process` counts as having one."""
    pool = pool_name(kind)
    with get_client(sync_client=True) as client:
        try:
            if client.read_work_pool(pool).type != "process":
                return True
        except ObjectNotFound:
            return False
        return any(
            not worker.name.startswith(TEMPORARY)
            and worker.last_heartbeat_time
            and (datetime.now(UTC) - worker.last_heartbeat_time).total_seconds()
            < 2 * (worker.heartbeat_interval_seconds or 30)
            for worker in client.read_workers_for_work_pool(pool)
        )


def wait_for_workers(seconds: float = 120) -> None:
    deadline = time.monotonic() + seconds
    while not all(map(has_worker, _DESCRIPTIONS)):
        if time.monotonic() > deadline:
            raise UserError("the workers did not start; their logs are under services/logs in the workspace")
        time.sleep(0.5)
