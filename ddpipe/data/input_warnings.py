"""Input warnings: finds files that can be read without an error, but probably not as the user intends."""

import itertools
import re
import statistics
from collections.abc import Iterator, Mapping
from contextlib import closing

import numpy as np

from ddpipe.data.ignored_files import is_ignored_by_name
from ddpipe.data.readers import open_part, read
from ddpipe.data.readers.formats import TOKEN_FORMATS
from ddpipe.data.readers.records import MAX_LEADING_REJECTS, File, Part, Rejected
from ddpipe.data.readers.streams import HEAD_BYTES
from ddpipe.data.readers.tokens import LLMC_TYPES, NUMPY_MAGIC, headerless_dtype
from ddpipe.data.splits import find_test_splits
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.recipe.suffixes import CODE_SUFFIXES, COMPRESSION_SUFFIX, MARKUP_SUFFIXES, suffix_of


def check_file_start(part: Part, source: Source, spec: TokenizerSpec | None) -> str | None:
    """Checks the start of a file before it is tokenized.

    Raises an error if no record is readable, or if headerless token ids look wrong. For a plain text that seems to
    hold many documents, returns the evidence and the remedy, which `many_documents_warnings` turns into a warning.
    """
    if part.bytes and part.bytes[0]:
        return None
    with open_part(part, source) as (kind, stream):
        head = stream.peek(HEAD_BYTES)[:HEAD_BYTES]
    detected = source.format == "auto" and not source.separator
    if kind == "text" and not source.separator:
        is_one_document = suffix_of(part.file.name) in MARKUP_SUFFIXES | CODE_SUFFIXES
        return _detect_many_documents(head) if detected and not is_one_document else None
    if kind in TOKEN_FORMATS:
        if spec and detected and _is_headerless(head, part):
            _check_headerless_ids(head, part.file, spec)
        return None
    with closing(read(part, source, spec)) as records:
        found = (record for _, record in itertools.islice(records, MAX_LEADING_REJECTS) if record is not None)
        reason = next(found, None)
        all_unreadable = _is_unreadable(reason) and all(map(_is_unreadable, found))
    if all_unreadable and isinstance(reason, Rejected):
        raise UserError(
            f"{part.file.address} has no readable record ({reason.name}), so a whole shard would be lost. It starts "
            f"with {head[:60]!r}. Fetch it again, save it as UTF-8, set the source's `format`, or remove it."
        )
    return None


def _is_headerless(head: bytes, part: Part) -> bool:
    return not (part.sidecars or head.startswith((NUMPY_MAGIC, *LLMC_TYPES)))


def _is_unreadable(record: object) -> bool:
    return any(record is reason for reason in (Rejected.invalid_json, Rejected.invalid_utf8, Rejected.wrong_columns))


