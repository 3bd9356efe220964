"""Histograms of document lengths."""

import functools
from typing import ClassVar

import numpy as np

from ddpipe.data.executor import Executor
from ddpipe.data.shard import Shard, read_documents
from ddpipe.data.snapshot import OfSnapshot, Snapshot
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

BINS = 32


class Histogram(OfSnapshot):
    """By source. Bin `i` holds the documents of at least 2^i and fewer than 2^(i+1) tokens."""

    folder_name: ClassVar[str] = "histograms"

    documents: dict[str, list[int]]
    tokens: dict[str, list[int]]


def _count(shard: Shard, store: Store) -> Array:
    return count_lengths(read_documents(store, shard).lengths)


def length_bins(lengths: Array) -> Array:
    return np.asarray(np.frexp(lengths)[1] - 1)


def count_lengths(lengths: Array) -> Array:
    """Returns two rows: the documents and the tokens in each bin."""
    bins = length_bins(lengths)
    return np.array([np.bincount(bins, None, BINS), np.bincount(bins, lengths, BINS)], np.int64)


def histograms(executor: Executor, snapshot: Snapshot) -> Histogram:
    def build() -> Histogram:
        work, shards = functools.partial(_count, store=executor.store), snapshot.shards
        totals = {name: np.zeros((2, BINS), np.int64) for name in snapshot.sources}
        by_shard = executor.map(work, shards, len(shards) / 500, "histograms")
        for source, counts in zip(snapshot.shard_sources, by_shard, strict=True):
            totals[source] += counts
        return Histogram(
            documents={name: counts[0].tolist() for name, counts in totals.items()},
            tokens={name: counts[1].tolist() for name, counts in totals.items()},
        )

    return executor.cached(Histogram, snapshot.id, build)
