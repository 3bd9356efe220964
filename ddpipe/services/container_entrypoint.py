"""`python -m ddpipe.services.container_entrypoint COMMAND`: keeps a container alive until its trainer has saved.

Prefect kills a flow 30 seconds after asking it to stop, and then exits. The ranks may still be writing a checkpoint,
and would die with the container. So this process runs COMMAND, and then waits for the processes that it left behind.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress

from ddpipe.ranks.launch import GRACE as CHECKPOINT_SECONDS

_PR_SET_CHILD_SUBREAPER = 36  # makes orphaned descendants children of this process, so that it can wait for them


def main(command: list[str]) -> int:
    """Run the command, forward SIGTERM to it, and return its exit status once its descendants have exited too."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    child, status = os.posix_spawnp(command[0], command, os.environ), None
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number) if status is None else None)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(1))
    with suppress(ChildProcessError):  # no child is left
        while True:
            pid, wait_status = os.wait()
            if pid == child:
                status = os.waitstatus_to_exitcode(wait_status)
                signal.alarm(CHECKPOINT_SECONDS)
    assert status is not None
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