def _check_headerless_ids(head: bytes, file: File, spec: TokenizerSpec) -> None:
    """Any bytes can be read as ids. So unless the recipe names the format, the ids must look like tokenized text."""
    kind = headerless_dtype(head, spec)
    ids = np.frombuffer(head, kind, len(head) // kind.itemsize)
    zero = ids == 0
    if kind.itemsize == 2 and spec.vocab_size > 2**16 - 2**10:
        problem = "with this vocabulary any bytes would pass for 16-bit ids"
    elif (zero[:-2] & ~zero[1:-1] & zero[2:]).sum() > max(4, len(ids) / 4):
        problem = "every other id is 0, so they may be wider ids behind a header"
    elif 0 not in (spec.eos, spec.bos) and bytes([True] * 16) in zero.tobytes():
        problem = "it has runs of id 0, which may be padding or a header"
    else:
        return
    raise UserError(
        f"{file.address} has no header or index that identifies its format, and {problem}. If it does hold nothing but "
        f"{8 * kind.itemsize}-bit ids, set the source's `format: nanogpt`."
    )


_EOS_TEXT = re.compile(r"<\|?(end_?of_?(text|doc(ument)?|story)|eo[sd])\|?>|<｜end▁of▁sentence｜>", re.IGNORECASE)
_XML_RECORD = re.compile(r"</(page|doc|document|article|item|entry|record|post)>", re.IGNORECASE)


def _detect_many_documents(head: bytes) -> str | None:
    """If the start of a text looks like many documents, returns the evidence and the remedy."""
    text = head.decode(errors="replace").strip()
    xml = text.startswith(("<?xml", "<mediawiki"))
    markers = [found[0] for found in _EOS_TEXT.finditer(text)]
    if len(markers) > 1:
        return f'{markers[0]} occurs between texts. Set the source\'s `separator: "{markers[0]}"`'
    tags = [found[0] for found in _XML_RECORD.finditer(text)] if xml or text.lower().startswith("<doc") else []
    if len(tags) > 1 or (tags and len(head) >= HEAD_BYTES):
        return (
            f'it holds many elements that end in {tags[0]}. Set the source\'s `separator: "{tags[0]}"`, which keeps '
            "their markup, or extract their text as JSON lines, as WikiExtractor's --json does"
        )
    if xml and (len(head) >= HEAD_BYTES or re.search(r"(</(\w+)>|/>)\s*<(?(2)\2|row)[\s>]", text)):
        return "it is an XML dump. Set the source's `separator` to its records' closing tag, or extract their text"
    # One document per line shows as long lines or complete sentences, with few blank lines. Wrapped prose has
    # short lines that end anywhere, and blank lines between its paragraphs.
    lines = [line.strip() for line in text.split("\n")]
    length = statistics.median(map(len, lines))
    sentences = sum(line.endswith(tuple('.!?"”。')) for line in lines)
    complete = length >= 200 or (length >= 20 and sentences >= 0.9 * len(lines))
    if complete and len(lines) >= (3 if length >= 2000 else 20) and lines.count("") <= len(lines) / 50:
        return "each line looks like a separate document. Set the source's `format: lines`"
    return None


def many_documents_warnings(causes: Mapping[str, str]) -> Iterator[str]:
    """Warns once for each distinct cause. `causes` maps file names to what `check_file_start` returned."""
    for cause in dict.fromkeys(causes.values()):
        first, *more = (name for name in causes if causes[name] == cause)
        yield (
            f"{first} {f'and {len(more):,} more files are each' if more else 'is'} read as one document, but {cause}. "
            "If it really is one document, set `format: text` to silence this warning."
        )


def missing_field_warnings(lacking: Mapping[str, set[str]]) -> Iterator[str]:
    """Warns of each field that whole files lack, as happens when a publisher renames it."""
    for field in sorted(set().union(*lacking.values())):
        files = [file for file, fields in lacking.items() if field in fields]
        yield (
            f"{_files_are(files)} without the field {field!r} in any record, so those records are filtered, grouped "
            "and joined as if it were empty. If the field has another name in those files, put them in a separate "
            "source."
        )


# What wget, browsers, file managers and editors add to a copy's name, or a suffix that decompressing removes.
_COPY = re.compile(
    rf"(?<=\.\w)(\w*)\.\d$| \(\d\)(?=\.)| (- )?copy(?=\.)|\.(bak|orig|old)$|{COMPRESSION_SUFFIX.pattern}", re.IGNORECASE
)


def file_name_warnings(sources: list[list[str]]) -> Iterator[str]:
    """Warns of files that are named like test data or like copies. `sources` has each source's file addresses."""
    addresses = [address for source in sources for address in source]
    if tests := sorted(find_test_splits([addresses])):
        yield (
            f"{_files_are(tests)} named as test or validation data, and a source asks to train on it. "
            "To score it instead, move it to eval.validation."
        )
    known = set(addresses)
    if copies := sorted(name for name in known if (original := _COPY.sub(r"\1", name)) != name and original in known):
        yield f"{_files_are(copies)} named like a copy of another file, and both are read. If it is a copy, remove it."


def may_be_document(ignored: str) -> bool:
    return suffix_of(ignored) in ("txt", "html", *MARKUP_SUFFIXES) and not is_ignored_by_name(ignored)


def ignored_text_warnings(names: list[str]) -> Iterator[str]:
    """Warns of ignored files that may be documents."""
    if texts := list(filter(may_be_document, names)):
        yield (
            f"{_files_are(texts)} ignored, as plain text among shards. To train on such files, put them in a separate "
            "source, with a path such as FOLDER/*.txt."
        )


def unread_file_warnings(names: list[str], folder: str | None) -> Iterator[str]:
    if names:
        yield (
            f"{_files_are(names)} in {folder} but in none of the recipe's sources, and will not be trained on. Move "
            "such files into a source's folder, or add a source, which starts a new run. `data.folder: null` turns "
            "this warning off."
        )


def _files_are(addresses: list[str]) -> str:
    """The start of a sentence: "a is", or "a and 2 more files are"."""
    return addresses[0] + (f" and {len(addresses) - 1:,} more files are" if addresses[1:] else " is")
