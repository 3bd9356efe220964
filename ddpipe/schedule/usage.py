"""What a plan trains on: its ledger for each source, and its average lengths."""

from dataclasses import dataclass

import numpy as np

from ddpipe.data.arrow import Array
from ddpipe.data.index import read_index
from ddpipe.data.layout import Layout
from ddpipe.data.snapshot import Snapshot
from ddpipe.recipe import Recipe
from ddpipe.schedule.permutation import permute
from ddpipe.schedule.plan import Bucket, Ledger, shuffle_key, skyladder_window
from ddpipe.storage import Store


@dataclass
class Usage:
    """Tokens by source."""

    distinct: Array
    targets: Array
    padding: Array
    sequence_length: float
    context_length: float

    def ledgers(self, layout: Layout) -> dict[str, Ledger]:
        ledgers = {}
        for number, (name, tally) in enumerate(layout.sources.items()):
            too_short = 0 if layout.packed else tally.read - tally.held_out - tally.placed
            trained = int(self.distinct[number])
            ledgers[name] = Ledger(
                read=tally.read,
                trained=trained,
                held_out=tally.held_out,
                too_short=too_short,
                unused=tally.read - tally.held_out - too_short - trained,
                repeated=int(self.targets[number]) - trained,
                padding=int(self.padding[number]),
            )
        return ledgers


def decomposed_usage(buckets: list[Bucket]) -> Usage:
    lengths = np.array([bucket.length for bucket in buckets])
    quotas, supply = np.array([b.quotas for b in buckets]).T, np.array([b.supply for b in buckets]).T
    sequences = quotas.sum(0).astype(float)
    tokens = sequences @ lengths
    context = sequences @ (lengths * (lengths - 1)) / (2 * tokens)
    distinct = np.minimum(quotas, supply) @ lengths
    return Usage(distinct, quotas @ lengths, np.zeros(len(quotas)), tokens / sequences.sum(), context)


def packed_usage(recipe: Recipe, store: Store, snapshot: Snapshot, layout: Layout, bucket: Bucket) -> Usage:
    """Packed rows differ in their sources and padding, so this reads the indexes, one at a time."""
    names = list(layout.sources)
    source_of = np.array([names.index(name) for name in snapshot.shard_sources])
    totals = np.zeros((3, len(names)))
    spans_by_length = np.zeros(bucket.length + 1)
    rows_before = [0] * len(layout.pools)
    for group in layout.groups:
        pool, rows = group.pool, group.index.sequences[0]
        if not rows:
            continue
        index = read_index(store.read(group.index.key), store.path(group.index.key))
        passes, rest = divmod(bucket.quotas[pool], bucket.supply[pool])
        key = shuffle_key(recipe.seed, layout.pools[pool], bucket.length, passes)
        turn = permute(rows_before[pool] + np.arange(rows), bucket.supply[pool], key, inverse=True)
        rows_before[pool] += rows
        row_uses = passes + (turn < rest)
        uses = np.repeat(row_uses, np.diff(index["row"]))
        source, length = source_of[group.shards][index["shard"]], index["length"].astype(np.int64)
        padding = (bucket.length - np.add.reduceat(length, index["row"][:-1])) * row_uses
        totals[0] += np.bincount(source, length * (uses > 0), len(names))
        totals[1] += np.bincount(source, length * uses, len(names))
        totals[2] += np.bincount(source[index["row"][:-1]], padding, len(names))
        spans_by_length += np.bincount(length, uses, bucket.length + 1)
    if not recipe.layout.masked:
        spans_by_length = (np.arange(bucket.length + 1) == bucket.length).astype(float)
    windows = [bucket.length]
    if recipe.layout.kind == "skyladder":
        steps = np.linspace(0, bucket.steps - 1, min(bucket.steps, 200)).astype(int)
        windows = [skyladder_window(step, bucket.steps, bucket.length) for step in steps.tolist()]
    return Usage(totals[0], totals[1], totals[2], *_averages(spans_by_length, windows))


def _averages(spans_by_length: Array, windows: list[int]) -> tuple[float, float]:
    """Of spans cut at a window. Under both a mask and a window it is an estimate: windows start with the row."""
    lengths = np.flatnonzero(spans_by_length)
    counts, segments, pairs = spans_by_length[lengths], 0.0, 0.0
    for window in windows:
        whole, rest = np.divmod(lengths, window)
        segments += counts @ (whole + (rest > 0))
        pairs += counts @ (whole * window * (window - 1) + rest * (rest - 1)) / 2
    tokens = len(windows) * counts @ lengths
    return float(tokens / segments), float(pairs / tokens)
