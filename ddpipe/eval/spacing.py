"""Joins a context and its continuations, for the paper's tasks and for users' own."""

import re
import unicodedata
from collections.abc import Sequence

_WORD = r"[^\s.,:;!?()\[\]{}<>=_#\\/*+|&^~@`\"]+"
_PROSE_WORD = rf"[\"(]?{_WORD}(?:[.,:/]\d+|\.[A-Z])*[\")]?[.,:;!?]*[\")]?"
"""With the punctuation that prose puts around a word, and none that code puts inside one."""
_LAST_WORD = re.compile(rf"(?:^|\s){_PROSE_WORD}(?<![-'])\Z|[^\s?]\?\Z")
_FIRST_WORD = re.compile(rf"(?![-']\D){_PROSE_WORD}(?:\s|\Z)")
_SENTENCE = re.compile(rf"(?:\s{_PROSE_WORD}){{3}}\Z")
_UNSPACED_SCRIPTS = (
    "CJK",
    "IDEOGRAPHIC",
    "FULLWIDTH",
    "HIRAGANA",
    "KATAKANA",
    "THAI",
    "LAO",
    "KHMER",
    "MYANMAR",
    "TIBETAN",
)
_REACH = 200  # characters


def with_one_space(pairs: Sequence[tuple[str, str]], cue: str) -> list[tuple[str, str]]:
    """llm-foundry's rule, under which the paper's figures were published."""
    return [((context + cue).rstrip(), " " + ending.removeprefix(" ")) for context, ending in pairs]


def as_written(pairs: Sequence[tuple[str, str]], delimiter: str | None = None) -> tuple[tuple[str, str], ...]:
    """Without a `delimiter`, a space is added only if the record has none, and two words of prose would run together.

    A space that ends the context moves to the continuation, where a tokenizer expects it.
    """
    if delimiter is None:
        spaced = any(context[-1:].isspace() or ending[0].isspace() for context, ending in pairs)
        delimiter = " " * (not spaced and any(_parts_words(context[-_REACH:], ending) for context, ending in pairs))
    joined = ((context + delimiter, ending) for context, ending in pairs)
    return tuple((context.removesuffix(" "), " " * context.endswith(" ") + ending) for context, ending in joined)


def _parts_words(context: str, ending: str) -> bool:
    if not (_LAST_WORD.search(context) and _FIRST_WORD.match(ending)):
        return False
    if any(unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS) for char in (context[-1], ending[0])):
        return False
    is_attribute = context.endswith(".") and ending[0].islower() and not _SENTENCE.search(f" {context}")
    return not is_attribute
