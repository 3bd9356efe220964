"""The ranks as processes: starting them, relaying what they say, and ending them. Needs no torch."""

import logging
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.runs import Run
from ddpipe.train.stopping import GRACE, Stopped

log = logging.getLogger(__name__)

RENDEZVOUS = "DDPIPE_RENDEZVOUS"
ERROR, WARNING = "Error: ", "Warning: "
MISTAKE, STOPPED = 2, 128 + signal.SIGTERM
_SIGNALLED = STOPPED, -signal.SIGTERM, -signal.SIGINT


def given_rank() -> tuple[int, int, int] | None:
    """The rank, the number of ranks and the local rank, if this process was started as one."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0))
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:  # set by srun, but not in the batch script itself
        return int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), int(env["SLURM_LOCALID"])
    return None


class Rank:
    """A rank's process. Rank 0's output is logged as it comes; any rank's may explain a failure."""

    def __init__(self, run: Run, rank: int, env: dict[str, str], apart: bool) -> None:
        self.rank, self.said = rank, ""
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "ddpipe.train", run.name],
            env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=apart,
        )
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._failing = False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            for line in output:
                self._lines.put(line)

    def relay(self) -> None:
        """Log in the caller's thread, where a flow's logging knows its run."""
        if self.process.poll() is not None:
            self._reader.join(2)
        while not self._lines.empty():
            line = self._lines.get()
            if line.startswith(ERROR) and not self._failing:
                self._failing, self.said, line = True, "", line.removeprefix(ERROR)
            self.said = self.said + line if self._failing else (self.said + line)[-2000:]
            if self.rank == 0 and not self._failing:
                level = logging.WARNING if line.startswith(WARNING) else logging.INFO
                log.log(level, "%s", line.removeprefix(WARNING).rstrip())

    def failure(self) -> Exception:
        status = self.process.returncode
        if status == MISTAKE:
            return UserError(self.said.strip())
        if status in _SIGNALLED:
            return Stopped("training was stopped by a signal. The same command resumes it.")
        if status == -signal.SIGKILL:
            return RuntimeError(f"rank {self.rank} was killed (SIGKILL), as happens when memory runs out")
        return RuntimeError(f"rank {self.rank} failed with status {status}: {self.said.strip()}")


@contextmanager
def started(run: Run, site: Site, count: int, apart: bool) -> Iterator[list[Rank]]:
    ranks: list[Rank] = []

    def ask_to_stop(*_: object) -> None:
        for rank in ranks:
            rank.process.terminate()

    main_thread = threading.current_thread() is threading.main_thread()
    forwarding = main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    with tempfile.TemporaryDirectory(prefix="ddpipe-", ignore_cleanup_errors=True) as scratch:
        env = _environment(site, count) | {RENDEZVOUS: f"file://{scratch}/ranks"}
        try:
            ranks.extend(Rank(run, rank, env, apart) for rank in range(count))
            if forwarding:
                signal.signal(signal.SIGTERM, ask_to_stop)
            yield ranks
        finally:
            ask_to_stop()
            _wait(ranks, GRACE)
            if forwarding:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _environment(site: Site, count: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = "lo" if sys.platform == "linux" else "lo0"
    defaults = {"OMP_NUM_THREADS": str(max(1, cores // count)), "PYTHONUNBUFFERED": "1"}
    defaults |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    settings = {
        f"DDPIPE_{name.upper()}": "" if value is None else str(value)
        for name, value in site.model_dump(mode="json").items()
    }
    return defaults | dict(os.environ) | settings | {"WORLD_SIZE": str(count)}


def follow(ranks: list[Rank], report: Callable[[], None]) -> None:
    while True:
        statuses = [rank.process.poll() for rank in ranks]
        for rank in ranks:
            rank.relay()
        report()
        if any(statuses) or None not in statuses:
            break
        time.sleep(0.1)
    if failed := [rank for rank, status in zip(ranks, statuses, strict=True) if status]:
        for rank in ranks:
            rank.process.terminate()
        _wait(ranks, 15)
        # A rank whose peer has died exits with status 1, so any other status says more.
        failed += [rank for rank in ranks if rank.process.returncode == MISTAKE]
        raise min(failed, key=lambda rank: rank.process.returncode == 1).failure()


def _wait(ranks: list[Rank], seconds: float) -> None:
    """Wait for the ranks to end, and kill them after `seconds` or another Ctrl-C."""
    deadline = time.monotonic() + seconds
    with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        for rank in ranks:
            rank.process.wait(max(0, deadline - time.monotonic()))
    for rank in ranks:
        rank.process.kill()
        rank.process.wait()
        rank.relay()
        if rank.process.stdin:
            rank.process.stdin.close()
