"""Measures the share of a document's tokens that repeat its own earlier text.

A token counts if it lies in a short passage that occurred shortly before, or in a long one that occurred anywhere
before. Short passages recur by chance in any long text, so looking further back for them would penalize length.

Passages are measured in characters, since a tokenizer may spend one token on a word in one language and three on a
letter in another. All numbers count as the same, since they are what differs between the lines of a log or a table.
"""

import re

import numpy as np
import xxhash

from ddpipe.data.measures import LONGEST, in_batches
from ddpipe.data.tokenizer import Tokenizer
from ddpipe.store.arrow import Array

VERSION = 1
"""Raise it when the measure changes, so that stored values are not reused."""
SHORT_PASSAGE, WINDOW, LONG_PASSAGE = 24, 1024, 128
"""The first in characters other than spaces, and the others in tokens."""

_PARTS = 3  # widths are in thirds of a character, which is about what a token of one byte holds
_WIDEST = 8  # characters, so that a passage has several tokens
_POSITION_BITS = LONGEST.bit_length()
_BASE = np.uint64(0x9E3779B97F4A7C15)
_NUMBER = re.compile(r"\d+")


class RepetitionMeasure:
    """A measure for one tokenizer. Its tables have an entry for each id, which is filled in when that first occurs."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer = tokenizer
        self.hashes, self.widths = np.zeros(vocab_size, np.uint64), np.zeros(vocab_size, np.int64)
        self.is_digits, self.ends_in_digit = np.zeros((2, vocab_size), bool)

    def __call__(self, tokens: Array, lengths: Array) -> Array:
        """Each document's share of repeated tokens."""
        return np.asarray(np.concatenate(list(in_batches(self._repeated, np.add, tokens, lengths))) / lengths)

    def _learn(self, ids: Array) -> None:
        for id in np.unique(ids[self.widths[ids] == 0]).tolist():
            text = self.tokenizer.decode([id])
            plain, broken = _NUMBER.sub("0", text), text.count("\ufffd")
            spelling = f"#{plain}" if "0" in plain and not any(map(str.isalpha, plain)) else str(id)
            self.hashes[id] = xxhash.xxh3_64_intdigest(spelling.encode())
            self.is_digits[id], self.ends_in_digit[id] = plain == "0", plain.endswith("0")
            self.widths[id] = max(1, _PARTS * min(len("".join(plain.split())) - broken, _WIDEST) + broken)

    def _repeated(self, tokens: Array, lengths: Array) -> Array:
        self._learn(ids := tokens.astype(np.int64))
        # A number of several tokens is reduced to its first.
        is_kept = np.append(True, ~(self.is_digits[ids[1:]] & self.ends_in_digit[ids[:-1]]))
        is_kept[np.cumsum(lengths) - lengths] = True
        kept = np.flatnonzero(is_kept)
        ids, document = ids[kept], np.repeat(np.arange(len(lengths)), lengths)[kept]

        # The passage that starts at each token, and where it occurred before.
        widths, at = self.widths[ids], np.arange(len(ids))
        offsets = np.cumsum(widths)
        last = np.searchsorted(offsets, offsets - widths + _PARTS * SHORT_PASSAGE)
        is_whole = np.append(document, -1)[last] == document
        previous = _previous(_rolling_hashes(self.hashes[ids], last))

        is_repeat = is_whole & (previous >= 0) & (document[previous] == document)
        counted = is_repeat & ((at - previous <= WINDOW) | _in_long_run(is_repeat))
        is_covered = np.maximum.accumulate(np.where(counted, last, -1)) >= at
        return np.bincount(document, is_covered * np.diff(kept, append=len(tokens)), len(lengths))


def _rolling_hashes(values: Array, last: Array) -> Array:
    """A polynomial hash of the values from each position to its `last`, as a difference of running sums."""
    powers = np.cumprod(np.full(len(values), _BASE))
    sums = np.cumsum(terms := values * powers)
    return np.asarray((sums.take(last, mode="clip") - sums + terms) * powers[::-1])


def _previous(hashes: Array) -> Array:
    """The position at which each hash last occurred before, or -1."""
    keys = np.sort(hashes >> _POSITION_BITS << _POSITION_BITS | np.arange(len(hashes), dtype=np.uint64))
    positions, previous = (keys & (2**_POSITION_BITS - 1)).view(np.int64), np.full(len(hashes), -1)
    again = np.flatnonzero((keys[1:] ^ keys[:-1]) >> _POSITION_BITS == 0)
    previous[positions[again + 1]] = positions[again]
    return previous


def _in_long_run(flags: Array) -> Array:
    """Whether each flag is one of `LONG_PASSAGE` or more equal ones in a row."""
    runs = np.diff(np.flatnonzero(flags[1:] != flags[:-1]), prepend=-1, append=len(flags) - 1)
    return np.repeat(runs >= LONG_PASSAGE, runs)
