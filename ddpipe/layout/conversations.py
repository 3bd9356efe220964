"""Lays out conversations. They are not decomposed, since an answer needs its prompt.

Each goes whole into a row of the shortest bucket that holds it, unless it fits into the room left in a longer row. With
buckets from 256 to 1024, conversations of 700, 300, 200, 150 and 50 tokens become

    1024 = 700 + 300 + padding        256 = 200 + 50 + padding        256 = 150 + padding

Only a conversation that is longer than the longest bucket is cut, at every multiple of that length.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from ddpipe.data.shard import Shard, read_turns
from ddpipe.layout.documents import Candidates
from ddpipe.layout.pack import Packing, chunks_of, pack_whole
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store


@dataclass(frozen=True)
class Turns:
    """The runs of targets in a group of shards. A position has its shard's number in the upper 32 bits."""

    begins: Array
    ends: Array

    @classmethod
    def read(cls, store: Store, shards: Sequence[Shard]) -> Self:
        edges = np.concatenate([read_turns(store, shard) + (number << 32) for number, shard in enumerate(shards)])
        return cls(edges[::2], edges[1::2])

    def of_spans(self, shard: Array, starts: Array, lengths: Array) -> dict[str, Array]:
        """The arrays of an index that hold these spans' loss masks."""
        starts = starts + (shard << 32)
        first = np.searchsorted(self.ends, starts, "right")
        counts = np.searchsorted(self.begins, starts + lengths) - first
        span = np.repeat(np.arange(len(starts)), counts)
        turn = (first - np.cumsum(counts) + counts)[span] + np.arange(len(span))
        begins, ends = ((edges[turn] - starts[span]).clip(0, lengths[span]) for edges in (self.begins, self.ends))
        return {
            "targets": np.bincount(span, ends - begins, len(starts)).astype(np.int32),
            "first_turn": 2 * np.append(0, np.cumsum(counts)),
            "turns": np.stack([begins, ends], 1).ravel().astype(np.int32),
        }


def pack_conversations(conversations: Candidates, turns: Turns, lengths: list[int]) -> Packing:
    """A part of a long conversation that has no target is left out, so that every row has one."""
    document, offset, sizes = chunks_of(conversations.sizes, lengths[-1])
    kept = turns.of_spans(conversations.shard[document], conversations.starts[document] + offset, sizes)["targets"] > 0
    return pack_whole(document[kept], offset[kept], sizes[kept], lengths)
