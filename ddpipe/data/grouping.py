"""Implements `group_by`: joins the records of a group into one document, whichever files they are in.

Each work unit stores its texts sorted by group. Merging those runs brings a group's records together in order. They are
tokenized as one text, so a joined document gets the same ids as a single record with that text would.

A second sort brings the joined documents together by their home: the work unit that holds their last record. Each home
is tokenized into shards of its own, and cached by its content. So a new file costs its own groups, and the homes of
the old groups that it adds to.
"""

import functools
import itertools
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import orjson
import xxhash

from ddpipe.data.executor import Builder, Executor
from ddpipe.data.histogram import count_lengths
from ddpipe.data.readers.fields import Fields, natural_sort_key
from ddpipe.data.readers.records import SEPARATOR, Part
from ddpipe.data.shard import Shard, ShardWriter
from ddpipe.data.sorting import SLICE_BYTES, Rows, Run, Slice, files_of, slices, write_run
from ddpipe.data.tokenizer import BATCH_CHARACTERS, ENCODING_VERSION, TokenizerSpec, load_tokenizer
from ddpipe.recipe.data import Source
from ddpipe.recipe.ids import content_id, make_id
from ddpipe.store.arrow import bytes_column, offsets_of
from ddpipe.store.artifacts import Artifact, Blobs, Dependency, Inventory, all_present
from ddpipe.store.files import Store

TEXTS = Blobs("texts", ".lz4")
"""No artifact needs them, so `gc` removes them. They are read again only when their source changes."""
PREFIX = 16
"""The bytes of the group's hash, which starts a sort key. The `order_by` value, the file and `_PLACE` follow it."""
_PLACE = struct.Struct(">QQ")  # the byte at which its part of the file starts, and its number there
_HOME = struct.Struct(">IQI")  # the work unit's files, the byte at which it starts, and a range of its records
_HOME_RECORDS = 2**16  # a compressed file is one work unit, however large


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
            rows = _sorted_rows(self._keys, self._texts)
            self._keys, self._texts, self._size = [], [], 0
            self.runs.append(write_run(self.store, rows, TEXTS.folder))


def _sorted_rows(keys: list[bytes], values: list[bytes]) -> Rows:
    order = sorted(range(len(keys)), key=keys.__getitem__)
    columns = ([column[at] for at in order] for column in (keys, values))
    return Rows(*(bytes_column(b"".join(column), np.cumsum([0, *map(len, column)])) for column in columns))


class Files(NamedTuple):
    """How a source's files are divided into work units."""

    last_names: list[str]
    """The name of each unit's last file, in order."""
    records_before: Mapping[tuple[str, int], int]
    """By file and first byte, for the parts of large files."""


class Joined(Artifact):
    """The joined documents of one home. Each source also has one for all its homes, which spares a rerun the sorting.
    That one is rewritten as the source changes."""

    folder_name: ClassVar[str] = "joins"

    shards: list[Shard]
    records: list[list[int]]
    """The histogram of the records' lengths. A record's length is estimated from its share of its document's bytes."""
    inputs: str = ""
    """For a whole source: an id of what it was joined from."""

    def needs(self) -> Iterable[Dependency]:
        return (shard.dependency for shard in self.shards)

    def kept_with(self, id: str) -> Iterable[str]:
        return (shard.key for shard in self.shards)


