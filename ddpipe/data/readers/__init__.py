"""Readers: a part of a file in, its records out, each a text, ids, or the reason it is neither."""

import lzma
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from ddpipe.data.readers.csv import read_csv
from ddpipe.data.readers.json import read_lines, read_values
from ddpipe.data.readers.records import File, Part, Records
from ddpipe.data.readers.sniff import TOKEN_FORMATS, sniff_binary, sniff_text
from ddpipe.data.readers.streams import HEAD, Stream, as_utf8, open_bytes
from ddpipe.data.readers.tables import read_arrow, read_parquet
from ddpipe.data.readers.text import read_text, read_wet
from ddpipe.data.readers.tokens import read_tokens
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source

_BINARY = ("parquet", "arrow", *TOKEN_FORMATS)


@contextmanager
def naming(file: File) -> Iterator[None]:
    """Libraries' errors do not say which file they are about."""
    try:
        yield
    except (OSError, EOFError, ValueError, lzma.LZMAError, pa.ArrowException) as error:
        damaged = "" if getattr(error, "errno", None) else " It may be damaged or cut short: fetch it again."
        raise UserError(f"cannot read {file.address}: {str(error).strip().rstrip('.')}.{damaged}") from None


@contextmanager
def _open(part: Part, source: Source) -> Iterator[tuple[str, Stream]]:
    with naming(part.file), open_bytes(part.file.address) as stream:
        kind = sniff_binary(stream.peek(HEAD), part) if source.format == "auto" else source.format
        if kind not in _BINARY:
            stream = as_utf8(stream)
        yield kind or sniff_text(stream.peek(HEAD)[:HEAD], part, source.text_field), stream


def format_of(part: Part, source: Source) -> str:
    with _open(part, source) as (kind, _):
        return kind


def read(part: Part, source: Source, spec: TokenizerSpec | None) -> Records:
    """Without a tokenizer, token files give nothing."""
    field = source.text_field
    with _open(part, source) as (kind, stream):
        match kind:
            case "jsonl":
                yield from read_lines(stream, part, field)
            case "json":
                yield from read_values(stream, part, field)
            case "csv" | "tsv":
                yield from read_csv(stream, part, field, quoted=kind == "csv")
            case "parquet":
                yield from read_parquet(part, field)
            case "arrow":
                yield from read_arrow(stream, part, field)
            case "wet":
                yield from read_wet(stream, part)
            case "text":
                yield from read_text(stream, part)
            case _ if spec:
                yield from read_tokens(kind, part, spec)
