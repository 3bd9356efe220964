"""For `ddpipe init`: which filters a corpus's sample calls for, and what they leave of it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddpipe.data import minhash
from ddpipe.data.repetition import RepetitionMeasure
from ddpipe.data.tokenizer import BUILTIN, Tokenizer
from ddpipe.jobs.sampling import Sample
from ddpipe.store.arrow import Array

MAX_REPETITION = 0.5
"""Prose is under 0.25 and nearly all code under 0.5, while logs and tables are above."""
_NEAR_SHARE, _REPETITIVE_SHARE = 0.01, 0.05
"""Of the sample, and of its longest documents: from these on, a filter is worth its time."""
_ALL = 0.9  # a corpus that is this much repetitive text is meant to be


class Cleaning(NamedTuple):
    near_duplicates: float
    """Their share of the sample, or 0 if they are to stay."""
    repetitive: float
    """Their share of the documents that reach the longest bucket, or 0 if they are to stay."""
    samples: list[Sample]
    """Without the documents that the filters would drop."""


def suggest_cleaning(samples: Sequence[Sample], longest: float) -> Cleaning:
    """`longest` is the longest bucket's length in characters. Neither filter depends much on the tokenizer, so the
    built-in one stands in for any."""
    # Conversations that share a long system prompt are alike, and are all wanted.
    samples = [replace(sample, texts=[]) if sample.source.messages_field else sample for sample in samples]
    tokenizer = Tokenizer(BUILTIN.read_bytes())
    encoded = tokenizer.encode(
        [text.encode(errors="replace").decode() for sample in samples for _, text in sample.texts]
    )
    if not encoded:
        return Cleaning(0, 0, list(samples))
    tokens = np.concatenate([part for ids in encoded for part in (ids.astype(np.uint16), np.zeros(1, np.uint16))])
    lengths = np.array([len(ids) + 1 for ids in encoded])
    sizes = np.array([size for sample in samples for size, _ in sample.texts])
    sources = np.repeat(np.arange(len(samples)), [len(sample.texts) for sample in samples])
    scales = [sample.scale * sum(sample.lengths) / max(1, sum(size for size, _ in sample.texts)) for sample in samples]
    weights = sizes * np.array(scales)[sources]

    def share(chosen: Array, among: Array) -> float:
        return float(weights[chosen & among].sum() / max(1, weights[among].sum()))

    is_repetitive = RepetitionMeasure(tokenizer, tokenizer.vocab_size)(tokens, lengths) > MAX_REPETITION
    repetitive = share(is_repetitive, sizes >= longest)
    repetitive *= repetitive >= _REPETITIVE_SHARE and share(is_repetitive, sizes > 0) < _ALL
    is_near = _near_duplicates(minhash.signatures(tokens, lengths), lengths)
    near = float(sizes[is_near].sum() / max(1, sizes.sum()))
    near *= near >= _NEAR_SHARE
    if not (near or repetitive):
        return Cleaning(0, 0, list(samples))
    kept = ~(is_near & (near > 0) | is_repetitive & (repetitive > 0))
    left = [
        replace(sample, lengths=sizes[kept & (sources == number)].tolist(), scale=scale) if sample.texts else sample
        for number, (sample, scale) in enumerate(zip(samples, scales, strict=True))
    ]
    return Cleaning(near, repetitive, left)


def _near_duplicates(signatures: Array, lengths: Array) -> Array:
    """In memory: whether each document is like the first that shares a band with it."""
    found = np.zeros(len(lengths), bool)
    for hashes in minhash.band_hashes(signatures, np.arange(minhash.BANDS)).T:
        _, firsts, band = np.unique(hashes, return_index=True, return_inverse=True)
        copies = np.flatnonzero(firsts[band] != np.arange(len(lengths)))
        found[copies] |= minhash.similarity(signatures[copies], signatures[firsts[band[copies]]]) >= minhash.THRESHOLD
    return found & (lengths >= minhash.NGRAM)
