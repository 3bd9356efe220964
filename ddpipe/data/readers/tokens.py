"""Reads other tools' token files. Each document is yielded as its ids, without BOS or EOS."""

import csv
import io
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ddpipe.data.readers.records import MAX_RECORD_BYTES, File, Part, Records, too_large
from ddpipe.data.readers.streams import HEAD_BYTES, Stream, compression_of, open_bytes, open_raw
from ddpipe.data.tokenizer import Ids, TokenizerSpec
from ddpipe.errors import UserError

MEGATRON_MAGIC = b"MMIDIDX\0\0"
LLMC_TYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}
NUMPY_MAGIC = b"\x93NUMPY"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK_IDS = 2**20
_UNWRITTEN_ZEROS = 4096  # so many trailing zeros are space that a writer allocated and never filled


def read_tokens(kind: str, part: Part, spec: TokenizerSpec) -> Records:
    with open_raw(part.file.address) as stream:
        if compression_of(stream.peek(16)):
            raise UserError(f"{part.file.address} is a compressed token file. Decompress it first.")
    match kind:
        case "megatron":
            documents = _read_megatron(part)
        case "datatrove":
            documents = _read_datatrove(part)
        case "dolma" if part.sidecars:
            documents = _read_dolma(part)
        case _:
            documents = _read_unindexed(part, spec)
    for number, ids in enumerate(documents, 1):
        if len(ids) and (ids.max() >= spec.vocab_size or (ids.dtype.kind == "i" and ids.min() < 0)):
            raise UserError(
                f"{part.file.address}, document {number}, has ids outside the {spec.vocab_size:,} of "
                "data.tokenizer. Name the tokenizer that wrote the file."
            )
        if len(ids) > _UNWRITTEN_ZEROS and not ids[-_UNWRITTEN_ZEROS:].any():
            raise _unfinished(part.file)
        start, end = 0, len(ids)
        while start < end and ids[start] in (spec.bos, spec.eos):
            start += 1
        while start < end and ids[end - 1] == spec.eos:
            end -= 1
        yield number, ids[start:end]


def _damaged(file: File, cause: str) -> UserError:
    return UserError(f"{file.address} is damaged: {cause}. Write or fetch it again.")


def _unfinished(file: File) -> UserError:
    return _damaged(file, "it ends in zeros, so its writer probably crashed")


def _open_index(part: Part, suffix: str) -> Stream:
    if not part.sidecars:
        raise UserError(f"{part.file.address} needs its {suffix} file beside it, which says where documents end.")
    return open_raw(part.sidecars[0].address)


def _split_at(file: File, ends: Ids, dtype: str | None = None) -> Iterator[Ids]:
    """Splits a file's ids at the documents' `ends`. Without `dtype`, the file's size gives the width of an id."""
    total = int(ends[-1]) if len(ends) else 0
    width = np.dtype(dtype).itemsize if dtype else file.size // total if total else 2
    lengths = np.diff(ends, prepend=0)
    if width * total != file.size or not (dtype or width in (2, 4)) or (lengths < 0).any():
        raise _damaged(file, f"its index counts {total:,} tokens, which does not fit its {file.size:,} bytes")
    with open_raw(file.address) as stream:
        for number, length in enumerate(map(int, lengths), 1):
            if length * width > MAX_RECORD_BYTES:
                raise too_large(file, number)
            yield np.frombuffer(stream.read(length * width), dtype or f"<u{width}")


def _read_megatron(part: Part) -> Iterator[Ids]:
    with _open_index(part, ".idx") as stream:
        index = stream.read()
    try:
        magic, version, code, sequences, edges = struct.unpack_from("<9sQBQQ", index)
        dtype = _MEGATRON_TYPES[code]
        lengths = np.frombuffer(index, "<i4", sequences, 34)
        starts = np.frombuffer(index, "<i8", sequences, 34 + 4 * sequences)
        firsts = np.frombuffer(index, "<i8", edges, 34 + 12 * sequences)
    except (struct.error, KeyError, ValueError, OverflowError):
        raise _damaged(part.sidecars[0], "it is cut short, or its ids are not integers") from None
    if (magic, version) != (MEGATRON_MAGIC, 1):
        raise _damaged(part.sidecars[0], "it is not a Megatron index of version 1")
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if not np.array_equal(starts, offsets[:-1] * np.dtype(dtype).itemsize):
        raise _damaged(part.sidecars[0], "its lengths do not add up to its offsets, a fault of some old writers")
    if not edges or firsts[0] or firsts[-1] != sequences or (np.diff(firsts) < 0).any():
        raise _damaged(part.sidecars[0], "its documents do not cover its sequences")
    return _split_at(part.file, offsets[firsts[1:]], dtype)


