"""How many steps each bucket gets."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ddpipe.data.arrow import Array
from ddpipe.recipe.schedule import Schedule


def apportion(total: int, shares: Sequence[float] | Array) -> Array:
    """Whole numbers that add up to `total`, each within one of its exact share."""
    exact = _exact(shares)
    wanted = [total * share for share in exact]
    whole = np.array([math.floor(value) for value in wanted], np.int64)
    by_remainder = sorted(range(len(wanted)), key=lambda at: -(wanted[at] % 1))
    whole[by_remainder[: total - whole.sum()]] += 1
    return whole


def _exact(shares: Sequence[float] | Array) -> list[Fraction]:
    """Through the decimal form, so that 0.1 : 0.3 is exactly 1 : 3."""
    fractions = [Fraction(str(share)) for share in np.asarray(shares).tolist()]
    total = sum(fractions) or 1
    return [share / total for share in fractions]


def most_steps(shares: Array, capacity: Array) -> int:
    """The longest run in which no bucket's share exceeds the whole steps that it can fill."""
    pairs = zip(_exact(shares), capacity.tolist(), strict=True)
    return min((math.floor(room / share) for share, room in pairs if share), default=0)


def fixed_shares(schedule: Schedule, lengths: list[int], capacity: Array) -> Array | None:
    """Relative tokens by bucket, or None for the corpus's own mixture."""
    if len(lengths) == 1 or schedule.mixture == "natural":
        return None
    if schedule.shares:
        return np.array([schedule.shares.get(length, 0) for length in lengths], float)
    return (capacity > 0).astype(float)  # equal, among the buckets that can fill a step
