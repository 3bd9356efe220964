"""Quicker starts and exits for ddpipe's own processes. A program that imports ddpipe keeps its settings."""

import atexit
import gc
import sys


def collect_less() -> None:
    """The large libraries make a million lasting objects, which Python would search as they load, and again to exit."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def spawn_without_main() -> None:
    """Each of Dask's local workers would import the main module again, which in a flow run is all of Prefect."""
    main = vars(sys.modules["__main__"])
    main["__spec__"] = None
    main.pop("__file__", None)


def dask_setup(_worker: object) -> None:
    collect_less()
