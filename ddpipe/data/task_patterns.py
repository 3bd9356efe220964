"""Reduces a task's examples to the patterns that decontamination looks for.

Texts are compared by their letters and digits alone, ignoring case and accents. Text that a task's examples share, such
as an instruction, a licence or a passage with several questions, is no evidence that a document holds one of them. So
it is cut out, and comes back only as the context of an example that has too little text of its own.
"""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ddpipe.store.arrow import Array

SHORTEST = 32
"""An example of fewer letters cannot be told from ordinary text, and is not looked for."""
EXACT, LENIENCY = 64, 0.2
"""A match may miss LENIENCY of an example's letters beyond the first EXACT. A question that long matches without its
answer."""
_SHARED, _SHARED_BY_MOST = 40, 16
"""A run of letters counts as shared if it is this long and two examples have it, or that long and most have it."""
_TILE, _GAP, _OPTION_LABEL = 12, 100, 16  # in letters
_LABEL = re.compile(r"^(?:[A-Z][\w'&]*(?: [\w'&]+){0,4}: |\w{1,4}：)", re.MULTILINE)
_SEPARATOR = 0xFF

Solved = tuple[str, str, Sequence[str]]
"""A question, its right answer, and all the answers to choose from."""
Kind = Literal["answered", "options", "exact"]


