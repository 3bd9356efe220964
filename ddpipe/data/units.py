"""Work units: how a source is split into them, how one is tokenized, and the manifest that lets a rerun skip it.

The split depends only on the source's files, never on the number of workers.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import xxhash

from ddpipe.data.chat_template import ChatTemplate, TemplateRejection
from ddpipe.data.chat_tokenizer import ChatTokenizer
from ddpipe.data.executor import Builder
from ddpipe.data.grouping import RunWriter
from ddpipe.data.input_warnings import check_file_start
from ddpipe.data.listing import stat_file
from ddpipe.data.readers import format_of, naming_errors, read
from ddpipe.data.readers.fields import SHOWN_VALUES, Fields
from ddpipe.data.readers.records import MAX_RECORD_BYTES, Conversation, File, Part, Rejected
from ddpipe.data.readers.streams import HEAD_BYTES, chunks, is_splittable, open_raw
from ddpipe.data.readers.tables import split_parquet
from ddpipe.data.shard import Shard, ShardWriter
from ddpipe.data.sorting import Run, files_of
from ddpipe.data.tokenizer import BATCH_CHARACTERS, ENCODING_VERSION, TokenizerSpec, load_tokenizer, tokenizer_json
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.recipe.ids import make_id, make_key
from ddpipe.store import hub
from ddpipe.store.artifacts import Artifact, Dependency, Inventory, all_present
from ddpipe.store.files import Store

UNIT_BYTES = 2**26
TINY_BYTES = 2**20
GROUP_BYTES = 2**24
_OPENING_COST = 2**13  # in bytes, so that a group of the tiniest files still ends


@dataclass(frozen=True)
class Unit:
    """What one task tokenizes: a file, a range of a large one, or a group of tiny ones."""

    source: Source
    parts: tuple[Part, ...]
    fingerprint: str | None = None
    """What `hash_content` gives, once that is known."""
    template: ChatTemplate | None = None
    """For conversations, once the tokenizer is known."""

    @property
    def size(self) -> int:
        return sum(part.bytes[1] - part.bytes[0] if part.bytes else part.file.size for part in self.parts)

    @property
    def stamp(self) -> str:
        """A hash of the files' names, sizes and times. It changes when they do, and costs no reading."""
        return make_id(*self.source.reading, repr(self.parts))

    def hash_content(self) -> str:
        """A hash of the content and of how it is read. The files' location and times do not count."""
        parts = [
            [part.file.name, part.bytes, part.row_groups, part.follows, _hash(part.file, part)]
            + [_hash(file, Part(file)) for file in part.sidecars]
            for part in self.parts
        ]
        return make_id(*self.source.reading, parts)


