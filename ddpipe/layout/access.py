"""Random access to a layout's indexes and tokens, with a bounded number of mappings and no open files."""

import ctypes
import functools
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ddpipe.data.shard import read_ids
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
"""Of shards, and again of indexes. Linux allows a process 65,530."""


def _map(path: Path, size: int) -> Any:
    try:
        with pa.memory_map(str(path)) as file:
            buffer = file.read_buffer()  # the mapping outlives the descriptor
    except FileNotFoundError:
        raise DamagedError(path, "missing") from None
    if buffer.size != size:
        raise DamagedError(path)
    # Without this advice the kernel reads far ahead of every row, fifty times the bytes needed.
    _LIBC.madvise(ctypes.c_void_p(buffer.address), ctypes.c_size_t(size), mmap.MADV_RANDOM)
    return buffer


class Access:
    def __init__(self, site: Site, snapshot: Snapshot, layout: Layout) -> None:
        self.store, self.spec = Store.of(site), snapshot.tokenizer
        self.shards, self.groups = snapshot.shards, layout.groups
        self._dtype = self.spec.dtype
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
        self.index = functools.lru_cache(MAPPINGS)(self._index)
        self._mapped = functools.lru_cache(MAPPINGS)(self._map_tokens)
        self._remote = functools.lru_cache(MAPPINGS)(self.store.open)

    def close(self) -> None:
        if self.cache:
            self.cache.close()
        for cached in (self.index, self._mapped, self._remote):
            cached.cache_clear()

    @property
    def fetched(self) -> int:
        """Bytes read from a remote store."""
        return self._by_range + (self.cache.fetched if self.cache else 0)

    def _path(self, key: str) -> Path:
        return self.cache.fetch(key) if self.cache else Path(self.store.path(key))

    def _index(self, group: int) -> dict[str, Array]:
        index = self.groups[group].index
        data = _map(self._path(index.key), index.size)
        return read_index(data, self.store.path(index.key))

    def _map_tokens(self, number: int) -> Array:
        """Token `i` lies at `i + 1`, so that the first has something before it too."""
        shard = self.shards[number]
        data = _map(self._path(shard.key), shard.size)
        return np.frombuffer(data, self._dtype, shard.tokens + 1, shard.tokens_at - self._dtype.itemsize)

    def _is_local(self, number: int) -> bool:
        key = self.shards[number].key
        return not self.cache or (key in self.cache.chosen and self.cache.find(key) is not None)

    def spans(self, shards: Array, starts: Array, lengths: Array) -> list[Array]:
        """Each span's tokens, led by the one before them."""
        spans = zip(shards.tolist(), starts.tolist(), lengths.tolist(), strict=True)
        if not self.cache or all(map(self._is_local, set(shards.tolist()))):
            mapped = self._mapped
            return [mapped(shard)[start : start + length + 1] for shard, start, length in spans]
        found = self.store.each(self._span, spans)
        self._by_range += sum(tokens.nbytes for tokens, remote in found if remote)
        return [tokens for tokens, _ in found]

    def _span(self, span: tuple[int, int, int]) -> tuple[Array, bool]:
        number, start, length = span
        if self._is_local(number):
            return self._mapped(number)[start : start + length + 1], False
        shard = self.shards[number]
        tokens = read_ids(self._remote(shard.key), shard, self.spec, start - 1, length + 1)
        if len(tokens) != length + 1:
            raise DamagedError(self.store.path(shard.key))
        return tokens, True

    def rows(self, shards: Array, starts: Array, length: int) -> Array:
        """Spans of one length, as the rows of a matrix. A step's rows rarely share a shard, so each is sliced."""
        return np.concatenate(self.spans(shards, starts, np.full(len(starts), length))).reshape(-1, length + 1)
