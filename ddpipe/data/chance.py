"""Randomness as a pure function of a key and a counter, the same in every version of numpy."""

import numpy as np
from numpy.typing import NDArray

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
