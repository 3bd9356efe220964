"""Ensures that one trainer writes a run at a time, with a file lock on a disk and a lease in a remote store."""

import logging
import socket
import time
from contextlib import nullcontext, suppress

from filelock import FileLock, Timeout

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.recipe.ids import make_id
from ddpipe.runs.run import Run
from ddpipe.store.files import Store
from ddpipe.store.locks import Lease, LeaseHolder, first_renewed

log = logging.getLogger(__name__)

MISSED_RENEWALS = 6
"""How many renewals a trainer may miss before it counts as dead. One that was only cut off notices at its next
checkpoint."""


class RunLease:
    def __init__(self, run: Run, site: Site) -> None:
        self.name, self.store, self.folder = run.name, Store.of(site), run.folder(site)
        self._lock = FileLock(self.folder / "trainer.lock", thread_local=False)
        self._leaving = self.folder / "trainer.leaving"
        self._holder = LeaseHolder(self.store, f"{run.key}/lease.json", make_id(socket.gethostname(), str(self.folder)))

    def __enter__(self) -> None:
        try:
            self.take()
        except BaseException:
            self.release()
            raise

    def __exit__(self, *_: object) -> None:
        self.release()

    def is_held(self) -> bool:
        """Does not wait, so another machine's lease counts even if that machine has crashed."""
        lease = self.store.find(self._holder.key, Lease) if self.store.remote else None
        if lease and lease.folder != self._holder.lease.folder:
            return True
        try:
            with self._lock.acquire(timeout=0) if self.folder.is_dir() else nullcontext():
                return False
        except Timeout:
            return True

    def has_living_holder(self) -> bool:
        """As `is_held`, but it waits to see whether another machine's lease is still renewed."""
        lease = self.store.find(self._holder.key, Lease) if self.store.remote else None
        if lease and lease.folder != self._holder.lease.folder:
            return bool(first_renewed(self.store, [self._holder.key], MISSED_RENEWALS))
        return self.is_held()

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
            key = self._holder.key
            other = self.store.find(key, Lease)
            # This folder's own lease is dead, or the lock would not have been free.
            while other and other.folder != self._holder.lease.folder:
                if (other := first_renewed(self.store, [key], MISSED_RENEWALS)) and not other.leaving:
                    raise self._taken(f"on {other.host}")
            self._holder.start()
            time.sleep(1)  # of two that start together, the later write wins
            self.check()

    def announce_leaving(self) -> None:
        """Makes a trainer that starts now wait for this one to stop, instead of giving up."""
        self._holder.lease.leaving = True
        if self._lock.is_locked:
            with suppress(OSError):
                self._leaving.touch()

    def check(self) -> None:
        if self.store.remote and (usurper := self._holder.usurper()):
            raise self._taken(f"on {usurper.host}")

    def release(self) -> None:
        self._holder.stop()
        if self._lock.is_locked:
            self._leaving.unlink(missing_ok=True)
            self._lock.release()

    def _taken(self, where: str) -> UserError:
        return UserError(f"another trainer is already running {self.name} ({where}). Wait for it to end, or stop it.")
