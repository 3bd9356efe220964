"""MinHash signatures of documents' token 5-grams, and their bands for locality-sensitive hashing.

Two signatures agree at each place with a probability that is their documents' Jaccard similarity. Classic MinHash
hashes every n-gram once for each place. Here an n-gram is hashed once, to the one place that it competes for, as in
one-permutation hashing. Only a document that leaves places empty is hashed again, in further rounds, and a value from
an earlier round always wins. One byte of each minimum is kept, as in b-bit MinHash.
"""

import hashlib

import numpy as np

from ddpipe.data.measures import in_batches
from ddpipe.store.arrow import Array

VERSION = 1
"""Raise it when signatures change, so that stored ones are not reused."""
NGRAM, BANDS, BAND_SIZE, THRESHOLD = 5, 26, 11, 0.8
"""Dolma 3's settings. A pair shares a band with a probability of 99% at a similarity of 0.85, and of 9% at 0.6."""
SIZE = BANDS * BAND_SIZE

_DOUBLINGS = 14  # the rounds that fill every place from a single n-gram, with odds of 10^22 to 1
_MULTIPLIERS = np.frombuffer(hashlib.shake_128(b"minhash").digest(8 << _DOUBLINGS), "<u8") | np.uint64(1)
_EMPTY = np.iinfo(np.uint64).max


def signatures(tokens: Array, lengths: Array) -> Array:
    """A row of `SIZE` bytes for each document. That of a document shorter than `NGRAM` means nothing."""
    batches = in_batches(_minima, np.minimum, tokens, lengths)
    return np.concatenate([(minima * _MULTIPLIERS[0] >> 56).astype(np.uint8) for minima in batches])


def band_hashes(signatures: Array, bands: Array) -> Array:
    """A row for each signature, with a hash of each of these bands and of its number."""
    values = signatures.reshape(-1, BANDS, BAND_SIZE)[:, bands]
    return np.asarray(values @ _MULTIPLIERS[:BAND_SIZE] + _MULTIPLIERS[BAND_SIZE + bands])


def similarity(first: Array, second: Array) -> Array:
    """Estimates the Jaccard similarity of pairs of signatures, with a standard error of 0.03 at most."""
    return np.asarray(((first == second).mean(-1) * 256 - 1) / 255)  # unequal minima have the same byte by chance


def _minima(tokens: Array, lengths: Array) -> Array:
    hashes, document = _ngrams(tokens, lengths)
    minima = np.full((len(lengths), SIZE), _EMPTY, np.uint64)
    for doubling in range(_DOUBLINGS):
        if not len(hashes):
            break
        rounds = np.arange(2**doubling, 2 ** (doubling + 1), dtype=np.uint64)[:, None]
        values = hashes * _MULTIPLIERS[rounds]
        places = ((values >> 48) * SIZE >> 16).view(np.int64) + document * SIZE
        np.minimum.at(minima.ravel(), places.ravel(), (values & (2**48 - 1) | rounds << 48).ravel())
        unfilled = (minima.max(1) == _EMPTY)[document]
        hashes, document = hashes[unfilled], document[unfilled]
    return minima


def _ngrams(tokens: Array, lengths: Array) -> tuple[Array, Array]:
    """The hash of each n-gram that lies within a document, and that document's number."""
    document, count = np.repeat(np.arange(len(lengths)), lengths), max(0, len(tokens) - NGRAM + 1)
    ids, hashes = tokens.astype(np.uint64), np.ones(count, np.uint64)
    for at in range(NGRAM):
        hashes += ids[at : at + count]
        hashes *= _MULTIPLIERS[0]
    hashes ^= hashes >> 32
    within = document[:count] == document[NGRAM - 1 :]
    return hashes[within], document[:count][within]
