"""Work units: cutting a source into them, in a way that depends on nothing but its files; tokenizing one; and the
receipt that lets a rerun skip it.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import xxhash
from pydantic import BaseModel, Field

from ddpipe.data.doubts import has_64_bit_ids, inspect
from ddpipe.data.grouping import RunWriter
from ddpipe.data.listing import stat_file
from ddpipe.data.readers import format_of, naming, read
from ddpipe.data.readers.fields import Fields
from ddpipe.data.readers.records import MAX_RECORD_BYTES, File, Part, Rejected
from ddpipe.data.readers.streams import HEAD, chunks, is_plain, open_raw
from ddpipe.data.readers.tables import split_parquet
from ddpipe.data.shard import Shard, ShardWriter
from ddpipe.data.sorting import Run, files_of
from ddpipe.data.tokenizer import BATCH_CHARACTERS, LIBRARY_VERSION, TokenizerSpec, load_tokenizer
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.recipe.ids import make_id, make_key
from ddpipe.store import hub
from ddpipe.store.files import FORMAT, Store

UNIT_BYTES = 2**26
TINY_BYTES = 2**20
GROUP_BYTES = 2**24
_OPENING_COST = 2**13  # in bytes, so that a group of the tiniest files still ends


@dataclass(frozen=True)
class Unit:
    """What one task tokenizes: a file, a range of a large one, or a group of tiny ones."""

    source: Source
    parts: tuple[Part, ...]

    @property
    def size(self) -> int:
        return sum(part.bytes[1] - part.bytes[0] if part.bytes else part.file.size for part in self.parts)

    @property
    def stamp(self) -> str:
        """Stays the same while the files are untouched, and costs no reading."""
        return make_id(*self.source.reading, repr(self.parts))

    def fingerprint(self) -> str:
        """A hash of the content and of how it is read, wherever the files lie and whenever they were written."""
        parts = [
            [part.file.name, part.bytes, part.row_groups, part.follows, _hash(part.file, part)]
            + [_hash(file, Part(file)) for file in part.sidecars]
            for part in self.parts
        ]
        return make_id(*self.source.reading, parts)


def make_units(source: Source, parts: list[Part], store: Store) -> Iterator[Unit]:
    group: list[Part] = []
    pieces = _pieces(source, [part for part in parts if part.file.size > UNIT_BYTES // 4], store)
    for part in parts:
        if part.file.size >= TINY_BYTES:
            yield from (Unit(source, (piece,)) for piece in pieces.get(part, [part]))
            continue
        group.append(part)
        # A hash of the name ends a group, so a new file changes one group and not all that follow.
        if make_key(part.file.name) % GROUP_BYTES < part.file.size + _OPENING_COST:
            yield Unit(source, tuple(group))
            group = []
    if group:
        yield Unit(source, tuple(group))


class Splits(BaseModel):
    """The bytes and row groups of large files' parts, so that an untouched file is not even opened."""

    known: dict[str, list[tuple[tuple[int, int] | None, tuple[int, int] | None]]] = {}


def _pieces(source: Source, large: list[Part], store: Store) -> dict[Part, list[Part]]:
    key = f"fingerprints/{make_id('splits', source.path, source.name)}.json"
    earlier = (large and store.find(key, Splits)) or Splits()
    stamps = [make_id(*source.reading, own.file.name, own.file.size, own.file.stamp, UNIT_BYTES) for own in large]

    def split(part: Part, stamp: str) -> list[Part]:
        known = earlier.known.get(stamp, ())
        return [replace(part, bytes=span, row_groups=groups) for span, groups in known] or _split(part, source)

    with ThreadPoolExecutor(16 if "://" in source.path else 1) as pool:
        pieces = dict(zip(stamps, pool.map(split, large, stamps), strict=True))
    now = Splits(known={stamp: [(part.bytes, part.row_groups) for part in own] for stamp, own in pieces.items()})
    if now != earlier:
        store.save(key, now)
    return dict(zip(large, pieces.values(), strict=True))


