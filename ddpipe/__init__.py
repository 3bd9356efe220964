"""Dataset decomposition (arXiv 2405.13226), from a text corpus to a trained language model.

    corpus -> token store -> layout -> plan -> batches -> checkpoint -> scores, export

`ddpipe.Pipeline` does what the commands do. `ddpipe.batches` and `ddpipe.Dataset` serve a recipe's batches to any
training loop, and `ddpipe.integrations.transformers.Trainer` feeds them to transformers' Trainer.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ddpipe.errors import UserError

if TYPE_CHECKING:
    from ddpipe.api.dataset import Dataset, batches
    from ddpipe.api.pipeline import Pipeline
    from ddpipe.train.loader import Batch

__all__ = ["Batch", "Dataset", "Pipeline", "UserError", "batches"]

_LAZY = {
    "Batch": "ddpipe.train.loader",
    "Dataset": "ddpipe.api.dataset",
    "Pipeline": "ddpipe.api.pipeline",
    "batches": "ddpipe.api.dataset",
}


def __getattr__(name: str) -> Any:
    # torch takes seconds to import, which the command line and Dask workers must not pay.
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module 'ddpipe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
