"""`python -m ddpipe.services.tether PARENT ARGUMENTS`: a ddpipe command that ends with its parent."""

import os
import runpy
import signal
import sys
import threading
import time

WORKER_VARIABLE = "DDPIPE__WORKER"
"""Tells a flow the process id of the `ddpipe worker` that started it."""

GRACE = 45
"""Seconds from SIGTERM to SIGKILL: enough for a worker to give its flows their own 30."""


def tethered(*arguments: object) -> list[str]:
    """The command line for a child of this process."""
    # -P: a folder named like a library, in the user's working folder, must not be imported.
    return [sys.executable, "-P", "-m", "ddpipe.services.tether", str(os.getpid()), *map(str, arguments)]


def terminate_self() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE)
    os.kill(os.getpid(), signal.SIGKILL)


def end_with(parent: int) -> None:
    """Terminate this process once `parent` is gone, even if that was killed with no time to tell it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        terminate_self()

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    end_with(int(sys.argv.pop(1)))
    runpy.run_module("ddpipe", run_name="__main__")
