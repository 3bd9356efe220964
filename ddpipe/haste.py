"""Quicker starts and exits for ddpipe's own processes. A program that imports ddpipe keeps its settings."""

import atexit
import gc
import sys

_LOADED, _USUAL = 500_000, 20_000
"""New objects before the first collection, which is more than torch, or Prefect with MLflow, makes; and between two."""


def collect_less() -> None:
    """The large libraries make lasting objects, which Python would search as they load, and again to exit."""
    if _collect_as_usual not in gc.callbacks:
        gc.set_threshold(_LOADED)
        gc.callbacks.append(_collect_as_usual)
        atexit.register(gc.freeze)


def _collect_as_usual(*_: object) -> None:
    gc.set_threshold(_USUAL)


def spawn_without_main() -> None:
    """Each of Dask's local workers would import the main module again, which in a flow run is all of Prefect."""
    main = vars(sys.modules["__main__"])
    main["__spec__"] = None
    main.pop("__file__", None)


def dask_setup(_worker: object) -> None:
    collect_less()
