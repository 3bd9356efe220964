"""Estimates from a sample what a corpus can supply: its tokens, its long documents and its buckets."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from ddpipe.jobs.sampling import Sample
from ddpipe.schedule.quotas import fit
from ddpipe.store.arrow import Array

MARGIN = 1.2
"""For the error of a sample's estimates."""
_TEMPLATE_TOKENS = 64  # what a chat template adds to a conversation


class Documents(NamedTuple):
    """A corpus as its sample shows it. The arrays have an entry for each sampled document."""

    lengths: Array
    """In tokens."""
    counts: Array
    """How many of the corpus's documents it stands for."""
    sources: Array
    chat_length: int = 0
    """The power of two that holds 99% of the conversations, if there are any."""
    has_text: bool = True

    @classmethod
    def of(cls, samples: Sequence[Sample], count_tokens: Callable[[list[str]], float]) -> Self:
        found = []
        for source, sample in enumerate(samples):
            per_character = count_tokens(sample.excerpts) / max(1, sum(map(len, sample.excerpts)))
            found += [(length * per_character + 1, sample.scale, source) for length in sample.lengths]
            if sample.token_bytes:  # token files are not sampled: assume 4-byte ids, and the lengths of web pages
                sizes = np.geomspace(64, 12_000, 64)
                found += [(size, sample.token_bytes / 4 / len(sizes) / size, source) for size in sizes]
        lengths, counts, sources = np.array(found).reshape(-1, 3).T
        is_chat = np.isin(sources, [number for number, sample in enumerate(samples) if sample.source.messages_field])
        longest = int(MARGIN * np.quantile(lengths[is_chat], 0.99)) + _TEMPLATE_TOKENS if is_chat.any() else 0
        chat_length = longest and 1 << longest.bit_length()
        return cls(lengths.round().astype(np.int64), counts, sources.astype(np.int64), chat_length, not is_chat.all())

    @property
    def tokens(self) -> float:
        return float(self.lengths @ self.counts)

    def length_at(self, share: float) -> float:
        """The length below which documents hold this share of the tokens."""
        order = np.argsort(self.lengths)
        running = np.cumsum((self.lengths * self.counts)[order])
        return float(self.lengths[order][np.searchsorted(running, share * running[-1])])

    def longer_than(self, length: float) -> float:
        return float(self.counts[self.lengths > length].sum())

    def supply(self, lengths: Sequence[int], spreading: bool = True) -> Array:
        """The tokens to expect by source and bucket, where remainders are kept."""
        spread = (self.lengths - 2 * lengths[-1]).clip(0) * spreading
        # What is left of a spread document ends anywhere, so it has each shorter piece half of the time.
        pieces = [np.where(spread, length / 2, self.lengths & length) for length in lengths]
        pieces[0] = pieces[0] + np.where(spread, lengths[0] / 2, self.lengths % lengths[0])
        pieces[-1] = self.lengths - spread - sum(pieces[:-1])
        return np.stack(
            [np.bincount(self.sources, (tokens + spread / len(lengths)) * self.counts) for tokens in pieces], 1
        )

    def can_fill(self, mixture: dict[int, int], tokens: float) -> bool:
        """Whether so many tokens can have this mixture while the sources keep their shares."""
        room, shares = self.supply(sorted(mixture)) / MARGIN, np.array([mixture[n] for n in sorted(mixture)])
        by_source, by_bucket = tokens * room.sum(1) / room.sum(), tokens * shares / shares.sum()
        return bool((by_bucket < room.sum(0)).all()) and (
            abs(fit(room, by_source, by_bucket).sum(1) - by_source).sum() / 2 < 0.03 * tokens
        )
