"""Tells from a file's first records which of their fields hold text."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ddpipe.data.readers.values import AmbiguousError, date_of

USUAL_NAMES = {"text", "content", "contents", "raw_content", "body", "document", "passage", "article", "code"}
_EXCHANGE_NAME = re.compile(
    r"(^|[._ ])(instruction|input|output|prompt|response|reply|completion|question|query|answer|problem|solution"
    r"|chosen|rejected|target)s?$"
)
_ROLE, _TURN = (rf"""["']({keys})["']\s*:""" for keys in ("role|from|speaker", "content|value|text|utterance|parts"))
_UNSPACED_SCRIPT = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]{6}")


def texts_by_field(records: list[dict[str, Any]]) -> dict[str, list[str]]:
    """The strings in each field, with nested fields as `meta.body`, and a list's elements as `turns[]`."""
    found: dict[str, list[str]] = {}
    for record in records:
        for name, text in _strings(record, ""):
            found.setdefault(name, []).append(text[:10_000])
    return found


def _strings(value: Any, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            value = value.decode()
    if isinstance(value, str) and value.strip():
        yield name, value
    elif isinstance(value, dict) and len(name) < 200:
        for key, inner in value.items():
            yield from _strings(inner, f"{name}.{key}" if name else key)
    elif isinstance(value, list) and len(name) < 200:
        for inner in value[:100]:
            yield from _strings(inner, f"{name}[]")


def has_usual_name(field: str) -> bool:
    return field.rpartition(".")[2].lower() in USUAL_NAMES


def is_prose(texts: list[str]) -> bool:
    """Whether a third of the values have three words or more, unlike ids, labels, addresses and dates."""

    def has_words(text: str) -> bool:
        try:
            return (len(text.split(None, 2)) > 2 or bool(_UNSPACED_SCRIPT.search(text))) and not date_of(text)
        except AmbiguousError:
            return False

    return 3 * sum(map(has_words, texts)) >= len(texts)


def conversation_field(records: list[dict[str, Any]]) -> str | None:
    """The field that holds turns with a role each, as a list or as that list's JSON. Or else Alpaca's instruction."""
    for record in records:
        for name, value in record.items():
            spelt = str(value)[:10_000] if isinstance(value, list | dict | str) else ""
            if spelt.startswith(("[", "{")) and re.search(_ROLE, spelt) and re.search(_TURN, spelt):
                return name
    is_alpaca = records and all({"instruction", "output"} <= record.keys() for record in records)
    return "instruction" if is_alpaca else None


def text_field_candidates(records: list[dict[str, Any]]) -> list[str]:
    """The fields that may hold the text, in the records' order. If only one is returned, it clearly does."""
    texts = texts_by_field(records)
    prose = [name for name in texts if is_prose(texts[name])]
    # A question is as much a part of the text as its answer, however short either is.
    exchange = [name for name in texts if _EXCHANGE_NAME.search(name.lower().removesuffix("[]"))]
    candidates = [name for name in texts if name in prose or name in exchange]
    usual = [name for name in (prose or texts) if has_usual_name(name)]
    sizes = {name: sum(map(len, texts[name])) for name in {*candidates, *usual}}
    if len(usual) == 1 and not exchange and 2 * sizes[usual[0]] > sum(sizes.values()):
        return usual
    return [name for name in texts if name in sizes] or (list(texts) if len(records) > 1 else [])
