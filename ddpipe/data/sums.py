"""Checks on any span of a shard, which cost next to nothing to make and to test.

A span's check is the sum of the 32-bit words in the blocks that it touches. Any damage within one word changes it,
and other damage nearly always. Beside each shard lie its running sums, so an index gets its spans' checks by two
lookups each, without reading tokens. The loader then adds up what it has read.
"""

from typing import Any

import numpy as np

from ddpipe.recipe.ids import content_id
from ddpipe.store.arrow import Array, deserialize, list_column, serialize, text_column, view
from ddpipe.store.files import DamagedError, Store

BLOCK = 256
"""Bytes. Arrow's footer is longer, so the last token's block is whole."""


def sums_key(shard_id: str) -> str:
    return f"sums/{shard_id}.arrow"


def save_sums(store: Store, shard_id: str, data: Any) -> Array:
    """Entry `n` is the sum of the shard's first `n` blocks."""
    words = np.frombuffer(data, "<u4", len(data) // BLOCK * BLOCK // 4).reshape(-1, BLOCK // 4)
    sums = np.insert(words.sum(1, np.uint32).cumsum(dtype=np.uint32), 0, 0)
    columns = {"sums": list_column(sums, np.array([0, len(sums)])), "id": text_column([content_id(sums)])}
    store.write(sums_key(shard_id), serialize(columns))
    return sums


def load_sums(store: Store, shard_id: str) -> Array | None:
    """None if they are missing or damaged."""
    try:
        batch = deserialize(store.read(sums_key(shard_id)), store.path(sums_key(shard_id)))
        batch.validate(full=True)
        sums = view(batch["sums"].values)
        return sums if content_id(sums) == batch["id"][0].as_py() else None
    except (DamagedError, KeyError, ValueError):
        return None


def blocks(tokens_at: Array | int, width: int, starts: Array, lengths: Array) -> tuple[Array, Array]:
    """The first block of each span, with the token before it, and the block after its last."""
    return (tokens_at + (starts - 1) * width) // BLOCK, (tokens_at + BLOCK - 1 + (starts + lengths) * width) // BLOCK


def add_up(data: Array, starts: Array) -> Array:
    """The checks of spans whose blocks lie end to end, from these bytes on."""
    return np.add.reduceat(data.view("<u4"), starts // 4, dtype=np.uint32)