def _split(part: Part, source: Source) -> list[Part]:
    size = part.file.size
    with naming(part.file), open_raw(part.file.address) as stream:
        kind = format_of(part, source) if is_plain(stream.peek(HEAD)[:HEAD]) else None
        if kind == "parquet":
            return list(split_parquet(part, UNIT_BYTES))
    if kind in ("jsonl", "lines") and size > UNIT_BYTES:
        return [Part(part.file, (at, min(at + UNIT_BYTES, size))) for at in range(0, size, UNIT_BYTES)]
    return [part]


def _hash(file: File, part: Part) -> str:
    if file.pinned:
        return file.stamp
    digest = xxhash.xxh3_128()
    with naming(file), open_raw(file.address) as stream:
        if not part.bytes:
            for chunk in chunks(stream):
                digest.update(chunk)
            return digest.hexdigest()
        # A range of lines also depends on the byte before it, and runs on to its last line's end.
        start, end = max(0, part.bytes[0] - 1), part.bytes[1] - 1
        stream.seek(start)
        for at in range(start, end, HEAD):
            digest.update(stream.read(min(HEAD, end - at)))
        if part.row_groups:
            digest.update(stream.read(1))
            stream.seek(file.size - 8)
            stream.seek(file.size - 8 - int.from_bytes(stream.read(4), "little"))
            digest.update(stream.read())  # the footer, which says what the bytes mean
        else:
            for _ in range(MAX_RECORD_BYTES // HEAD + 1):
                digest.update(line := stream.readline(HEAD))
                if not line or line.endswith(b"\n"):
                    break
    return digest.hexdigest()


LISTED = 10_000
"""Rejected records are listed up to this many for each unit, file and reason. The rest are only counted."""
_LARGEST_CORPUS = 10**9  # records


class Receipt(BaseModel, validate_by_name=True, serialize_by_alias=True):
    shards: list[Shard] = []
    rejected: dict[str, dict[str, list[int]]] = {}
    """Record numbers, by file and reason."""
    unlisted: dict[str, dict[str, int]] = {}
    """How many more there are."""
    last_record: int = Field(0, alias="places")
    """The last line or row read."""
    doubts: dict[str, str] | None = None
    """What `inspect` said of each file. None in a receipt from before there was such a look."""
    unseen: list[str] = []
    """The fields that the source names, and that no record had."""
    fields: list[str] = []
    """Then, some that they had."""
    lacking: dict[str, list[str]] = {}
    """The same as `unseen`, for each file that has records."""
    runs: list[Run] = []
    """With `group_by`: its texts, in place of shards."""
    texts: int = 0
    filtered: int = 0
    """By `where`. They are not listed."""

    def is_whole(self, size_of: Callable[[str], int | None], with_texts: bool = True) -> bool:
        stored = all(size_of(shard.key) == shard.size for shard in self.shards)
        return stored and (not with_texts or all(map(size_of, files_of(self.runs))))

    def reject(self, file: str, reason: str, record_numbers: list[int]) -> None:
        listed = self.rejected.setdefault(file, {}).setdefault(reason, [])
        room = LISTED - len(listed)
        listed += record_numbers[:room]
        if len(record_numbers) > room:
            counts = self.unlisted.setdefault(file, {})
            counts[reason] = counts.get(reason, 0) + len(record_numbers) - room

    def note_fields(self, file: str, read: Fields) -> None:
        self.unseen = sorted(read.unseen.intersection(self.unseen))
        self.fields = list(dict.fromkeys(self.fields) | read.others)[:40] if self.unseen else []
        if read.unseen and read.others:
            self.lacking[file] = sorted(read.unseen)


def receipt_key(fingerprint: str, spec: TokenizerSpec) -> str:
    return f"receipts/{make_id(fingerprint, spec.model_dump(), LIBRARY_VERSION, FORMAT)}.json"


def build_unit(
    unit: Unit, store: Store, spec: TokenizerSpec, max_bad_fraction: float
) -> tuple[str, str, Receipt, bool]:
    """The unit's fingerprint, its receipt with its key, and whether it had to be tokenized."""
    files = [file for part in unit.parts for file in (part.file, *part.sidecars)]
    hub.listed.update({file.address: (file.size, file.stamp) for file in files if file.pinned})
    fingerprint = unit.fingerprint()
    key = receipt_key(fingerprint, spec)
    receipt = store.find(key, Receipt)
    if receipt and not receipt.is_whole(store.size):
        receipt = None
    if receipt and receipt.doubts is None:
        receipt = _brought_up_to_date(receipt, unit, spec)
    built, looked = not receipt, not receipt or receipt.doubts is None
    if looked:
        doubts = {part.file.name: doubt for part in unit.parts if (doubt := inspect(part, unit.source, spec))}
        receipt = receipt or _tokenize(unit, store, spec, max_bad_fraction)
        receipt.doubts = doubts
    assert receipt
    for file in (file for file in files if not file.pinned):
        # Times differ between machines that mount one disk, so the content has the last word.
        with naming(file):
            now = stat_file(file.address, file.name)
        if now != file and (now.size != file.size or unit.fingerprint() != fingerprint):
            raise UserError(f"{file.address} changed while it was read. Run again once it is written.")
    if looked:
        store.save(key, receipt)
    return fingerprint, key, receipt, built


def _brought_up_to_date(old: Receipt, unit: Unit, spec: TokenizerSpec) -> Receipt | None:
    """An old receipt may list any number of records, and is wrong about 64-bit ids, which were read as 32-bit."""
    if any(has_64_bit_ids(part, unit.source, spec) for part in unit.parts):
        return None
    receipt = Receipt(shards=old.shards, last_record=old.last_record)
    for file, reasons in old.rejected.items():
        for reason, record_numbers in reasons.items():
            receipt.reject(file, reason, record_numbers)
    return receipt


def _tokenize(unit: Unit, store: Store, spec: TokenizerSpec, max_bad_fraction: float) -> Receipt:
    receipt, writer = Receipt(unseen=unit.source.fields), ShardWriter(store, spec)
    batch: list[tuple[Part, int, str]] = []
    empty, grouped = Rejected.empty.name, RunWriter(store)

    def encode() -> None:
        encoded = load_tokenizer(store, spec).encode_documents([text for _, _, text in batch], spec.eos)
        for (part, record_number, text), ids in zip(batch, encoded, strict=True):
            if len(ids):
                writer.add(ids, len(text) if text.isascii() else len(text.encode()), part.file.name, record_number)
            else:
                receipt.reject(part.file.name, empty, [record_number])
        batch.clear()

    characters, bad, record_number = 0, 0, 0
    most_bad = max(10**6, max_bad_fraction * _LARGEST_CORPUS)  # no corpus has enough good records to make up for more
    for part in unit.parts:
        blank: list[int] = []  # a file may have millions, so they are noted in bulk
        filtered, fields = 0, Fields(unit.source) if unit.source.fields else None
        for record_number, record in read(part, unit.source, spec, fields):
            if record is Rejected.filtered:
                filtered += 1
            elif isinstance(record, Rejected):
                receipt.reject(part.file.name, record.name, [record_number])
                if (bad := bad + 1) > most_bad:
                    raise UserError(
                        f"{part.file.address} has over {most_bad:,.0f} unreadable records, more than "
                        f"data.max_bad_fraction allows in any corpus (the last: {record_number:,}, {record.name}). "
                        "Mend it, or raise data.max_bad_fraction."
                    )
            elif record is None:
                continue
            elif not len(record) or (isinstance(record, str) and record.isspace()):
                blank.append(record_number)
                if len(blank) == LISTED:
                    receipt.reject(part.file.name, empty, blank)
                    blank = []
            elif isinstance(record, str) and fields and unit.source.group_by:
                grouped.add(record, fields, part, record_number)
                receipt.texts += 1
            elif isinstance(record, str):
                batch.append((part, record_number, record))
                characters += len(record) + 64
                if characters >= BATCH_CHARACTERS:
                    encode()
                    characters = 0
            else:
                writer.add(record, 0, part.file.name, record_number)
        if blank:
            receipt.reject(part.file.name, empty, blank)
        receipt.filtered += filtered
        if fields:
            receipt.note_fields(part.file.name, fields)
    if batch:
        encode()
    writer.flush()
    grouped.flush()
    receipt.shards, receipt.runs, receipt.last_record = writer.shards, grouped.runs, record_number
    return receipt
