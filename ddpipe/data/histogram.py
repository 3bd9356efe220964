"""How long the documents are."""

import functools

import numpy as np
from pydantic import BaseModel

from ddpipe.data.progress import Mapper, Progress
from ddpipe.data.shard import Shard, read_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.recipe import Site
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

BINS = 32


class Histogram(BaseModel):
    """By source. Bin `i` holds the documents of at least 2^i and fewer than 2^(i+1) tokens."""

    documents: dict[str, list[int]]
    tokens: dict[str, list[int]]


def _count(shard: Shard, store: Store) -> Array:
    return count_lengths(read_documents(store, shard).lengths)


def count_lengths(lengths: Array) -> Array:
    """A row of documents and a row of tokens."""
    bins = np.frexp(lengths)[1] - 1
    return np.array([np.bincount(bins, None, BINS), np.bincount(bins, lengths, BINS)], np.int64)


def histograms(site: Site, snapshot: Snapshot, cluster: Mapper, progress: Progress) -> Histogram:
    store, key = Store.of(site), f"histograms/{snapshot.id}.json"
    shards, sources = snapshot.shards, snapshot.shard_sources
    if stored := store.find(key, Histogram):
        progress("histograms", len(shards), len(shards))
        return stored
    totals = {name: np.zeros((2, BINS), np.int64) for name in snapshot.sources}
    counted = cluster.map(functools.partial(_count, store=store), shards, len(shards) / 500)
    for done, (number, counts) in enumerate(counted, 1):
        totals[sources[number]] += counts
        progress("histograms", done, len(shards))
    histogram = Histogram(
        documents={name: counts[0].tolist() for name, counts in totals.items()},
        tokens={name: counts[1].tolist() for name, counts in totals.items()},
    )
    store.save(key, histogram)
    return histogram
