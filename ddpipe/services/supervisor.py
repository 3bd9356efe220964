"""Child processes that are started again when they die, and leave nothing behind when stopped."""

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

from ddpipe.ranks.launch import GRACE as SAVING
from ddpipe.services.environment import redact
from ddpipe.services.tether import GRACE, tethered

log = logging.getLogger(__name__)

MAX_LOG_BYTES = 2**26
MAX_ERRORS = 3


@dataclass
class Child:
    name: str
    arguments: Sequence[object]
    logs: Path
    environment: Mapping[str, str] | None = None
    descriptors: Sequence[int] = ()
    process: subprocess.Popen[bytes] = field(init=False)

    @property
    def log(self) -> Path:
        return self.logs / f"{self.name}.log"

    def last_words(self) -> str:
        return redact(self.log.read_text(errors="replace").strip().rpartition("\n")[2])

    def start(self) -> None:
        self.logs.mkdir(exist_ok=True)
        if self.log.exists() and self.log.stat().st_size > MAX_LOG_BYTES:
            self.log.replace(self.log.with_suffix(".old.log"))
        with self.log.open("ab") as output:
            # In a session of its own it misses the terminal's Ctrl-C, so things stop in order.
            self.process = subprocess.Popen(
                tethered(*self.arguments),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=self.environment,
                pass_fds=self.descriptors,
                start_new_session=True,
            )


class Supervisor:
    def __init__(self, forever: bool) -> None:
        """Unless `forever`, a child that keeps failing interrupts the main thread, and is the `failure`."""
        self.forever = forever
        self.failure: str | None = None
        self.servers: list[Child] = []
        self.workers: list[Child] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._revive, daemon=True)

    def keep_alive(self) -> None:
        self._thread.start()

    def _revive(self) -> None:
        errors: Counter[str] = Counter()
        while not self._stopping.wait(2):
            for child in self.servers + self.workers:
                if (status := child.process.poll()) is not None:
                    errors[child.name] += status > 0  # being killed is not its own fault
                    if errors[child.name] >= MAX_ERRORS and not self.forever:
                        self.failure = f"{child.name} keeps failing: {child.last_words()}. See {child.log}"
                        os.kill(os.getpid(), signal.SIGINT)
                        return
                    log.warning("%s ended with status %s; starting it again. See %s", child.name, status, child.log)
                    child.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        try:  # workers first: their flows still have states to report
            stop_trees([child.process.pid for child in self.workers if child.process.poll() is None])
        finally:
            stop_trees([child.process.pid for child in self.servers if child.process.poll() is None], 10)
        for child in self.servers + self.workers:
            child.process.wait()


def stop_trees(pids: Iterable[int], grace: float = GRACE) -> None:
    """Ask processes to end. Kill them and their descendants after `grace` seconds, or a second Ctrl-C. While
    a trainer among them is saving, those seconds do not start."""
    family: list[psutil.Process] = []
    try:
        for pid in pids:
            with suppress(psutil.NoSuchProcess):
                root = psutil.Process(pid)
                family += [root, *root.children(recursive=True)]
                root.terminate()
        deadline = time.monotonic() + grace
        ranks, last = list(filter(_is_rank, family)), deadline + SAVING
        # `psutil.wait_procs` would sit out the grace on a zombie, which in a container nobody may reap.
        while any(map(alive, family)) and time.monotonic() < deadline:
            time.sleep(0.05)
            deadline = min(last, time.monotonic() + grace) if any(map(alive, ranks)) else deadline
    finally:
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _is_rank(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "ddpipe.ranks" in process.cmdline()
    return False


def alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
