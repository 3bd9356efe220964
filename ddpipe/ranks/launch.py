"""Starts ranks on this machine, relays their messages, and stops them. Does not import torch.

This replaces torchrun on one machine, for three reasons. torchrun's workers silently outlive it, whereas these save and
stop when their launcher dies. torchrun kills all workers 30 seconds after one is signalled, which is too soon to save a
large model. And it listens on every network interface, whereas these ranks rendezvous through a file.
"""

import logging
import math
import os
import pkgutil
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, NamedTuple

from ddpipe.errors import UserError

log = logging.getLogger(__name__)

RENDEZVOUS = "DDPIPE_RENDEZVOUS"
USER_ERROR, STOPPED = 2, 128 + signal.SIGTERM
"""The exit statuses of a rank after a `UserError`, and after a signal to stop."""
GRACE = 600
"""The seconds that a rank has to save a checkpoint once its launcher is gone."""
_SIGNALLED = STOPPED, -signal.SIGTERM, -signal.SIGINT


class RankError(RuntimeError):
    """A rank crashed or was killed."""


class Stopped(RuntimeError):
    """A signal ended the training. The same command resumes it."""


class Job(NamedTuple):
    """Work for a group of ranks. Every rank calls `function(*arguments, world, report)`."""

    function: str
    """As `module:name`, so that the caller need not import torch."""
    arguments: tuple[Any, ...]
    label: tuple[str, ...] = ()
    """Words added to the ranks' command lines, to identify them in `ps`."""
    alone: bool = False
    """Whether it needs only a separate process. It is then called as `function(*arguments)`."""

    def run_here(self, report: Callable[..., None]) -> Any:
        """Runs the job in this process: as the rank that it was started as, or else as the only rank.

        Only rank 0 reports progress and logs anything below an error.
        """
        function = pkgutil.resolve_name(self.function)
        if self.alone:
            return function(*self.arguments)

        from ddpipe.ranks.world import init_world

        with init_world(*given_rank() or (0, 1, 0), os.environ.get(RENDEZVOUS)) as world:
            if world.rank:
                logging.getLogger("ddpipe").setLevel(logging.ERROR)
            return function(*self.arguments, world, (lambda *_: None) if world.rank else report)


class Report(NamedTuple):
    """A rank's call of `report`, on its way to the launcher."""

    arguments: tuple[Any, ...]


class Finished(NamedTuple):
    """A rank's last message."""

    outcome: Any
    """The job's result, or an exception."""
    at: float
    """The time, by the machine's monotonic clock."""