def make_units(source: Source, parts: list[Part], store: Store) -> Iterator[Unit]:
    group: list[Part] = []
    pieces = _pieces(source, [part for part in parts if part.file.size > UNIT_BYTES // 4], store)
    group_bytes = _group_bytes(len(parts)) if source.group_by else GROUP_BYTES
    for part in parts:
        if part.file.size >= TINY_BYTES:
            yield from (Unit(source, (piece,)) for piece in pieces.get(part, [part]))
            continue
        group.append(part)
        # A hash of the name ends a group, so a new file changes one group and not all that follow.
        if make_key(part.file.name) % group_bytes < part.file.size + _OPENING_COST:
            yield Unit(source, tuple(group))
            group = []
    if group:
        yield Unit(source, tuple(group))


def _group_bytes(files: int) -> int:
    """With `group_by`, a unit that changes is joined and stored again. So each file is a unit while there are at most
    1,024, and units grow sixteenfold only when their number has."""
    size = _OPENING_COST
    while files > 1024 and size < GROUP_BYTES:
        size, files = 16 * size, files // 16
    return min(size, GROUP_BYTES)


class Memo(Artifact):
    """A cache of facts about a source's files, which spares a rerun from reading them. It is rewritten as they
    change."""

    def kept_with(self, id: str) -> Iterable[str]:
        return ()


class Splits(Memo):
    """The byte ranges and row groups that large files were split into, so that an unchanged file is not opened."""

    folder_name: ClassVar[str] = "splits"

    known: dict[str, list[tuple[tuple[int, int] | None, tuple[int, int] | None]]] = {}


def _pieces(source: Source, large: list[Part], store: Store) -> dict[Part, list[Part]]:
    id = make_id("splits", source.path, source.name)
    earlier = (large and Splits.find(store, id)) or Splits()
    stamps = [make_id(*source.reading, part.file.name, part.file.size, part.file.stamp, UNIT_BYTES) for part in large]

    def split(part: Part, stamp: str) -> list[Part]:
        known = earlier.known.get(stamp, ())
        return [replace(part, bytes=span, row_groups=groups) for span, groups in known] or _split(part, source)

    with ThreadPoolExecutor(16 if "://" in source.path else 1) as pool:
        pieces = dict(zip(stamps, pool.map(split, large, stamps), strict=True))
    now = Splits(known={stamp: [(part.bytes, part.row_groups) for part in parts] for stamp, parts in pieces.items()})
    if now != earlier:
        now.save(store, id)
    return dict(zip(large, pieces.values(), strict=True))


def _split(part: Part, source: Source) -> list[Part]:
    if _splittable_format(part, source) == "parquet":
        with naming_errors(part.file):
            return list(split_parquet(part, UNIT_BYTES))
    if (size := part.file.size) > UNIT_BYTES and splits_at_lines(part, source):
        return [Part(part.file, (at, min(at + UNIT_BYTES, size))) for at in range(0, size, UNIT_BYTES)]
    return [part]


def splits_at_lines(part: Part, source: Source) -> bool:
    """Whether any range of its file's bytes can be read alone."""
    return _splittable_format(part, source) in ("jsonl", "lines")


def _splittable_format(part: Part, source: Source) -> str | None:
    with naming_errors(part.file), open_raw(part.file.address) as stream:
        return format_of(part, source) if is_splittable(stream.peek(HEAD_BYTES)[:HEAD_BYTES]) else None


def _hash(file: File, part: Part) -> str:
    if file.immutable:
        return file.stamp
    digest = xxhash.xxh3_128()
    with naming_errors(file), open_raw(file.address) as stream:
        if not part.bytes:
            for chunk in chunks(stream):
                digest.update(chunk)
            return digest.hexdigest()
        # A range of lines also depends on the byte before it, and runs on to its last line's end.
        start, end = max(0, part.bytes[0] - 1), part.bytes[1] - 1
        stream.seek(start)
        for at in range(start, end, HEAD_BYTES):
            digest.update(stream.read(min(HEAD_BYTES, end - at)))
        if part.row_groups:
            digest.update(stream.read(1))
            stream.seek(file.size - 8)
            stream.seek(file.size - 8 - int.from_bytes(stream.read(4), "little"))
            digest.update(stream.read())  # the footer, which says what the bytes mean
        else:
            for _ in range(MAX_RECORD_BYTES // HEAD_BYTES + 1):
                digest.update(line := stream.readline(HEAD_BYTES))
                if not line or line.endswith(b"\n"):
                    break
    return digest.hexdigest()


LISTED = 10_000
"""Rejected records are listed up to this many for each unit, file and reason. The rest are only counted."""
_LARGEST_CORPUS = 10**9  # records


class UnitManifest(Artifact):
    """The result of one work unit."""

    folder_name: ClassVar[str] = "receipts"

    shards: list[Shard] = []
    rejected: dict[str, dict[str, list[int]]] = {}
    """Record numbers, by file and reason."""
    unlisted: dict[str, dict[str, int]] = {}
    """How many more rejected records there are, by file and reason."""
    last_record: int = 0
    """The last line or row read."""
    warnings: dict[str, str] = {}
    """Input warnings by file, where its text may not be what the user meant."""
    unseen: list[str] = []
    """The fields that the source names, and that no record had."""
    fields: list[str] = []
    """If any are unseen: some of the fields that the records did have."""
    lacking: dict[str, list[str]] = {}
    """The same as `unseen`, for each file that has records."""
    unmet: dict[str, list[str]] = {}
    """The fields whose `where` condition no record passed, with some of their values."""
    runs: list[Run] = []
    """With `group_by`: its texts, in place of shards."""
    texts: int = 0
    filtered: int = 0
    """The number of records that `where` left out. They are not listed."""
    chat_markers: dict[str, int] = {}
    """How many records spell a chat marker, by one marker that they spell."""
    template_errors: dict[str, int] = {}
    """How many conversations the chat template rejected, by the first few of its messages."""

    def needs(self) -> Iterable[Dependency]:
        return (shard.dependency for shard in self.shards)

    def kept_with(self, id: str) -> Iterable[str]:
        return (shard.key for shard in self.shards)

    def reject(self, file: str, reason: str, record_numbers: list[int]) -> None:
        listed = self.rejected.setdefault(file, {}).setdefault(reason, [])
        room = LISTED - len(listed)
        listed += record_numbers[:room]
        if len(record_numbers) > room:
            counts = self.unlisted.setdefault(file, {})
            counts[reason] = counts.get(reason, 0) + len(record_numbers) - room

    def rejections(self, reason: Rejected) -> int:
        listed = sum(len(reasons.get(reason.name, ())) for reasons in self.rejected.values())
        return listed + sum(reasons.get(reason.name, 0) for reasons in self.unlisted.values())

    def note_fields(self, file: str, read: Fields) -> None:
        self.unseen = sorted(read.unseen.intersection(self.unseen))
        self.fields = list(dict.fromkeys(self.fields) | read.other_fields)[:40] if self.unseen else []
        self.unmet = {
            name: list(dict.fromkeys(values) | read.unmet[name])[: SHOWN_VALUES + 1]
            for name, values in self.unmet.items()
            if name in read.unmet
        }
        if read.unseen and read.other_fields:
            self.lacking[file] = sorted(read.unseen)


def unit_builder(
    store: Store, spec: TokenizerSpec, max_bad_fraction: float, with_texts: bool
) -> Builder[Unit, UnitManifest]:
    """With `with_texts`, a unit of a grouped source is read again if `gc` has removed its sorted texts."""
    id_of = partial(_manifest_id, spec, ENCODING_VERSION)  # this process's version, even if the workers have another
    build = partial(_build, store=store, spec=spec, max_bad_fraction=max_bad_fraction)
    return Builder(UnitManifest, id_of, build, _fingerprinted, _has_texts if with_texts else None)


def _manifest_id(spec: TokenizerSpec, library_version: str, unit: Unit) -> str | None:
    """The 1 is the version of how files are read. Raising it tokenizes every corpus again."""
    template = [unit.template] if unit.template else []
    return unit.fingerprint and make_id(unit.fingerprint, spec.model_dump(), library_version, 1, *template)


def _has_texts(manifest: UnitManifest, files: Store | Inventory) -> bool:
    return all_present(map(Dependency, files_of(manifest.runs)), files)


def _files(unit: Unit) -> list[File]:
    return [file for part in unit.parts for file in (part.file, *part.sidecars)]


def _fingerprinted(unit: Unit) -> Unit:
    hub.listed.update({file.address: (file.size, file.stamp) for file in _files(unit) if file.immutable})
    return replace(unit, fingerprint=unit.hash_content())


def _build(unit: Unit, store: Store, spec: TokenizerSpec, max_bad_fraction: float) -> UnitManifest:
    warnings = {
        part.file.name: warning for part in unit.parts if (warning := check_file_start(part, unit.source, spec))
    }
    manifest = _tokenize(unit, store, spec, max_bad_fraction)
    manifest.warnings = warnings
    for file in (file for file in _files(unit) if not file.immutable):
        # Times differ between machines that mount one disk, so the content has the last word.
        with naming_errors(file):
            now = stat_file(file.address, file.name)
        if now != file and (now.size != file.size or unit.hash_content() != unit.fingerprint):
            raise UserError(f"{file.address} changed while it was read. Run again once it is written.")
    return manifest


def _tokenize(unit: Unit, store: Store, spec: TokenizerSpec, max_bad_fraction: float) -> UnitManifest:
    manifest = UnitManifest(unseen=unit.source.fields, unmet={name: [] for name in unit.source.where})
    writer = ShardWriter(store, spec)
    batch: list[tuple[Part, int, str]] = []
    empty, grouped, tokenizer = Rejected.empty.name, RunWriter(store), load_tokenizer(store, spec)

    def encode() -> None:
        encoded = tokenizer.encode_documents([text for _, _, text in batch], spec.eos)
        for (part, record_number, text), ids in zip(batch, encoded, strict=True):
            if len(ids):
                writer.add(ids, len(text) if text.isascii() else len(text.encode()), part.file.name, record_number)
            else:
                manifest.reject(part.file.name, empty, [record_number])
        batch.clear()

    chat = unit.template and ChatTokenizer(tokenizer_json(store, spec), unit.template)

    def add_conversation(conversation: Conversation, file: str, record_number: int) -> None:
        assert chat
        try:
            ids, loss_mask = chat.encode(conversation)
        except TemplateRejection as error:
            manifest.reject(file, Rejected.rejected_by_template.name, [record_number])
            if (message := str(error)[:200]) in manifest.template_errors or len(
                manifest.template_errors
            ) < SHOWN_VALUES:
                manifest.template_errors[message] = manifest.template_errors.get(message, 0) + 1
            return
        if loss_mask.any():
            writer.add(ids, len(conversation.text.encode()), file, record_number, loss_mask=loss_mask)
        else:
            manifest.reject(file, Rejected.no_assistant_turn.name, [record_number])

    characters, bad, record_number = 0, 0, 0
    most_bad = max(10**6, max_bad_fraction * _LARGEST_CORPUS)  # no corpus has enough good records to make up for more
    for part in unit.parts:
        blank: list[int] = []  # a file may have millions, so they are noted in bulk
        filtered, fields = 0, Fields(unit.source) if unit.source.fields else None
        for record_number, record in read(part, unit.source, spec, fields):
            if isinstance(record, str) and (marker := tokenizer.chat_marker_in(record)):
                manifest.chat_markers[marker] = manifest.chat_markers.get(marker, 0) + 1
            if record is Rejected.filtered:
                filtered += 1
            elif isinstance(record, Rejected):
                manifest.reject(part.file.name, record.name, [record_number])
                if (bad := bad + 1) > most_bad:
                    raise UserError(
                        f"{part.file.address} has over {most_bad:,.0f} unreadable records, more than "
                        f"data.max_bad_fraction allows in any corpus (the last: {record_number:,}, {record.name}). "
                        "Fix it, or raise data.max_bad_fraction."
                    )
            elif record is None:
                continue
            elif isinstance(record, Conversation):
                add_conversation(record, part.file.name, record_number)
            elif not len(record) or (isinstance(record, str) and record.isspace()):
                blank.append(record_number)
                if len(blank) == LISTED:
                    manifest.reject(part.file.name, empty, blank)
                    blank = []
            elif isinstance(record, str) and fields and unit.source.group_by:
                grouped.add(record, fields, part, record_number)
                manifest.texts += 1
            elif isinstance(record, str):
                batch.append((part, record_number, record))
                characters += len(record) + 64
                if characters >= BATCH_CHARACTERS:
                    encode()
                    characters = 0
            else:
                writer.add(record, 0, part.file.name, record_number)
        if blank:
            manifest.reject(part.file.name, empty, blank)
        manifest.filtered += filtered
        if fields:
            manifest.note_fields(part.file.name, fields)
    if batch:
        encode()
    writer.flush()
    grouped.flush()
    manifest.shards, manifest.runs, manifest.last_record = writer.shards, grouped.runs, record_number
    return manifest
