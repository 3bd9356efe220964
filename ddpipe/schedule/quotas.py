"""Decides how many of each bucket's tokens each source contributes, so that both the weights and the mixture hold.

All tables are tokens by source and bucket. Weights fix the row sums, the mixture fixes the column sums, and no cell may
exceed what the source has in that bucket.
"""

import itertools
from typing import NamedTuple

import numpy as np

from ddpipe.store.arrow import Array


class Bottleneck(NamedTuple):
    """The most tokens that fit, and the buckets and sources that set that limit."""

    tokens: float
    buckets: Array
    sources: Array


def bottleneck(room: Array, weights: Array, shares: Array) -> Bottleneck:
    """By max-flow min-cut, a budget fits if every set of buckets can be filled by sources that each
    give at most their weight of the budget, and at most what they have in those buckets."""
    sets = _tightest_sets(room, weights, shares)
    held, needed = sets @ room.T, sets @ shares

    def slack(budget: float) -> Array:
        return np.asarray(np.minimum(held, weights * budget).sum(1) / (needed * budget))

    fits, too_much = 0.0, float(room.sum()) + 1
    for _ in range(60):
        middle = (fits + too_much) / 2
        fits, too_much = (middle, too_much) if slack(middle).min() > 1 - 1e-13 else (fits, middle)
    beyond = max(too_much * (1 + 1e-6), 1.0)
    tightest = int(slack(beyond).argmin())
    return Bottleneck(fits, sets[tightest] > 0, held[tightest] < weights * beyond)


def _tightest_sets(room: Array, weights: Array, shares: Array) -> Array:
    """A few sets of buckets, one of which is the minimum cut.

    The largest budget is a linear program, whose solution is only near enough. But its dual gives each bucket a
    price, and a cut is the buckets from some price up.
    """
    from scipy import sparse
    from scipy.optimize import linprog

    sources, buckets = room.shape
    given = sparse.hstack([sparse.kron(sparse.eye(sources), np.ones((1, buckets))), -weights[:, None]])
    filled = sparse.hstack([-sparse.kron(np.ones((1, sources)), sparse.eye(buckets)), shares[:, None]])
    cells = [(0, cell) for cell in (1e6 * room / max(1, room.max())).ravel()]
    solved = linprog(
        [0] * room.size + [-1], sparse.vstack([given, filled]), np.zeros(sources + buckets), bounds=[*cells, (0, None)]
    )
    dearest = np.argsort(solved.ineqlin.marginals[sources:], kind="stable")
    # Each bucket alone too, in case its share is so small that the solver takes it for none.
    sets = np.concatenate([np.eye(buckets), np.tri(buckets)[:, np.argsort(dearest)]]) * (shares > 0)
    return np.asarray(sets[sets.any(1)])


def fit(room: Array, rows: Array, columns: Array) -> Array:
    """A table with exactly these column sums, and these row sums where possible.

    Iterative proportional fitting keeps it as close to the corpus's own proportions as the sums allow.
    """
    table = room.astype(float)
    for _ in range(200):
        table *= _ratio(rows, np.minimum(table, room).sum(1))[:, None]
        table = np.minimum(table * _ratio(columns, np.minimum(table, room).sum(0)), 1e6 * room)
    table = np.minimum(table, room)
    table *= np.minimum(1, _ratio(columns, table.sum(0)))
    spare = room - table
    table += spare * _ratio(columns - table.sum(0), spare.sum(0))
    # Fitting converges slowly when cells are full, so the last of the error is moved by hand.
    while path := _path(table, room, table.sum(1) - rows):
        excess = table.sum(1) - rows
        amounts = [min(table[giver, b], room[taker, b] - table[taker, b]) for giver, b, taker in path]
        amount = min(excess[path[0][0]], -excess[path[-1][2]], *amounts)
        for giver, bucket, taker in path:
            table[giver, bucket] -= amount
            table[taker, bucket] += amount
    return np.asarray(np.clip(table, 0, room))


def _ratio(wanted: Array, present: Array) -> Array:
    return np.asarray(np.divide(wanted, present, out=np.zeros(len(present)), where=present > 0))


def _path(table: Array, room: Array, excess: Array) -> list[tuple[int, int, int]]:
    """The shortest chain of (giver, bucket, taker) from a source over its weight to one under it.

    The search is breadth-first. The first giver in a bucket reaches all of its takers, so each is searched once.
    """
    can_give, can_take, reached = table > 0.5, room - table > 0.5, excess > 0.5
    queue, givers, buckets = np.flatnonzero(reached), np.full(len(table), -1), np.full(len(table), -1)
    while len(waiting := queue[can_give[queue].any(1)]):
        offered = np.flatnonzero(can_give[waiting[0]])
        takers = np.flatnonzero(can_take[:, offered].any(1) & ~reached)
        givers[takers], buckets[takers] = waiting[0], offered[can_take[takers][:, offered].argmax(1)]
        if len(under := takers[excess[takers] < -0.5]):
            path, taker = [], int(under[0])
            while givers[taker] >= 0:
                path.append((int(givers[taker]), int(buckets[taker]), taker))
                taker = path[-1][0]
            return path[::-1]
        reached[takers], can_give[:, offered], queue = True, False, np.concatenate([waiting, takers])
    return []


def whole_sequences(wanted: Array, supply: Array, total: int) -> Array:
    """Round one bucket's quotas to whole sequences that add up to `total`, within each source's supply."""
    whole = np.minimum(np.floor(wanted).astype(np.int64), supply)
    while missing := total - int(whole.sum()):
        can_move = whole < supply if missing > 0 else whole > 0
        whole[np.where(can_move, np.sign(missing) * (wanted - whole), -np.inf).argmax()] += np.sign(missing)
    return whole


def taken_before(position: int, quotas: list[int]) -> list[int]:
    """How many of a bucket's first `position` sequences each source gave.

    Sources take turns as evenly as their quotas allow, so each step has the bucket's mix of them.
    """
    taken = []
    for quota, remaining in zip(quotas, reversed(list(itertools.accumulate(reversed(quotas)))), strict=True):
        taken.append((2 * position * quota + remaining) // (2 * remaining) if quota else 0)
        position -= taken[-1]
    return taken
