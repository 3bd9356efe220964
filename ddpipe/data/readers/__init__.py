"""Readers: a part of a file in, its records out, each a text, ids, or the reason it is neither.

A file's format is told from its content. The suffix only settles what content leaves open.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from json import loads  # the name `json` here is the submodule's

from ddpipe.data.readers.csv import is_table, read_csv
from ddpipe.data.readers.fields import Fields
from ddpipe.data.readers.json import read_jsonl, read_values
from ddpipe.data.readers.records import File, Part, Records, Rejected
from ddpipe.data.readers.streams import DAMAGE, HEAD, Stream, as_utf8, open_bytes
from ddpipe.data.readers.tables import read_arrow, read_parquet
from ddpipe.data.readers.text import read_lines, read_text, read_wet
from ddpipe.data.readers.tokens import LLMC_TYPES, NUMPY_MAGIC, is_chunk, read_tokens
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source

TOKEN_FORMATS = ("megatron", "datatrove", "dolma", "llmc", "nanogpt")
_BY_SIDECAR = {".idx": "megatron", ".ds.index": "datatrove", ".csv.gz": "dolma", ".csv": "dolma"}
_BARE_IDS = {"bin": "nanogpt", "npy": "dolma", "ds": "datatrove"}
SHARD_SUFFIXES = {"jsonl", "ndjson", "json", "parquet", "arrow", "csv", "tsv", "wet", "mds", *_BARE_IDS}
WEB_PAGE = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|error)\b", re.IGNORECASE)
PACKED = r"(\.(gz|gzip|zst|zstd|bz2|xz))+$"
_PACKED = re.compile(PACKED)
PROSE = {"md", "markdown", "rst"}
_CONTROL_BYTES = bytes([*range(0x09), *range(0x0E, 0x1A)])
_FOREIGN = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as text or CSV",
    rb"(?s).{257}ustar(\x0000|  \x00)": "a tar archive. Unpack it",
    rb"%PDF-": "a PDF. Extract its text",
    rb"LITPKDS": "a packed dataset of lit-gpt's, which ddpipe does not read. Use the text that it was made from",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def suffix_of(name: str) -> str:
    """In lower case, with no dot, and under any suffixes of compression."""
    stem, _, suffix = _PACKED.sub("", name.lower()).rstrip("/").rpartition("/")[2].rpartition(".")
    return suffix if stem else ""


def sniff_binary(head: bytes, part: Part) -> str | None:
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if head[:4] in LLMC_TYPES:
        return "llmc"
    if head.startswith(NUMPY_MAGIC):
        return "nanogpt"
    for ending, kind in _BY_SIDECAR.items():
        if part.sidecars and part.sidecars[0].name.endswith(ending):
            return kind
    if is_chunk(head) or suffix_of(part.file.name) == "mds":
        raise UserError(
            f"{part.file.address} is in litdata's or Mosaic streaming's own format, which ddpipe does not read. "
            "Use the text that it was made from, or write its samples as JSON lines."
        )
    for magic, what in _FOREIGN.items():
        if re.match(magic, head):
            raise UserError(f"{part.file.address} is {what}, or move it out of the source.")
    return _BARE_IDS.get(suffix_of(part.file.name)) if _is_binary(head) else None


def _is_binary(head: bytes) -> bool:
    sample = head[:4096]
    return len(sample) - len(sample.translate(None, _CONTROL_BYTES)) > 1 + len(sample) // 50


def sniff_text(head: bytes, part: Part, field: str) -> str:
    """`head` is the start of the file as UTF-8."""
    suffix, start = suffix_of(part.file.name), head.lstrip()
    if not part.file.size and re.search(r"\.(gz|zst|bz2|xz|parquet|arrow|bin|npy)$", part.file.name):
        raise UserError(f"{part.file.address} has no bytes, so it was cut short. Fetch it again, or remove it.")
    if not start:
        return "text"  # and so is counted as one empty record
    if suffix in SHARD_SUFFIXES and re.fullmatch(rb'(\{("\w+":\{\},?)*\}|"")\s*', start):
        return "nothing"  # how pandas writes an empty frame
    if WEB_PAGE.match(start) and (suffix in SHARD_SUFFIXES or (not suffix and re.search(PACKED, part.file.name))):
        raise UserError(
            f"{part.file.address} is a web page, with no readable record: probably an error page that was saved "
            "in place of the data. Fetch it again, or remove it."
        )
    if start.startswith(b"WARC/1."):
        return "wet"
    if suffix in PROSE:
        return "text"
    if re.match(rb'\[\s*(\{\s*["}]|\]\s*$)|\{\s*\n\s*"', start) or (suffix == "json" and start[:1] == b"["):
        return "json"
    lines = [line.strip() for line in start.split(b"\n", 50)[:50] if line.strip()]
    objects = sum(bool(re.match(rb'\{\s*"', line)) for line in lines if line.startswith(b"{"))
    if suffix in ("json", "jsonl", "ndjson") or 2 * objects > len(lines) or _is_record(lines[0], field):
        return "jsonl"
    if _is_binary(head) or suffix in ("parquet", "arrow"):
        raise UserError(
            f"{part.file.address} is damaged, or in no format that ddpipe reads. Move it out of the source, "
            "narrow the source with a glob, or set its `format`."
        )
    return "csv" if suffix in ("csv", "tsv") or is_table(start, field) else "text"


def _is_record(line: bytes, field: str) -> bool:
    try:
        return line.startswith(b"{") and field.split(".")[0] in loads(line)
    except (ValueError, RecursionError):
        return False


_BINARY = ("parquet", "arrow", *TOKEN_FORMATS)


@contextmanager
def naming(file: File) -> Iterator[None]:
    """Libraries' errors do not say which file they are about."""
    try:
        yield
    except DAMAGE as error:
        damaged = "" if getattr(error, "errno", None) else " It may be damaged or cut short: fetch it again."
        raise UserError(f"cannot read {file.address}: {str(error).strip().rstrip('.')}.{damaged}") from None


