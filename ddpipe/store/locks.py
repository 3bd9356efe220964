"""Locks and leases that keep `gc` and preparations apart. Any number of preparations may run together.

S3 has no locks, so there a holder keeps rewriting a lease. Others watch whether it changes. No time of day is written,
since two machines' clocks may differ by any amount.
"""

import fcntl
import logging
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

RENEWAL = 10.0
"""Seconds between renewals of a lease."""
MISSED_RENEWALS = 30
"""How many renewals a preparation or `gc` may miss before it counts as dead. A wrong guess would lose data."""
_BUSY = "a preparation is running in {}. Run this again when it has ended."


class Lease(BaseModel, extra="allow"):  # an older trainer renews its lease by changing another field
    host: str = ""
    folder: str = ""
    """A hash of the holder's working folder, by which a machine recognizes a lease that it left behind."""
    holder: str = ""
    renewals: int = 0
    leaving: bool = False


class LeaseHolder:
    """A lease that is renewed from `start` to `stop`."""

    def __init__(self, store: Store, key: str, folder: str = "") -> None:
        self.store, self.key = store, key
        self.lease = Lease(host=socket.gethostname(), folder=folder, holder=uuid.uuid4().hex)
        self._stopped = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def start(self) -> None:
        self.store.save(self.key, self.lease)
        self._renewer.start()

    def usurper(self) -> Lease | None:
        """Returns the lease of whoever has taken this one over, as may happen after a long outage."""
        found = self.store.find(self.key, Lease)
        return found if found and found.holder != self.lease.holder else None

    def stop(self) -> None:
        self._stopped.set()
        if self._renewer.ident:
            self._renewer.join()
            with suppress(OSError):  # a lease that is left behind expires
                if not self.usurper():
                    self.store.delete(self.key)

    def _renew(self) -> None:
        while not self._stopped.wait(RENEWAL):
            with suppress(OSError):  # the next renewal may get through
                if not self.usurper():
                    self.lease.renewals += 1
                    self.store.save(self.key, self.lease)


def first_renewed(store: Store, keys: list[str], missed: int) -> Lease | None:
    """Watches these leases, and returns the first one that is renewed. Returns None once all are gone, or have missed
    `missed` renewals."""
    watched = {key: lease for key in keys if (lease := store.find(key, Lease))}
    if watched:
        host = next(iter(watched.values())).host or "another machine"
        log.info("Checking whether ddpipe still runs on %s, for up to %d s.", host, missed * RENEWAL)
    for _ in range(10 * missed if watched else 0):
        time.sleep(RENEWAL / 10)
        for key, before in list(watched.items()):
            if not (now := store.find(key, Lease)):
                del watched[key]
            elif now != before:
                return now
        if not watched:
            break
    return None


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


@contextmanager
def _lease(store: Store, purpose: str) -> Iterator[None]:
    """Each side writes a lease and then looks for the other's, so one always sees one."""
    holder = LeaseHolder(store, f"leases/{purpose}/{uuid.uuid4().hex}.json")
    holder.start()
    try:
        while first_renewed(
            store, others := list(store.sizes("leases/prepare" if purpose == "gc" else "leases/gc")), MISSED_RENEWALS
        ):
            if purpose == "gc":
                raise UserError(_BUSY.format(store.address))
            log.info("Waiting for `ddpipe gc` to end.")
        for dead in others:
            store.delete(dead)
        yield
    finally:
        holder.stop()
