"""Cutting a source into work units, in a way that depends on nothing but its files."""

from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from ddpipe.data.readers import format_of, naming
from ddpipe.data.readers.records import MAX_RECORD_BYTES, File, Part
from ddpipe.data.readers.streams import HEAD, chunks, is_plain, open_raw
from ddpipe.data.readers.tables import split_parquet
from ddpipe.ids import make_id, make_key
from ddpipe.recipe.data import Source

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
        return make_id(self.source.text_field, self.source.format, repr(self.parts))

    def fingerprint(self) -> str:
        """A hash of the content and of how it is read, wherever the files lie and whenever they were written."""
        parts = [
            [part.file.name, part.bytes, part.row_groups, part.follows, _hash(part.file, part)]
            + [_hash(file, Part(file)) for file in part.sidecars]
            for part in self.parts
        ]
        return make_id(self.source.text_field, self.source.format, parts)


def make_units(source: Source, parts: list[Part]) -> Iterator[Unit]:
    group: list[Part] = []
    for part in parts:
        if part.file.size >= TINY_BYTES:
            yield from (Unit(source, (piece,)) for piece in _split(part, source))
            continue
        group.append(part)
        # A hash of the name ends a group, so a new file changes one group and not all that follow.
        if make_key(part.file.name) % GROUP_BYTES < part.file.size + _OPENING_COST:
            yield Unit(source, tuple(group))
            group = []
    if group:
        yield Unit(source, tuple(group))


def _split(part: Part, source: Source) -> list[Part]:
    size = part.file.size
    if size <= UNIT_BYTES // 4:
        return [part]
    with naming(part.file), open_raw(part.file.address) as stream:
        kind = format_of(part, source) if is_plain(stream.peek(HEAD)[:HEAD]) else None
        if kind == "parquet":
            return list(split_parquet(part, UNIT_BYTES))
    if kind == "jsonl" and size > UNIT_BYTES:
        return [Part(part.file, (at, min(at + UNIT_BYTES, size))) for at in range(0, size, UNIT_BYTES)]
    return [part]


def _hash(file: File, part: Part) -> str:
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
