"""Joining the records of a group into one document, wherever they lie.

A work unit's texts are sorted by group and stored. Merged, each group's records stand together and in order, and are
tokenized as one text, so that a joined document has the ids that it would have had as a single record.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import orjson
import xxhash
from pydantic import BaseModel

from ddpipe.data.histogram import count_lengths
from ddpipe.data.progress import Mapper, Progress
from ddpipe.data.readers.fields import Fields, naturally
from ddpipe.data.readers.records import Part
from ddpipe.data.shard import Shard, ShardWriter
from ddpipe.data.sorting import SLICE_BYTES, Rows, Run, Slice, files_of, slices, write_run
from ddpipe.data.tokenizer import BATCH_CHARACTERS, LIBRARY_VERSION, TokenizerSpec, load_tokenizer
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import bytes_column
from ddpipe.store.files import Store

FOLDER = "texts"
PREFIX = 16
"""A key is a hash of the group, the record's order, its file for sorting and by name, and `_PLACE`."""
_PLACE = struct.Struct(">QQ")  # the byte at which its part of the file starts, and its number there
JOINT = "\n\n"


class RunWriter:
    """Collects records, and stores a run whenever one is full."""

    def __init__(self, store: Store) -> None:
        self.store, self.runs = store, list[Run]()
        self._keys: list[bytes] = []
        self._texts: list[bytes] = []
        self._size, self._file = 0, ("", b"")

    def add(self, text: str, fields: Fields, part: Part, record_number: int) -> None:
        if self._file[0] != (name := part.file.name):
            self._file = name, b"\0%s\0%s" % (naturally(name), name.encode())
        place = self._file[1] + _PLACE.pack(part.bytes[0] if part.bytes else 0, record_number)
        # One that stays alone is a group of its own. No text starts with that byte.
        group = b"\xff" + place if (value := fields.group) is None else value.encode(errors="surrogatepass")
        self._keys.append(xxhash.xxh3_128_digest(group) + fields.order + place)
        self._texts.append(text.encode())
        self._size += len(self._keys[-1]) + len(self._texts[-1]) + 100
        if self._size >= SLICE_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._keys:
            order = sorted(range(len(self._keys)), key=self._keys.__getitem__)
            columns = ([own[at] for at in order] for own in (self._keys, self._texts))
            rows = Rows(*(bytes_column(b"".join(own), np.cumsum([0, *map(len, own)])) for own in columns))
            self._keys, self._texts, self._size = [], [], 0
            self.runs.append(write_run(self.store, rows, FOLDER))


class Joined(BaseModel):
    """The receipt of a slice, or of a whole source."""

    shards: list[Shard]
    records: list[list[int]]
    """The records' histogram, as `count_lengths` gives it. A record counts as its share of its document's bytes."""


def join_source(
    runs: list[Run],
    records_before: Mapping[tuple[str, int], int],
    store: Store,
    spec: TokenizerSpec,
    cluster: Mapper,
    progress: Progress,
    write_runs: Callable[[], object],
) -> Joined:
    """`records_before` is by file and first byte, for the parts of large files. `write_runs` sees to it that the
    runs' files are there, and is called only if they are needed."""
    id, stored = make_id(sorted(files_of(runs)), spec.model_dump(), LIBRARY_VERSION), store.sizes("shards")
    if whole := _recall(store, id, stored.get):
        return whole
    write_runs()
    work = functools.partial(_join, id=id, store=store, spec=spec, records_before=records_before)
    with slices(runs, PREFIX, store, cluster) as every:
        joined = {}
        for at, own in cluster.map(work, every, sum(block.size for run in runs for block in run) / 4e7):
            joined[at] = own
            progress("join", len(joined), len(every))
    whole = Joined(
        shards=[shard for at in sorted(joined) for shard in joined[at].shards],
        records=np.sum([own.records for own in joined.values()], 0).tolist(),
    )
    store.save(f"receipts/{id}.json", whole)
    return whole


def _recall(store: Store, id: str, size_of: Callable[[str], int | None]) -> Joined | None:
    found = store.find(f"receipts/{id}.json", Joined)
    return found if found and all(size_of(shard.key) == shard.size for shard in found.shards) else None


def _join(
    own: Slice, id: str, store: Store, spec: TokenizerSpec, records_before: Mapping[tuple[str, int], int]
) -> Joined:
    if done := _recall(store, id := make_id(id, own.low.hex()), store.size):
        return done
    tokenizer, writer, lengths = load_tokenizer(store, spec), ShardWriter(store, spec), [np.empty(0)]
    for batch in _batches(own.read(store)):
        texts = [JOINT.encode().join(text for _, text in group) for group in batch]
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
    done = Joined(shards=writer.shards, records=count_lengths(np.concatenate(lengths).round()).tolist())
    store.save(f"receipts/{id}.json", done)
    return done


def _batches(rows: Rows) -> Iterator[list[list[tuple[bytes, bytes]]]]:
    some = ((column[at : at + 256].to_pylist() for column in rows) for at in range(0, len(rows.keys), 256))
    pairs = itertools.chain.from_iterable(zip(*own, strict=True) for own in some)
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
    """The files and numbers of the records that a stretch of a joined document touches, told by counting its lines.
    Under a tokenizer that loses line ends, those are all of the document's."""
    records = orjson.loads(members)
    ends = np.cumsum([lines + len(JOINT) for *_, lines in records])
    if document.count("\n") == ends[-1] - len(JOINT):
        lines = (before + text[: len(text) - len(text.lstrip("\n"))]).count("\n"), (before + text.rstrip()).count("\n")
        first, last = np.searchsorted(ends, lines, "right")
        records = records[first : max(first, last) + 1]
    return [(file, number) for file, number, _ in records]
