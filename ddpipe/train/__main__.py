"""`python -m ddpipe.train RUN_NAME` is one rank. Its site comes from the DDPIPE_* variables."""

import logging
import os
import signal
import sys
import traceback
from contextlib import suppress

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.runs import Run
from ddpipe.storage import Store
from ddpipe.train.processes import ERROR, MISTAKE, RENDEZVOUS, STOPPED, WARNING, given_rank
from ddpipe.train.stopping import Stopped, follow_launcher


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return (WARNING if record.levelno >= logging.WARNING else "") + record.getMessage()


def _train(arguments: list[str]) -> None:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        raise UserError("usage: python -m ddpipe.train RUN_NAME, with DDPIPE_WORKSPACE set")
    site = Site.load()
    store = Store.of(site)
    if not store.exists(f"runs/{arguments[0]}/run.json"):
        raise UserError(f"there is no run {arguments[0]} in {store.address}; `ddpipe train RECIPE` starts one")

    from ddpipe.train.loop import train
    from ddpipe.train.world import join

    with join() as world:
        train(Run.load(store, arguments[0]), site, world)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if RENDEZVOUS in os.environ:
        follow_launcher()
    handler, logger = logging.StreamHandler(), logging.getLogger("ddpipe")
    handler.setFormatter(_Lines())
    logger.addHandler(handler)
    logger.setLevel(logging.WARNING if (given_rank() or [0])[0] else logging.INFO)
    try:
        _train(sys.argv[1:])
        return
    except Stopped as error:
        status, message = STOPPED, str(error)
    except UserError as error:
        status, message = MISTAKE, f"{ERROR}{error}"
    except Exception as error:
        status, message = 1, f"{ERROR}{type(error).__name__}: {error}\n{traceback.format_exc()}"
    with suppress(OSError):  # the launcher may be gone
        print(message, file=sys.stderr, flush=True)
    os._exit(status)  # a tidy exit would wait for ranks that are inside a collective


if __name__ == "__main__":
    main()
