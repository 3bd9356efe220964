"""Other tools' token files. Each document comes out as its ids, with no markers."""

import csv
import io
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ddpipe.data.readers.records import MAX_RECORD_BYTES, File, Part, Records, too_large
from ddpipe.data.readers.streams import HEAD, Stream, compression_of, open_bytes, open_raw
from ddpipe.data.tokenizer import Ids, TokenizerSpec
from ddpipe.errors import UserError

MEGATRON_MAGIC = b"MMIDIDX\0\0"
LLMC_TYPES = {struct.pack("<i", 20240520): "<u2", struct.pack("<i", 20240801): "<u4"}
NUMPY_MAGIC = b"\x93NUMPY"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_BLOCK = 2**20
_ZEROS = 4096


def read_tokens(kind: str, part: Part, spec: TokenizerSpec) -> Records:
    with open_raw(part.file.address) as stream:
        if compression_of(stream.peek(16)):
            raise UserError(f"{part.file.address} is a compressed token file. Decompress it first.")
    match kind:
        case "megatron":
            documents = _megatron(part)
        case "datatrove":
            documents = _datatrove(part)
        case "dolma" if part.sidecars:
            documents = _dolma(part)
        case _:
            documents = _unindexed(part, spec)
    for number, ids in enumerate(documents, 1):
        if len(ids) and (ids.max() >= spec.vocab_size or (ids.dtype.kind == "i" and ids.min() < 0)):
            raise UserError(
                f"{part.file.address}, document {number}, has ids outside the {spec.vocab_size:,} of "
                "data.tokenizer. Name the tokenizer that wrote the file."
            )
        if len(ids) > _ZEROS and not ids[-_ZEROS:].any():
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
    return _damaged(file, "it ends in zeros, as a crashed writer leaves it")


def _index(part: Part, suffix: str) -> Stream:
    if not part.sidecars:
        raise UserError(f"{part.file.address} needs its {suffix} file beside it, which says where documents end.")
    return open_raw(part.sidecars[0].address)


def _cut(file: File, ends: Ids, dtype: str | None = None) -> Iterator[Ids]:
    """Documents that lie end to end. With no type given, the file's size tells the ids' width."""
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


def _megatron(part: Part) -> Iterator[Ids]:
    with _index(part, ".idx") as stream:
        index = stream.read()
    try:
        magic, version, code, sequences, edges = struct.unpack_from("<9sQBQQ", index)
        dtype = _MEGATRON_TYPES[code]
        lengths = np.frombuffer(index, "<i4", sequences, 34)
        starts = np.frombuffer(index, "<i8", sequences, 34 + 4 * sequences)
        firsts = np.frombuffer(index, "<i8", edges, 34 + 12 * sequences)
    except (struct.error, KeyError, ValueError, OverflowError):
        raise _damaged(part.sidecars[0], "it is cut short, or its ids are not whole numbers") from None
    if (magic, version) != (MEGATRON_MAGIC, 1):
        raise _damaged(part.sidecars[0], "it is not a Megatron index of version 1")
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    if not np.array_equal(starts, offsets[:-1] * np.dtype(dtype).itemsize):
        raise _damaged(part.sidecars[0], "its lengths do not add up to its offsets, a fault of some old writers")
    if not edges or firsts[0] or firsts[-1] != sequences or (np.diff(firsts) < 0).any():
        raise _damaged(part.sidecars[0], "its documents do not cover its sequences")
    return _cut(part.file, offsets[firsts[1:]], dtype)


