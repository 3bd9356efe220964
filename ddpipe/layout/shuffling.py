"""Randomness as a pure function of a key and a counter, the same in every version of numpy.

`permute` is a shuffle that is never stored: a keyed bijection on range(n), computed where it is needed.

A number is split into two digits, in bases near the square root of n. Each round of a Feistel network
adds a hash of one digit to the other. The few results of n or more go through again (cycle walking).
Sizes and keys may differ from element to element, so one call serves all sources.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ddpipe.store.arrow import Array

Words = NDArray[np.uint64]


def mix(words: Words) -> Words:
    """SplitMix64's finalizer: every bit of the input moves every bit of the output."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


def uniform(key: int, count: int) -> NDArray[np.float64]:
    """Numbers strictly between 0 and 1."""
    words = mix(np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key))
    return ((words >> np.uint64(12)) + 0.5) / 2**52


ROUNDS = 8
_SMALLEST_BASE = 8  # digits with fewer values mix too slowly
_ROUND_CONSTANTS = mix(np.arange(1, ROUNDS + 1, dtype=np.uint64))


def permute(positions: ArrayLike, size: ArrayLike, key: ArrayLike, inverse: bool = False) -> Array:
    values, sizes, keys = np.broadcast_arrays(
        *(np.atleast_1d(np.asarray(x, np.uint64)) for x in (positions, size, key))
    )
    if (values >= sizes).any():
        raise IndexError("a position lies outside its permutation")
    values = _network(values, sizes, keys, inverse)
    while len(outside := np.flatnonzero(values >= sizes)):
        values[outside] = _network(values[outside], sizes[outside], keys[outside], inverse)
    return values.astype(np.int64)


def _network(values: Array, sizes: Array, keys: Array, inverse: bool) -> Array:
    low_base = np.maximum(np.sqrt(sizes).astype(np.uint64), _SMALLEST_BASE)
    bases = [low_base, np.maximum((sizes + low_base - np.uint64(1)) // low_base, _SMALLEST_BASE)]
    digits = [values % low_base, values // low_base]
    round_keys = mix(keys ^ _ROUND_CONSTANTS[:, None])
    for number in reversed(range(ROUNDS)) if inverse else range(ROUNDS):
        side = number % 2
        shift = mix(digits[1 - side] + round_keys[number]) % bases[side]
        digits[side] = (digits[side] + (bases[side] - shift if inverse else shift)) % bases[side]
    return np.asarray(digits[1] * low_base + digits[0])
