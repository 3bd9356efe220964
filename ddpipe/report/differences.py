"""Paired differences of losses, with their errors. A report claims only those that are significant."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ddpipe.report.numbers import with_error

LEVEL = 0.05


class Difference(NamedTuple):
    mean: float
    error: float | None = None
    """Its standard error, which takes two samples."""
    samples: int = 1

    def __str__(self) -> str:
        return with_error(self.mean, self.error)

    def margin(self, comparisons: int = 1) -> float | None:
        """Half of its t-interval. If it is the pick of several comparisons, they share the level, by Bonferroni's
        rule. Tukey's would be narrower, and wrong when one of them is noisier."""
        from scipy.special import stdtrit

        if self.error is None:
            return None
        return float(stdtrit(self.samples - 1, 1 - LEVEL / 2 / comparisons) * self.error)

    def is_significant(self, comparisons: int = 1) -> bool:
        return (margin := self.margin(comparisons)) is not None and abs(self.mean) > margin

    def with_samples(self, samples: int) -> "Difference":
        """The same mean and spread, as if it came from so many samples."""
        return Difference(self.mean, self.error and self.error * (self.samples / samples) ** 0.5, samples)


def paired(after: ArrayLike, before: ArrayLike, tokens: ArrayLike = 1) -> Difference:
    """The change in loss per token. `after` and `before` are each sample's nats on its `tokens`."""
    change, sizes = np.broadcast_arrays(np.subtract(after, before), tokens)
    mean, count = float(change.sum() / sizes.sum()), len(change)
    if count < 2:
        return Difference(mean)
    return Difference(mean, float((change - mean * sizes).std(ddof=1) * count**0.5 / sizes.sum()), count)


def in_held_out(after: Mapping[str, Any], before: Mapping[str, Any], key: str) -> Difference:
    """Of `loss` or `short_loss`. It has no error unless both models' groups have the same tokens."""
    at = 2 * (key == "short_loss")
    new, old = (np.reshape(result.get("groups", []), (-1, 4))[:, at : at + 2].T for result in (after, before))
    if not new.size or not np.array_equal(new[1], old[1]):
        return Difference(after[key] - before[key])
    scored = new[1] > 0
    return paired(new[0, scored], old[0, scored], new[1, scored])


def outgrown_length(by_length: Mapping[str, Any]) -> int | None:
    """Of `context_gain`'s lengths, the longest that a longer one is significantly better than."""
    pairs = list(itertools.combinations(by_length, 2))
    changes = ((int(short), paired(by_length[long]["losses"], by_length[short]["losses"])) for short, long in pairs)
    beaten = [short for short, change in changes if change.mean < 0 and change.is_significant(len(pairs))]
    return max(beaten, default=None)
