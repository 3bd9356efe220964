"""Running work units as plain Dask futures. Dask starts only when there is work worth its start."""

import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from typing import Any, Self

from ddpipe.data.progress import Item, Result
from ddpipe.errors import UserError
from ddpipe.recipe import Site

PATIENCE = 40
"""Seconds to wait for a cluster that does not answer or has no workers."""
_START_UP = 4  # seconds: less work than this is done sooner in this process
_TRIVIAL = 1
_QUIET_WORKERS: dict[str, Any] = {
    # Dask's own value makes malloc hand back, and fault in again, every batch's memory.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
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
        self._stack = ExitStack()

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
            return self._on_dask(work, items)
        return enumerate(map(work, items))

    def _wanted(self, count: int, seconds: float) -> bool:
        if self.always or self.site.dask_address:
            return True
        return self.spawn and count > 1 and seconds > (_TRIVIAL if self.site.workers else _START_UP)

    def _connect(self, count: int) -> Any:
        import dask
        from dask.system import CPU_COUNT
        from distributed import Client, LocalCluster

        address: Any = self.site.dask_address
        if not address:
            self._stack.enter_context(dask.config.set(_QUIET_WORKERS))
            address = LocalCluster(
                n_workers=self.site.workers or min(count, CPU_COUNT),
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
            client = Client(address, timeout=PATIENCE / 2)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot reach the Dask scheduler at {address}: {error}") from None
        self._stack.callback(_close, client)
        return client

    def _on_dask(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[tuple[int, Result]]:
        from distributed import KilledWorker, wait

        client = self._client = self._client or self._connect(len(items))
        waiting, running = enumerate(items), dict[Any, int]()
        threads, staffed, checked = 0, time.monotonic(), 0.0
        while True:
            if time.monotonic() - checked > 2:
                threads, checked = self._threads(), time.monotonic()
                staffed = checked if threads else staffed
                if checked - staffed > PATIENCE:
                    raise self._gone(f"has had no workers for {PATIENCE} seconds")
            # A window of futures keeps the scheduler light, however many units there are.
            for number, item in itertools.islice(waiting, max(0, 4 * threads + 4 - len(running))):
                running[client.submit(_on_worker, work, _Opaque(item), pure=False)] = number
            if not running:
                return
            try:
                done = wait(list(running), timeout=2, return_when="FIRST_COMPLETED").done
                results = {future: future.result(PATIENCE) for future in done}
            except TimeoutError:
                continue
            except KilledWorker:
                raise UserError(
                    "one work unit killed three Dask workers, most likely for lack of memory. "
                    "Run again with fewer --workers; finished work is kept."
                ) from None
            except CancelledError:
                raise self._gone("went away") from None
            yield from ((running.pop(future), result) for future, result in results.items())

    def _threads(self) -> int:
        client = self._client
        try:
            if client.status == "running":
                return sum(client.sync(client.scheduler.ncores, callback_timeout=PATIENCE).values())
        except (OSError, AttributeError):
            pass
        raise self._gone("does not answer")

    def _gone(self, how: str) -> UserError:
        where = f" at {self.site.dask_address}" if self.site.dask_address else ""
        return UserError(f"the Dask cluster{where} {how}. Start it and run again; finished work is kept.")


class _Opaque:
    """Keeps Dask from searching an argument for tasks and futures, which is slow and rebuilds it."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _on_worker(work: Callable[[Any], Result], item: _Opaque) -> Result:
    from ddpipe.data.tokenizer import use_one_thread

    use_one_thread()
    return work(item.value)


def _close(client: Any) -> None:
    with suppress(OSError):
        client.close(timeout=5)
