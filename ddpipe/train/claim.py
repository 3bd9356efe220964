"""One trainer writes a run at a time: a file lock on a disk, and a lease in a remote store."""

import logging
import socket
import threading
import time
import uuid
from contextlib import suppress

from filelock import FileLock, Timeout
from pydantic import BaseModel

from ddpipe.errors import UserError
from ddpipe.ids import make_id
from ddpipe.recipe import Site
from ddpipe.runs import Run
from ddpipe.storage import Store

log = logging.getLogger(__name__)

RENEWAL = 10.0
"""Seconds between renewals of a lease. One that misses six is dead; no clocks are compared."""


class Lease(BaseModel):
    host: str
    folder: str
    """The id of the holder's run folder, which tells a machine its own dead lease."""
    holder: str
    renewals: int = 0
    leaving: bool = False


class Claim:
    def __init__(self, run: Run, site: Site) -> None:
        self.name, self.store, self.folder = run.name, Store.of(site), run.folder(site)
        self._lock = FileLock(self.folder / "trainer.lock", thread_local=False)
        self._leaving = self.folder / "trainer.leaving"
        self._key, host = f"{run.key}/lease.json", socket.gethostname()
        self._lease = Lease(host=host, folder=make_id(host, str(self.folder)), holder=uuid.uuid4().hex)
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)

    def take(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        while not self._lock.is_locked:
            try:
                self._lock.acquire(timeout=3)
            except Timeout:
                if not self._leaving.exists():
                    raise self._taken(f"see {self.folder}") from None
                log.info("Waiting for the trainer before this one to save and stop.")
        self._leaving.unlink(missing_ok=True)
        if self.store.remote:
            self._outwait(self.store.find(self._key, Lease))
            self.store.save(self._key, self._lease)
            time.sleep(1)  # of two that start together, the later write wins
            self.check()
            self._renewer.start()

    def announce_leaving(self) -> None:
        """Have a trainer that starts now wait for this one, instead of giving up."""
        self._lease.leaving = True
        if self._lock.is_locked:
            with suppress(OSError):
                self._leaving.touch()

    def check(self) -> None:
        """Raise if another machine has taken the run over, as it may after a long outage."""
        if self.store.remote:
            lease = self.store.find(self._key, Lease)
            if lease and lease.holder != self._lease.holder:
                raise self._taken(f"on {lease.host}")

    def release(self) -> None:
        self._released.set()
        if self._renewer.ident:
            self._renewer.join()
            with suppress(OSError, UserError):
                self.check()
                self.store.delete(self._key)
        if self._lock.is_locked:
            self._leaving.unlink(missing_ok=True)
            self._lock.release()

    def _outwait(self, other: Lease | None) -> None:
        if not other or other.folder == self._lease.folder:
            return
        log.info("Checking whether the trainer on %s still runs, for up to %d s.", other.host, 6 * RENEWAL)
        for _ in range(60):
            time.sleep(RENEWAL / 10)
            if not (now := self.store.find(self._key, Lease)):
                return
            if now != other and now.leaving:
                return self._outwait(now)
            if now != other:
                raise self._taken(f"on {now.host}")

    def _renew(self) -> None:
        while not self._released.wait(RENEWAL):
            with suppress(OSError, UserError):  # the next checkpoint finds out
                self.check()
                self._lease.renewals += 1
                self.store.save(self._key, self._lease)

    def _taken(self, where: str) -> UserError:
        return UserError(f"another trainer is already running {self.name} ({where}). Wait for it to end, or stop it.")
