"""`python -m ddpipe.services.linger COMMAND`: a container's first process, which outlasts a trainer's last save.

Prefect kills a flow 30 seconds after it asked it to stop, and then exits. The ranks go on saving, but not if their
container ends with Prefect.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress

from ddpipe.ranks.launch import GRACE

_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


def main(command: list[str]) -> int:
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1, 0, 0, 0)
    child, status = os.posix_spawnp(command[0], command, os.environ), None
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number) if status is None else None)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(1))
    with suppress(ChildProcessError):
        while True:
            ended, how = os.wait()
            if ended == child:
                status = os.waitstatus_to_exitcode(how)
                signal.alarm(GRACE)
    assert status is not None
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
