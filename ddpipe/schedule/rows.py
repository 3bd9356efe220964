"""Which spans of which shards a step trains on."""

import functools
from typing import NamedTuple

import numpy as np

from ddpipe.data.access import Access
from ddpipe.data.arrow import Array
from ddpipe.data.layout import Layout
from ddpipe.errors import UserError
from ddpipe.schedule.permutation import permute
from ddpipe.schedule.plan import Bucket, Plan, shuffle_key
from ddpipe.schedule.quotas import taken_before

_key = functools.lru_cache(2**14)(shuffle_key)


class Spans(NamedTuple):
    """In order of row, and of place in the row."""

    row: Array
    shard: Array
    start: Array
    length: Array
    first: Array
    """Whether the span starts its document."""


class Rows:
    def __init__(self, plan: Plan, layout: Layout, access: Access) -> None:
        self.plan, self.layout, self.access = plan, layout, access
        counts = layout.counts()
        # Groups lie in order of pool, so a pool's sequences are one run of each bucket's numbering.
        self._group_ends = np.ascontiguousarray(np.cumsum(counts, 0).T)
        self._to_index = np.cumsum(counts, 1) - self._group_ends.T
        self._pieces = layout.supply()
        self._pool_starts = np.cumsum(self._pieces, 0) - self._pieces
        self._first_shard = np.array([group.shards[0] for group in layout.groups])

    def spans(self, step: int, rank: int = 0, world_size: int = 1) -> Spans:
        if not 0 <= step < self.plan.steps:
            raise UserError(f"there is no step {step}: the plan's steps run from 0 to {self.plan.steps - 1}")
        bucket = self.plan.buckets[self.plan.step_buckets[step]]
        rows = self.plan.tokens_per_step // bucket.length
        pool, turn = _draws(bucket, int(self.plan.step_turns[step]) * rows, rows)
        own = slice(rank * rows // world_size, (rank + 1) * rows // world_size)
        pool, turn = pool[own], turn[own]
        repeat, turn = np.divmod(turn, np.array(bucket.supply)[pool])

        # Under a transform, a row joins several pieces, or a piece is cut into several rows.
        joined = max(1, bucket.length // bucket.piece_length)
        cut = max(1, bucket.piece_length // bucket.length)
        if joined > 1:
            turn = (turn[:, None] * joined + np.arange(joined)).ravel()
            pool, repeat = np.repeat(pool, joined), np.repeat(repeat, joined)
        column = self.layout.lengths.index(bucket.piece_length)
        drawn = permute(turn, self._pieces[pool, column] * cut, self._keys(bucket, pool, repeat))
        piece, part = np.divmod(drawn, cut)

        number = self._pool_starts[pool, column] + piece
        group = np.searchsorted(self._group_ends[column], number, "right")
        entry = number + self._to_index[group, column]
        if self.layout.packed:
            return self._packed(group, entry)
        index, entries = self.access.index, zip(group.tolist(), entry.tolist(), strict=True)
        place = np.array([index(which)["place"].item(at) for which, at in entries])
        length = bucket.length // joined
        return Spans(
            row=np.arange(len(place)) // joined,
            shard=self._first_shard[group],
            start=(place >> 1) + part * length,
            length=np.full(len(place), length),
            first=(place & 1 == 1) & (part == 0),
        )

    def _keys(self, bucket: Bucket, pool: Array, repeat: Array) -> Array:
        first, pools = int(repeat.min()), self.plan.pools
        passes = range(first, int(repeat.max()) + 1)
        keys = [[_key(self.plan.seed, name, bucket.length, time) for name in pools] for time in passes]
        return np.asarray(np.array(keys, np.uint64)[repeat - first, pool])

    def _packed(self, groups: Array, entries: Array) -> Spans:
        parts = []
        for group, entry in zip(groups.tolist(), entries.tolist(), strict=True):
            index = self.access.index(group)
            own = slice(*index["row"][entry : entry + 2])
            shards = np.array(self.layout.groups[group].shards)[index["shard"][own]]
            parts.append((shards, index["place"][own], index["length"][own]))
        shard, place, length = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
        row = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
        return Spans(row, shard, place >> 1, length.astype(np.int64), place & 1 == 1)


def _draws(bucket: Bucket, position: int, rows: int) -> tuple[Array, Array]:
    """For `rows` sequences from a position in the bucket's order: each one's pool, and its turn in that pool."""
    before = np.array(taken_before(position, bucket.quotas))
    counts = taken_before(position + rows, bucket.quotas) - before
    pool = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(rows) - (np.cumsum(counts) - counts)[pool]
    interleaved = np.argsort((within + 0.5) / counts[pool], kind="stable")  # so that every rank sees the mix
    return pool[interleaved], (before[pool] + within)[interleaved]
