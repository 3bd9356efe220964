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
    """Cuts each sequence in two, and moves its second part to later positions, below `span`. A sequence is a row, or
    a segment of a row that has a document mask.

    A row's cuts and skips are drawn from the step and its own tokens, so they are the same on any number of ranks.
    """
    rows, length = batch.inputs.shape
    row_edges = np.arange(rows + 1) * length
    edges = row_edges if batch.cu_seqlens is None else batch.cu_seqlens.numpy().astype(np.int64)
    sizes = np.diff(edges)
    bounds = np.stack([np.maximum(sizes, 2), span - sizes + 1], 1)  # a single token is cut after its end
    by_row = zip(batch.inputs.sum(1).tolist(), np.split(bounds, np.searchsorted(edges, row_edges[1:-1])), strict=True)
    drawn = np.concatenate(
        [np.random.default_rng([batch.step, total]).integers([1, 0], high) for total, high in by_row]
    )
    cuts, skips = np.repeat(drawn, sizes, 0).T
    places = np.arange(rows * length) - np.repeat(edges[:-1], sizes)
    return replace(batch, position_ids=torch.from_numpy(places + (places >= cuts) * skips).view(rows, length))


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
