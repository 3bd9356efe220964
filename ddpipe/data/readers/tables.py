"""Parquet and Arrow."""

from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from ddpipe.data.readers.records import MAX_RECORD_BYTES, NoSuchFieldError, Part, Records, as_text, too_large
from ddpipe.data.readers.streams import Stream, seekable
from ddpipe.errors import UserError

_BATCH_BYTES = 2**22


def _open_parquet(file: Any) -> Any:
    from pyarrow import parquet

    return parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)


def read_parquet(part: Part, field: str) -> Records:
    with seekable(part.file.address) as file:
        table = _open_parquet(file)
        if not table.metadata.num_rows:  # an empty frame's columns are missing, or of no real type
            return
        _find(table.schema_arrow, part, field)
        record_number = 0
        for number in range(*part.row_groups or (table.num_row_groups,)):
            group = table.metadata.row_group(number)
            if group.total_byte_size > MAX_RECORD_BYTES * max(1, group.num_rows):
                raise too_large(part.file, record_number + 1)
            rows = min(1024, max(1, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            batches = table.iter_batches(rows, [number], [field], use_threads=False)
            yield from _texts(batches, field, part, record_number)
            record_number += group.num_rows


def split_parquet(part: Part, size: int) -> Iterator[Part]:
    """Runs of row groups of about `size` bytes, once unpacked."""
    with seekable(part.file.address) as file:
        metadata = _open_parquet(file).metadata
    first, held, offsets = 0, 0, []
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        held += group.total_byte_size
        for column in map(group.column, range(group.num_columns)):
            start = column.dictionary_page_offset or column.data_page_offset
            offsets += [start, start + column.total_compressed_size]
        if held >= size or number == metadata.num_row_groups - 1:
            yield Part(part.file, (min(offsets), max(offsets)), (first, number + 1))
            first, held, offsets = number + 1, 0, []


def read_arrow(stream: Stream, part: Part, field: str) -> Records:
    if not stream.peek(6).startswith(b"ARROW1"):
        record_number = 0
        while stream.peek(1):  # streams may be joined by `cat`
            reader = pa.ipc.open_stream(stream)
            for record in _texts(reader, field, part, record_number):
                record_number = record[0]
                yield record
        return
    with seekable(part.file.address) as file:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from _texts(batches, field, part)


def _columns(fields: Iterable[Any]) -> Iterator[tuple[list[str], Any]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from (([field.name, *path], kind) for path, kind in _columns(field.type))
        else:
            yield [field.name], field.type.value_type if pa.types.is_dictionary(field.type) else field.type


def _find(schema: Any, part: Part, field: str) -> list[str]:
    columns = {".".join(path): (path, kind) for path, kind in _columns(schema)}
    if field not in columns:
        raise NoSuchFieldError(part.file, field, list(columns))
    path, kind = columns[field]
    if not str(kind).removeprefix("large_").startswith(("string", "binary", "null")):
        raise UserError(f"{part.file.address}: {field!r} holds {kind}, not text. Set the source's text_field.")
    return path


def _texts(batches: Iterable[Any], field: str, part: Part, record_number: int = 0) -> Records:
    for batch in filter(len, batches):
        path = _find(batch.schema, part, field)
        column = batch.column(path[0])
        for name in path[1:]:
            column = column.flatten()[column.type.get_field_index(name)]
        for start in range(0, len(column), 1024):
            # As bytes, so that invalid UTF-8 costs one record and not the batch.
            for value in column.slice(start, 1024).cast(pa.large_binary()).to_pylist():
                record_number += 1
                if value and len(value) > MAX_RECORD_BYTES:
                    raise too_large(part.file, record_number)
                yield record_number, as_text(value)
