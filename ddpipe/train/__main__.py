"""`python -m ddpipe.train RUN_NAME` is one rank, for a launcher such as torchrun. Its site comes from DDPIPE_*."""

import logging
import os
import signal
import sys
import traceback

from ddpipe.data.progress import silent
from ddpipe.errors import UserError, printable
from ddpipe.haste import collect_less
from ddpipe.ranks.launch import MISTAKE, STOPPED, Stopped
from ddpipe.recipe import Site
from ddpipe.runs.run import Run
from ddpipe.store.files import Store
from ddpipe.train.launch import training


def _train(arguments: list[str]) -> None:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        raise UserError("usage: python -m ddpipe.train RUN_NAME, with DDPIPE_WORKSPACE set")
    site = Site.load()
    training(Run.named(Store.of(site), arguments[0], "`ddpipe train RECIPE` starts one."), site).run_here(silent)


def main() -> None:
    collect_less()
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
        status, message = MISTAKE, f"Error: {printable(str(error))}"
    except Exception:
        status, message = 1, traceback.format_exc()
    logger.error("%s", message)
    os._exit(status)  # a tidy exit would wait for ranks that are inside a collective


if __name__ == "__main__":
    main()
