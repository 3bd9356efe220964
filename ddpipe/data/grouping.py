"""Implements `group_by`: joins the records of a group into one document, whichever files they are in.

Each work unit stores its texts sorted by group. Merging those runs brings a group's records together in order. They are
tokenized as one text, so a joined document gets the same ids as a single record with that text would.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import ClassVar

import numpy as np
import orjson
import xxhash

from ddpipe.data.executor import Builder, Executor
from ddpipe.data.histogram import count_lengths
from ddpipe.data.readers.fields import Fields, natural_sort_key
from ddpipe.data.readers.records import Part
from ddpipe.data.shard import Shard, ShardWriter
from ddpipe.data.sorting import SLICE_BYTES, Rows, Run, Slice, files_of, slices, write_run
from ddpipe.data.tokenizer import BATCH_CHARACTERS, LIBRARY_VERSION, TokenizerSpec, load_tokenizer
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import bytes_column
from ddpipe.store.artifacts import Artifact, Blobs, Dependency
from ddpipe.store.files import Store

TEXTS = Blobs("texts", ".lz4")
"""No artifact needs them, so `gc` removes them. They are read again only when their source changes."""
PREFIX = 16
"""The bytes of the group's hash, which starts a sort key. The `order_by` value, the file and `_PLACE` follow it."""
_PLACE = struct.Struct(">QQ")  # the byte at which its part of the file starts, and its number there
SEPARATOR = "\n\n"


class RunWriter:
    """Collects records, and stores them as a sorted run whenever there are enough."""

    def __init__(self, store: Store) -> None:
        self.store, self.runs = store, list[Run]()
        self._keys: list[bytes] = []
        self._texts: list[bytes] = []
        self._size, self._file = 0, ("", b"")

    def add(self, text: str, fields: Fields, part: Part, record_number: int) -> None:
        if self._file[0] != (name := part.file.name):
            self._file = name, b"\0%s\0%s" % (natural_sort_key(name), name.encode())
        place = self._file[1] + _PLACE.pack(part.bytes[0] if part.bytes else 0, record_number)
        # A record with no group value is its own group. No UTF-8 text starts with the byte 0xFF.
        group = b"\xff" + place if (value := fields.group) is None else value.encode(errors="surrogatepass")
        self._keys.append(xxhash.xxh3_128_digest(group) + fields.order + place)
        self._texts.append(text.encode())
        self._size += len(self._keys[-1]) + len(self._texts[-1]) + 100
        if self._size >= SLICE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._keys:
            order = sorted(range(len(self._keys)), key=self._keys.__getitem__)
            columns = ([values[at] for at in order] for values in (self._keys, self._texts))
            rows = Rows(*(bytes_column(b"".join(values), np.cumsum([0, *map(len, values)])) for values in columns))
            self._keys, self._texts, self._size = [], [], 0
            self.runs.append(write_run(self.store, rows, TEXTS.folder))


class Joined(Artifact):
    """The joined documents of a slice, or of a whole source."""

    folder_name: ClassVar[str] = "joins"

    shards: list[Shard]
    records: list[list[int]]
    """The histogram of the records' lengths. A record's length is estimated from its share of its document's bytes."""

    def needs(self) -> Iterable[Dependency]:
        return (shard.dependency for shard in self.shards)

    def kept_with(self, id: str) -> Iterable[str]:
        return (shard.key for shard in self.shards)


def join_source(
    executor: Executor,
    runs: list[Run],
    records_before: Mapping[tuple[str, int], int],
    spec: TokenizerSpec,
    write_runs: Callable[[], object],
) -> Joined:
    """`records_before` is by file and first byte, for the parts of large files. `write_runs` makes sure that the
    runs' files are there, and is called only if they are needed."""
    id = make_id(sorted(files_of(runs)), spec.model_dump(), LIBRARY_VERSION)

    def build() -> Joined:
        write_runs()
        join = functools.partial(_join, store=executor.store, spec=spec, records_before=records_before)
        builder = Builder(Joined, functools.partial(_slice_id, id), join)
        with slices(runs, PREFIX, executor.store, executor.cluster) as every:
            seconds = sum(block.size for run in runs for block in run) / 4e7 / len(every)
            parts = executor.cached_map("join", builder, every, lambda _: seconds)
        shards = [shard for part in parts for shard in part.shards]
        return Joined(shards=shards, records=np.sum([part.records for part in parts], 0).tolist())

    return executor.cached(Joined, id, build)


def _slice_id(source_id: str, part: Slice) -> str:
    return make_id(source_id, part.low.hex())


def _join(part: Slice, store: Store, spec: TokenizerSpec, records_before: Mapping[tuple[str, int], int]) -> Joined:
    tokenizer, writer, lengths = load_tokenizer(store, spec), ShardWriter(store, spec), [np.empty(0)]
    for batch in _batches(part.read(store)):
        texts = [SEPARATOR.encode().join(text for _, text in group) for group in batch]
        encoded = tokenizer.encode_documents([text.decode() for text in texts], spec.eos)
        for group, text, ids in zip(batch, texts, encoded, strict=True):
            members = []
            for key, record in group:
                file = key[: -_PLACE.size].rpartition(b"\0")[2].decode()
                start, number = _PLACE.unpack(key[-_PLACE.size :])
                members.append((file, records_before.get((file, start), 0) + number, record.count(b"\n")))
            if len(ids):
                writer.add(ids, len(text), *members[0][:2], orjson.dumps(members).decode())
                sizes = np.array([len(record) for _, record in group])
                lengths.append(sizes * (len(ids) / sizes.sum()) + 1)
    writer.flush()
    return Joined(shards=writer.shards, records=count_lengths(np.concatenate(lengths).round()).tolist())


def _batches(rows: Rows) -> Iterator[list[list[tuple[bytes, bytes]]]]:
    some = ((column[at : at + 256].to_pylist() for column in rows) for at in range(0, len(rows.keys), 256))
    pairs = itertools.chain.from_iterable(zip(*columns, strict=True) for columns in some)
    batch, size = [], 0
    for _, group in itertools.groupby(pairs, lambda pair: pair[0][:PREFIX]):
        batch.append(list(group))
        size += sum(len(text) + 64 for _, text in batch[-1])
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def records_within(members: str, document: str, before: str, text: str) -> list[tuple[str, int]]:
    """Returns the file and number of each record that `text`, a part of a joined document, touches.

    They are found by counting line ends. If the tokenizer loses those, all of the document's records are returned.
    """
    records = orjson.loads(members)
    ends = np.cumsum([lines + len(SEPARATOR) for *_, lines in records])
    if document.count("\n") == ends[-1] - len(SEPARATOR):
        lines = (before + text[: len(text) - len(text.lstrip("\n"))]).count("\n"), (before + text.rstrip()).count("\n")
        first, last = np.searchsorted(ends, lines, "right")
        records = records[first : max(first, last) + 1]
    return [(file, number) for file, number, _ in records]
