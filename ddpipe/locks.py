"""Keeping `gc` and preparations apart. Any number of preparations may run together."""

import fcntl
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.storage import Store

log = logging.getLogger(__name__)

LEASE_SECONDS = 300
_BUSY = "a preparation is running in {}. Run this again when it has ended."


def preparing(site: Site) -> AbstractContextManager[None]:
    """Waits for a running `gc`, and holds off the next."""
    store = Store.of(site)
    return _lease(store, "prepare") if store.remote else _lock(store, fcntl.LOCK_SH)


def collecting(site: Site) -> AbstractContextManager[None]:
    """Refuses while a preparation runs."""
    store = Store.of(site)
    return _lease(store, "gc") if store.remote else _lock(store, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _lock(store: Store, mode: int) -> Iterator[None]:
    Path(store.address).mkdir(parents=True, exist_ok=True)
    with Path(store.path(".lock")).open("a") as file:
        try:
            fcntl.flock(file, mode)
        except BlockingIOError:
            raise UserError(_BUSY.format(store.address)) from None
        yield


class Lease(BaseModel):
    until: float


@contextmanager
def _lease(store: Store, purpose: str) -> Iterator[None]:
    """S3 has no locks. Each side writes a lease and then looks for the other's, so one always sees one."""
    key, ended = f"leases/{purpose}/{uuid.uuid4().hex}.json", threading.Event()

    def renew() -> None:
        while not ended.wait(LEASE_SECONDS / 10):
            with suppress(OSError):  # the next renewal may get through
                store.save(key, Lease(until=time.time() + LEASE_SECONDS))

    def held_for(other: str) -> bool:
        leases = (store.find(key, Lease) for key in store.sizes(f"leases/{other}"))
        return any(lease and lease.until > time.time() for lease in leases)

    store.save(key, Lease(until=time.time() + LEASE_SECONDS))
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        if purpose == "gc" and held_for("prepare"):
            raise UserError(_BUSY.format(store.address))
        while purpose == "prepare" and held_for("gc"):
            log.info("Waiting for `ddpipe gc` to end.")
            time.sleep(5)
        yield
    finally:
        ended.set()
        renewing.join()
        store.delete(key)
