"""The documents that an index is built from: those of a group of shards, less what is excluded.

Where spans are excluded, each remaining fragment counts as a document. So whatever a branch's seed, mixture or
lengths, it cannot meet a token that its ancestors used, and neighbouring pieces that are unused join up again.

    a document   [------ 1024 ------][------ 1024 ------][-- 512 --][ 256 ]..
    used                                                 xxxxxxxxxxx
    left         [--------------- 2048 -----------------]           [ 256 ]..
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddpipe.data.exclusions import ShardExclusion
from ddpipe.data.shard import Shard, read_documents
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store


class Member(NamedTuple):
    """A shard of a group, with what to leave out of it. All members list the same reasons in the same order."""

    shard: Shard
    exclusions: Sequence[ShardExclusion]


class Candidates(NamedTuple):
    """Arrays with an entry for each document or fragment, in order of shard and position."""

    shard: Array
    """The member's number in its group."""
    starts: Array
    sizes: Array
    hashes: Array
    begins: Array
    """Whether it begins where its document does."""
    origin: Array
    """Its document's number among all of the group's."""

    def select(self, which: Array) -> "Candidates":
        return Candidates(*(array[which] for array in self))

    def tokens_by_shard(self, shards: int) -> Array:
        return np.bincount(self.shard, self.sizes, shards).astype(np.int64)

    def without_spans(self, spans: Array) -> "Candidates":
        """`spans` has a row of starts and a row of ends, with the shard's number in their upper 32 bits."""
        positions = self.starts + (self.shard << 32)
        parent, starts, sizes = remaining_fragments(positions, self.sizes, spans)
        parents, offsets = self.select(parent), starts - positions[parent]
        return parents._replace(
            starts=parents.starts + offsets,
            sizes=sizes,
            hashes=parents.hashes + offsets.astype(np.uint64),
            begins=parents.begins & (offsets == 0),
        )


def read_candidates(store: Store, members: Sequence[Member]) -> tuple[Candidates, dict[str, Array]]:
    """What is left to train on, and the tokens that each reason took from each shard."""
    documents = [read_documents(store, member.shard) for member in members]
    starts, sizes, hashes = (np.concatenate(arrays) for arrays in zip(*documents, strict=True))
    shard = np.repeat(np.arange(len(members)), [member.shard.documents for member in members])
    left, excluded = Candidates(shard, starts, sizes, hashes, np.ones(len(sizes), bool), np.arange(len(sizes))), {}
    tokens = left.tokens_by_shard(len(members))
    for by_shard in zip(*(member.exclusions for member in members), strict=True):
        found = [exclusion.read(store, held.hashes) for exclusion, held in zip(by_shard, documents, strict=True)]
        left = left.select(~np.concatenate([whole for whole, _ in found])[left.origin])
        spans = np.concatenate([spans + (number << 32) for number, (_, spans) in enumerate(found)], 1)
        left = left.without_spans(spans) if spans.size else left
        before, tokens = tokens, left.tokens_by_shard(len(members))
        excluded[by_shard[0].reason] = before - tokens
    return left, excluded


def remaining_fragments(starts: Array, sizes: Array, excluded: Array) -> tuple[Array, Array, Array]:
    """Returns each fragment's document, start and size. Documents are in order, and the excluded spans may overlap."""
    firsts, ends = np.sort(excluded, 1)
    edges = np.unique(np.concatenate([starts, starts + sizes, firsts, ends]))
    left, document = edges[:-1], np.searchsorted(starts, edges[:-1], "right") - 1
    in_document = np.searchsorted(starts + sizes, left, "right") == document
    free = in_document & (np.searchsorted(firsts, left, "right") == np.searchsorted(ends, left, "right"))
    return document[free], left[free], np.diff(edges)[free]