def given_rank() -> tuple[int, int, int] | None:
    """The rank, world size and local rank, if torchrun, Slurm or `on_ranks` started this process as a rank."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # set by srun, but not in the batch script itself
        return int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"])
    return None


def _has_driver() -> bool:
    return bool(shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists())


def gpu_memory() -> list[int]:
    """The memory in bytes of each GPU that torch can use.

    A separate process asks, so that this one holds no CUDA context. A machine with no driver has nothing to ask about.
    """
    if not _has_driver():
        return []
    sizes: list[int] = on_ranks(Job("ddpipe.ranks.device:gpu_memory", (), alone=True), 1, lambda *_: None)
    return sizes


def count_ranks(wanted: int | None, gpus: int) -> int:
    """The number of ranks to start: `wanted`, or by default one for each GPU."""
    if wanted and 0 < gpus < wanted:
        raise UserError(f"--nproc {wanted} needs {wanted} GPUs, and this machine shows {gpus}")
    if wanted and not gpus and wanted > (most := max(64, os.cpu_count() or 1)):
        raise UserError(f"--nproc {wanted:,} is more ranks than this machine's CPU can run; give up to {most}")
    return wanted or gpus or 1


def ranks_per_row(length: int, max_local_length: int, ranks: int) -> int:
    """The context-parallel size for rows of `length`: the smallest power of two that leaves each rank at most
    `max_local_length` tokens of a row, as far as it divides both the row and the ranks."""
    return math.gcd(1 << (-(-length // max_local_length) - 1).bit_length(), length, ranks)


def on_ranks(job: Job, count: int, report: Callable[..., None], apart: bool = False) -> Any:
    """Runs a job on `count` new processes, and returns rank 0's result.

    Raises `UserError` when a retry cannot help, `Stopped` after a signal, and otherwise `RankError` with the cause.

    The ranks stay in the caller's POSIX process group, unless `apart` gives each a new session. That lets them finish a
    long save when the whole group is killed, as Prefect does 30 seconds after cancelling.
    """
    with _started(job, count, report, apart) as ranks:
        while True:
            statuses = [rank.process.poll() for rank in ranks]
            for rank in ranks:
                rank.relay()
            if any(statuses) or None not in statuses:
                break
            time.sleep(0.1)
        if failed := [rank for rank, status in zip(ranks, statuses, strict=True) if status]:
            _end(ranks, 15)
            # A rank whose peer has died exits with status 1. So blame a rank with another status, or else the first.
            failed += [rank for rank in ranks if rank.process.returncode in (1, USER_ERROR)]
            raise min(failed, key=lambda rank: (rank.process.returncode == 1, rank.ended_at)).failure()
    return ranks[0].outcome


class _Rank:
    """A rank's process. Threads receive all that it sends, so that a busy caller never blocks it."""

    def __init__(self, job: Job, rank: int, env: dict[str, str], report: Callable[..., None], apart: bool) -> None:
        self.rank, self.report, self.printed = rank, report, ""
        self.outcome: Any = None
        self.ended_at = 0.0  # a rank that dies without a last message counts as the first to fail
        self.connection, child_end = Pipe()
        with child_end:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ddpipe.ranks", str(child_end.fileno()), *job.label],
                env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                pass_fds=[child_end.fileno()],
                start_new_session=apart,
            )
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._readers = [
            threading.Thread(target=self._receive, args=[job], daemon=True),
            threading.Thread(target=self._read_output, daemon=True),
        ]
        for reader in self._readers:
            reader.start()

    def _receive(self, job: Job) -> None:
        with self.connection, suppress(EOFError, OSError):
            self.connection.send(job)
            while True:
                self._inbox.put(self.connection.recv())

    def _read_output(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            for line in output:
                self._inbox.put(line)

    def relay(self) -> None:
        """Passes on the rank's messages. It runs in the caller's thread, where Prefect's logging knows the flow run."""
        for reader in self._readers if self.process.poll() is not None else ():
            reader.join(2)
        while not self._inbox.empty():
            match self._inbox.get():
                case logging.LogRecord() as record:
                    logging.getLogger(record.name).log(record.levelno, "%s", record.getMessage())
                case Report(arguments):
                    self.report(*arguments)
                case Finished(outcome, at):
                    self.outcome, self.ended_at = outcome, at
                case str(line):  # a library's own output, which may be all that explains a crash
                    self.printed = (self.printed + line)[-2000:]
                    if self.rank == 0:
                        log.info("%s", line.rstrip())

    def failure(self) -> Exception:
        status = self.process.returncode
        if isinstance(self.outcome, Exception):
            return self.outcome
        if status in _SIGNALLED:
            return Stopped("the work was stopped by a signal. The same command resumes it.")
        if status == -signal.SIGKILL:
            return RankError(f"rank {self.rank} was killed (SIGKILL), as happens when memory runs out")
        return RankError(f"rank {self.rank} failed with status {status}: {self.printed.strip()}")


@contextmanager
def _started(job: Job, count: int, report: Callable[..., None], apart: bool) -> Iterator[list[_Rank]]:
    ranks: list[_Rank] = []

    def pass_on(*_: object) -> None:
        for rank in ranks:
            rank.process.terminate()

    main_thread = threading.current_thread() is threading.main_thread()
    forwarding = main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with tempfile.TemporaryDirectory(prefix="ddpipe-", ignore_cleanup_errors=True) as scratch:
        env = _environment(count) | {RENDEZVOUS: f"file://{scratch}/ranks"}
        try:
            ranks.extend(_Rank(job, rank, env, report, apart) for rank in range(count))
            if forwarding:
                signal.signal(signal.SIGTERM, pass_on)
            yield ranks
        finally:
            _end(ranks, GRACE)
            if forwarding:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _environment(count: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = "lo" if sys.platform == "linux" else "lo0"
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // count)), "PYTHONUNBUFFERED": "1"}
    defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    if not _has_driver():  # or malloc hands each large tensor back to the system, and faults its pages in again
        defaults |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
    return defaults | dict(os.environ) | {"WORLD_SIZE": str(count)}


def _end(ranks: list[_Rank], seconds: float) -> None:
    """Asks the ranks to stop, and kills them after `seconds` or another Ctrl-C."""
    deadline = time.monotonic() + seconds
    for rank in ranks:
        rank.process.terminate()
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        for rank in ranks:
            rank.process.wait(max(0, deadline - time.monotonic()))
    for rank in ranks:
        rank.process.kill()
        rank.process.wait()
        rank.relay()


@contextmanager
def stop_requests(on_request: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Turns SIGTERM, SIGINT and SIGHUP into a flag, and yields a function that reads it.

    Before this context is entered there is nothing to save, so those signals simply end the process.
    """
    requests = []

    def handle(number: int, _: object) -> None:
        requests.append(number)
        on_request()

    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # respect nohup
    earlier = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT, *hang_up)}
    try:
        yield lambda: bool(requests)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
