"""Shards: immutable Arrow files with a row for each document, named by their content."""

from array import array
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import BaseModel, Field

from ddpipe.data.sums import load_sums, save_sums
from ddpipe.data.tokenizer import Ids, TokenizerSpec
from ddpipe.recipe.ids import content_id
from ddpipe.store.arrow import Array, column, deserialize, list_column, serialize, text_column, view
from ddpipe.store.files import DamagedError, Store

SHARD_BYTES = 2**26
SHARD_DOCUMENTS = 2**20
_COLUMNS = ["tokens", "length", "hash", "text_bytes", "file", "place", "records"]
"""`place` is a document's record number: its line or row in its file. Only joined documents have `records`."""


class Shard(BaseModel, validate_by_name=True, serialize_by_alias=True):
    id: str
    size: int
    documents: int
    tokens: int
    tokens_at: int
    """The byte at which the ids start, so that a row can be read without parsing the file."""
    records_before: int = Field(0, alias="place_base")
    """The lines or rows before this shard's work unit, in a file that was shared among several."""
    joined: bool = False

    @property
    def key(self) -> str:
        return f"shards/{self.id}.arrow"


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

    def add(self, ids: Ids, text_bytes: int, file: str, record_number: int, records: str = "") -> None:
        """Add a document. Its end-of-text id is added here."""
        start, end = self._count, self._count + len(ids) + 1
        if end > len(self._tokens):
            self._tokens = np.concatenate([self._tokens[:start], np.empty(end, self._tokens.dtype)])
        data, self._count = self._tokens[start:end], end
        data[:-1], data[-1] = ids, self.spec.eos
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
            *([text_column(self._records)] if self._records else []),
        ]
        data = serialize(dict(zip(_COLUMNS, columns, strict=False)))
        tokens_at = deserialize(data, "a new shard")["tokens"].values.buffers()[1].address - data.address
        shard = Shard(
            id=content_id(data),
            size=data.size,
            documents=len(lengths),
            tokens=len(tokens),
            tokens_at=tokens_at,
            joined=bool(self._records),
        )
        save_sums(self.store, shard.id, data)
        self.store.write(shard.key, data)
        self.shards.append(shard)
        self._clear()


class Documents(NamedTuple):
    """Where a shard's documents lie among its tokens."""

    starts: Array
    lengths: Array
    hashes: Array


def read_columns(store: Store, shard: Shard, *names: str) -> Any:
    """Reads only the bytes of the columns named."""
    with store.open(shard.key) as file:
        return deserialize(file, store.path(shard.key), [_COLUMNS.index(name) for name in names])


def read_documents(store: Store, shard: Shard) -> Documents:
    batch = read_columns(store, shard, "length", "hash")
    lengths = view(batch["length"]).astype(np.int64)
    if lengths.sum() != shard.tokens:
        raise DamagedError(store.path(shard.key))
    return Documents(np.cumsum(lengths) - lengths, lengths, view(batch["hash"]))


def read_whole(store: Store, shard: Shard) -> bytes:
    data = store.read(shard.key)
    if content_id(data) != shard.id:
        raise DamagedError(store.path(shard.key))
    return data


def read_sums(store: Store, shard: Shard) -> Array:
    """A shard that was stored without them is read whole, once."""
    sums = load_sums(store, shard.id)
    return save_sums(store, shard.id, read_whole(store, shard)) if sums is None else sums


def read_document(store: Store, shard: Shard, spec: TokenizerSpec, start: int, length: int, hash: int) -> Ids:
    width = spec.dtype.itemsize
    with store.open(shard.key) as file:
        data = file.read_at(length * width, shard.tokens_at + start * width)
    if xxhash.xxh3_64_intdigest(data) != hash:
        raise DamagedError(store.path(shard.key))
    return np.frombuffer(data, spec.dtype)
