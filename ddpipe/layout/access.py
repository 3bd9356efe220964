"""Random access to a layout's indexes and tokens, with a bounded number of memory maps and no open files.

All reads are verified: an index against its id when it is opened, and tokens against the checksums in their index.
"""

import ctypes
import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ddpipe.data.checksums import BLOCK, add_up, blocks
from ddpipe.data.snapshot import Snapshot
from ddpipe.errors import UserError
from ddpipe.layout.index import read_index
from ddpipe.layout.layout import Layout
from ddpipe.recipe import Site
from ddpipe.store.arrow import Array
from ddpipe.store.cache import Cache
from ddpipe.store.files import DamagedError, Store

_LIBC = ctypes.CDLL(None)
MAPPINGS = 20_000
"""The most shards, and the most indexes, to memory-map. Linux allows a process 65,530 maps. The first files that are
needed stay mapped, and the rest are opened for each read, since a shuffled run would evict any file before its next
use."""


def _map(path: Path, size: int) -> Any:
    try:
        with pa.memory_map(str(path)) as file:
            buffer = file.read_buffer()  # the mapping outlives the descriptor
    except FileNotFoundError:
        raise DamagedError(path, "missing") from None
    if buffer.size != size:
        raise DamagedError(path)
    return buffer


def _for_random_reads(buffer: Any) -> Any:
    """Without this advice the kernel reads far ahead of every row, fifty times the bytes needed."""
    _LIBC.madvise(ctypes.c_void_p(buffer.address), ctypes.c_size_t(buffer.size), mmap.MADV_RANDOM)
    return buffer


@dataclass(frozen=True)
class _Unmapped:
    """An array in a file, from the byte `start` on, that is read like a memory-mapped one."""

    path: bytes
    start: int = 0
    width: int = 1

    def __getitem__(self, at: int | slice) -> int | bytes:
        if isinstance(at, slice):
            return self._read(self.width * at.start, self.width * (at.stop - at.start))
        return int.from_bytes(self._read(self.width * at, self.width), "little", signed=True)

    def _read(self, at: int, size: int) -> bytes:
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except FileNotFoundError:
            raise DamagedError(os.fsdecode(self.path), "missing") from None
        try:
            return os.pread(descriptor, size, self.start + at)
        finally:
            os.close(descriptor)


class _Opened(dict[int, Any]):
    """Files by number, each opened when it is first needed. A lookup is faster than a cached call."""

    def __init__(self, open_one: Callable[[int], Any]) -> None:
        self.open_one = open_one

    def __missing__(self, number: int) -> Any:
        return self.setdefault(number, self.open_one(number))