def join_source(
    executor: Executor,
    source: Source,
    runs: list[Run],
    files: Files,
    spec: TokenizerSpec,
    write_runs: Callable[[], object],
) -> Joined:
    """`write_runs` makes sure that the runs' files are there, and is called only if they are needed."""
    store, cluster, tokenizer = executor.store, executor.cluster, (spec.model_dump(), ENCODING_VERSION)
    runs_id = make_id(sorted(files_of(runs)), *tokenizer)
    inputs = make_id(runs_id, files.last_names, sorted(files.records_before.items()))
    source_id = make_id(source.path, source.name, source.reading, *tokenizer)
    for id, wanted in ((runs_id, ""), (source_id, inputs)):  # earlier releases stored it under its runs' id
        found = Joined.find(store, id)
        if found and found.inputs == wanted and all_present(found.needs(), Inventory(store)):
            return found

    write_runs()
    size = sum(block.size for run in runs for block in run)
    with slices(runs, PREFIX, store, cluster) as by_group:
        documents = executor.map(functools.partial(_join, store=store, files=files), by_group, size / 2e8, "join")
    with slices(documents, _HOME.size, store, cluster) as by_home:
        tokenize = functools.partial(_tokenize_homes, store=store, spec=spec, library_version=ENCODING_VERSION)
        homes = list(itertools.chain(*executor.map(tokenize, by_home, size / 4e7, "tokenize groups")))
    shards, records = [shard for home in homes for shard in home.shards], np.sum([home.records for home in homes], 0)
    joined = Joined(shards=shards, records=records.tolist(), inputs=inputs)
    joined.save(store, source_id)
    return joined


def _join(part: Slice, store: Store, files: Files) -> Run:
    """Returns a run of documents, keyed by home. Each is a line of JSON about its records, and then its text."""
    rows, keys, documents = part.read(store), [], []
    for _, pairs in itertools.groupby(zip(*map(_elements, rows), strict=True), lambda pair: pair[0][:PREFIX]):
        record_keys, texts = zip(*pairs, strict=True)
        members, places = [], []
        for key, text in zip(record_keys, texts, strict=True):
            file = key[: -_PLACE.size].rpartition(b"\0")[2].decode()
            start, number = _PLACE.unpack(key[-_PLACE.size :])
            members.append((file, files.records_before.get((file, start), 0) + number, text.count(b"\n")))
            places.append((file, start, number))
        file, start, number = max(places)
        keys.append(_HOME.pack(bisect_left(files.last_names, file), start, number // _HOME_RECORDS) + record_keys[0])
        documents.append(orjson.dumps([members, list(map(len, texts))]) + b"\n" + SEPARATOR.encode().join(texts))
    return write_run(store, _sorted_rows(keys, documents))


def _elements(column: Any) -> Iterator[bytes]:
    return itertools.chain.from_iterable(column[at : at + 256].to_pylist() for at in range(0, len(column), 256))


def _tokenize_homes(part: Slice, store: Store, spec: TokenizerSpec, library_version: str) -> list[Joined]:
    """Only the homes that are not stored yet are tokenized."""

    def id_of(documents: Any) -> str:
        start, end = offsets_of(documents)[[0, -1]].tolist()
        return make_id(content_id(documents.buffers()[2][start:end]), spec.model_dump(), library_version)

    rows, builder = part.read(store), Builder(Joined, id_of, functools.partial(_tokenize, store=store, spec=spec))
    counts = [len(list(keys)) for _, keys in itertools.groupby(_elements(rows.keys), lambda key: key[: _HOME.size])]
    bounds = itertools.pairwise(itertools.accumulate(counts, initial=0))
    return [builder.find_or_build(store, rows.values[start:end])[1] for start, end in bounds]


def _tokenize(documents: Any, store: Store, spec: TokenizerSpec) -> Joined:
    tokenizer, writer, lengths = load_tokenizer(store, spec), ShardWriter(store, spec), [np.empty(0)]
    for batch in _batches(_elements(documents)):
        headers, texts = zip(*(document.split(b"\n", 1) for document in batch), strict=True)
        encoded = tokenizer.encode_documents([text.decode() for text in texts], spec.eos)
        for (members, sizes), text, ids in zip(map(orjson.loads, headers), texts, encoded, strict=True):
            if len(ids):
                writer.add(ids, len(text), members[0][0], members[0][1], orjson.dumps(members).decode())
                lengths.append(np.array(sizes) * (len(ids) / sum(sizes)) + 1)
    writer.flush()
    return Joined(shards=writer.shards, records=count_lengths(np.concatenate(lengths).round()).tolist())


def _batches(documents: Iterable[bytes]) -> Iterator[list[bytes]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document) + 64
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
