"""Readers turn a file, or a range of one, into numbered records.

A record is a text, a conversation, an array of token ids, or the reason why it was rejected. `read` is the entry point:
`streams` decompresses and decodes the file, `formats` detects its format, and that format's module parses it.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ddpipe.data.readers.csv import first_csv_records, read_csv
from ddpipe.data.readers.fields import Fields
from ddpipe.data.readers.formats import BINARY_FORMATS, TOKEN_FORMATS, detect_binary_format, detect_text_format
from ddpipe.data.readers.json import parse_lines, parse_values, read_json, read_jsonl
from ddpipe.data.readers.records import File, Part, Records, Rejected
from ddpipe.data.readers.streams import HEAD_BYTES, READ_ERRORS, Stream, as_utf8, open_bytes
from ddpipe.data.readers.tables import first_table_records, read_arrow, read_parquet
from ddpipe.data.readers.text import read_lines, read_text, read_wet
from ddpipe.data.readers.tokens import read_tokens
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source


@contextmanager
def naming_errors(file: File) -> Iterator[None]:
    """Turns a library's read error, which does not name the file, into a `UserError` that does."""
    try:
        yield
    except READ_ERRORS as error:
        damaged = "" if getattr(error, "errno", None) else " It may be damaged or cut short: fetch it again."
        raise UserError(f"cannot read {file.address}: {str(error).strip().rstrip('.')}.{damaged}") from None


@contextmanager
def open_part(part: Part, source: Source) -> Iterator[tuple[str, Stream]]:
    """Yields the file's format and its decompressed content, which is UTF-8 if the format is a text format."""
    with naming_errors(part.file), open_bytes(part.file.address) as stream:
        kind = detect_binary_format(stream.peek(HEAD_BYTES), part) if source.format == "auto" else source.format
        if kind not in BINARY_FORMATS:
            stream = as_utf8(stream, part.file.address)
        yield kind or detect_text_format(stream.peek(HEAD_BYTES)[:HEAD_BYTES], part, source.text_fields[0]), stream


def format_of(part: Part, source: Source) -> str:
    with open_part(part, source) as (kind, _):
        return kind


def first_records(part: Part, source: Source, count: int = 50) -> list[dict[str, Any]]:
    """Returns a file's first records with all their fields, or none for a format that has no fields."""
    records: list[Any] = []
    with open_part(part, source) as (kind, stream):
        match kind:
            case "jsonl":
                records += itertools.islice(parse_lines(stream, part), count)
            case "json":
                values = itertools.islice(parse_values(stream, part), count)
                records += ({source.text_fields[0]: value} if isinstance(value, str) else value for value in values)
            case "csv" | "tsv":
                records += first_csv_records(stream.peek(HEAD_BYTES))
            case "parquet" | "arrow":
                records += first_table_records(stream, part, count)
    return [record for record in records if isinstance(record, dict)]


def read(part: Part, source: Source, spec: TokenizerSpec | None, fields: Fields | None = None) -> Records:
    """Yields the part's records. Token files yield none without `spec`, and `where` applies only with `fields`."""
    names, chat = source.text_fields, bool(source.messages_field)
    with open_part(part, source) as (kind, stream):
        if source.separator and kind != "text":
            raise UserError(
                f"{part.file.address} looks like {kind}, and its source has a separator, which is for plain text. "
                "Remove the separator, or set `format: text`."
            )
        if source.group_by and kind in TOKEN_FORMATS:
            raise UserError(f"{part.file.address} holds token ids, but group_by needs text. Remove group_by.")
        match kind:
            case "jsonl":
                yield from read_jsonl(stream, part, names, fields, chat)
            case "json":
                yield from read_json(stream, part, names, fields, chat)
            case "csv" | "tsv":
                yield from read_csv(stream, part, names, kind == "csv", fields, chat)
            case "parquet":
                yield from read_parquet(part, names, fields, chat)
            case "arrow":
                yield from read_arrow(stream, part, names, fields, chat)
            case _ if chat and stream.peek(HEAD_BYTES).strip() and kind != "empty":
                raise UserError(
                    f"{part.file.address} looks like {kind}, which has no fields, and its source has a messages_field. "
                    "Put it in another source."
                )
            case _:
                records = _read_fieldless(kind, stream, part, source, spec)
                if not fields or fields.keeps_file(part.file.name):
                    yield from records
                else:
                    yield from ((number, None if record is None else Rejected.filtered) for number, record in records)


def _read_fieldless(kind: str, stream: Stream, part: Part, source: Source, spec: TokenizerSpec | None) -> Records:
    match kind:
        case "wet":
            yield from read_wet(stream, part)
        case "text":
            yield from read_text(stream, part, source.separator)
        case "lines":
            yield from read_lines(stream, part)
        case _ if spec and kind in TOKEN_FORMATS:
            yield from read_tokens(kind, part, spec)
