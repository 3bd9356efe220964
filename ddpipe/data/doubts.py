"""Files that can be read without an error, yet probably not as their owner means: by their starts, and their names."""

import itertools
import os
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing

import numpy as np

from ddpipe.data.readers import PACKED, PROSE, SHARD_SUFFIXES, TOKEN_FORMATS, open_part, read, suffix_of
from ddpipe.data.readers.records import HOPELESS, File, Part, Rejected
from ddpipe.data.readers.streams import HEAD
from ddpipe.data.readers.tokens import LLMC_TYPES, NUMPY_MAGIC, bare_type
from ddpipe.data.strays import is_stray
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source


def inspect(part: Part, source: Source, spec: TokenizerSpec | None) -> str | None:
    """Look at a file's start for what reading it would get wrong in silence. Raises on a lost shard and on
    ids of doubtful layout. Of a text that may be many documents, gives the reason and the remedy."""
    if part.bytes and part.bytes[0]:
        return None
    with open_part(part, source) as (kind, stream):
        head = stream.peek(HEAD)[:HEAD]
    guessed = source.format == "auto" and not source.separator
    if kind == "text" and not source.separator:
        return _many_documents(head) if guessed and suffix_of(part.file.name) not in PROSE else None
    if kind in TOKEN_FORMATS:
        if spec and guessed and _is_bare(head, part):
            _check_bare_ids(head, part.file, spec)
        return None
    with closing(read(part, source, spec)) as records:
        found = (record for _, record in itertools.islice(records, HOPELESS) if record is not None)
        reason = next(found, None)
        lost = _is_unreadable(reason) and all(map(_is_unreadable, found))
    if lost and isinstance(reason, Rejected):
        raise UserError(
            f"{part.file.address} has no readable record ({reason.name}), so a whole shard would be lost. It starts "
            f"with {head[:60]!r}. Fetch it again, save it as UTF-8, set the source's `format`, or remove it."
        )
    return None


def _is_bare(head: bytes, part: Part) -> bool:
    return not (part.sidecars or head.startswith((NUMPY_MAGIC, *LLMC_TYPES)))


def has_64_bit_ids(part: Part, source: Source, spec: TokenizerSpec) -> bool:
    with open_part(part, source) as (kind, stream):
        head = stream.peek(HEAD)[:HEAD]
    return kind in TOKEN_FORMATS and _is_bare(head, part) and bare_type(head, spec).itemsize == 8


def _is_unreadable(record: object) -> bool:
    return any(record is why for why in (Rejected.invalid_json, Rejected.invalid_utf8, Rejected.wrong_columns))


