"""Runs work units as plain Dask futures. Dask is started only when the work repays its start-up time."""

import itertools
import logging
import multiprocessing
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.machinery import ModuleSpec
from typing import Any, Self
from uuid import uuid4

from ddpipe.data.progress import Item, Result
from ddpipe.data.tokenizer import LIBRARY_VERSION, use_one_thread
from ddpipe.errors import UserError
from ddpipe.recipe import Site

log = logging.getLogger(__name__)

TIMEOUT = 40
"""Seconds to wait for a cluster that does not answer or has lost its workers."""
_START_UP = 4  # seconds: less work than this is done sooner in this process
_TRIVIAL = 1
_TASK = 0.1  # seconds: a task costs Dask some milliseconds, so items with less work than this share one
_QUIET_WORKERS: dict[str, Any] = {
    # Dask's own value makes malloc hand back, and fault in again, every batch's memory.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**28,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**25,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.allowed-failures": 2,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


class Cluster:
    def __init__(self, site: Site, always: bool = False, spawn: bool = True) -> None:
        """With `always`, even small jobs go to Dask. Without `spawn`, no process is started."""
        self.site, self.always, self.spawn = site, always, spawn
        self._client: Any = None
        self._stack, self._warned = ExitStack(), set[str]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client = None
        self._stack.close()

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], seconds: float
    ) -> Iterator[tuple[int, Result]]:
        if not items:
            return iter(())
        if self._client or self._wanted(len(items), seconds):
            worth_a_task = int(_TASK * len(items) / (seconds or _TASK))
            return self._on_dask(work, items, max(1, min(worth_a_task, len(items) // 8, 16)))
        return enumerate(map(work, items))

    def _wanted(self, count: int, seconds: float) -> bool:
        if self.always or self.site.dask_address:
            return True
        is_daemon = multiprocessing.current_process().daemon  # such as a DataLoader's worker, which may start none
        if not (self.spawn and count > 1) or is_daemon:
            return False
        return seconds > _TRIVIAL if self.site.workers else seconds > _START_UP and _cores() > 1

    def _connect(self, count: int) -> Any:
        import dask
        from distributed import Client, LocalCluster

        address: Any = self.site.dask_address
        if not address:
            self._stack.enter_context(_main_not_imported())  # until the end, since a worker may be restarted
            self._stack.enter_context(dask.config.set(_QUIET_WORKERS))
            address = LocalCluster(
                n_workers=self._local_workers(count),
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                worker_dashboard_address="127.0.0.1:0",
                memory_limit=0,
                silence_logs=logging.CRITICAL,
                env={"TOKENIZERS_PARALLELISM": "false"},
            )
            self._stack.callback(address.close)
        try:
            client = Client(address, timeout=TIMEOUT / 2)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot reach the Dask scheduler at {address}: {error}") from None
        self._stack.callback(_close, client)
        return client

    def _on_dask(
        self, work: Callable[[Item], Result], items: Sequence[Item], size: int
    ) -> Iterator[tuple[int, Result]]:
        from distributed import KilledWorker, wait

        client = self._client = self._client or self._connect(len(items))
        waiting, running = iter(range(0, len(items), size)), dict[Any, int]()
        threads, last_had_workers, checked, has_worked = (
            0,
            time.monotonic(),
            0.0,
            False,
        )  # it may shrink to none between stages
        while True:
            if time.monotonic() - checked > 2:
                threads, checked = self._threads(), time.monotonic()
                last_had_workers = checked if threads else last_had_workers
                has_worked |= threads > 0
                timeout = TIMEOUT if has_worked or not self.site.dask_address else self.site.dask_wait
                if checked - last_had_workers > timeout:
                    raise self._gone(f"has had no workers for {timeout} seconds" + " (--dask-wait)" * (not has_worked))
                if checked - last_had_workers > 10:
                    self._warn(f"Waiting up to {timeout} seconds for a Dask worker.")
            # A window of futures keeps the scheduler light, however many units there are.
            for first in itertools.islice(waiting, max(0, 4 * threads + 4 - len(running))):
                # As bytes, since Dask would search the items for tasks, which is slow. A lambda is sent as its code, so
                # the scheduler needs no ddpipe.
                call = pickle.dumps(partial(_on_worker, work, items[first : first + size]))
                running[client.submit(lambda call: pickle.loads(call)(), call, pure=False, key=f"ddpipe-{uuid4()}")] = (
                    first
                )
            if not running:
                return
            try:
                done = wait(list(running), timeout=2, return_when="FIRST_COMPLETED").done
                results = {future: future.result(TIMEOUT) for future in done}
            except TimeoutError:
                if failed := [
                    future.exception() for future in running if future.status == "error"
                ]:  # the work raised it
                    raise failed[0] from None
                continue
            except ModuleNotFoundError as error:
                raise UserError(f"the Dask workers lack {error.name}. Install this ddpipe on them.") from None
            except KilledWorker:
                raise UserError(
                    "one work unit killed three Dask workers, most likely for lack of memory. "
                    "Run again with fewer --workers; finished work is kept."
                ) from None
            except CancelledError:
                raise self._gone("went away") from None
            for future, (version, values) in results.items():
                if version != LIBRARY_VERSION:
                    self._warn(f"The Dask workers have tokenizers {version}, and this process {LIBRARY_VERSION}.")
                yield from enumerate(values, running.pop(future))

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning(message)

    def _threads(self) -> int:
        client = self._client
        try:
            if client.status == "running":
                return sum(client.sync(client.scheduler.ncores, callback_timeout=TIMEOUT).values())
        except (OSError, AttributeError):
            pass
        raise self._gone("does not answer")

    def _local_workers(self, count: int) -> int:
        if (self.site.workers or 0) > (most := max(64, 4 * _cores())):
            raise UserError(f"--workers {self.site.workers:,} is more than this machine can run; give up to {most}")
        return self.site.workers or min(count, _cores())

    def _gone(self, how: str) -> UserError:
        where = f" at {self.site.dask_address}" if self.site.dask_address else ""
        return UserError(f"the Dask cluster{where} {how}. Start it and run again; finished work is kept.")


@contextmanager
def _main_not_imported() -> Iterator[None]:
    """Keeps Dask's workers, which need nothing from the user's script, from running it again.

    multiprocessing runs the main module in each process that it starts, unless that module's spec is named `__main__`.
    """
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


def _on_worker(work: Callable[[Item], Result], items: Sequence[Item]) -> tuple[str, list[Result]]:
    use_one_thread()
    return LIBRARY_VERSION, list(map(work, items))


def _cores() -> int:
    from dask.system import CPU_COUNT

    return int(CPU_COUNT)


def _close(client: Any) -> None:
    with suppress(OSError):
        client.close(timeout=5)
