import itertools
from collections import Counter

import numpy as np
import pytest

from ddpipe.layout.shuffling import permute
from ddpipe.recipe.ids import make_key


@pytest.mark.parametrize("size", [*range(1, 70), 255, 256, 257, 10_007, 100_000])
def test_it_is_a_bijection_with_an_inverse(size):
    shuffled = permute(np.arange(size), size, make_key(size))
    assert np.array_equal(np.sort(shuffled), np.arange(size))
    assert np.array_equal(permute(shuffled, size, make_key(size), inverse=True), np.arange(size))


def test_fixed_vectors():
    """Stored plans rely on these for ever."""
    assert make_key("shuffle", 0, "web", 256, 0) == 17057848594982846799
    assert permute(range(10), 10, 1).tolist() == [3, 6, 8, 9, 2, 4, 7, 0, 1, 5]
    assert permute([0, 1, 10**12 - 1], 10**12, 2**64 - 1).tolist() == [884102053763, 835868836833, 142653096839]


def chi_squared_is_ordinary(counts):
    counts = np.ravel(counts)
    freedom = len(counts) - 1
    return abs(((counts - counts.mean()) ** 2 / counts.mean()).sum() - freedom) < 4.5 * np.sqrt(2 * freedom)


def test_all_orders_of_a_small_range_are_equally_likely():
    keys = np.repeat(np.arange(12_000), 4)
    orders = Counter(map(tuple, permute(np.tile(np.arange(4), 12_000), 4, keys).reshape(-1, 4)))
    assert chi_squared_is_ordinary([orders[order] for order in itertools.permutations(range(4))])


@pytest.mark.parametrize("size", [10**6 + 3, 10**11])
@pytest.mark.parametrize("lag", [1, 1000])
def test_neither_a_position_nor_a_neighbour_nor_another_key_tells_the_value(size, lag):
    positions = np.arange(50_000)
    values = permute(positions, size, 7)
    others = [positions * (size // 50_000), permute(positions + lag, size, 7), permute(positions, size, 8)]
    for other in others:
        assert chi_squared_is_ordinary(np.bincount(values * 16 // size * 16 + other * 16 // size, minlength=256))
        assert chi_squared_is_ordinary(np.bincount((values - other) % 64))
