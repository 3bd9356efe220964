"""The filter of `data.max_repetition`, and the distribution of repetition that helps to choose its value."""

import functools
import heapq
import math
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from ddpipe.data import repetition
from ddpipe.data.exclusions import ExcludedList, Exclusions, in_hash_fraction
from ddpipe.data.executor import Executor
from ddpipe.data.histogram import BINS, length_bins
from ddpipe.data.measures import Measured, measure_shards
from ddpipe.data.shard import Shard, read_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec, load_tokenizer
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import Array
from ddpipe.store.artifacts import Artifact
from ddpipe.store.files import Store

LEVELS, WORST = 10, 3
SAMPLE_TOKENS = 2**24


class RepetitionProfile(Artifact):
    """How repetitive a snapshot's documents are, by their length's bin in a `Histogram`."""

    folder_name: ClassVar[str] = "repetition"

    snapshot: str
    fraction: float
    """Of the documents that were measured."""
    tokens: list[list[int]]
    """By bin and level. Level `i` holds the documents in which over i tenths repeat, and at most i + 1."""
    worst: list[list[tuple[float, int, int]]]
    """By bin, the most repetitive documents: the share that repeats, the shard's number and the row."""

    def kept_with(self, id: str) -> Iterable[str]:
        return [Snapshot.key_for(self.snapshot)]


def find_repetitive(executor: Executor, snapshot: Snapshot, most: float) -> Exclusions:
    """Excludes the documents in which over that share of the tokens repeats. Another value reads no tokens."""
    ids = [shard.id for shard in snapshot.shards]

    def build() -> Exclusions:
        work = functools.partial(_above, most=most, store=executor.store)
        found = executor.map(work, _measured(executor, snapshot, 1.0), len(ids) / 200)
        return Exclusions(reason="repetitive", searched=ids, shards={at: [one] for at, one in enumerate(found) if one})

    return executor.cached(Exclusions, make_id("repetitive", repetition.VERSION, snapshot.id, most), build)


def repetition_profile(executor: Executor, snapshot: Snapshot, sample: bool) -> RepetitionProfile:
    """A `sample`'s fraction is a power of two, so that a growing corpus seldom needs its old shards measured again."""
    fraction = 0.5 ** max(0, math.floor(math.log2(max(1, snapshot.tokens) / SAMPLE_TOKENS))) if sample else 1.0

    def build() -> RepetitionProfile:
        work = functools.partial(_profile, fraction=fraction, store=executor.store)
        tokens, worst = np.zeros((BINS, LEVELS), np.int64), [list[tuple[float, int, int]]() for _ in range(BINS)]
        jobs = _measured(executor, snapshot, fraction)
        for number, (counts, found) in executor.cluster.map(work, jobs, len(jobs) / 200):
            tokens += counts
            for bin, share, row in found:
                worst[bin] = heapq.nlargest(WORST, [*worst[bin], (share, number, row)])
        return RepetitionProfile(snapshot=snapshot.id, fraction=fraction, tokens=tokens.tolist(), worst=worst)

    return executor.cached(RepetitionProfile, make_id(repetition.VERSION, snapshot.id, fraction), build)


def _measured(executor: Executor, snapshot: Snapshot, fraction: float) -> list[tuple[Shard, Measured]]:
    shards, spec = snapshot.shards, snapshot.tokenizer
    measure = functools.partial(_shares, store=executor.store, spec=spec)
    stored = measure_shards(executor, "repetition", repetition.VERSION, measure, shards, spec, fraction)
    return list(zip(shards, stored, strict=True))


@functools.lru_cache(1)
def _measure_for(store: Store, spec: TokenizerSpec) -> repetition.RepetitionMeasure:
    return repetition.RepetitionMeasure(load_tokenizer(store, spec), spec.vocab_size)


def _shares(tokens: Array, lengths: Array, store: Store, spec: TokenizerSpec) -> Array:
    return _measure_for(store, spec)(tokens, lengths)


def _above(job: tuple[Shard, Measured], most: float, store: Store) -> ExcludedList | None:
    rows = np.flatnonzero(job[1].values(store) > most)
    return ExcludedList.of_documents(store, rows, read_documents(store, job[0]).lengths[rows]) if len(rows) else None


def _profile(job: tuple[Shard, Measured], fraction: float, store: Store) -> tuple[Array, list[tuple[int, float, int]]]:
    """A shard's tokens by bin and level, and the bin, share and row of its worst documents."""
    documents, shares = read_documents(store, job[0]), job[1].values(store)
    rows = np.flatnonzero(in_hash_fraction(documents.hashes, fraction))
    bins, levels = length_bins(documents.lengths[rows]), np.searchsorted(np.arange(1, LEVELS) / LEVELS, shares)
    tokens = np.bincount(bins * LEVELS + levels, documents.lengths[rows], BINS * LEVELS).astype(np.int64)
    order = np.argsort(shares, kind="stable")
    worst = [
        (bin, float(shares[at]), int(rows[at]))
        for bin in np.unique(bins).tolist()
        for at in order[bins[order] == bin][-WORST:]
    ]
    return tokens.reshape(BINS, LEVELS), worst
