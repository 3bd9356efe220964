"""Reads JSON lines, JSON arrays, and sequences of indented JSON objects."""

import codecs
import functools
import json
import operator
import re
import shlex
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

import orjson

from ddpipe.data.readers.conversations import conversation_of
from ddpipe.data.readers.fields import ABSENT, Fields
from ddpipe.data.readers.records import (
    MAX_LEADING_REJECTS,
    MAX_RECORD_BYTES,
    Conversation,
    NoSuchFieldError,
    Part,
    Records,
    Rejected,
    as_text,
    check_value_count,
    for_conversations,
    join_texts,
    reject_surrogates,
    too_large,
)
from ddpipe.data.readers.streams import HEAD_BYTES, Stream
from ddpipe.data.readers.text import numbered_lines
from ddpipe.data.readers.values import EXACT_FROM, parse_number
from ddpipe.errors import UserError

# Accepts NaN and raw control characters, which orjson refuses, and keeps the digits of numbers that it would round.
_DECODER = json.JSONDecoder(
    strict=False, parse_float=parse_number, parse_int=lambda digits: (int if len(digits) < 40 else Decimal)(digits)
)
# Besides spaces and commas: byte-order marks, DOS's end-of-file character and RFC 7464's record separator.
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a\x1e]*")
_VALUE_SEPARATORS = b",:[{"
_BLANK, _REFUSED = object(), object()


class _TextField:
    """Extracts each record's text or conversation, and raises an error if the whole file lacks the text field."""

    def __init__(self, names: list[str], part: Part, fields: Fields | None, chat: bool) -> None:
        self.names, self.part, self.fields, self.chat = names, part, fields, chat
        self.single = names[0] if len(names) == 1 and not chat else None
        self.found, self.missed = False, 0
        self.other_fields: dict[str, None] = {}
        self.records, self.wrapper = 0, ""

    def text(self, record: Any) -> str | Conversation | Rejected:
        self.records += 1
        if self.fields and not self.fields.keeps(
            [_value(record, name) for name in self.fields.names], lambda: _field_names(record)
        ):
            self.found = self.found or any(_value(record, name) is not ABSENT for name in self.names)
            return Rejected.filtered
        if type(record) is dict and type(plain := record.get(self.single)) is str:  # nearly every record
            self.found = True
            return plain
        text = self._nested_or_rejected(record)
        if self.records == 1 and text in (Rejected.missing, Rejected.not_text) and isinstance(record, dict):
            self.wrapper = _describe_wrapper(record, self.names[0].split(".")[0])
        return text

    def _nested_or_rejected(self, record: Any) -> str | Conversation | Rejected:
        values = [_value(record, name) for name in self.names]
        if all(value is ABSENT for value in values):
            self.missed += 1
            if self.missed <= 100:
                self.other_fields |= dict.fromkeys(_field_names(record))
            if self.missed >= MAX_LEADING_REJECTS and not self.found:
                self.check()
            return Rejected.missing
        self.found = True
        if self.chat:
            return conversation_of(self.names[0], lambda name: None if (v := _value(record, name)) is ABSENT else v)
        return join_texts([Rejected.missing if value is ABSENT else as_text(value) for value in values])

    def is_rounded(self, record: Any) -> bool:
        """Whether a number that is compared may have lost digits: orjson parses integers beyond 64 bits as floats."""
        return bool(self.fields and any(_has_large_float(_value(record, name)) for name in self.fields.names))

    def check(self) -> None:
        if self.records == 1 and self.wrapper:
            raise UserError(f"{self.part.file.address} is one JSON object that {self.wrapper}.")
        conclusive = not self.part.bytes or self.missed >= 1000  # the last range of a file may be a few lines
        if self.missed and not self.found and conclusive:
            raise NoSuchFieldError(self.part.file, self.names[0], list(self.other_fields))


def _value(record: Any, name: str) -> Any:
    try:
        return record[name] if name in record else functools.reduce(operator.getitem, name.split("."), record)
    except (KeyError, TypeError):
        return ABSENT


def _has_large_float(value: Any) -> bool:
    if type(value) in (list, dict):
        return any(map(_has_large_float, value.values() if type(value) is dict else value))
    return type(value) is float and abs(value) >= EXACT_FROM


