"""Exact duplicates: documents with the hash and length of an earlier one. No token is read.

Sorted by hash, copies stand together. The later ones are then sorted back by shard.
"""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np

from ddpipe.data.marks import FOLDER, Marked, Marks
from ddpipe.data.progress import Mapper, Progress
from ddpipe.data.shard import Shard, read_documents
from ddpipe.data.sorting import SLICE_BYTES, Rows, Run, Slice, slices, write_run
from ddpipe.recipe.ids import make_id
from ddpipe.store.files import Store

_BY_CONTENT = np.dtype([("hash", ">u8"), ("length", ">u4"), ("shard", ">u4"), ("row", ">u4")])
_BY_PLACE = np.dtype([("shard", ">u4"), ("row", ">u4"), ("length", ">u4")])
_CONTENT, _SHARD = 12, 4  # the keys' first bytes
_PER_SECOND = 10**6


def find_duplicates(
    store: Store, shards: Sequence[Shard], cluster: Mapper, progress: Progress, old: Sequence[Shard] = ()
) -> Marks:
    """All copies but the first, in the order of the shards. With `old` shards: just the copies of their documents."""
    ids = [own.id for own in shards]
    stored = store.find(key := f"{FOLDER}/{make_id('duplicates', ids, [own.id for own in old])}.json", Marks)
    if stored and (not stored.shards or {own.key for own in stored.every} <= store.sizes(FOLDER).keys()):
        return stored
    every = [*old, *shards]
    ends = np.cumsum([shard.documents for shard in every])
    batches = itertools.groupby(enumerate(every), lambda own: ends[own[0]] * 2 * _BY_CONTENT.itemsize // SLICE_BYTES)
    seconds = sum(shard.documents for shard in every) / _PER_SECOND + len(every) / 500

    progress("duplicates", 0, 3)
    hashed = cluster.map(partial(_hashed, store=store), [list(batch) for _, batch in batches], seconds)
    with slices([run for _, run in sorted(hashed)], _CONTENT, store, cluster) as by_content:
        progress("duplicates", 1, 3)
        copies = sorted(cluster.map(partial(_copies, store=store, old=len(old)), by_content, seconds))
    marks = Marks(of=ids)
    with slices([run for _, run in copies], _SHARD, store, cluster) as by_place:
        progress("duplicates", 2, 3)
        for _, found in sorted(cluster.map(partial(_marked, store=store), by_place, len(by_place) / 2)):
            for number, marked in found.items():
                marks.shards.setdefault(number - len(old), []).append(marked)
    store.save(key, marks)
    progress("duplicates", 3, 3)
    return marks


def _hashed(shards: list[tuple[int, Shard]], store: Store) -> Run:
    parts = []
    for number, shard in shards:
        documents, keys = read_documents(store, shard), np.empty(shard.documents, _BY_CONTENT)
        keys["hash"], keys["length"] = documents.hashes, documents.lengths
        keys["shard"], keys["row"] = number, np.arange(len(keys))
        parts.append(keys)
    return write_run(store, Rows.of_keys(np.concatenate(parts, dtype=_BY_CONTENT)).sorted())


def _copies(own: Slice, store: Store, old: int) -> Run:
    keys = own.read(store).key_records(_BY_CONTENT)
    first = np.ones(len(keys), bool)
    first[1:] = (keys["hash"][1:] != keys["hash"][:-1]) | (keys["length"][1:] != keys["length"][:-1])
    content = np.cumsum(first) - 1
    copy = (keys["shard"][first] < old)[content] if old else ~first
    copy = (copy | (content == 0) & (len(own.low) > _CONTENT)) & (keys["shard"] >= old)
    return write_run(store, Rows.of_keys(keys[copy][["shard", "row", "length"]].astype(_BY_PLACE)).sorted())


def _marked(own: Slice, store: Store) -> dict[int, Marked]:
    keys = own.read(store).key_records(_BY_PLACE)
    numbers, starts = np.unique(keys["shard"], return_index=True)
    parts = zip(numbers.tolist(), np.split(keys, starts[1:]), strict=False)
    return {number: Marked.write(store, part["row"], part["length"]) for number, part in parts}
