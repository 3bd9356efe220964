"""What the data benchmarks share."""

import os
import platform
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    cpu: float
    wall: float
    megabytes: float
    """The peak of the largest process that was waited for. A fork server's children are not."""
    output: str


def measure(*command: object, env: dict[str, str] | None = None, cwd: Path | None = None) -> Usage:
    """Run a command. CPU time is that of all its processes, start-up included."""
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {})  # or each process may compile its libraries again
    started, seen = time.perf_counter(), dict[int, float]()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = psutil.Popen(list(map(str, command)), stdout=output, stderr=errors, env=env, cwd=cwd)
        while not (ended := os.wait4(child.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                seen |= {
                    process.pid: sum(process.cpu_times()[:2]) for process in [child, *child.children(recursive=True)]
                }
            time.sleep(0.05)
        wall, (_, status, usage) = time.perf_counter() - started, ended
        output.seek(0), errors.seek(0)
        if status:
            sys.exit(errors.read())
        # The kernel's sum misses processes that nobody waited for, and sampling misses their last moments.
        return Usage(
            max(usage.ru_utime + usage.ru_stime, sum(seen.values())), wall, usage.ru_maxrss * 1024 / 1e6, output.read()
        )


def describe_machine() -> str:
    names = [
        line.split(":")[1].strip() for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line
    ]
    return f"{os.cpu_count()} cores of {names[0] if names else platform.machine()}, load {os.getloadavg()[0]:.1f}"