class Access:
    def __init__(self, site: Site, snapshot: Snapshot, layout: Layout) -> None:
        self.store, self.spec = Store.of(site), snapshot.tokenizer
        self.shards, self.groups = snapshot.shards, layout.groups
        self._tokens_at = np.array([shard.tokens_at for shard in self.shards])
        self._by_range = 0
        self.cache: Cache | None = None
        if self.store.remote:
            indexes = {group.index.key: group.index.size for group in self.groups}
            if sum(indexes.values()) > site.cache_size:
                raise UserError(
                    f"the layout's indexes need a cache of {sum(indexes.values()):,} bytes. Raise --cache-size."
                )
            wanted = indexes | {shard.key: shard.size for shard in self.shards}
            self.cache = Cache(self.store, site.workspace / "cache", site.cache_size, wanted)
        # These hold memoryviews, which are sliced and joined several times as fast as numpy's arrays.
        self._indexes, self._local = _Opened(self._open_index), _Opened(self._open_shard)
        self._remote = _Opened(lambda number: self.store.open(self.shards[number].key))

    def close(self) -> None:
        if self.cache:
            self.cache.close()
        for opened in (self._indexes, self._local, self._remote):
            opened.clear()

    @property
    def fetched(self) -> int:
        """Bytes read from a remote store."""
        return self._by_range + (self.cache.fetched if self.cache else 0)

    def _path(self, key: str) -> Path:
        return self.cache.fetch(key) if self.cache else Path(self.store.path(key))

    def _damaged(self, key: str) -> DamagedError:
        """Returns the error to raise. A cached copy is deleted, so that the next start fetches the file from the
        store."""
        if self.cache and (copy := self.cache.find(key)):
            copy.unlink(missing_ok=True)
            return DamagedError(f"{copy}, a cached copy of {self.store.path(key)},", "damaged, and has been removed")
        return DamagedError(self.store.path(key))

    def _open_index(self, group: int) -> dict[str, Any]:
        index = self.groups[group].index
        data = _map(path := self._path(index.key), index.size)
        try:
            arrays = read_index(self.store, index, data)
        except DamagedError:
            raise self._damaged(index.key) from None
        _for_random_reads(data)
        if len(self._indexes) < MAPPINGS:
            return {name: memoryview(array.data) for name, array in arrays.items()}
        return {
            name: _Unmapped(bytes(path), array.ctypes.data - data.address, array.itemsize)
            for name, array in arrays.items()
        }

    def _open_shard(self, number: int) -> Any:
        shard = self.shards[number]
        if len(self._local) < MAPPINGS:
            return memoryview(_for_random_reads(_map(self._path(shard.key), shard.size)))
        return _Unmapped(bytes(self._path(shard.key)))

    def _is_local(self, number: int) -> bool:
        key = self.shards[number].key
        return not self.cache or (key in self.cache.chosen and self.cache.find(key) is not None)

    def places(self, groups: Array, entries: Array) -> Array:
        """For rows of one span. A step's rows rarely share an index, so each is looked up alone."""
        indexes, wanted = self._indexes, zip(groups.tolist(), entries.tolist(), strict=True)
        return np.array([indexes[group]["place"][entry] for group, entry in wanted], np.int64)

    def packed_rows(self, groups: Array, rows: Array, *names: str) -> list[Array]:
        """For rows of a packed bucket: how many spans each has, and then the named arrays' entries for those spans."""
        indexes = [self._indexes[group] for group in groups.tolist()]
        spans = [
            slice(index["row"][row], index["row"][row + 1]) for index, row in zip(indexes, rows.tolist(), strict=True)
        ]
        found = [np.array([span.stop - span.start for span in spans])]
        for name in names:
            data = b"".join([index[name][span] for index, span in zip(indexes, spans, strict=True)])
            found.append(np.frombuffer(data, np.int64 if name == "place" else np.int32))
        return found

    def turns(self, groups: Array, rows: Array) -> list[Array]:
        """For each span in these rows of conversations: the offsets at which its targets begin and end."""
        found = []
        for group, row in zip(groups.tolist(), rows.tolist(), strict=True):
            index = self._indexes[group]
            firsts = np.frombuffer(index["first_turn"][index["row"][row] : index["row"][row + 1] + 1], np.int64)
            turns = np.frombuffer(index["turns"][int(firsts[0]) : int(firsts[-1])], np.int32)
            found += np.split(turns, firsts[1:-1] - firsts[0])
        return found

    def read(self, shards: Array, starts: Array, lengths: Array, checksums: Array) -> tuple[Array, Array]:
        """Returns the tokens read, and for each span the position in them of the token before it."""
        width, tokens_at = self.spec.dtype.itemsize, self._tokens_at[shards]
        first, end = (BLOCK * block for block in blocks(tokens_at, width, starts, lengths))
        spans = zip(shards.tolist(), first.tolist(), end.tolist(), strict=True)
        if not self.cache or all(map(self._is_local, set(shards.tolist()))):
            local = self._local
            parts = [local[shard][start:stop] for shard, start, stop in spans]
        else:
            found = self.store.each(self._span, spans)
            self._by_range += sum(len(part) for part, remote in found if remote)
            parts = [part for part, _ in found]
        data, sizes = np.frombuffer(b"".join(parts), np.uint8), end - first
        before = np.cumsum(sizes) - sizes
        if len(data) < before[-1] + sizes[-1]:
            raise self._damaged(self.shards[shards[np.argmax(list(map(len, parts)) < sizes)]].key)
        if (wrong := add_up(data, before) != checksums).any():
            raise self._damaged(self.shards[shards[wrong.argmax()]].key)
        return data.view(self.spec.dtype), (before + tokens_at - first) // width + starts - 1

    def _span(self, span: tuple[int, int, int]) -> tuple[Any, bool]:
        number, start, stop = span
        if self._is_local(number):
            return self._local[number][start:stop], False
        return self._remote[number].read_at(stop - start, start), True
