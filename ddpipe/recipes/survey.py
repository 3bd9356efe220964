"""A quick look at a corpus: its sources, their text fields, and roughly how much text they hold."""

import itertools
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass

from ddpipe.data.listing import list_source
from ddpipe.data.readers import format_of, read
from ddpipe.data.readers.records import NoSuchFieldError, Part
from ddpipe.data.readers.sniff import TOKEN_FORMATS
from ddpipe.data.readers.streams import HEAD, is_plain, open_raw
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source, name_for
from ddpipe.recipe.values import absolute

_SAMPLE_CHARACTERS = 2**23
_SAMPLE_FILES = 200
_COMPRESSION = 3
_MOST_SOURCES = 64
_LIKELY_FIELDS = ("text", "content", "contents", "raw_content", "body", "document", "passage", "article", "code")


@dataclass(frozen=True)
class Survey:
    source: Source
    lengths: list[int]
    """Of the documents sampled, in characters."""
    scale: float
    """The whole source over the sample."""
    token_bytes: int
    """The size of the source's token files."""


def survey(path: str, own: tuple[str, ...], text_field: str | None) -> list[Survey]:
    path = path.rstrip("/") if "://" in path else str(absolute(path))
    surveys, names = [], set()
    for source in _sources(path, own):
        name = next(n for n in (source.name, *(f"{source.name}-{i}" for i in range(2, 99))) if n not in names)
        names.add(name)
        parts, _ = list_source(source, own)
        surveys.append(_sample(_with_field(source.model_copy(update={"name": name}), parts, text_field), parts))
    return surveys


def _sources(path: str, own: tuple[str, ...]) -> list[Source]:
    """A source for each subfolder, unless data lies beside them too."""
    whole = Source(path=path)
    files = [part.file for part in list_source(whole, own)[0]]
    folders = {file.address.removesuffix(file.name) + file.name.split("/")[0] for file in files}
    if any("/" not in file.name for file in files) or "*" in path or not 1 < len(folders) <= _MOST_SOURCES:
        return [whole]
    return [Source(path=folder, name=name_for(folder)) for folder in sorted(folders)]


def _lengths(part: Part, source: Source) -> Generator[int, None, None]:
    with closing(read(part, source, None)) as records:
        yield from (len(record) for _, record in records if isinstance(record, str))


def _with_field(source: Source, parts: list[Part], given: str | None) -> Source:
    source = source.model_copy(update={"text_field": given or "text"})
    largest = max(parts, key=lambda part: part.file.size)
    try:
        with closing(_lengths(largest, source)) as lengths:
            next(lengths, None)
    except NoSuchFieldError as error:
        if given:
            raise
        return source.model_copy(update={"text_field": _guess(source, largest, error)})
    return source


def _guess(source: Source, part: Part, error: NoSuchFieldError) -> str:
    """The field with the most text, with a bias toward the usual names."""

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


def _sample(source: Source, parts: list[Part]) -> Survey:
    total = sum(part.file.size for part in parts)
    chosen = parts[:: -(-len(parts) // _SAMPLE_FILES)]
    if format_of(max(parts, key=lambda part: part.file.size), source) in TOKEN_FORMATS:
        return Survey(source, [], 0, total)
    lengths: list[int] = []
    stored = 0.0  # the bytes on disk that the sample came from
    for part in chosen:
        characters = 0
        with closing(_lengths(part, source)) as found:
            for length in found:
                lengths.append(length)
                characters += length
                if characters > _SAMPLE_CHARACTERS / len(chosen) and part.file.size > _SAMPLE_CHARACTERS / len(chosen):
                    stored += min(part.file.size, characters / _expansion(part))
                    break
            else:
                stored += part.file.size
    return Survey(source, lengths, total / max(stored, 1), 0)


def _expansion(part: Part) -> float:
    with open_raw(part.file.address) as stream:
        head = stream.peek(HEAD)
    return 1.7 if head.startswith(b"PAR1") else 0.9 if is_plain(head) else _COMPRESSION
