"""Shards: immutable Arrow files with a row for each document, named by their content."""

from array import array
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import BaseModel

from ddpipe.data.checksums import load_checksums, save_checksums
from ddpipe.data.tokenizer import Ids, TokenizerSpec
from ddpipe.recipe.ids import content_id
from ddpipe.store.arrow import Array, column, deserialize, list_column, serialize, text_column, view
from ddpipe.store.artifacts import Blobs, Dependency
from ddpipe.store.files import DamagedError, Store

SHARDS = Blobs("shards", ".arrow")
SHARD_BYTES = 2**26
SHARD_DOCUMENTS = 2**20
_COLUMNS = ["tokens", "length", "hash", "text_bytes", "file", "place"]
"""`place` is a document's record number: its line or row in its file. One more column may follow: `records` for joined
documents, or `turns` for conversations, with the offsets at which their targets begin and end."""


class Shard(BaseModel):
    id: str
    size: int
    documents: int
    tokens: int
    tokens_at: int
    """The byte offset of the token ids, so that a row can be read without parsing the file."""
    records_before: int = 0
    """The lines or rows before this shard's work unit, in a file that was split into several units."""
    joined: bool = False
    conversations: bool = False

    @property
    def key(self) -> str:
        return SHARDS.key_for(self.id)

    @property
    def dependency(self) -> Dependency:
        return Dependency(self.key, self.size)


class ShardWriter:
    """Collects documents, and stores a shard whenever one is full."""

    def __init__(self, store: Store, spec: TokenizerSpec) -> None:
        self.store, self.spec = store, spec
        self.shards: list[Shard] = []
        self._tokens = np.empty(2**22, spec.dtype)
        self._clear()

    def _clear(self) -> None:
        self._count = 0
        self._files: dict[str, int] = {}
        self._rows = array("Q")
        self._records: list[str] = []
        self._turns: list[Array] = []

    def add(
        self,
        ids: Ids,
        text_bytes: int,
        file: str,
        record_number: int,
        records: str = "",
        loss_mask: Array | None = None,
    ) -> None:
        """Adds a document, and appends the EOS token to it. A conversation has a `loss_mask`, and gets no EOS."""
        start, end = self._count, self._count + len(ids) + (loss_mask is None)
        if end > len(self._tokens):
            self._tokens = np.concatenate([self._tokens[:start], np.empty(end, self._tokens.dtype)])
        data, self._count = self._tokens[start:end], end
        data[: len(ids)], data[len(ids) :] = ids, self.spec.eos
        if loss_mask is not None:
            self._turns.append(turns_of(loss_mask))
        if records:
            self._records.append(records)
        file_number = self._files.setdefault(file, len(self._files))
        self._rows.extend((end - start, xxhash.xxh3_64_intdigest(data.data), text_bytes, file_number, record_number))
        if end * data.itemsize >= SHARD_BYTES or len(self._rows) >= 5 * SHARD_DOCUMENTS:
            self.flush()

    def flush(self) -> None:
        if not self._rows:
            return
        lengths, hashes, text_bytes, files, record_numbers = np.frombuffer(self._rows, np.uint64).reshape(-1, 5).T
        tokens = self._tokens[: self._count]
        columns = [
            list_column(tokens, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])),
            column(lengths.astype(np.uint32)),
            column(hashes),
            column(text_bytes.astype(np.uint32)),
            pa.DictionaryArray.from_arrays(column(files.astype(np.int32)), text_column(list(self._files))),
            column(record_numbers.astype(np.int64)),
        ]
        extra = {"records": text_column(self._records)} if self._records else {}
        if self._turns:
            edges = np.concatenate(self._turns).astype(np.uint32)
            extra = {"turns": list_column(edges, np.cumsum([0, *map(len, self._turns)]))}
        data = serialize(dict(zip(_COLUMNS, columns, strict=True)) | extra)
        tokens_at = deserialize(data, "a new shard")["tokens"].values.buffers()[1].address - data.address
        shard = Shard(
            id=content_id(data),
            size=data.size,
            documents=len(lengths),
            tokens=len(tokens),
            tokens_at=tokens_at,
            joined=bool(self._records),
            conversations=bool(self._turns),
        )
        save_checksums(self.store, shard.id, data)
        self.store.write(shard.key, data)
        self.shards.append(shard)
        self._clear()


class Place(NamedTuple):
    """Where a document is stored."""

    shard: Shard
    row: int


class Documents(NamedTuple):
    """The positions of a shard's documents among its tokens."""

    starts: Array
    lengths: Array
    hashes: Array


def read_columns(store: Store, shard: Shard, *names: str) -> Any:
    """Reads only the bytes of the columns named."""
    numbers = [_COLUMNS.index(name) if name in _COLUMNS else len(_COLUMNS) for name in names]
    with store.open(shard.key) as file:
        return deserialize(file, store.path(shard.key), numbers)


def read_documents(store: Store, shard: Shard) -> Documents:
    batch = read_columns(store, shard, "length", "hash")
    lengths = view(batch["length"]).astype(np.int64)
    if lengths.sum() != shard.tokens:
        raise DamagedError(store.path(shard.key))
    return Documents(np.cumsum(lengths) - lengths, lengths, view(batch["hash"]))


def read_turns(store: Store, shard: Shard) -> Array:
    """The positions among a shard's tokens at which its conversations' targets begin and end, in turn. No hash but the
    file's covers them, so all of it is read."""
    batch = deserialize(read_whole(store, shard), store.path(shard.key))
    starts, turns = view(batch["tokens"].offsets)[:-1], batch["turns"]
    return np.asarray(view(turns.values) + np.repeat(starts, np.diff(view(turns.offsets))))


def turns_of(loss_mask: Array) -> Array:
    """The offsets at which targets begin and end."""
    return np.flatnonzero(np.diff(loss_mask, prepend=False, append=False))


def loss_mask_at(turns: Array, start: int, length: int) -> Array:
    """Whether each token of a span is a target. `turns` are positions at which targets begin and end."""
    return np.asarray(np.searchsorted(turns, np.arange(start, start + length), "right") % 2 == 1)


def read_whole(store: Store, shard: Shard) -> bytes:
    return SHARDS.read(store, shard.id)


def read_checksums(store: Store, shard: Shard) -> Array:
    """If they are missing or damaged, they are made again from the shard."""
    sums = load_checksums(store, shard.id)
    return save_checksums(store, shard.id, read_whole(store, shard)) if sums is None else sums


def read_document(store: Store, shard: Shard, spec: TokenizerSpec, start: int, length: int, hash: int) -> Ids:
    width = spec.dtype.itemsize
    with store.open(shard.key) as file:
        data = file.read_at(length * width, shard.tokens_at + start * width)
    if xxhash.xxh3_64_intdigest(data) != hash:
        raise DamagedError(store.path(shard.key))
    return np.frombuffer(data, spec.dtype)
