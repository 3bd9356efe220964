"""One command at a time owns a workspace's services, and lists them in `services/services.json`.

Others share them, and the owner does not stop them until those are done.
"""

import fcntl
import logging
import time
from contextlib import ExitStack, suppress
from typing import IO, Literal

import psutil
from pydantic import BaseModel

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.services.environment import folder
from ddpipe.storage import Store

log = logging.getLogger(__name__)

LISTING = "services.json"

Purpose = Literal["manage", "run", "up"]
"""`manage` needs only Prefect. `run` needs everything, for its own flow runs. `up` serves everyone."""


class Listing(BaseModel):
    ports: dict[str, int] = {}
    """Used again at the next start, so that links between the two UIs stay good."""
    owner: int | None = None
    """The process whose services are ready."""
    urls: dict[str, str] = {}
    queue: str | None = None


def _try_lock(file: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def own_or_share(stack: ExitStack, site: Site, users: IO[str], purpose: Purpose) -> Listing | None:
    """Become the owner of the workspace's services, or return those of the owner."""
    owner = stack.enter_context((folder(site) / "owner.lock").open("a"))
    waiting = False
    while not _try_lock(owner):
        fcntl.flock(users, fcntl.LOCK_SH)
        listing = Store(str(folder(site))).find(LISTING, Listing)
        if listing and listing.owner and psutil.pid_exists(listing.owner):
            if purpose != "up":
                return listing
            if not listing.queue:
                raise UserError(
                    f"{site.workspace} is already up (process {listing.owner}): Prefect at "
                    f"{listing.urls['prefect'].removesuffix('/api')}, MLflow at {listing.urls['mlflow']}"
                )
        fcntl.flock(users, fcntl.LOCK_UN)
        if not waiting:
            log.info("Waiting for another ddpipe command that holds this workspace's servers.")
            waiting = True
        time.sleep(0.5)
    return None


def outlast_others(users: IO[str], shared: Listing | None) -> None:
    if not shared and not _try_lock(users):
        log.info("Keeping the servers up until the other commands that use them are done.")
        fcntl.flock(users, fcntl.LOCK_EX)