def _datatrove(part: Part) -> Iterator[Ids]:
    if "chunk_shuffled" in part.file.name:
        raise UserError(
            f"{part.file.address} was shuffled in chunks, which loses where documents end. "
            "Use datatrove's files from before that step."
        )
    with _index(part, ".ds.index") as stream:
        index = stream.read()
    return _cut(part.file, np.frombuffer(index, "<i8", len(index) // 8))


def _dolma(part: Part) -> Iterator[Ids]:
    try:
        with open_bytes(part.sidecars[0].address) as stream:
            rows = filter(None, csv.reader(io.TextIOWrapper(stream, "latin-1", newline="")))
            spans: Any = np.fromiter(((int(row[0]), int(row[1])) for row in rows), np.dtype((np.int64, 2)))
    except (ValueError, IndexError, csv.Error):
        raise _damaged(part.sidecars[0], "its rows do not start with two offsets") from None
    if not np.array_equal(spans[:, 0], np.concatenate([[0], spans[:, 1]])[:-1]):
        raise _damaged(part.sidecars[0], "its documents leave gaps or overlap")
    return _cut(part.file, spans[:, 1])


def _unindexed(part: Part, spec: TokenizerSpec) -> Iterator[Ids]:
    """Documents lie between markers. One that runs into the next file belongs to this one."""
    runs = _between_markers(part.file, spec)
    pending, marked = next(runs), False
    for run in runs:
        if len(pending) and (marked or not part.follows):
            yield pending
        pending, marked = run, True
    if not marked and len(pending) and (part.sidecars or not part.follows):
        raise UserError(
            f"{part.file.address} has no end-of-text id ({spec.eos}), so its documents cannot be told apart. "
            "Name the tokenizer that wrote it in data.tokenizer, or its marker in data.eos."
        )
    for following in part.sidecars:
        pending = np.concatenate([pending, next(_between_markers(following, spec))])
    if len(pending) and (marked or not part.follows):
        yield pending


def _between_markers(file: File, spec: TokenizerSpec) -> Iterator[Ids]:
    """Like `split`: one more run than there are markers, empty ones too."""
    held: list[Ids] = [np.empty(0, spec.dtype)]
    for block in _blocks(file, spec):
        *closed, rest = np.split(block, np.flatnonzero(block == spec.eos) + 1)
        for run in closed:
            yield np.concatenate([*held, run[:-1]])
            held = []
        held.append(rest)
        if sum(ids.nbytes for ids in held) > MAX_RECORD_BYTES:
            raise too_large(file, f"with no end-of-text id ({spec.eos})")
    yield np.concatenate(held)


def _blocks(file: File, spec: TokenizerSpec) -> Iterable[Ids]:
    with open_raw(file.address) as stream:
        dtype, count = _read_header(stream, spec)
        start = stream.tell()
        if (file.size - start) % dtype.itemsize or count not in (None, (file.size - start) // dtype.itemsize):
            raise _damaged(file, "it is cut short")
        if file.size - start > _ZEROS:
            stream.seek(file.size - _ZEROS)
            if not any(stream.read()):
                raise _unfinished(file)
            stream.seek(start)
        while data := stream.read(_BLOCK * dtype.itemsize):
            yield np.frombuffer(data, dtype)


def _read_header(stream: Stream, spec: TokenizerSpec) -> tuple[np.dtype[Any], int | None]:
    head = stream.peek(HEAD)[:HEAD]
    if head[:4] in LLMC_TYPES:
        return np.dtype(LLMC_TYPES[head[:4]]), int.from_bytes(stream.read(1024)[8:12], "little")
    if head.startswith(NUMPY_MAGIC):
        arrays = np.lib.format
        read = arrays.read_array_header_1_0 if arrays.read_magic(stream) == (1, 0) else arrays.read_array_header_2_0
        shape, _, dtype = read(stream)
        if dtype.kind not in "iu" or len(shape) != 1:
            raise ValueError(f"it holds {dtype} in the shape {shape}, not a row of ids")
        return dtype, shape[0]
    return bare_type(head, spec), None


def bare_type(head: bytes, spec: TokenizerSpec) -> np.dtype[Any]:
    """Bare ids store no width. Narrow ids read as wide ones are far beyond any vocabulary."""
    for kind in map(np.dtype, ("<u8", "<u4")):
        ids = np.frombuffer(head, kind, len(head) // kind.itemsize)
        if len(ids) > 1 and ids.max() < spec.vocab_size:
            return kind
    return np.dtype("<u2")


def is_chunk(head: bytes) -> bool:
    """litdata's chunks and Mosaic's shards start with a count of samples, and one more offset than that."""
    words = np.frombuffer(head, "<u4", len(head) // 4).astype(np.int64)
    offsets = words[1 : words[0] + 2] if len(words) > 2 else words[:0]
    return len(offsets) > 1 and offsets[0] == 4 * (words[0] + 2) and bool((np.diff(offsets) >= 0).all())