def _describe_wrapper(record: dict[str, Any], field: str) -> str:
    """If this object is a wrapper around the real records, says how and gives the remedy. Otherwise returns ""."""

    def is_dict_of_dicts(value: Any) -> bool:
        return isinstance(value, dict) and bool(value) and all(isinstance(inner, dict) for inner in value.values())

    lists = {key: value[0] for key, value in record.items() if isinstance(value, list) and value}
    has_text = any(isinstance(value, str) and len(value) > 100 for value in record.values())
    for key, first in lists.items():
        if isinstance(first, dict) and {"role", "from"} & first.keys():
            return f"has a conversation in {key[:60]!r}. {for_conversations(key[:60]).removesuffix('.')}"
        if isinstance(first, dict) and (field in first or not has_text):
            return (
                f"has its records in the list {key[:60]!r}. ddpipe reads a document from each line, or each element "
                f"of a top-level array. Unwrap it with jq -c {shlex.quote(f'.[{json.dumps(key[:60])}][]')}"
            )
    levels = [record, *record.values()] if is_dict_of_dicts(record) else []
    numbered = any(level and all(label.isdigit() for label in level) for level in levels)
    if numbered or (levels and field in record) or {"columns", "data"} <= set(lists) or field in lists:
        return (
            "holds a whole table, by columns or by row labels, as pandas' to_json() writes by default. "
            'Write one record per line, with to_json(path, orient="records", lines=True)'
        )
    return ""


def _field_names(record: Any, depth: int = 3) -> Iterator[str]:
    """Yields the record's field names, with nested ones as `meta.body`."""
    for key, value in record.items() if isinstance(record, dict) else ():
        inner = list(_field_names(value, depth - 1)) if depth else []
        yield from [f"{key}.{name}" for name in inner] or [key]


def read_jsonl(stream: Stream, part: Part, names: list[str], fields: Fields | None, chat: bool) -> Records:
    field = _TextField(names, part, fields, chat)
    for number, line in numbered_lines(stream, part):
        if len(line) > HEAD_BYTES:
            check_value_count(line, _VALUE_SEPARATORS, part.file, number)
        try:
            record = _BLANK if line.isspace() else orjson.loads(line)
        except orjson.JSONDecodeError:
            record = _REFUSED
        if record is _REFUSED or (fields and field.is_rounded(record)):
            yield from ((number, text) for text in _read_leniently(line, field))
        else:
            yield number, None if record is _BLANK else field.text(record)
    field.check()


def parse_lines(stream: Stream, part: Part) -> Iterator[Any]:
    """Yields each line's value, or None if it does not parse."""
    for number, line in numbered_lines(stream, part):
        check_value_count(line, _VALUE_SEPARATORS, part.file, number)
        try:
            yield _DECODER.decode(line.decode())
        except (ValueError, RecursionError):
            yield None


def _read_leniently(line: bytes, field: _TextField) -> Iterator[str | Conversation | Rejected | None]:
    """Parses a line that orjson refused. It may be blank, hold NaN, or be two records joined by `cat`."""
    try:
        text = line.decode()
    except UnicodeDecodeError:
        yield Rejected.invalid_utf8
        return
    if (at := _next_record(text, 0)) == len(text):
        yield None
    while at < len(text):
        try:
            record, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            yield Rejected.invalid_json
            return
        yield reject_surrogates(field.text(record), Rejected.lone_surrogate)
        at = _next_record(text, at)


def _next_record(text: str, at: int) -> int:
    return _BETWEEN_RECORDS.match(text, at).end()  # type: ignore[union-attr]


def read_json(stream: Stream, part: Part, names: list[str], fields: Fields | None, chat: bool) -> Records:
    """Reads the elements of arrays, or objects one after another. A string element is itself the text."""
    field = _TextField(names, part, fields, chat)
    for number, record in enumerate(parse_values(stream, part), 1):
        text = field.text({names[0]: record} if isinstance(record, str) else record)
        escaped_byte = isinstance(text, str) and not text.isascii() and re.search("[\udc80-\udcff]", text)
        yield number, reject_surrogates(text, Rejected.invalid_utf8 if escaped_byte else Rejected.lone_surrogate)
    field.check()


def parse_values(stream: Stream, part: Part) -> Iterator[Any]:
    """Parses one value at a time, and reads more of the file whenever a value may be incomplete."""
    decode = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode
    text, at, number, in_array, ended = "", 0, 1, False, False
    while (at := _next_record(text, at)) < len(text) or not ended:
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
                    f"{part.file.address}, record {number}, is not valid JSON ({cause}), so the start of the "
                    "next record cannot be found. Fix the file."
                ) from None
        buffered = len(text) - at
        if buffered > MAX_RECORD_BYTES:
            raise too_large(part.file, number)
        check_value_count(text := text[at:], _VALUE_SEPARATORS, part.file, number)
        more = stream.read(max(HEAD_BYTES, min(buffered, MAX_RECORD_BYTES - buffered)))
        text, at, ended = text + decode(more, not more), 0, not more
    if in_array:
        raise UserError(f"{part.file.address} is cut short: its JSON array never closes. Fetch it again.")
