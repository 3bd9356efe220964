"""The two work pools: "cpu" prepares, "gpu" trains."""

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
"""Starts the name of a worker that serves only the command that started it."""

Kind = Literal["cpu", "gpu"]
_DESCRIPTIONS: dict[Kind, str] = {
    "cpu": "Prepares corpora, on Dask.",
    "gpu": "Trains and evaluates, one run to a worker.",
}


def pool_name(kind: Kind) -> str:
    """The site's, once `configure` has run here or in a parent."""
    return os.environ.get(f"DDPIPE_{kind.upper()}_POOL") or kind


def standing(flow: str, pool: str) -> str:
    """A flow's deployment for any recipe or run. Each pool has its own, so teams on one server share none."""
    name = "any-run" if flow in ("train", "evaluate") else "any-recipe"
    return f"{flow}/{name}" if pool in _DESCRIPTIONS else f"{flow}/{name} on {pool}"


def create_pools() -> None:
    """Pools that exist, of whatever type, are left as they are."""
    with get_client(sync_client=True) as client:
        for kind, description in _DESCRIPTIONS.items():
            with suppress(ObjectAlreadyExists):
                client.create_work_pool(WorkPoolCreate(name=pool_name(kind), type="process", description=description))


def create_queue(pool: str, queue: str) -> None:
    with get_client(sync_client=True) as client, suppress(ObjectAlreadyExists):
        client.create_work_queue(queue, description="For the runs of one terminal.", work_pool_name=pool)


def is_served(kind: Kind) -> bool:
    """Whether a pool's runs are somebody else's to start."""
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
    while not all(map(is_served, _DESCRIPTIONS)):
        if time.monotonic() > deadline:
            raise UserError("the workers did not start; their logs are under services/logs in the workspace")
        time.sleep(0.5)