def _read_datatrove(part: Part) -> Iterator[Ids]:
    if "chunk_shuffled" in part.file.name:
        raise UserError(
            f"{part.file.address} was shuffled in chunks, which loses where documents end. "
            "Use datatrove's files from before that step."
        )
    with _open_index(part, ".ds.index") as stream:
        index = stream.read()
    return _split_at(part.file, np.frombuffer(index, "<i8", len(index) // 8))


def _read_dolma(part: Part) -> Iterator[Ids]:
    try:
        with open_bytes(part.sidecars[0].address) as stream:
            rows = filter(None, csv.reader(io.TextIOWrapper(stream, "latin-1", newline="")))
            spans: Any = np.fromiter(((int(row[0]), int(row[1])) for row in rows), np.dtype((np.int64, 2)))
    except (ValueError, IndexError, csv.Error):
        raise _damaged(part.sidecars[0], "its rows do not start with two offsets") from None
    if not np.array_equal(spans[:, 0], np.concatenate([[0], spans[:, 1]])[:-1]):
        raise _damaged(part.sidecars[0], "its documents leave gaps or overlap")
    return _split_at(part.file, spans[:, 1])


def _read_unindexed(part: Part, spec: TokenizerSpec) -> Iterator[Ids]:
    """Splits a file with no index at each EOS. A document that continues in the next file belongs to this one."""
    runs = _split_at_eos(part.file, spec)
    pending, seen_eos = next(runs), False
    for run in runs:
        if len(pending) and (seen_eos or not part.follows):
            yield pending
        pending, seen_eos = run, True
    if not seen_eos and len(pending) and (part.sidecars or not part.follows):
        raise UserError(
            f"{part.file.address} has no end-of-text id (EOS, {spec.eos}), so its documents cannot be told apart. "
            "Name the tokenizer that wrote it in data.tokenizer, or set data.eos."
        )
    for following in part.sidecars:
        pending = np.concatenate([pending, next(_split_at_eos(following, spec))])
    if len(pending) and (seen_eos or not part.follows):
        yield pending


def _split_at_eos(file: File, spec: TokenizerSpec) -> Iterator[Ids]:
    """Like `str.split`, yields one more run of ids than the file has EOS ids, including empty runs."""
    pending: list[Ids] = [np.empty(0, spec.dtype)]
    for block in _blocks(file, spec):
        *closed, rest = np.split(block, np.flatnonzero(block == spec.eos) + 1)
        for run in closed:
            yield np.concatenate([*pending, run[:-1]])
            pending = []
        pending.append(rest)
        if sum(ids.nbytes for ids in pending) > MAX_RECORD_BYTES:
            raise too_large(file, f"with no end-of-text id (EOS, {spec.eos})")
    yield np.concatenate(pending)


def _blocks(file: File, spec: TokenizerSpec) -> Iterable[Ids]:
    with open_raw(file.address) as stream:
        dtype, count = _read_header(stream, spec)
        start = stream.tell()
        if (file.size - start) % dtype.itemsize or count not in (None, (file.size - start) // dtype.itemsize):
            raise _damaged(file, "it is cut short")
        if file.size - start > _UNWRITTEN_ZEROS:
            stream.seek(file.size - _UNWRITTEN_ZEROS)
            if not any(stream.read()):
                raise _unfinished(file)
            stream.seek(start)
        while data := stream.read(_BLOCK_IDS * dtype.itemsize):
            yield np.frombuffer(data, dtype)


def _read_header(stream: Stream, spec: TokenizerSpec) -> tuple[np.dtype[Any], int | None]:
    """Returns the ids' type, and their count if the file has a header."""
    head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    if head[:4] in LLMC_TYPES:
        return np.dtype(LLMC_TYPES[head[:4]]), int.from_bytes(stream.read(1024)[8:12], "little")
    if head.startswith(NUMPY_MAGIC):
        arrays = np.lib.format
        read = arrays.read_array_header_1_0 if arrays.read_magic(stream) == (1, 0) else arrays.read_array_header_2_0
        shape, _, dtype = read(stream)
        if dtype.kind not in "iu" or len(shape) != 1:
            raise ValueError(f"it holds {dtype} in the shape {shape}, not a row of ids")
        return dtype, shape[0]
    return headerless_dtype(head, spec), None


def headerless_dtype(head: bytes, spec: TokenizerSpec) -> np.dtype[Any]:
    """Infers the width of ids that have no header. Narrow ids, if read as wide ones, far exceed any vocabulary."""
    for kind in map(np.dtype, ("<u8", "<u4")):
        ids = np.frombuffer(head, kind, len(head) // kind.itemsize)
        if len(ids) > 1 and ids.max() < spec.vocab_size:
            return kind
    return np.dtype("<u2")


def is_streaming_chunk(head: bytes) -> bool:
    """Recognizes litdata's chunks and Mosaic's shards, which start with a sample count N and N + 1 offsets."""
    words = np.frombuffer(head, "<u4", len(head) // 4).astype(np.int64)
    offsets = words[1 : words[0] + 2] if len(words) > 2 else words[:0]
    return len(offsets) > 1 and offsets[0] == 4 * (words[0] + 2) and bool((np.diff(offsets) >= 0).all())
