"""Common Crawl's WET files, and text files that are one document each."""

from ddpipe.data.readers.records import MAX_RECORD_BYTES, Part, Records, as_text, too_large
from ddpipe.data.readers.streams import HEAD, Stream, chunks
from ddpipe.errors import UserError


def read_text(stream: Stream, part: Part) -> Records:
    data = bytearray()
    for chunk in chunks(stream):
        data += chunk
        if len(data) > MAX_RECORD_BYTES:
            raise too_large(part.file, 1)
    yield 1, as_text(bytes(data).replace(b"\r\n", b"\n"))


def read_wet(stream: Stream, part: Part) -> Records:
    number = 0
    while line := stream.readline(HEAD):
        if line.isspace():
            continue
        number += 1
        headers = {}
        while header := stream.readline(HEAD).strip():
            name, _, value = header.partition(b":")
            headers[name.lower()] = value.strip()
        length = headers.get(b"content-length", b"")
        whole = line.startswith(b"WARC/") and length.isdigit()
        if whole and int(length) > MAX_RECORD_BYTES:
            raise too_large(part.file, number)
        if not whole or len(body := stream.read(int(length))) < int(length):
            raise UserError(f"{part.file.address} is damaged or cut short at record {number}. Fetch it again.")
        if headers.get(b"warc-type") == b"response":
            raise UserError(f"{part.file.address} is a WARC file of raw pages. Use its WET file, which has the text.")
        if headers.get(b"warc-type") == b"conversion":
            yield number, as_text(body)
