"""An external merge sort through the store, for more rows than fit in memory. Its merges run in parallel.

A row is a key and a value, both bytes. A run is a list of blocks in key order. The driver holds only each block's first
key, and uses those to cut the runs into slices of similar size. One worker sorts each slice.

Dask's shuffles need memory that grows with the data. Its peer-to-peer `sort_values` does not, but needs a cluster, and
cuts its output at places that depend on the graph.
"""

import itertools
import uuid
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ddpipe.data.progress import Mapper
from ddpipe.recipe.ids import content_id
from ddpipe.store.arrow import Array, bytes_column, deserialize, offsets_of, serialize
from ddpipe.store.artifacts import Blobs
from ddpipe.store.files import DamagedError, Store

BLOCK_BYTES, SLICE_BYTES = 2**18, 2**24
FAN_IN = 64
WHOLE_BYTES = 2**26
"""Rows whose keys share a prefix stay in one slice, unless they hold more than this."""
SCRATCH = Blobs("scratch", ".lz4", content_addressed=False).folder
_CODEC = pa.Codec("lz4")


class Block(NamedTuple):
    first: str
    """Its first key, in hex."""
    size: int
    """Uncompressed."""
    key: str
    """The key of its file in the store."""
    start: int
    end: int
    id: str


Run = list[Block]


class Rows(NamedTuple):
    """Keys and values, as Arrow arrays."""

    keys: Any
    values: Any

    @classmethod
    def of_keys(cls, keys: Array) -> "Rows":
        """Makes rows with empty values from an array of fixed-width records."""
        offsets = np.arange(len(keys) + 1)
        return cls(bytes_column(keys.tobytes(), offsets * keys.itemsize), bytes_column(b"", 0 * offsets))

    def key_records(self, dtype: np.dtype[Any]) -> Array:
        return np.frombuffer(self.keys.buffers()[2], dtype, len(self.keys), int(offsets_of(self.keys)[0]))

    def sorted(self, low: bytes = b"", high: bytes | None = None) -> "Rows":
        """Returns the rows with `low <= key < high`, in order."""
        from pyarrow import compute

        order = compute.array_sort_indices(self.keys)
        keys = self.keys.take(order)
        bounds = (
            len(keys) if key is None else bisect_left(keys, key, key=lambda scalar: scalar.as_py())
            for key in (low, high)
        )
        wanted = slice(*bounds)
        return Rows(keys[wanted], self.values.take(order[wanted]))


def without_repeats(records: Array) -> Array:
    """Of sorted records."""
    return np.delete(records, 1 + np.flatnonzero(records[1:] == records[:-1]))


def write_run(store: Store, rows: Rows, folder: str = SCRATCH) -> Run:
    """Stores sorted rows in blocks of at most `BLOCK_BYTES`, or of one row. Scratch files get unique names."""
    ends, start = offsets_of(rows.keys) + offsets_of(rows.values) + 16 * np.arange(len(rows.keys) + 1), 0
    packed, blocks = bytearray(), []
    while start < len(rows.keys):
        end = max(start + 1, int(np.searchsorted(ends, ends[start] + BLOCK_BYTES, "right")) - 1)
        data = serialize({"key": rows.keys[start:end], "value": rows.values[start:end]})
        at, first = len(packed), rows.keys[start].as_py().hex()
        packed += (compressed := _CODEC.compress(data))
        blocks.append(Block(first, data.size, "", at, len(packed), content_id(compressed)))
        start = end
    key = f"{folder}/{uuid.uuid4().hex if folder == SCRATCH else content_id(packed)}.lz4"
    if blocks:
        store.write(key, packed)
    return [block._replace(key=key) for block in blocks]


class Slice(NamedTuple):
    blocks: list[Block]
    low: bytes
    high: bytes | None

    def read(self, store: Store) -> Rows:
        files = [list(blocks) for _, blocks in itertools.groupby(self.blocks, lambda block: block.key)]
        batches = [batch for blocks in store.each(partial(_read, store), files) for batch in blocks]
        columns = [pa.concat_arrays([batch[name] for batch in batches]) for name in ("key", "value")]
        del batches
        return Rows(*columns).sorted(self.low, self.high)


def _read(store: Store, blocks: list[Block]) -> list[Any]:
    first, where = blocks[0].start, store.path(blocks[0].key)
    with store.open(blocks[0].key) as file:
        data = memoryview(file.read_at(blocks[-1].end - first, first))
    parts = [(block, data[block.start - first : block.end - first]) for block in blocks]
    if any(content_id(packed) != block.id for block, packed in parts):
        raise DamagedError(where)
    return [deserialize(_CODEC.decompress(packed, block.size), where) for block, packed in parts]


@contextmanager
def slices(runs: Sequence[Run], prefix: int, store: Store, cluster: Mapper) -> Iterator[list[Slice]]:
    """Yields slices that cover all rows in order. Rows whose first `prefix` key bytes agree share a slice where they
    fit. Otherwise the next slice's `low` is longer than `prefix`.

    Scratch files are deleted once they have been read, and `gc` removes those of a killed process.
    """

    def delete(runs: Sequence[Run]) -> None:
        store.each(store.delete, [key for key in files_of(runs) if key.startswith(SCRATCH)])

    runs = list(filter(None, runs))
    try:
        while len(runs) > FAN_IN:
            count = -(-len(runs) // FAN_IN)
            jobs = [(number, piece) for number in range(count) for piece in _cut(runs[number::count], None)]
            seconds = sum(block.size for run in runs for block in run) / 2e8
            merged = dict(cluster.map(partial(_merge, store=store), [piece for _, piece in jobs], seconds))
            delete(runs)
            runs = [[] for _ in range(count)]
            for at, (number, _) in enumerate(jobs):
                runs[number] += merged[at]
        yield list(_cut(runs, prefix))
    finally:
        delete(runs)


def files_of(runs: Sequence[Run]) -> set[str]:
    return {block.key for run in runs for block in run}


def _merge(piece: Slice, store: Store) -> Run:
    return write_run(store, piece.read(store))


def _cut(runs: Sequence[Run], prefix: int | None) -> Iterator[Slice]:
    if not runs:
        return
    bounds: list[str] = [""]
    held, group, in_group = 0, "", 0
    for block in sorted(itertools.chain(*runs)):
        head = block.first[: prefix and 2 * prefix]
        group, in_group = head, in_group * (head == group)
        # A block that starts in a group may be mostly other groups' rows.
        bound = block.first if in_group > WHOLE_BYTES + FAN_IN * BLOCK_BYTES else head
        if held >= SLICE_BYTES and bound > bounds[-1]:
            bounds.append(bound)
            held, in_group = 0, in_group * (bound == head)
        held, in_group = held + block.size, in_group + block.size
    firsts = [[block.first for block in run] for run in runs]
    for low, high in itertools.zip_longest(bounds, bounds[1:]):
        blocks = [
            block
            for run, keys in zip(runs, firsts, strict=True)
            for block in run[max(0, bisect_left(keys, low) - 1) : bisect_left(keys, high or "g")]
        ]
        if blocks:
            yield Slice(blocks, bytes.fromhex(low), None if high is None else bytes.fromhex(high))