def _check_bare_ids(head: bytes, file: File, spec: TokenizerSpec) -> None:
    """Any bytes can be read as ids. Unless the recipe names their format, they must also look like text's."""
    kind = bare_type(head, spec)
    ids = np.frombuffer(head, kind, len(head) // kind.itemsize)
    zero = ids == 0
    if kind.itemsize == 2 and spec.vocab_size > 2**16 - 2**10:
        doubt = "at 16 bits, any bytes would be ids of this tokenizer"
    elif (zero[:-2] & ~zero[1:-1] & zero[2:]).sum() > max(4, len(ids) / 4):
        doubt = "every other id is 0, so they may be wider ids behind a header"
    elif 0 not in (spec.eos, spec.bos) and bytes([True] * 16) in zero.tobytes():
        doubt = "it has runs of id 0, which may be padding or a header"
    else:
        return
    raise UserError(
        f"{file.address} has no header or index that tells its format, and {doubt}. If it does hold nothing but "
        f"{8 * kind.itemsize}-bit ids, set the source's `format: nanogpt`."
    )


_END_MARKER = re.compile(r"<\|?(end_?of_?(text|doc(ument)?|story)|eo[sd])\|?>|<｜end▁of▁sentence｜>", re.IGNORECASE)
_XML_RECORD = re.compile(r"</(page|doc|document|article|item|entry|record|post)>", re.IGNORECASE)


def _many_documents(head: bytes) -> str | None:
    """If a text that starts so looks like many documents: why, and the remedy."""
    text = head.decode(errors="replace").strip()
    xml = text.startswith(("<?xml", "<mediawiki"))
    markers = [found[0] for found in _END_MARKER.finditer(text)]
    if len(markers) > 1:
        return f'{markers[0]} stands between texts. Set the source\'s `separator: "{markers[0]}"`'
    tags = [found[0] for found in _XML_RECORD.finditer(text)] if xml or text.lower().startswith("<doc") else []
    if len(tags) > 1 or (tags and len(head) >= HEAD):
        return (
            f'it holds many elements that end in {tags[0]}. Set the source\'s `separator: "{tags[0]}"`, which keeps '
            "their markup, or extract their text as JSON lines, as WikiExtractor's --json does"
        )
    if xml and (len(head) >= HEAD or re.search(r"(</(\w+)>|/>)\s*<(?(2)\2|row)[\s>]", text)):
        return "it is an XML dump. Set the source's `separator` to its records' closing tag, or extract their text"
    # Wrapped prose has short lines that end anywhere, and paragraphs have blank lines between them.
    lines = [line.strip() for line in text.split("\n")]
    length, closed = statistics.median(map(len, lines)), sum(line.endswith(tuple('.!?"”。')) for line in lines)
    whole = length >= 200 or (length >= 20 and closed >= 0.9 * len(lines))
    if whole and len(lines) >= (3 if length >= 2000 else 20) and lines.count("") <= len(lines) / 50:
        return "each line looks like a whole text. Set the source's `format: lines`"
    return None


def about_texts(doubts: Mapping[str, str]) -> Iterator[str]:
    """A warning for each cause that `inspect` gave, by file."""
    for cause in dict.fromkeys(doubts.values()):
        first, *more = (name for name, own in doubts.items() if own == cause)
        yield (
            f"{first} {f'and {len(more):,} more files are each' if more else 'is'} read as one document, but {cause}. "
            "If one document is right, `format: text` says so."
        )


def about_fields(lacking: Mapping[str, set[str]]) -> Iterator[str]:
    """A warning for each field that whole files lack, as when a publisher has renamed it."""
    for field in sorted(set().union(*lacking.values())):
        yield (
            f"{_some([file for file, own in lacking.items() if field in own])} without the field {field!r} in any "
            "record, so `where` leaves those records out, and `group_by` and `order_by` cannot place them. If it has "
            "another name there, give such files a source of their own."
        )


_SPLIT = re.compile(r"(?<![a-z])(?:(train(?:ing)?)|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z])", re.IGNORECASE)


def held_back_splits(groups: Iterable[list[str]]) -> set[str]:
    """Those of test and validation splits, in any group that has a train split too.

    Among articles, one on trains and one on tests mean nothing. So a name counts if most names in its group tell a
    split, or if it is a shard whose name, or folder's, starts with the word.
    """
    found: set[str] = set()
    for addresses in groups:
        shared = os.path.commonprefix(addresses).rfind("/") + 1  # noqa: RUF071  (some may be on S3)
        words = {own: last for own in addresses for last in _SPLIT.finditer(own, shared)}
        if 2 * len(words) <= len(addresses):
            leading = (own for own, word in words.items() if own[word.start() - 1] == "/")
            words = {own: words[own] for own in leading if suffix_of(own) in SHARD_SUFFIXES}
        if any(word[1] for word in words.values()):
            found |= {own for own, word in words.items() if not word[1]}
    return found


def about_names(sources: list[list[str]]) -> Iterator[str]:
    """Warnings on the addresses of each source's files."""
    every = [address for own in sources for address in own]
    if tests := sorted(held_back_splits([every, *sources])):
        yield (
            f"{_some(tests)} named as test or validation data, and would be trained on beside the train split. "
            "Narrow the source to that split, with a path such as FOLDER/train*; `ddpipe init` writes one."
        )
    # As wget, a browser, a file manager and an editor name a second copy, and what unpacking leaves.
    copy = re.compile(rf"(?<=\.\w)(\w*)\.\d$| \(\d\)(?=\.)| (- )?copy(?=\.)|\.(bak|orig|old)$|{PACKED}", re.IGNORECASE)
    known = set(every)
    if copies := sorted(name for name in known if (first := copy.sub(r"\1", name)) != name and first in known):
        yield f"{_some(copies)} named like a copy of a file beside it, and both are read. Remove any that is one."


def about_left_out(names: list[str]) -> Iterator[str]:
    if texts := [name for name in names if suffix_of(name) in ("txt", "html", *PROSE) and not is_stray(name)]:
        yield (
            f"{_some(texts)} left out, as plain text among shards. To train on such files, give them a source "
            "of their own, with a path such as FOLDER/*.txt."
        )


def _some(addresses: list[str]) -> str:
    return addresses[0] + (f" and {len(addresses) - 1:,} more files are" if addresses[1:] else " is")
