"""Starting ranks on this machine, hearing from them, and how they are stopped. Needs no torch.

torch's own launcher lacks three things. Its workers outlive it without a word, where these save and stop when
their caller dies. It kills them all 30 seconds after one is signalled, which is too soon to save a large model.
And it listens on every interface, where these meet through a file.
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
MISTAKE, STOPPED = 2, 128 + signal.SIGTERM
_SIGNALLED = STOPPED, -signal.SIGTERM, -signal.SIGINT


class RankError(RuntimeError):
    """A rank crashed or was killed."""


class Job(NamedTuple):
    """Every rank calls `function(*arguments, world, tell)`."""

    function: str
    """As `module:name`, so that the caller need not import torch."""
    arguments: tuple[Any, ...]
    label: tuple[str, ...] = ()
    """Words for the ranks' command lines, to know them by in `ps`."""
    alone: bool = False
    """It needs only a process of its own, and takes just its arguments."""

    def run_here(self, tell: Callable[..., None]) -> Any:
        """As the rank that this process was started as, or else alone. Only rank 0 tells and informs."""
        function = pkgutil.resolve_name(self.function)
        if self.alone:
            return function(*self.arguments)

        from ddpipe.ranks.world import join

        with join() as world:
            if world.rank:
                logging.getLogger("ddpipe").setLevel(logging.ERROR)
            return function(*self.arguments, world, (lambda *_: None) if world.rank else tell)


class Told(NamedTuple):
    """What a rank sends, beside log records and how it ended."""

    arguments: tuple[Any, ...]


class Ended(NamedTuple):
    outcome: Any
    """The job's result, or an exception."""
    at: float
    """By the machine's monotonic clock."""


def given_rank() -> tuple[int, int, int] | None:
    """The rank, the number of ranks and the local rank, if this process was started as one."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # set by srun, but not in the batch script itself
        return int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"])
    return None


def _has_driver() -> bool:
    return bool(shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists() or Path("/dev/kfd").exists())


def gpu_memory() -> list[int]:
    """The bytes of each GPU that torch can use. It is asked in another process, which keeps no hold on them,
    and only where there is a driver, since that takes seconds."""
    if not _has_driver():
        return []
    sizes: list[int] = on_ranks(Job("ddpipe.ranks.device:gpu_memory", (), alone=True), 1, lambda *_: None)
    return sizes


def count_ranks(wanted: int | None, gpus: int) -> int:
    """By default one for each GPU."""
    if wanted and 0 < gpus < wanted:
        raise UserError(f"--nproc {wanted} needs {wanted} GPUs, and this machine shows {gpus}")
    return wanted or gpus or 1


def ranks_per_row(length: int, piece: int, ranks: int) -> int:
    """The fewest ranks that leave each at most `piece` tokens of a row, as far as they can share it equally."""
    return math.gcd(1 << (-(-length // piece) - 1).bit_length(), length, ranks)


def on_ranks(job: Job, count: int, tell: Callable[..., None], apart: bool = False) -> Any:
    """Rank 0's result. Raises UserError when a retry cannot help, `Stopped` after a signal, and otherwise
    `RankError` with the rank's own cause.

    The ranks stay in the caller's process group unless they are started `apart`, which lets them finish a long
    save when the whole group is killed, as Prefect does 30 seconds after cancelling.
    """
    with _started(job, count, tell, apart) as ranks:
        while True:
            statuses = [rank.process.poll() for rank in ranks]
            for rank in ranks:
                rank.relay()
            if any(statuses) or None not in statuses:
                break
            time.sleep(0.1)
        if failed := [rank for rank, status in zip(ranks, statuses, strict=True) if status]:
            _end(ranks, 15)
            # A rank whose peer has died exits with status 1, so any other status says more, and else the first to fail.
            failed += [rank for rank in ranks if rank.process.returncode in (1, MISTAKE)]
            raise min(failed, key=lambda rank: (rank.process.returncode == 1, rank.ended_at)).failure()
    return ranks[0].outcome


class _Rank:
    """A rank's process. Threads take in all that it sends, so that a busy caller never holds it up."""

    def __init__(self, job: Job, rank: int, env: dict[str, str], tell: Callable[..., None], apart: bool) -> None:
        self.rank, self.tell, self.printed = rank, tell, ""
        self.outcome: Any = None
        self.ended_at = 0.0  # if it cannot even tell, no peer is to blame
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "ddpipe.ranks", str(theirs.fileno()), *job.label],
                env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                pass_fds=[theirs.fileno()],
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
        """In the caller's thread, where a flow's logging knows its run."""
        for reader in self._readers if self.process.poll() is not None else ():
            reader.join(2)
        while not self._inbox.empty():
            match self._inbox.get():
                case logging.LogRecord() as record:
                    logging.getLogger(record.name).log(record.levelno, "%s", record.getMessage())
                case Told(arguments):
                    self.tell(*arguments)
                case Ended(outcome, at):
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
def _started(job: Job, count: int, tell: Callable[..., None], apart: bool) -> Iterator[list[_Rank]]:
    ranks: list[_Rank] = []

    def pass_on(*_: object) -> None:
        for rank in ranks:
            rank.process.terminate()

    main_thread = threading.current_thread() is threading.main_thread()
    forwarding = main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with tempfile.TemporaryDirectory(prefix="ddpipe-", ignore_cleanup_errors=True) as scratch:
        env = _environment(count) | {RENDEZVOUS: f"file://{scratch}/ranks"}
        try:
            ranks.extend(_Rank(job, rank, env, tell, apart) for rank in range(count))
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
    """Ask the ranks to stop, and kill them after `seconds` or another Ctrl-C."""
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


GRACE = 600
"""Seconds that a rank has to save once its launcher is gone."""


class Stopped(RuntimeError):
    """A signal ended the training. The same command resumes it."""


@contextmanager
def stop_requests(on_request: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """Within this, signals to stop only ask. Before it there is nothing to save, so they just kill."""
    requests = []

    def handle(number: int, _: object) -> None:
        requests.append(number)
        on_request()

    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # nohup still holds
    earlier = {number: signal.signal(number, handle) for number in (signal.SIGTERM, signal.SIGINT, *hang_up)}
    try:
        yield lambda: bool(requests)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
