"""Opens local and remote files, decompresses them by their magic bytes, and converts text to UTF-8."""

import codecs
import io
import json
import lzma
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from ddpipe.errors import UserError
from ddpipe.store import hub
from ddpipe.store.files import locate

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

HEAD_BYTES = 2**18
"""How many bytes format detection sees, and the size of each read."""
READ_ERRORS = (OSError, EOFError, ValueError, lzma.LZMAError, zstd.ZstdError, pa.ArrowException)
"""What the libraries raise on a file that is damaged or cut short."""

Stream = io.BufferedReader

_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
}
_MAGIC = re.compile(b"|".join(b"(?P<%b>%b)" % (name.encode(), magic) for name, magic in _COMPRESSIONS.items()))


def compression_of(head: bytes) -> str | None:
    found = _MAGIC.match(head)
    return found.lastgroup if found else None


def open_raw(address: str) -> Stream:
    if "://" not in address:
        return Path(address).open("rb", buffering=HEAD_BYTES)  # type: ignore[return-value]
    if address.startswith(hub.SCHEME):
        return io.BufferedReader(hub.open_file(address), HEAD_BYTES)
    return io.BufferedReader(_open_file(address), 2**23)


def _open_file(address: str) -> Any:
    if address.startswith(hub.SCHEME):
        return pa.PythonFile(open_raw(address), "r")
    system, path = locate(address)
    return system.open_input_file(path)


def is_splittable(head: bytes) -> bool:
    """Whether the file can be read from any line feed on: it is uncompressed UTF-8 whose lines end in one."""
    return not (compression_of(head) or _only_carriage_returns(head)) and json.detect_encoding(head).startswith("utf-8")


def _only_carriage_returns(head: bytes) -> bool:
    return b"\n" not in head and b"\r" in head[:-1]


@contextmanager
def open_bytes(address: str) -> Iterator[Stream]:
    """Opens a file decompressed. Concatenated streams are all read, and a truncated one raises an error."""
    with open_raw(address) as stream:
        for _layer in range(2):  # a download is sometimes compressed once more
            if compression := compression_of(stream.peek(16)):
                stream = io.BufferedReader(_decompressed(stream, compression), HEAD_BYTES)
        yield stream


def _decompressed(stream: Stream, compression: str) -> Any:
    match compression:
        case "xz":
            return _IteratorFile(_decompress_xz(stream))
        case "zstd":  # pyarrow's refuses the windows of `zstd --long=28` and up
            return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})
    return pa.CompressedInputStream(stream, compression)


def _decompress_xz(stream: Stream) -> Iterator[bytes]:
    """Replaces `lzma.open`, which stops silently at padding or at a later stream that is damaged."""
    data = stream.read(HEAD_BYTES)
    while data:
        decoder = lzma.LZMADecompressor()
        while not decoder.eof:
            if decoder.needs_input and not (data := data or stream.read(HEAD_BYTES)):
                raise EOFError("its xz stream does not end")
            yield decoder.decompress(data, HEAD_BYTES)
            data = b""
        data = decoder.unused_data.lstrip(b"\0")
        while not data and (more := stream.read(HEAD_BYTES)):
            data = more.lstrip(b"\0")


@contextmanager
def open_seekable(address: str) -> Iterator[Any]:
    """Opens a Parquet or Arrow file for random access, which compression around the whole file rules out."""
    with _open_file(address) as file:
        if compression := compression_of(file.read_at(16, 0)):
            raise UserError(f"{address} is a Parquet or Arrow file inside {compression}. Decompress it first.")
        file.seek(0)
        yield file


def as_utf8(stream: Stream, address: str) -> Stream:
    """Converts text to UTF-8 with no byte-order mark, and classic Mac line endings to line feeds.

    The encoding is never guessed: it is UTF-8 unless a byte-order mark says otherwise.
    """
    encoding = json.detect_encoding(stream.peek(4))
    if encoding.endswith(("-le", "-be")):  # no byte-order mark, so the library guessed from zero bytes
        raise UserError(
            f"{address} starts with zero bytes, so it is damaged, in no format that ddpipe reads, or UTF-16 or "
            "UTF-32 with no byte-order mark. Save it as UTF-8, or move it out of the source."
        )
    if encoding in ("utf-16", "utf-32"):
        texts = codecs.iterdecode(chunks(stream), encoding, "surrogatepass")
        stream = _stream_of(text.encode(errors="surrogatepass") for text in texts)
    elif encoding == "utf-8-sig":
        stream.read(3)
    if _only_carriage_returns(stream.peek(HEAD_BYTES)):
        lines = io.TextIOWrapper(stream, "latin-1")  # translates line endings, and keeps every other byte
        stream = _stream_of(text.encode("latin-1") for text in iter(lambda: lines.read(HEAD_BYTES), ""))
    return stream


def chunks(stream: Stream) -> Iterator[bytes]:
    return iter(lambda: stream.read(HEAD_BYTES), b"")


class _IteratorFile(io.RawIOBase):
    """A readable file over an iterator of byte strings."""

    def __init__(self, source: Iterator[bytes]) -> None:
        self._source, self._rest = filter(None, source), b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._rest
        while len(data) < len(buffer) and (more := next(self._source, b"")):  # so `peek` sees a full head
            data += more
        size = min(len(buffer), len(data))
        buffer[:size], self._rest = data[:size], data[size:]
        return size


def _stream_of(source: Iterator[bytes]) -> Stream:
    return io.BufferedReader(_IteratorFile(source), HEAD_BYTES)
