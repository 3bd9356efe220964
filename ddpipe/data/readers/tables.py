"""Reads Parquet and Arrow files."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from ddpipe.data.readers.conversations import OTHER_FIELDS, conversation_of
from ddpipe.data.readers.fields import ABSENT, Fields
from ddpipe.data.readers.records import (
    MAX_RECORD_BYTES,
    NoSuchFieldError,
    Part,
    Records,
    Rejected,
    as_text,
    for_conversations,
    join_texts,
    too_large,
)
from ddpipe.data.readers.streams import Stream, open_seekable
from ddpipe.errors import UserError

_BATCH_BYTES = 2**22


def _open_parquet(file: Any) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def read_parquet(part: Part, names: list[str], fields: Fields | None, chat: bool) -> Records:
    with open_seekable(part.file.address) as file:
        table = _open_parquet(file)
        if not table.metadata.num_rows:  # an empty DataFrame's columns are missing or untyped
            return
        for name in names:
            _text_column_path(table.schema_arrow, part, name, chat)
        record_number, all_columns = 0, _columns_by_name(table.schema_arrow)
        needed = [*names, *(OTHER_FIELDS if chat else ()), *(fields.names if fields else ())]
        wanted = [name for name in dict.fromkeys(needed) if name in all_columns]
        for number in range(*part.row_groups or (table.num_row_groups,)):
            group = table.metadata.row_group(number)
            if group.total_byte_size > MAX_RECORD_BYTES * max(1, group.num_rows):
                raise too_large(part.file, record_number + 1)
            rows = min(1024, max(1, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            batches = table.iter_batches(rows, [number], wanted, use_threads=False)
            yield from _read_batches(batches, names, part, fields, chat, record_number, all_columns)
            record_number += group.num_rows


def split_parquet(part: Part, size: int) -> Iterator[Part]:
    """Splits a file into consecutive row groups of about `size` bytes, uncompressed."""
    with open_seekable(part.file.address) as file:
        metadata = _open_parquet(file).metadata
    first, total, offsets = 0, 0, []
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        total += group.total_byte_size
        for column in map(group.column, range(group.num_columns)):
            start = column.dictionary_page_offset or column.data_page_offset
            offsets += [start, start + column.total_compressed_size]
        if total >= size or number == metadata.num_row_groups - 1:
            yield Part(part.file, (min(offsets), max(offsets)), (first, number + 1))
            first, total, offsets = number + 1, 0, []


def read_arrow(stream: Stream, part: Part, names: list[str], fields: Fields | None, chat: bool) -> Records:
    if not stream.peek(6).startswith(b"ARROW1"):
        record_number = 0
        while stream.peek(1):  # streams may be joined by `cat`
            reader = pa.ipc.open_stream(stream)
            for record in _read_batches(reader, names, part, fields, chat, record_number):
                record_number = record[0]
                yield record
        return
    with open_seekable(part.file.address) as file:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _read_batches(batches, names, part, fields, chat)


def first_table_records(stream: Stream, part: Part, count: int) -> list[dict[str, Any]]:
    """Reads all columns of the first rows, from Parquet or Arrow."""
    with open_seekable(part.file.address) if stream.peek(6).startswith((b"PAR1", b"ARROW1")) else stream as file:
        if file is stream:
            batches = iter(pa.ipc.open_stream(stream))
        elif stream.peek(4).startswith(b"PAR1"):
            batches = _open_parquet(file).iter_batches(count, use_threads=False)
        else:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        return next((batch.slice(0, count).to_pylist() for batch in batches if len(batch)), [])


def _leaf_columns(fields: Iterable[Any]) -> Iterator[tuple[list[str], Any]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from (([field.name, *path], kind) for path, kind in _leaf_columns(field.type))
        else:
            yield [field.name], field.type.value_type if pa.types.is_dictionary(field.type) else field.type


def _columns_by_name(schema: Any) -> dict[str, tuple[list[str], Any]]:
    """Maps each column's dotted name to its path through structs, and its type."""
    return {".".join(path): (path, kind) for path, kind in _leaf_columns(schema)}


def _text_column_path(schema: Any, part: Part, field: str, chat: bool) -> list[str]:
    if field not in (columns := _columns_by_name(schema)):
        raise NoSuchFieldError(part.file, field, list(columns))
    path, kind = columns[field]
    if not chat and not str(kind).removeprefix("large_").startswith(("string", "binary", "null")):
        has_roles = re.search(r"struct<.*\b(role|from):", str(kind))
        remedy = for_conversations(field) if has_roles else "Set the source's text_field."
        raise UserError(f"{part.file.address}: {field!r} holds {kind}, not text. {remedy}")
    return path


def _column(batch: Any, path: list[str]) -> Any:
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    return column


def _values(column: Any) -> list[Any]:
    """Converts float32 through its shortest decimal form, since 0.7 would otherwise become 0.699999988."""
    return list((column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column).to_pylist())


def _read_batches(
    batches: Iterable[Any],
    names: list[str],
    part: Part,
    fields: Fields | None,
    chat: bool,
    record_number: int = 0,
    all_columns: Iterable[str] = (),
) -> Records:
    """`all_columns` names the file's columns, for when the batches hold only some of them."""
    for whole in filter(len, batches):
        text_paths = [_text_column_path(whole.schema, part, name, chat) for name in names]
        paths = _columns_by_name(whole.schema)
        chat_fields = [name for name in (*names, *OTHER_FIELDS) if name in paths]
        for batch in (whole.slice(start, 1024) for start in range(0, len(whole), 1024)):
            if chat:
                columns = [_column(batch, paths[name][0]).to_pylist() for name in chat_fields]
            else:  # as bytes, so that invalid UTF-8 costs one record and not the batch
                columns = [_column(batch, path).cast(pa.large_binary()).to_pylist() for path in text_paths]
            others = [
                _values(_column(batch, paths[name][0])) if name in paths else [ABSENT] * len(batch)
                for name in (fields.names if fields else ())
            ]
            for texts, *values in zip(zip(*columns, strict=True), *others, strict=True):
                record_number += 1
                if fields and not fields.keeps(values, (all_columns or paths).__iter__):
                    yield record_number, Rejected.filtered
                elif chat:
                    yield record_number, conversation_of(names[0], dict(zip(chat_fields, texts, strict=True)).get)
                elif sum(map(len, filter(None, texts))) > MAX_RECORD_BYTES:
                    raise too_large(part.file, record_number)
                else:
                    yield record_number, join_texts(list(map(as_text, texts)))
