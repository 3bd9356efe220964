"""The entry point of a rank that `launch` started. Its argument is the file descriptor of their connection."""

import logging
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection

from ddpipe.errors import UserError
from ddpipe.ranks.launch import GRACE, STOPPED, USER_ERROR, Finished, RankError, Report, Stopped
from ddpipe.runs.divergence import Diverged


class Launcher:
    """The rank's connection to the process that started it. It also serves as the queue of a `QueueHandler`."""

    def __init__(self, descriptor: int) -> None:
        os.set_inheritable(descriptor, False)  # or a compiler's workers would hold the connection open
        self.connection, self.lock = Connection(descriptor), threading.RLock()
        self.job = self.connection.recv()
        threading.Thread(target=self._exit_with_parent, daemon=True).start()

    def put_nowait(self, message: object) -> None:
        with self.lock, suppress(OSError):  # the launcher may be gone, and there is still a checkpoint to save
            self.connection.send(message)

    def _exit_with_parent(self) -> None:
        """Stops this rank when the connection closes, which it does however the launcher dies."""
        with suppress(EOFError, OSError):
            self.connection.recv()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(GRACE)
        os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    launcher, logger = Launcher(int(sys.argv[1])), logging.getLogger("ddpipe")
    logger.addHandler(QueueHandler(launcher))  # type: ignore[arg-type]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    failure: Exception
    try:
        result = launcher.job.run_here(lambda *arguments: launcher.put_nowait(Report(arguments)))
        launcher.put_nowait(Finished(result, time.monotonic()))
        return
    except Stopped as error:
        status, failure = STOPPED, Stopped(str(error))
    except Diverged as error:
        status, failure = USER_ERROR, error
    except UserError as error:
        status, failure = USER_ERROR, UserError(str(error))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}\n{traceback.format_exc().strip()}"
        status, failure = 1, RankError(f"rank {os.environ['RANK']} failed with {cause}")
    launcher.put_nowait(Finished(failure, time.monotonic()))
    os._exit(status)  # a normal exit would wait for ranks that are inside a collective


if __name__ == "__main__":
    main()
