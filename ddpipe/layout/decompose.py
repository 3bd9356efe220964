"""Dataset decomposition: each document is cut into pieces whose lengths are powers of two.

With buckets from 256 to 1024, a document of 2,900 tokens becomes

    2900 = 1024 + 1024 + 512 + 256 + 84

The pieces of one length form a bucket, and the remainder of 84 tokens is too short for any. The paper cuts in that
order and drops the remainder, which always holds the EOS token. ddpipe keeps it, and draws an order for each document,

    2900 = 256 + 1024 + 84 + 1024 + 512

so that documents begin and end in rows of every length.
"""

import numpy as np

from ddpipe.layout.shuffling import uniform
from ddpipe.store.arrow import Array

Pieces = dict[int, Array]
"""Where each piece starts, by its length."""


def decompose(starts: Array, sizes: Array, lengths: list[int]) -> Pieces:
    """Longest pieces first: as many of the longest as fit, then one for each binary digit of the rest."""
    *shorter, longest = lengths
    pieces = {}
    for length in shorter:
        has_digit = np.flatnonzero(sizes & length)
        pieces[length] = starts[has_digit] + (sizes[has_digit] & -(2 * length))
    counts = sizes // longest
    number_in_document = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    pieces[longest] = np.repeat(starts, counts) + longest * number_in_document
    return pieces


def spread(starts: Array, sizes: Array, lengths: list[int], keys: Array) -> Pieces:
    """Like `decompose`, but while more than twice the longest length remains, cut at random lengths.

    A length's chance is in inverse proportion to it, so each bucket expects the same tokens.
    """
    choices = np.array(lengths)
    chances = np.cumsum(1 / choices) / np.sum(1 / choices)
    starts, sizes = starts.copy(), sizes.copy()
    cut_starts, cut_lengths = [starts[:0]], [sizes[:0]]
    for document in np.flatnonzero(sizes > 2 * lengths[-1]):
        excess = sizes[document] - 2 * lengths[-1]
        drawn = choices[np.searchsorted(chances[:-1], uniform(int(keys[document]), excess // lengths[0] + 1))]
        offsets = np.cumsum(drawn) - drawn
        drawn = drawn[offsets < excess]
        cut_starts.append(starts[document] + offsets[: len(drawn)])
        cut_lengths.append(drawn)
        starts[document] += drawn.sum()
        sizes[document] -= drawn.sum()
    at, of_length = np.concatenate(cut_starts), np.concatenate(cut_lengths)
    rest = decompose(starts, sizes, lengths)
    return {length: np.concatenate([at[of_length == length], rest[length]]) for length in lengths}


def shuffled_offsets(documents: Array, offsets: Array, lengths: Array, keys: Array) -> Array:
    """For pieces that tile their documents: each one's offset once they lie in an order drawn from the document's key.

    The arrays have an entry for each piece, except `keys`, which has one for each document.
    """
    # Each of these steps is a bijection of 32-bit words, so no two pieces of a document tie.
    draws = (offsets.astype(np.uint32) + keys.astype(np.uint32)[documents]) * np.uint32(0x9E3779B1)
    draws = (draws ^ (draws >> np.uint32(15))) * np.uint32(0x85EBCA6B)
    draws = (draws ^ (draws >> np.uint32(13))) * np.uint32(0xC2B2AE35)
    order, shuffled = np.argsort(documents << 32 | draws), np.empty_like(offsets)
    in_order, sizes = lengths[order], np.bincount(documents, lengths, len(keys)).astype(np.int64)
    shuffled[order] = np.cumsum(in_order) - in_order
    return np.asarray(shuffled - (np.cumsum(sizes) - sizes)[documents])
