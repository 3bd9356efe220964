"""Exact deduplication: finds the documents that have the hash and length of an earlier one, without reading tokens.

Sorting by hash brings copies together. All but the first of each are then sorted back by shard.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from ddpipe.data.exclusions import ExcludedList, Exclusions
from ddpipe.data.executor import Executor
from ddpipe.data.shard import Shard, read_documents
from ddpipe.data.sorting import SLICE_BYTES, Rows, Run, Slice, slices, without_repeats, write_run
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

_BY_CONTENT = np.dtype([("hash", ">u8"), ("length", ">u4"), ("shard", ">u4"), ("row", ">u4")])
_BY_PLACE = np.dtype([("shard", ">u4"), ("row", ">u4"), ("length", ">u4")])
_CONTENT, _SHARD = 12, 4  # the keys' first bytes
_PER_SECOND = 10**6


def find_duplicates(executor: Executor, shards: Sequence[Shard], old: Sequence[Shard] = ()) -> Exclusions:
    """Excludes every copy but the first, in shard order. Given `old` shards, it excludes only copies of their
    documents."""
    id = make_id("duplicates", [shard.id for shard in shards], [shard.id for shard in old])
    return executor.cached(Exclusions, id, partial(_find, executor, shards, old))


def _find(executor: Executor, shards: Sequence[Shard], old: Sequence[Shard]) -> Exclusions:
    store, cluster, progress = executor.store, executor.cluster, executor.progress
    every = [*old, *shards]
    ends = np.cumsum([shard.documents for shard in every])
    batches = itertools.groupby(enumerate(every), lambda pair: ends[pair[0]] * 2 * _BY_CONTENT.itemsize // SLICE_BYTES)
    seconds = sum(shard.documents for shard in every) / _PER_SECOND + len(every) / 500

    progress("duplicates", 0, 3)
    hashed = executor.map(partial(_hashed, store=store), [list(batch) for _, batch in batches], seconds)
    with slices(hashed, _CONTENT, store, cluster) as by_content:
        progress("duplicates", 1, 3)
        copies = executor.map(partial(_copies, store=store, old=len(old)), by_content, seconds)
    progress("duplicates", 2, 3)
    lists = list_by_shard(executor, copies)
    progress("duplicates", 3, 3)
    return Exclusions(reason="duplicate", searched=[shard.id for shard in shards], shards=lists)


def places_run(store: Store, shards: Array, rows: Array, lengths: Array) -> Run:
    """Stores documents to exclude, by their shards' numbers and their rows, for `list_by_shard`."""
    keys = np.empty(len(rows), _BY_PLACE)
    keys["shard"], keys["row"], keys["length"] = shards, rows, lengths
    return write_run(store, Rows.of_keys(keys).sorted())


def list_by_shard(executor: Executor, places: Sequence[Run]) -> dict[int, list[ExcludedList]]:
    lists: dict[int, list[ExcludedList]] = {}
    with slices(places, _SHARD, executor.store, executor.cluster) as by_place:
        for found in executor.map(partial(_lists, store=executor.store), by_place, len(by_place) / 2):
            for number, excluded in found.items():
                lists.setdefault(number, []).append(excluded)
    return lists


def _hashed(shards: list[tuple[int, Shard]], store: Store) -> Run:
    parts = []
    for number, shard in shards:
        documents, keys = read_documents(store, shard), np.empty(shard.documents, _BY_CONTENT)
        keys["hash"], keys["length"] = documents.hashes, documents.lengths
        keys["shard"], keys["row"] = number, np.arange(len(keys))
        parts.append(keys)
    return write_run(store, Rows.of_keys(np.concatenate(parts, dtype=_BY_CONTENT)).sorted())


def _copies(piece: Slice, store: Store, old: int) -> Run:
    keys = piece.read(store).key_records(_BY_CONTENT)
    first = np.ones(len(keys), bool)
    first[1:] = (keys["hash"][1:] != keys["hash"][:-1]) | (keys["length"][1:] != keys["length"][:-1])
    content = np.cumsum(first) - 1
    copy = (keys["shard"][first] < old)[content] if old else ~first
    copy = (copy | (content == 0) & (len(piece.low) > _CONTENT)) & (keys["shard"] >= old)
    return places_run(store, keys["shard"][copy] - old, keys["row"][copy], keys["length"][copy])


def _lists(piece: Slice, store: Store) -> dict[int, ExcludedList]:
    keys = without_repeats(piece.read(store).key_records(_BY_PLACE))
    numbers, starts = np.unique(keys["shard"], return_index=True)
    parts = zip(numbers.tolist(), np.split(keys, starts[1:]), strict=False)
    return {number: ExcludedList.of_documents(store, part["row"], part["length"]) for number, part in parts}
