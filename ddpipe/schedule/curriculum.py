"""Algorithm 1 of the paper: the order in which buckets take their steps.

Each step draws one of the buckets that has steps left, in proportion to its odds. Favoured buckets run
out first, so with odds that favour short ones, lengths grow through a cycle. For four steps each of
256, 512 and 1024 at odds of 4 : 2 : 1, a cycle may be

    256 512 256 256 1024 256 512 512 1024 512 1024 1024
"""

import numpy as np

from ddpipe.errors import UserError
from ddpipe.layout.shuffling import uniform
from ddpipe.recipe.ids import make_key
from ddpipe.recipe.schedule import CurriculumName
from ddpipe.store.arrow import Array


def odds_of(curriculum: CurriculumName | dict[int, float], lengths: list[int]) -> Array:
    longer = np.arange(len(lengths), dtype=float)[::-1]  # how many buckets are longer than each
    match curriculum:
        case "uniform":
            return np.ones(len(lengths))
        case "grow-linear":
            return longer + 1
        case "grow-p2":
            return 2**longer
        case "grow-p100":
            return 100**longer
        case "shrink-p100":
            return 100 ** longer[::-1]
    if missing := [length for length in lengths if length not in curriculum]:
        raise UserError(f"schedule.curriculum has no odds for the lengths {missing}. Give odds for each.")
    return np.array([curriculum[length] for length in lengths], float)


def split_into_cycles(steps: Array, cycles: int) -> Array:
    """Steps by cycle and bucket. None is lost to rounding."""
    return np.diff(np.arange(cycles + 1)[:, None] * steps // cycles, axis=0)


def order_steps(steps: Array, odds: Array, cycles: int, seed: int) -> Array:
    """The bucket of every step.

    Space each bucket's steps by exponential gaps at the rate of its odds, and merge them by time.
    Exponential gaps have no memory, so the next step is a bucket's with a chance in proportion to its odds.
    """
    order = []
    for cycle, shares in enumerate(split_into_cycles(steps, cycles)):
        bucket = np.repeat(np.arange(len(steps)), shares)
        gaps = -np.log(uniform(make_key("curriculum", seed, cycle), len(bucket))) / odds[bucket]
        times = np.concatenate([np.cumsum(part) for part in np.split(gaps, np.cumsum(shares)[:-1])])
        order.append(bucket[np.argsort(times, kind="stable")])
    return np.concatenate(order)
