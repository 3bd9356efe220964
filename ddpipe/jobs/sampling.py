"""Samples a corpus for `ddpipe init`: its sources, their text fields and their documents' lengths."""

import itertools
import logging
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

from ddpipe.data.input_warnings import check_file_start, file_name_warnings, many_documents_warnings
from ddpipe.data.listing import list_source, pin_revision
from ddpipe.data.readers import format_of, open_part, read
from ddpipe.data.readers.csv import check_header
from ddpipe.data.readers.formats import TOKEN_FORMATS
from ddpipe.data.readers.records import NoSuchFieldError, Part
from ddpipe.data.readers.streams import HEAD_BYTES, is_splittable, open_raw
from ddpipe.data.splits import find_test_splits
from ddpipe.data.tokenize import log_left_out
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source
from ddpipe.recipe.values import absolute
from ddpipe.store import hub

log = logging.getLogger(__name__)

_SAMPLE_CHARACTERS = 2**23
_SAMPLE_FILES = 200
_EXCERPTS, _EXCERPT_CHARACTERS = 200, 4096
_COMPRESSION_RATIO = 3
_MAX_SOURCES = 64
_LIKELY_FIELDS = ("text", "content", "contents", "raw_content", "body", "document", "passage", "article", "code")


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


def sample_corpus(path: str, excluded: tuple[str, ...], text_field: str | None) -> list[Sample]:
    """Divides a corpus into sources, and samples each. `excluded` are the folders that ddpipe writes to."""
    path = path.rstrip("/") if "://" in path else str(absolute(path))
    samples, names, addresses = [], set(), []
    whole = Source(path=pin_revision(path))
    listing = list_source(whole, excluded, test_splits=False)
    log_left_out(listing.test_files, "as test or validation data")
    for source, parts in _split_into_sources(whole, listing.parts, excluded):
        if path.startswith(hub.SCHEME):  # keep the user's revision, so that later runs see new commits
            source = source.model_copy(update={"path": hub.Address.of(source.path).written_as(path)})
        name = next(n for n in (source.name, *(f"{source.name}-{i}" for i in range(2, 99))) if n not in names)
        names.add(name)
        source = _with_text_field(source.model_copy(update={"name": name}), parts, text_field)
        samples.append(_sample_source(source, parts))
        addresses.append([part.file.address for part in parts])
    for warning in file_name_warnings(addresses):
        log.warning(warning)
    return samples


def _split_into_sources(whole: Source, parts: list[Part], excluded: tuple[str, ...]) -> list[tuple[Source, list[Part]]]:
    """Makes a source of each subfolder, or one source if files lie beside them."""
    files = [part.file for part in parts]
    folders = sorted({file.address.removesuffix(file.name) + file.name.split("/")[0] for file in files})
    if all("/" in file.name for file in files) and "*" not in whole.path and 1 < len(folders) <= _MAX_SOURCES:
        sources = [Source(path=folder) for folder in folders]
        split = [(source, list_source(source, excluded, test_splits=False).parts) for source in sources]
        # A folder may have a test split whose train split is in another.
        if not find_test_splits([[part.file.address for _, held in split for part in held]]):
            return split
    return [(whole, parts)]


def _texts(part: Part, source: Source) -> Generator[str, None, None]:
    with closing(read(part, source, None)) as records:
        yield from (record for _, record in records if isinstance(record, str))


def _with_text_field(source: Source, parts: list[Part], given: str | None) -> Source:
    """Sets the source's text field: the given one, else `text` if the largest file has it, else a guess."""
    source = source.model_copy(update={"text_field": given or "text"})
    largest = max(parts, key=lambda part: part.file.size)
    try:
        with closing(_texts(largest, source)) as texts:
            next(texts, None)
    except NoSuchFieldError as error:
        if given:
            raise
        field = _guess_text_field(source, largest, error)
        with open_part(largest, source) as (kind, stream):
            if kind == "csv":
                check_header(stream.peek(HEAD_BYTES), field, largest.file)
        return source.model_copy(update={"text_field": field})
    return source


def _guess_text_field(source: Source, part: Part, error: NoSuchFieldError) -> str:
    """Picks the field with the most text, with a bias toward the usual names."""

    def amount(field: str) -> int:
        try:
            with closing(read(part, source.model_copy(update={"text_field": field}), None)) as records:
                size = sum(len(record) for _, record in itertools.islice(records, 100) if isinstance(record, str))
        except UserError:
            return 0
        return size * (4 if field.split(".")[-1].lower() in _LIKELY_FIELDS else 1)

    amounts = {field: amount(field) for field in error.found[:100]}
    if not any(amounts.values()):
        raise error
    return max(amounts, key=lambda field: amounts[field])


def _sample_source(source: Source, parts: list[Part]) -> Sample:
    total = sum(part.file.size for part in parts)
    chosen = parts[:: -(-len(parts) // _SAMPLE_FILES)]
    if format_of(max(parts, key=lambda part: part.file.size), source) in TOKEN_FORMATS:
        return Sample(source, [], [], 0, total)
    for warning in many_documents_warnings(
        {part.file.address: cause for part in chosen if (cause := check_file_start(part, source, None))}
    ):
        log.warning(warning)
    lengths: dict[int, int] = {}  # by the text's hash
    excerpts: list[str] = []
    stored, quota = 0.0, _SAMPLE_CHARACTERS / len(chosen)  # the bytes on disk that the sample came from
    for part in chosen:
        characters, most_excerpts = 0, len(excerpts) + -(-_EXCERPTS // len(chosen))
        with closing(_texts(part, source)) as texts:
            for text in texts:
                lengths[hash(text)], characters = len(text), characters + len(text)
                excerpts += [text[:_EXCERPT_CHARACTERS]] * (len(excerpts) < most_excerpts)
                if characters > quota and part.file.size > quota:
                    stored += min(part.file.size, characters / _characters_per_byte(part))
                    break
            else:
                stored += part.file.size
    return Sample(source, list(lengths.values()), excerpts, total / max(stored, 1), 0)


def _characters_per_byte(part: Part) -> float:
    """Roughly how many characters of text a byte of this file holds."""
    with open_raw(part.file.address) as stream:
        head = stream.peek(HEAD_BYTES)
    return 1.7 if head.startswith(b"PAR1") else 0.9 if is_splittable(head) else _COMPRESSION_RATIO
