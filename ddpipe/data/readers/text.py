"""Reads plain text (whole, split at a separator, or by line) and Common Crawl's WET files."""

from collections.abc import Iterator

from ddpipe.data.readers.records import MAX_RECORD_BYTES, Part, Records, as_text, too_large
from ddpipe.data.readers.streams import HEAD_BYTES, Stream, chunks
from ddpipe.errors import UserError


def read_text(stream: Stream, part: Part, separator: str | None) -> Records:
    """Yields the whole file, or the texts between separators. A blank text beside a separator is skipped."""
    delimiter = (separator or "").replace("\r\n", "\n").encode()
    buffer, number = bytearray(), 1
    for chunk in chunks(stream):
        while chunk.endswith(b"\r") and stream.peek(1).startswith(b"\n"):
            chunk += stream.read(1)
        searched = max(0, len(buffer) - len(delimiter))
        buffer += chunk.replace(b"\r\n", b"\n")
        if delimiter and buffer.find(delimiter, searched) >= 0:
            *pieces, buffer = buffer.split(delimiter)
            for piece in pieces:
                yield number, as_text(bytes(piece)) if piece.strip() else None
                number += 1
        if len(buffer) > MAX_RECORD_BYTES:
            remedy = "If it is many documents, set the source's `separator`, or `format: lines`."
            raise UserError(f"{too_large(part.file, number)} {remedy}")
    yield number, as_text(bytes(buffer)) if number == 1 or buffer.strip() else None


def read_lines(stream: Stream, part: Part) -> Records:
    for number, line in numbered_lines(stream, part):
        line = line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n")  # `cat` leaves byte-order marks in mid-file
        yield number, as_text(line) if line.strip() else None


def numbered_lines(stream: Stream, part: Part) -> Iterator[tuple[int, bytes]]:
    """Yields the lines that start within the part, numbered from 1 at the part's start."""
    start, end = part.bytes or (0, float("inf"))
    if start:
        stream.seek(start - 1)
        while (skipped := stream.readline(HEAD_BYTES)) and not skipped.endswith(b"\n") and stream.tell() < end:
            pass
    at, number = stream.tell() if part.bytes else 0, 0
    while at < end and (line := stream.readline(HEAD_BYTES)):
        number += 1
        if len(line) == HEAD_BYTES:
            line = _finish_line(line, stream, part, number)
        at += len(line)
        yield number, line


def _finish_line(line: bytes, stream: Stream, part: Part, number: int) -> bytes:
    """Reads the rest of a long line in pieces, so that a line over the limit is refused before it is copied."""
    pieces = [line]
    while not pieces[-1].endswith(b"\n") and (piece := stream.readline(HEAD_BYTES)):
        pieces.append(piece)
        if (len(pieces) - 1) * HEAD_BYTES >= MAX_RECORD_BYTES:
            if part.bytes and part.bytes[0]:
                raise too_large(part.file, f"{number} after byte {part.bytes[0]:,}")
            raise too_large(part.file, number)
    return b"".join(pieces)


def read_wet(stream: Stream, part: Part) -> Records:
    number = 0
    while line := stream.readline(HEAD_BYTES):
        if line.isspace():
            continue
        number += 1
        headers = {}
        while header := stream.readline(HEAD_BYTES).strip():
            name, _, value = header.partition(b":")
            headers[name.lower()] = value.strip()
        length = headers.get(b"content-length", b"")
        valid = line.startswith(b"WARC/") and length.isdigit()
        if valid and int(length) > MAX_RECORD_BYTES:
            raise too_large(part.file, number)
        if not valid or len(body := stream.read(int(length))) < int(length):
            raise UserError(f"{part.file.address} is damaged or cut short at record {number}. Fetch it again.")
        if headers.get(b"warc-type") == b"response":
            raise UserError(f"{part.file.address} is a WARC file of raw pages. Use its WET file, which has the text.")
        if headers.get(b"warc-type") == b"conversion":
            yield number, as_text(body)
