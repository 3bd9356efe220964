"""Less work for the cycle collector, in ddpipe's own processes. A program that imports ddpipe keeps its settings."""

import atexit
import gc


def collect_less() -> None:
    """The large libraries make a million lasting objects, which Python would search as they load, and again to exit."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def dask_setup(_worker: object) -> None:
    collect_less()
