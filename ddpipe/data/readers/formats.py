"""Detects a file's format from its first bytes. The suffix decides only what the content leaves open."""

import json
import re

from ddpipe.data.readers.csv import is_table
from ddpipe.data.readers.records import Part
from ddpipe.data.readers.tokens import LLMC_TYPES, NUMPY_MAGIC, is_streaming_chunk
from ddpipe.errors import UserError
from ddpipe.recipe.suffixes import (
    CODE_SUFFIXES,
    COMPRESSION_SUFFIX,
    HEADERLESS_FORMATS,
    MARKUP_SUFFIXES,
    SHARD_SUFFIXES,
    suffix_of,
)

TOKEN_FORMATS = ("megatron", "datatrove", "dolma", "llmc", "nanogpt")
BINARY_FORMATS = ("parquet", "arrow", *TOKEN_FORMATS)
_FORMAT_BY_INDEX = {".idx": "megatron", ".ds.index": "datatrove", ".csv.gz": "dolma", ".csv": "dolma"}

WEB_PAGE = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|error)\b", re.IGNORECASE)
_EMPTY_DATAFRAME = re.compile(rb'(\{("\w+":\{\},?)*\}|"")\s*')  # as pandas writes one to JSON and to CSV
_JSON_ARRAY_OR_INDENTED = re.compile(rb'\[\s*(\{\s*["}]|\]\s*$)|\{\s*\n\s*"')
_CONTROL_BYTES = bytes([*range(0x09), *range(0x0E, 0x1A)])
# Each of these could otherwise pass for text or for token ids.
_UNSUPPORTED = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, save it as text or CSV",
    rb"(?s).{257}ustar(\x0000|  \x00)": "a tar archive. Unpack it",
    rb"%PDF-": "a PDF. Extract its text",
    rb"LITPKDS": "a lit-gpt packed dataset, which ddpipe does not read. Use the text that it was made from",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


def detect_binary_format(head: bytes, part: Part) -> str | None:
    """None for a file that may be text. `head` is the decompressed start of the file."""
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return "arrow"
    if head[:4] in LLMC_TYPES:
        return "llmc"
    if head.startswith(NUMPY_MAGIC):
        return "nanogpt"
    for ending, kind in _FORMAT_BY_INDEX.items():
        if part.sidecars and part.sidecars[0].name.endswith(ending):
            return kind
    if is_streaming_chunk(head) or suffix_of(part.file.name) == "mds":
        raise UserError(
            f"{part.file.address} is in litdata's or Mosaic streaming's binary format, which ddpipe does not read. "
            "Use the text that it was made from, or write its samples as JSON lines."
        )
    for magic, description in _UNSUPPORTED.items():
        if re.match(magic, head):
            raise UserError(f"{part.file.address} is {description}, or move it out of the source.")
    return HEADERLESS_FORMATS.get(suffix_of(part.file.name)) if _is_binary(head) else None


def detect_text_format(head: bytes, part: Part, field: str) -> str:
    """`head` is the start of the file as UTF-8. The format `empty` has no records."""
    name, suffix, start = part.file.name, suffix_of(part.file.name), head.lstrip()
    if not part.file.size and re.search(r"\.(gz|zst|bz2|xz|parquet|arrow|bin|npy)$", name):
        raise UserError(f"{part.file.address} has no bytes, so it was cut short. Fetch it again, or remove it.")
    if not start:
        return "text"  # which counts as one empty record
    if suffix in SHARD_SUFFIXES and _EMPTY_DATAFRAME.fullmatch(start):
        return "empty"
    if WEB_PAGE.match(start) and (suffix in SHARD_SUFFIXES or (not suffix and COMPRESSION_SUFFIX.search(name))):
        raise UserError(
            f"{part.file.address} is a web page, with no readable record: probably an error page that was saved "
            "in place of the data. Fetch it again, or remove it."
        )
    if start.startswith(b"WARC/1."):
        return "wet"
    if suffix in MARKUP_SUFFIXES or suffix in CODE_SUFFIXES:
        return "text"
    if _JSON_ARRAY_OR_INDENTED.match(start) or (suffix == "json" and start.startswith(b"[")):
        return "json"
    if suffix in ("json", "jsonl", "ndjson") or _is_json_lines(start, field):
        return "jsonl"
    if _is_binary(head) or suffix in ("parquet", "arrow"):
        raise UserError(
            f"{part.file.address} is damaged, or in no format that ddpipe reads. Move it out of the source, "
            "narrow the source with a glob, or set its `format`."
        )
    return "csv" if suffix in ("csv", "tsv") or is_table(start, field) else "text"


def _is_binary(head: bytes) -> bool:
    """Whether over 2% of the first bytes are control characters that text does not use."""
    sample = head[:4096]
    return len(sample) - len(sample.translate(None, _CONTROL_BYTES)) > 1 + len(sample) // 50


def _is_json_lines(start: bytes, field: str) -> bool:
    """Whether most of the first lines start a JSON object, or the very first is an object with the text field."""
    lines = [line.strip() for line in start.split(b"\n", 50)[:50] if line.strip()]
    if 2 * sum(bool(re.match(rb'\{\s*"', line)) for line in lines if line.startswith(b"{")) > len(lines):
        return True
    try:
        return lines[0].startswith(b"{") and field.split(".")[0] in json.loads(lines[0])
    except (ValueError, RecursionError):
        return False
