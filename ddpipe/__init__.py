"""Dataset decomposition (arXiv 2405.13226), from a text corpus to a trained language model.

    corpus -> token store -> layout -> plan -> batches -> checkpoint -> scores, export

`ddpipe.batches` and `ddpipe.Dataset` serve a recipe's batches to any trainer.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddpipe.errors import UserError

if TYPE_CHECKING:
    from ddpipe.api.dataset import Dataset, batches
    from ddpipe.train.loader import Batch

__all__ = ["Batch", "Dataset", "UserError", "batches"]

_LAZY = {"Batch": "ddpipe.train.loader", "Dataset": "ddpipe.api.dataset", "batches": "ddpipe.api.dataset"}


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, which the command line and Dask workers must not pay.
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'ddpipe' has no attribute {name!r}")
