"""`python -m ddpipe.train RUN_NAME` runs one rank, for a launcher such as torchrun. Settings come from DDPIPE_*."""

import logging
import os
import signal
import sys
import traceback

from ddpipe.data.progress import silent
from ddpipe.errors import UserError, printable
from ddpipe.ranks.launch import STOPPED, USER_ERROR, Stopped
from ddpipe.recipe import Site
from ddpipe.runs.migration import migrate
from ddpipe.runs.run import Run
from ddpipe.store.files import Store
from ddpipe.train.launch import training_job


def _train(arguments: list[str]) -> None:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        raise UserError("usage: python -m ddpipe.train RUN_NAME, with DDPIPE_WORKSPACE set")
    migrate(site := Site.load())
    run = Run.named(Store.of(site), arguments[0], "`ddpipe train RECIPE` starts one.")
    training_job(run, site).run_here(silent)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logger = logging.getLogger("ddpipe")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        _train(sys.argv[1:])
        return
    except Stopped as error:
        status, message = STOPPED, str(error)
    except UserError as error:
        status, message = USER_ERROR, f"Error: {printable(str(error))}"
    except Exception:
        status, message = 1, traceback.format_exc()
    logger.error("%s", message)
    os._exit(status)  # a normal exit would wait for ranks that are inside a collective


if __name__ == "__main__":
    main()
