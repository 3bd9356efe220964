"""Cheap checksums for any span of a shard.

A span's checksum is the sum of the 32-bit words in the blocks that it touches. Any damage within one word changes it,
and other damage nearly always does. Each shard's running sums are stored beside it, so an index gets a span's checksum
from two lookups, without reading tokens. The loader then adds up what it has read, and compares.
"""

from typing import Any

import numpy as np

from ddpipe.recipe.ids import content_id
from ddpipe.store.arrow import Array, deserialize, list_column, serialize, text_column, view
from ddpipe.store.artifacts import Blobs
from ddpipe.store.files import DamagedError, Store

BLOCK = 256
"""Bytes. Arrow's footer is longer, so the last token's block is whole."""
CHECKSUMS = Blobs("sums", ".arrow", content_addressed=False)
"""Each file is named after its shard, and contains its own hash."""


def save_checksums(store: Store, shard_id: str, data: Any) -> Array:
    """Entry `n` is the sum of the shard's first `n` blocks."""
    words = np.frombuffer(data, "<u4", len(data) // BLOCK * BLOCK // 4).reshape(-1, BLOCK // 4)
    sums = np.insert(words.sum(1, np.uint32).cumsum(dtype=np.uint32), 0, 0)
    columns = {"sums": list_column(sums, np.array([0, len(sums)])), "id": text_column([content_id(sums)])}
    store.write(CHECKSUMS.key_for(shard_id), serialize(columns))
    return sums


def load_checksums(store: Store, shard_id: str) -> Array | None:
    """None if they are missing or damaged."""
    try:
        batch = deserialize(store.read(CHECKSUMS.key_for(shard_id)), store.path(CHECKSUMS.key_for(shard_id)))
        batch.validate(full=True)
        sums = view(batch["sums"].values)
        return sums if content_id(sums) == batch["id"][0].as_py() else None
    except (DamagedError, KeyError, ValueError):
        return None


def blocks(tokens_at: Array | int, width: int, starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Returns each span's first block, counting the token before the span, and the block after its last."""
    return (tokens_at + (starts - 1) * width) // BLOCK, (tokens_at + BLOCK - 1 + (starts + lengths) * width) // BLOCK


def add_up(data: Array, starts: Array) -> Array:
    """Returns the checksums of spans whose blocks lie end to end in `data`. `starts` are their byte offsets."""
    return np.add.reduceat(data.view("<u4"), starts // 4, dtype=np.uint32)
