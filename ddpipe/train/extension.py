"""Extends a context cheaply and keeps short context intact, by treating steps of different lengths differently.

The longest rows skip positions, as in PoSE (arXiv 2309.10400). Shorter steps distil from the pretrained model, as in
LongReD (arXiv 2502.07365).
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ddpipe.model.config import ModelConfig
from ddpipe.model.context_length import context_length
from ddpipe.model.rope import Rope
from ddpipe.train.loader import Batch


def with_skips(batch: Batch, span: int) -> Batch:
    """Cuts each row in two, and moves its second part to later positions, below `span`.

    A row's cut and skip are drawn from the step and its own tokens, so they are the same on any number of ranks.
    """
    length = batch.inputs.size(1)
    generators = (np.random.default_rng([batch.step, total]) for total in batch.inputs.sum(1).tolist())
    cuts, skips = torch.tensor([each.integers([1, 0], [length, span - length + 1]).tolist() for each in generators]).T
    places = torch.arange(length)
    return replace(batch, position_ids=places + (places >= cuts[:, None]) * skips[:, None])


class Teacher:
    """The model as it was pretrained. Only the weights that train are copied, so with LoRA it costs little memory."""

    def __init__(self, shards: Mapping[str, Tensor], config: ModelConfig) -> None:
        self.rope, self.context_length = Rope(config), context_length(config)
        self._pairs = [(shard, shard.clone()) for shard in shards.values()]

    @contextmanager
    def in_place_of_student(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for shard, other in self._pairs:
            held = shard.clone()
            shard.copy_(other)
            other.copy_(held)
