"""What a recipe's filters did to a snapshot, with examples for a person to judge them by."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ddpipe.data.exclusions import Exclusions
from ddpipe.data.near_duplicates import NearDuplicates
from ddpipe.data.repetitive import RepetitionProfile
from ddpipe.data.shard import Place, Shard, read_documents
from ddpipe.store.files import Store

EXAMPLES = 3


class Filtering(NamedTuple):
    exclusions: list[Exclusions]
    """In the order in which they are applied."""
    repetition: RepetitionProfile
    max_repetition: float | None

    def examples(self, store: Store, shards: list[Shard], excluded: Exclusions) -> list[tuple[Place, Place | None]]:
        """A few documents that one filter dropped. Beside a near-duplicate is the document that was preferred to it,
        and beside another one a kept document of its shard: the original of a copy, or else the closest in length."""
        if isinstance(excluded, NearDuplicates):
            return list(excluded.pairs)
        numbers = sorted(excluded.shards)[:: 1 + len(excluded.shards) // (EXAMPLES + 1)]
        by_shard = [self._in_shard(store, shards[number], number, excluded) for number in numbers]
        return list(filter(None, itertools.chain(*itertools.zip_longest(*by_shard))))[:EXAMPLES]

    def _in_shard(
        self, store: Store, shard: Shard, number: int, excluded: Exclusions
    ) -> Iterator[tuple[Place, Place | None]]:
        _, lengths, hashes = read_documents(store, shard)
        dropped = {each.reason: each.in_shard(number).read(store, hashes)[0] for each in self.exclusions}
        kept, rows = np.flatnonzero(~np.any(list(dropped.values()), 0)), np.flatnonzero(dropped[excluded.reason])
        for row in rows[np.unique(hashes[rows], return_index=True)[1][:EXAMPLES]].tolist():
            beside = kept[hashes[kept] == hashes[row]] if excluded.reason == "duplicate" else kept
            closest = int(beside[abs(lengths[beside] - lengths[row]).argmin()]) if len(beside) else None
            kept = kept[kept != closest]
            yield Place(shard, row), None if closest is None else Place(shard, closest)
