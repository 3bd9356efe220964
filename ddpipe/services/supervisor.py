"""Runs the servers and workers as child processes, restarts them when they die, and stops their process trees."""

import logging
import os
import signal
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from ddpipe.ranks.launch import GRACE as CHECKPOINT_SECONDS
from ddpipe.services.environment import redact
from ddpipe.services.exit_with_parent import GRACE_SECONDS, child_command

log = logging.getLogger(__name__)

MAX_LOG_BYTES = 2**26
MAX_ERRORS = 3


@dataclass
class Child:
    """A ddpipe command that runs as a child process, with its output in a log file."""

    name: str
    arguments: Sequence[object]
    logs: Path
    environment: Mapping[str, str] | None = None
    descriptors: Sequence[int] = ()
    process: subprocess.Popen[bytes] = field(init=False)

    @property
    def log(self) -> Path:
        return self.logs / f"{self.name}.log"

    def last_log_line(self) -> str:
        return redact(self.log.read_text(errors="replace").strip().rpartition("\n")[2])

    def start(self) -> None:
        self.logs.mkdir(exist_ok=True)
        if self.log.exists() and self.log.stat().st_size > MAX_LOG_BYTES:
            self.log.replace(self.log.with_suffix(".old.log"))
        with self.log.open("ab") as output:
            # A new session does not get the terminal's Ctrl-C, so the supervisor decides the order of shutdown.
            self.process = subprocess.Popen(
                child_command(*self.arguments),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.environment,
                pass_fds=self.descriptors,
                start_new_session=True,
            )


class Supervisor:
    def __init__(self, forever: bool) -> None:
        """With `forever`, children are always restarted. Otherwise a child that keeps failing sets `failure` and
        interrupts the main thread."""
        self.forever = forever
        self.failure: str | None = None
        self.servers: list[Child] = []
        self.workers: list[Child] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._restart_dead_children, daemon=True)

    def keep_alive(self) -> None:
        self._thread.start()

    def _restart_dead_children(self) -> None:
        errors: Counter[str] = Counter()
        while not self._stopping.wait(2):
            for child in self.servers + self.workers:
                if (status := child.process.poll()) is not None:
                    errors[child.name] += status > 0  # a child that was killed by a signal has not failed
                    if errors[child.name] >= MAX_ERRORS and not self.forever:
                        self.failure = f"{child.name} keeps failing: {child.last_log_line()}. See {child.log}"
                        os.kill(os.getpid(), signal.SIGINT)
                        return
                    log.warning("%s exited with status %s; restarting it. See %s", child.name, status, child.log)
                    child.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        try:  # stop the workers first, because their flows still report states to the servers
            stop_process_trees([child.process.pid for child in self.workers if child.process.poll() is None])
        finally:
            stop_process_trees([child.process.pid for child in self.servers if child.process.poll() is None], 10)
        for child in self.servers + self.workers:
            child.process.wait()


def stop_process_trees(pids: Iterable[int], grace: float = GRACE_SECONDS) -> None:
    """Send SIGTERM to these processes. After `grace` seconds or a second Ctrl-C, kill them and their descendants.

    While one of the descendants is a training rank, which may be writing a checkpoint, the grace period does not start.
    """
    processes: list[psutil.Process] = []
    try:
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(pid)
                processes += [root, *root.children(recursive=True)]
                root.terminate()
        deadline = time.monotonic() + grace
        ranks, hard_deadline = list(filter(_is_rank, processes)), deadline + CHECKPOINT_SECONDS
        # `psutil.wait_procs` would wait the whole grace period for a zombie, and a container may have no reaper.
        while any(map(is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.05)
            deadline = min(hard_deadline, time.monotonic() + grace) if any(map(is_alive, ranks)) else deadline
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _is_rank(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "ddpipe.ranks" in process.cmdline()
    return False


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
