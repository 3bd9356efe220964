"""Samples a corpus for `ddpipe init`: its sources, their text fields and their documents' lengths."""

import itertools
import logging
import shlex
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

from ddpipe.data.input_warnings import check_file_start, file_name_warnings, many_documents_warnings
from ddpipe.data.listing import Listing, list_source, pin_revision
from ddpipe.data.readers import first_records, format_of, open_part, read
from ddpipe.data.readers.csv import check_header
from ddpipe.data.readers.formats import TOKEN_FORMATS
from ddpipe.data.readers.records import CONVERSATION_FIELDS, Conversation, NoSuchFieldError, Part
from ddpipe.data.readers.streams import HEAD_BYTES, is_splittable, open_raw
from ddpipe.data.repositories import MANIFEST
from ddpipe.data.splits import find_test_splits
from ddpipe.data.text_fields import conversation_field, text_field_candidates
from ddpipe.data.tokenize import UNLISTED, log_left_out
from ddpipe.errors import UserError, printable
from ddpipe.recipe.data import Source, name_for
from ddpipe.recipe.suffixes import CODE_SUFFIXES, SHARD_SUFFIXES, suffix_of
from ddpipe.recipe.values import absolute
from ddpipe.store import hub

log = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 2**23
_SAMPLE_FILES = 200
_EXCERPTS, _EXCERPT_CHARACTERS = 200, 4096
_KEPT_CHARACTERS, _KEPT_OF_ONE = 2**24, 2**18
_COMPRESSION_RATIO = 3
_MAX_SOURCES = 64


@dataclass(frozen=True)
class Sample:
    """What a sample of one source showed."""

    source: Source
    lengths: list[int]
    """The sampled documents' lengths, in characters. Copies count once."""
    excerpts: list[str]
    """The beginnings of some of them."""
    scale: float
    """The size of the whole source, divided by that of the sample."""
    token_bytes: int
    """The size of the source's token files."""
    texts: list[tuple[int, str]]
    """As many of the documents as its share of `_KEPT_CHARACTERS` allows: each one's length, and its text or start."""


def corpus_address(path: str) -> str:
    return path.rstrip("/") if "://" in path else str(absolute(path))


def sample_corpus(path: str, excluded: tuple[str, ...], text_field: str | list[str] | None) -> list[Sample]:
    """Divides a corpus into sources, and samples each. `excluded` are the folders that ddpipe writes to."""
    path = corpus_address(path)
    samples, names, addresses = [], set(), []
    whole = Source.model_validate({"path": pin_revision(path)} | ({"text_field": text_field} if text_field else {}))
    listing = list_source(whole, excluded, test_splits=False)
    log_left_out(listing.test_files, "as test or validation data")
    log_left_out(listing.unlisted, UNLISTED)
    for source, parts in (sources := _split_into_sources(whole, listing, excluded)):
        if path.startswith(hub.SCHEME):  # keep the user's revision, so that later runs see new commits
            source = source.model_copy(update={"path": hub.Address.of(source.path).written_as(path)})
        stem = name_for(source.path)
        name = next(n for n in (stem, *(f"{stem}-{i}" for i in range(2, 99))) if n not in names)
        names.add(name)
        source = _with_text_field(source.model_copy(update={"name": name}), parts)
        samples.append(_sample_source(source, parts, _KEPT_CHARACTERS / len(sources)))
        addresses.append([part.file.address for part in parts])
    for warning in file_name_warnings(addresses):
        log.warning(printable(warning, lines=False))
    return samples


def _split_into_sources(whole: Source, listing: Listing, excluded: tuple[str, ...]) -> list[tuple[Source, list[Part]]]:
    """Makes a source of each subfolder, or one source if files lie beside them or they are one repository."""
    files, one = [part.file for part in listing.parts], [(whole, listing.parts)]
    folders = sorted({file.address.removesuffix(file.name) + file.name.split("/")[0] for file in files})
    if not all("/" in file.name for file in files) or "*" in whole.path or not 1 < len(folders) <= _MAX_SOURCES:
        return one
    has_code = any(suffix_of(file.name) in CODE_SUFFIXES for file in files)
    if has_code and any(map(MANIFEST.fullmatch, listing.ignored)):
        return one
    sources = [
        Source(path=folder, **whole.model_dump(include={"text_field"}, exclude_unset=True)) for folder in folders
    ]
    split = [(source, list_source(source, excluded, test_splits=False).parts) for source in sources]
    # Taken alone, a folder may have files that the whole leaves out: a repository's settings, another configuration,
    # or a test split whose train split lies elsewhere.
    addresses = [part.file.address for _, parts in split for part in parts]
    has_more = (has_code or listing.unlisted or listing.test_files) and set(addresses) - {
        file.address for file in files
    }
    return one if has_more or find_test_splits([addresses]) else split


