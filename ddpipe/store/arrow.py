"""Writing and reading the store's Arrow files with no copies, and without making pyarrow load pandas."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ddpipe.store.files import FORMAT, DamagedError, check_format

Array = NDArray[Any]


def column(values: Array) -> Any:
    values = np.ascontiguousarray(values)
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])


def list_column(values: Array, offsets: Array) -> Any:
    return pa.LargeListArray.from_arrays(column(offsets.astype(np.int64)), column(values))


def text_column(texts: list[str]) -> Any:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.Array.from_buffers(pa.string(), len(texts), [None, *map(pa.py_buffer, (offsets, b"".join(encoded)))])


def bytes_column(data: bytes, offsets: Array) -> Any:
    buffers = [None, pa.py_buffer(offsets.astype(np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def offsets_of(array: Any) -> Array:
    """Returns the offsets of a column that `bytes_column` made."""
    return np.frombuffer(array.buffers()[1], np.int64, len(array) + 1, 8 * array.offset)


def view(array: Any) -> Array:
    dtype = str(array.type)
    return np.frombuffer(array.buffers()[1] or b"", dtype, len(array), array.offset * np.dtype(dtype).itemsize)


def serialize(columns: Mapping[str, Any], version: int = FORMAT) -> Any:
    """An uncompressed IPC file with one batch, so that each column is one run of bytes."""
    batch = pa.RecordBatch.from_arrays(list(columns.values()), list(columns), metadata={"format": str(version)})

    def write(sink: Any) -> Any:
        with pa.ipc.new_file(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return sink

    buffer = pa.py_buffer(np.zeros(write(pa.MockOutputStream()).size(), np.uint8))
    write(pa.FixedSizeBufferWriter(buffer))
    return buffer


def deserialize(source: Any, where: str, fields: list[int] | None = None, newest: int = FORMAT) -> Any:
    """The file's batch, or just some fields of it."""
    try:
        reader = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False))
        batch = reader.get_batch(0)
        version = int(reader.schema.metadata[b"format"])
    except (pa.ArrowException, OSError, KeyError, TypeError, ValueError):
        raise DamagedError(where) from None
    check_format(version, where, newest)
    return batch
