"""`python -m ddpipe.train RUN_NAME` is one rank, for a launcher such as torchrun. Its site comes from DDPIPE_*."""

import logging
import os
import signal
import sys
import traceback

from ddpipe.errors import UserError
from ddpipe.progress import silent
from ddpipe.ranks.launch import MISTAKE, STOPPED
from ddpipe.ranks.stopping import Stopped
from ddpipe.recipe import Site
from ddpipe.runs import Run
from ddpipe.storage import Store
from ddpipe.train.launch import training


def _train(arguments: list[str]) -> None:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        raise UserError("usage: python -m ddpipe.train RUN_NAME, with DDPIPE_WORKSPACE set")
    site = Site.load()
    store = Store.of(site)
    if not store.exists(f"runs/{arguments[0]}/run.json"):
        raise UserError(f"there is no run {arguments[0]} in {store.address}; `ddpipe train RECIPE` starts one")
    training(Run.load(store, arguments[0]), site).run_here(silent)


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
        status, message = MISTAKE, f"Error: {error}"
    except Exception:
        status, message = 1, traceback.format_exc()
    logger.error("%s", message)
    os._exit(status)  # a tidy exit would wait for ranks that are inside a collective


if __name__ == "__main__":
    main()