def _texts(part: Part, source: Source) -> Generator[str, None, None]:
    with closing(read(part, source, None)) as records:
        for _, record in records:
            if isinstance(record, str | Conversation):
                yield record if isinstance(record, str) else record.text


def _with_text_field(source: Source, parts: list[Part]) -> Source:
    """Checks the source's text field on its largest file of records. If none was given and `text` holds nothing, it
    sets the field that clearly holds the conversations or the text, or asks."""
    largest = max(parts, key=lambda part: (suffix_of(part.file.name) in SHARD_SUFFIXES, part.file.size))
    given, missing = "text_field" in source.model_fields_set, None
    try:
        with closing(read(largest, source, None)) as records:
            first = [record for _, record in itertools.islice(records, 100)]
    except NoSuchFieldError as error:
        if given:
            raise
        first, missing = [], error
    samples = first_records(largest, source)
    conversations, address = conversation_field(samples), largest.file.address
    has_text = any(isinstance(record, str) and record.strip() for record in first)
    if given:
        is_chat = conversations in source.text_fields and conversations != "instruction"
    else:  # many chat datasets have a `text` too, which is another model's rendering
        is_chat = not has_text or conversations in CONVERSATION_FIELDS
    if conversations and is_chat:
        return _as_conversations(source, conversations, largest)
    if given or has_text or not (candidates := text_field_candidates(samples)):
        if missing:
            raise missing
        return source
    with open_part(largest, source) as (kind, stream):
        for field in sorted(candidates, key=len, reverse=True) if kind == "csv" else ():
            check_header(stream.peek(HEAD_BYTES), field, largest.file)
    if len(candidates) > 1 or "[]" in candidates[0]:
        raise _which_field(address, candidates[:20])
    log.info(f"Source {source.name}: the text is in the field {candidates[0]!r}.")
    return source.model_copy(update={"text_field": candidates[0]})


def _as_conversations(source: Source, field: str, part: Part) -> Source:
    source = source.model_copy(update={"messages_field": field, "text_field": "text"})
    with closing(read(part, source, None)) as records:
        if not any(isinstance(record, Conversation) for _, record in itertools.islice(records, 100)):
            raise UserError(
                f"{part.file.address} has conversations in {field[:60]!r}, but in no shape that ddpipe reads. Save "
                'each as a list of messages, like {"role": "user", "content": "Hello"}.'
            )
    log.info(f"Source {source.name}: the field {field!r} holds conversations. The assistant's turns are trained on.")
    return source


def _which_field(address: str, candidates: list[str]) -> UserError:
    plain = [name for name in candidates if "[]" not in name]
    flags = " ".join(f"--text-field {shlex.quote(name)}" for name in plain)
    return UserError(
        f"{address} has no one field that clearly holds the text. It may be in {', '.join(map(repr, candidates))}."
        + f" Name the field, or several to join with a blank line, as in: {flags}" * bool(plain)
        + "\nddpipe cannot read the texts in a list ([]). To train on them, save them joined in a field `text`."
        * (plain != candidates)
    )


def _sample_source(source: Source, parts: list[Part], most_kept: float) -> Sample:
    total = sum(part.file.size for part in parts)
    chosen = parts[:: -(-len(parts) // _SAMPLE_FILES)]
    if format_of(max(parts, key=lambda part: part.file.size), source) in TOKEN_FORMATS:
        return Sample(source, [], [], 0, total, [])
    for warning in many_documents_warnings(
        {part.file.address: cause for part in chosen if (cause := check_file_start(part, source, None))}
    ):
        log.warning(printable(warning, lines=False))
    lengths: dict[int, int] = {}  # by the text's hash
    excerpts: list[str] = []
    kept: dict[int, tuple[int, str]] = {}
    stored, quota = 0.0, _SAMPLE_CHARACTERS / len(chosen)  # the bytes on disk that the sample came from
    for part in chosen:
        characters, most_excerpts = 0, len(excerpts) + -(-_EXCERPTS // len(chosen))
        with closing(_texts(part, source)) as texts:
            for text in texts:
                if characters < (room := most_kept / len(chosen)):
                    kept[hash(text)] = len(text), text[: int(min(_KEPT_OF_ONE, max(room, _EXCERPT_CHARACTERS)))]
                lengths[hash(text)], characters = len(text), characters + len(text)
                excerpts += [text[:_EXCERPT_CHARACTERS]] * (len(excerpts) < most_excerpts)
                if characters > quota and part.file.size > quota:
                    stored += min(part.file.size, characters / _characters_per_byte(part))
                    break
            else:
                stored += part.file.size
    return Sample(source, list(lengths.values()), excerpts, total / max(stored, 1), 0, list(kept.values()))


def _characters_per_byte(part: Part) -> float:
    """Roughly how many characters of text a byte of this file holds."""
    with open_raw(part.file.address) as stream:
        head = stream.peek(HEAD_BYTES)
    return 1.7 if head.startswith(b"PAR1") else 0.9 if is_splittable(head) else _COMPRESSION_RATIO