@functools.cache
def _codes() -> Array:
    """Maps each UTF-16 code unit to two bytes, of which zeros are dropped. A letter or digit is one byte, hashed
    outside ASCII. A Chinese, Japanese or Korean character says more than a letter, and counts as two."""

    def code(char: str) -> tuple[int, int]:
        if not "\uac00" <= char <= "\ud7a3":  # a Hangul syllable would lose all but its first consonant
            char = unicodedata.normalize("NFKD", char.casefold())[0].lower()[0]
        if not char.isalnum() or char.isascii():
            return ord(char) * char.isalnum(), 0
        return 128 + ord(char) % 127, (128 + ord(char) // 127 % 127) * (unicodedata.east_asian_width(char) == "W")

    return np.array([(_SEPARATOR, 0), *(code(chr(unit)) for unit in range(1, 2**16))], np.uint8).view(np.uint16)[:, 0]


def letters(texts: Sequence[str]) -> list[bytes]:
    joined = (
        "\0".join(text.replace("\0", "") for text in texts).replace("ß", "ss").replace("ﬁ", "fi").replace("ﬂ", "fl")
    )
    codes = _codes()[np.frombuffer(joined.encode("utf-16-le", "surrogatepass"), "<u2")]
    return bytes(codes.data).replace(b"\0", b"").split(bytes([_SEPARATOR]))[: len(texts)]


def ngram_hashes(text: bytes, size: int, stride: int = 1) -> Array:
    """Hashes the n-grams of `size` letters, at least 8, that start at every `stride` letters."""
    count = max(0, (len(text) - size) // stride + 1)
    hashes = np.zeros(count, np.uint64)
    for offset in (*range(0, size - 8, 8), size - 8) if count else ():
        hashes ^= hashes >> np.uint64(29)
        hashes += np.ndarray(count, "<u8", text, offset, (stride,))
        hashes *= np.uint64(0x9E3779B97F4A7C15)
    return hashes


class Pattern(NamedTuple):
    kind: Kind
    lines: list[bytes]
    """`answered` and `exact`: a question's lines, and then its answer. `options`: a question, and then its options."""

    def is_in(self, text: bytes) -> bool:
        if self.kind == "options":
            return self._has_options(text)
        *question, answer = self.lines
        size = sum(map(len, question))
        if self.kind == "answered" and size + len(answer) >= EXACT:
            missing = sum(_missing_letters(line, text) for line in question)
            if size >= EXACT and missing <= LENIENCY * (size - EXACT):
                return True
            return missing + _missing_letters(answer, text) <= LENIENCY * (size + len(answer) - EXACT)
        # So few letters must all be there, close together and in order.
        if not all(line in text for line in self.lines):
            return False
        ends = list(_ends(self.lines[0], text))
        for line in self.lines[1:]:
            ends = [end for end in _ends(line, text) if any(0 <= end - len(line) - last <= _GAP for last in ends)]
        return bool(ends)

    def _has_options(self, text: bytes) -> bool:
        """The options follow the question in any order, with any labels."""
        question, *options = self.lines
        reach = sum(len(option) + _OPTION_LABEL for option in options)
        return any(all(option in text[end : end + reach] for option in options) for end in _ends(question, text))


def _ends(line: bytes, text: bytes) -> Iterator[int]:
    at = -1
    while (at := text.find(line, at + 1)) >= 0:
        yield at + len(line)


def _missing_letters(line: bytes, text: bytes) -> int:
    tiles = (line[at : at + _TILE] for at in range(0, len(line), _TILE))
    return 0 if line in text else max(1, sum(len(tile) for tile in tiles if tile not in text))


def patterns_of(examples: Sequence[Solved]) -> Iterator[list[Pattern]]:
    """Yields each example's patterns. Labels such as `Question:` are dropped."""
    split = [[*question.split("\n"), answer] for question, answer, _ in examples]
    texts = list(
        {*(line for lines in split for line in lines), *(text for *_, options in examples for text in options)}
    )
    reduced = dict(zip(texts, letters([_LABEL.sub("", f"{text} ") for text in texts]), strict=True))
    every = [tuple(reduced[line] for line in lines) for lines in split]
    distinct = set(every)  # an example that is repeated shares nothing with itself
    counts, most = Counter(line for lines in distinct for line in set(lines)), max(4, len(distinct) // 2 + 1)
    unshared = _unshared_parts(counts, most)
    for (*lines, answer), (*_, options) in zip(every, examples, strict=True):
        question, parts = list(filter(None, lines)), list[list[bytes]]()
        for is_shared, group in itertools.groupby(question, lambda line: counts[line] > 1):
            run = list(group)  # lines that are short on their own may be a wrapped notice
            parts += [[] if is_shared and sum(map(len, run)) >= _SHARED else unshared[line] for line in run]
        own = list(itertools.chain(*parts))
        # Many questions may have one short answer, which still has to be there.
        own_answer = answer if len(answer) < _SHARED else max(unshared[answer], key=len, default=b"")
        size, whole, found = sum(map(len, own)), b"".join([*question, answer]), []
        if size + len(own_answer) >= SHORTEST and (size or counts[answer] == 1):
            found.append(Pattern("answered", [*own, own_answer]))
        is_scattered = own and len(whole) - whole.find(own[0]) > size + len(own_answer) + _GAP // 2
        if len(whole) >= SHORTEST and (not found or is_scattered):
            found.append(Pattern("exact", _in_context(question, answer, parts, counts)))
        choices = list(dict.fromkeys(reduced[option] for option in options if reduced[option]))
        if own and len(choices) > 1 and size < EXACT and size + sum(map(len, choices)) >= SHORTEST:
            found.append(Pattern("options", [b"".join(own), *choices]))
        yield found


def _unshared_parts(counts: Counter[bytes], most: int) -> dict[bytes, list[bytes]]:
    """Cuts the shared runs out of each line. `counts` has the number of examples that hold a line."""
    lines, holders = list(counts), np.array(list(counts.values()))
    text, lengths = b"".join(lines), np.array(list(map(len, lines)))
    ends, line_at = np.cumsum(lengths), np.repeat(np.arange(len(lines)), lengths)
    shared = (holders >= most)[line_at]
    for size, needed in ((_SHARED, 2), (_SHARED_BY_MOST, most)):
        starts = np.flatnonzero(np.arange(len(text)) + size <= ends[line_at])
        hashes = ngram_hashes(text, size)[starts]
        order = np.argsort(hashes, kind="stable")
        starts, is_first = starts[order], np.diff(hashes[order], prepend=hashes[order[:1]] ^ np.uint64(1)) != 0
        ngram, line = np.cumsum(is_first) - 1, line_at[starts]
        # A line that repeats an n-gram counts once.
        totals = np.bincount(ngram, holders[line] * (is_first | (np.diff(line, prepend=-1) != 0)))
        starts = starts[totals[ngram] >= needed]
        edges = np.bincount(starts, minlength=len(text) + 1) - np.bincount(starts + size, minlength=len(text) + 1)
        shared |= edges.cumsum()[:-1] > 0
    masked = (np.frombuffer(text, np.uint8) * ~shared).tobytes()
    spans = zip(lines, ends.tolist(), strict=True)
    return {line: re.findall(rb"[^\0]+", masked[end - len(line) : end]) for line, end in spans}


def _in_context(question: list[bytes], answer: bytes, own: list[list[bytes]], counts: Counter[bytes]) -> list[bytes]:
    """Keeps the lines from the first with text of its `own`, or else from the rarest, and as much before that line as
    makes `EXACT` letters."""
    numbers = range(len(question))
    rarest = min(reversed(numbers), key=lambda at: counts[question[at]], default=0)
    first = next((at for at in numbers if own[at]), rarest)
    kept = [*question[first:], answer]
    for line in reversed(question[:first]):
        if (room := EXACT - sum(map(len, kept))) > 0:
            kept.insert(0, line[-room:])
    return kept
