"""JSON lines, and JSON arrays or indented objects."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

import orjson

from ddpipe.data.readers.records import (
    MAX_RECORD_BYTES,
    NoSuchFieldError,
    Part,
    Records,
    Rejected,
    as_text,
    too_large,
    well_formed,
)
from ddpipe.data.readers.streams import HEAD, Stream
from ddpipe.errors import UserError

_HOPELESS = 20_000  # records in a row without the field, from the start
_DECODER = json.JSONDecoder(strict=False, parse_int=float)
_BETWEEN = re.compile(r"[\s,\ufeff\x1a\x1e]*")


class _Field:
    """Takes the text from records, and notices when a whole file lacks the field."""

    def __init__(self, name: str, part: Part) -> None:
        self.name, self.path, self.part = name, name.split("."), part
        self.found, self.missed = False, 0
        self.seen: dict[str, None] = {}

    def text(self, record: Any) -> str | Rejected:
        try:
            if self.name in record:
                value = record[self.name]
            else:
                value = record
                for key in self.path:
                    value = value[key]
        except (KeyError, TypeError):
            self.missed += 1
            if self.missed <= 100:
                self.seen |= dict.fromkeys(_fields(record))
            if self.missed >= _HOPELESS and not self.found:
                self.check()
            return Rejected.missing
        self.found = True
        return as_text(value)

    def check(self) -> None:
        telling = not self.part.bytes or self.missed >= 1000  # the last range of a file may be a few lines
        if self.missed and not self.found and telling:
            raise NoSuchFieldError(self.part.file, self.name, list(self.seen))


def _fields(record: Any, depth: int = 3) -> Iterator[str]:
    for key, value in record.items() if isinstance(record, dict) else ():
        inner = list(_fields(value, depth - 1)) if depth else []
        yield from [f"{key}.{name}" for name in inner] or [key]


def read_lines(stream: Stream, part: Part, text_field: str) -> Records:
    """Record numbers count from the part's first line."""
    field = _Field(text_field, part)
    start, end = part.bytes or (0, float("inf"))
    if start:
        stream.seek(start - 1)
        while (skipped := stream.readline(HEAD)) and not skipped.endswith(b"\n") and stream.tell() < end:
            pass
    at, number = stream.tell() if part.bytes else 0, 0
    while at < end and (line := stream.readline(HEAD)):
        number += 1
        if len(line) == HEAD:
            line = _rest_of(line, stream, part, number)
        at += len(line)
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:
            yield from ((number, text) for text in _read_leniently(line, field))
        else:
            yield number, field.text(record)
    field.check()


def _rest_of(line: bytes, stream: Stream, part: Part, number: int) -> bytes:
    """Read a long line piece by piece, so that one past the limit is never held twice."""
    pieces = [line]
    while not pieces[-1].endswith(b"\n") and (piece := stream.readline(HEAD)):
        pieces.append(piece)
        if (len(pieces) - 1) * HEAD >= MAX_RECORD_BYTES:
            if part.bytes and part.bytes[0]:
                raise too_large(part.file, f"{number} after byte {part.bytes[0]:,}")
            raise too_large(part.file, number)
    return b"".join(pieces)


def _read_leniently(line: bytes, field: _Field) -> list[str | Rejected | None]:
    """A line that strict JSON refuses may be blank, hold NaN, or be two records joined by `cat`."""
    try:
        text = line.decode()
    except UnicodeDecodeError:
        return [Rejected.invalid_utf8]
    found: list[str | Rejected | None] = []
    at = 0
    while (at := _skip(text, at)) < len(text):
        try:
            record, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            return [*found, Rejected.invalid_json]
        found.append(well_formed(field.text(record), Rejected.lone_surrogate))
    return found or [None]


def _skip(text: str, at: int) -> int:
    return _BETWEEN.match(text, at).end()  # type: ignore[union-attr]


def read_values(stream: Stream, part: Part, text_field: str) -> Records:
    """The elements of arrays, or objects one after another. A string element is itself the text."""
    field = _Field(text_field, part)
    for number, record in enumerate(_values(stream, part), 1):
        text = record if isinstance(record, str) else field.text(record)
        escaped_byte = isinstance(text, str) and not text.isascii() and re.search("[\udc80-\udcff]", text)
        yield number, well_formed(text, Rejected.invalid_utf8 if escaped_byte else Rejected.lone_surrogate)
    field.check()


def _values(stream: Stream, part: Part) -> Iterator[Any]:
    decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
    text, at, number, in_array, ended = "", 0, 1, False, False
    while (at := _skip(text, at)) < len(text) or not ended:
        if text[at : at + 1] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = _DECODER.raw_decode(text, at)
            if end < len(text) or ended:
                yield value
                at, number = end, number + 1
                continue
        except (json.JSONDecodeError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            if ended or not ("Unterminated" in cause or getattr(error, "pos", 0) > len(text) - 16):
                raise UserError(
                    f"{part.file.address}, record {number}, is not valid JSON ({cause}), and what follows "
                    "cannot be told apart from it. Mend the file."
                ) from None
        held = len(text) - at
        if held > MAX_RECORD_BYTES:
            raise too_large(part.file, number)
        more = stream.read(max(HEAD, min(held, MAX_RECORD_BYTES - held)))
        text, at, ended = text[at:] + decode(more, not more), 0, not more
    if in_array:
        raise UserError(f"{part.file.address} is cut short: its JSON array never closes. Fetch it again.")