@contextmanager
def open_part(part: Part, source: Source) -> Iterator[tuple[str, Stream]]:
    with naming(part.file), open_bytes(part.file.address) as stream:
        kind = sniff_binary(stream.peek(HEAD), part) if source.format == "auto" else source.format
        if kind not in _BINARY:
            stream = as_utf8(stream, part.file.address)
        yield kind or sniff_text(stream.peek(HEAD)[:HEAD], part, source.text_field), stream


def format_of(part: Part, source: Source) -> str:
    with open_part(part, source) as (kind, _):
        return kind


def read(part: Part, source: Source, spec: TokenizerSpec | None, fields: Fields | None = None) -> Records:
    """Without a tokenizer, token files give nothing. Without `fields`, no record is filtered."""
    field = source.text_field
    with open_part(part, source) as (kind, stream):
        if source.separator and kind != "text":
            raise UserError(
                f"{part.file.address} looks like {kind}, and its source has a separator, which is for plain text. "
                "Remove that, or set `format: text`."
            )
        if source.group_by and kind in TOKEN_FORMATS:
            raise UserError(f"{part.file.address} holds tokens, and group_by joins texts. Remove group_by.")
        match kind:
            case "jsonl":
                yield from read_jsonl(stream, part, field, fields)
            case "json":
                yield from read_values(stream, part, field, fields)
            case "csv" | "tsv":
                yield from read_csv(stream, part, field, kind == "csv", fields)
            case "parquet":
                yield from read_parquet(part, field, fields)
            case "arrow":
                yield from read_arrow(stream, part, field, fields)
            case _:
                records = _without_fields(kind, stream, part, source, spec)
                kept = not fields or fields.keeps_file(part.file.name)
                yield from records if kept else ((n, None if own is None else Rejected.filtered) for n, own in records)


def _without_fields(kind: str, stream: Stream, part: Part, source: Source, spec: TokenizerSpec | None) -> Records:
    match kind:
        case "wet":
            yield from read_wet(stream, part)
        case "text":
            yield from read_text(stream, part, source.separator)
        case "lines":
            yield from read_lines(stream, part)
        case _ if spec and kind in TOKEN_FORMATS:
            yield from read_tokens(kind, part, spec)
