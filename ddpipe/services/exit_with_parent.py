"""`python -m ddpipe.services.exit_with_parent PID ARGUMENTS`: runs a ddpipe command that exits with its parent."""

import os
import runpy
import signal
import sys
import threading
import time

WORKER_PID_VARIABLE = "DDPIPE__WORKER"
"""The environment variable that gives a flow the process id of the `ddpipe worker` that started it."""

GRACE_SECONDS = 45
"""The time from SIGTERM to SIGKILL. It is long enough for a worker to give its flows 30 seconds."""


def child_command(*arguments: object) -> list[str]:
    """The command line that runs `ddpipe ARGUMENTS` until this process exits."""
    # -P keeps the user's working folder off sys.path, where it could shadow a library.
    return [sys.executable, "-P", "-m", "ddpipe.services.exit_with_parent", str(os.getpid()), *map(str, arguments)]


def terminate_self() -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def exit_with_parent(parent_pid: int) -> None:
    """Terminate this process once its parent is gone, even if the parent was killed without warning."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        terminate_self()

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    exit_with_parent(int(sys.argv.pop(1)))
    runpy.run_module("ddpipe", run_name="__main__")
