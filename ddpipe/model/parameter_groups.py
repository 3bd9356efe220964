"""How each group of a new model's parameters is initialized, and how fast it learns. Does not import torch.

An embedding's row changes only when its token occurs, so it needs large values and large steps. The output head and the
projections start at or near zero, so that the model starts as a uniform guess. The multiples were tuned at widths of 64
and 128, and their powers of the width lead to about nanochat's learning rates at its width of 768.
"""

from typing import Literal, NamedTuple, get_args

Role = Literal["matrix", "mlp_input", "projection", "embedding", "head", "norm", "qk_norm"]
"""A `projection` adds to the residual stream. A table that is both the embedding and the head counts as a matrix,
and a bias as a norm."""


class Group(NamedTuple):
    lr: float = 1.0
    """As a multiple of `train.lr`."""
    weight_decay: float = 1.0
    """As a multiple of `train.weight_decay`."""
    deviation: float | None = None
    """The standard deviation of its initial values, if that is not the paper's."""


Groups = dict[Role, Group]
UNIFORM: Groups = {role: Group(weight_decay="norm" not in role) for role in get_args(Role)}
BESIDE_LORA = 0.1
"""Embeddings and norms that train beside LoRA adapters have this multiple of their rate: that of full training."""


def scaled(width: int) -> Groups:
    return {
        "matrix": Group(),
        "mlp_input": Group(deviation=0.4 / width**0.5),
        "projection": Group(deviation=0),
        "embedding": Group(width / 8, 0, deviation=0.8),
        "head": Group(width**0.5 / 10, 0, deviation=0.001),
        "norm": Group(0.2, 0),
        # These gains set how sharp attention is. Unless they can grow, a long context only dilutes it.
        "qk_norm": Group(32 / width**0.5, 0),
    }
