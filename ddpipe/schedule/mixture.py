"""Decides how many steps each bucket gets. It fits a budget, a mixture and source weights to the corpus, or explains
why they do not fit."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from ddpipe.errors import UserError
from ddpipe.recipe.schedule import Schedule
from ddpipe.schedule.quotas import bottleneck, fit, whole_sequences
from ddpipe.store.arrow import Array


def apportion(total: int, shares: Sequence[float] | Array) -> Array:
    """Whole numbers that add up to `total`, each within one of its exact share."""
    exact = _exact(shares)
    wanted = [total * share for share in exact]
    whole = np.array([math.floor(value) for value in wanted], np.int64)
    by_remainder = sorted(range(len(wanted)), key=lambda at: -(wanted[at] % 1))
    whole[by_remainder[: total - whole.sum()]] += 1
    return whole


def _exact(shares: Sequence[float] | Array) -> list[Fraction]:
    """Converts through the decimal form, so that 0.1 : 0.3 is exactly 1 : 3."""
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


@dataclass(frozen=True)
class Supply:
    """Sequences by source set and bucket, and the source sets' weights."""

    source_sets: list[str]
    lengths: list[int]
    sequences: Array
    weights: Array | None
    corpus_shares: Array | None = None
    """Without weights: the shares to keep, as far as the mixture allows. Unlike weights, they limit no budget."""
    takes_mixture: bool = True
    """A baseline's lengths have the shares that its layout gave them."""

    @property
    def tokens(self) -> Array:
        return np.asarray(self.sequences * self.lengths)


@dataclass(frozen=True)
class _Limit:
    """The longest run that fits, and its relative steps by bucket."""

    steps: int
    shares: Array
    buckets: Array | None = None
    sources: Array | None = None


def _limit(supply: Supply, schedule: Schedule, passes: int) -> _Limit:
    room, step = supply.tokens * passes, schedule.tokens_per_step
    capacity = room.sum(0) // step
    shares = fixed_shares(schedule, supply.lengths, capacity) if supply.takes_mixture else None
    if supply.weights is None:
        return _Limit(int(capacity.sum()), capacity) if shares is None else _Limit(most_steps(shares, capacity), shares)
    if shares is None:
        # The weighted corpus's own mixture: each source gives the same fraction of each of its buckets.
        lasts = room.sum(1) / supply.weights
        fraction = np.divide(lasts.min(), lasts, out=np.zeros(len(lasts)), where=lasts > 0)
        natural = np.minimum(capacity, np.floor(fraction @ room / step + 1e-9).astype(np.int64))
        return _Limit(int(natural.sum()), natural, np.ones(len(natural), bool), lasts == lasts.min())
    if not shares.any():
        return _Limit(0, shares)
    tokens, buckets, sources = bottleneck(room, supply.weights, shares / shares.sum())
    return _Limit(min(math.floor(tokens / step + 1e-6), most_steps(shares, capacity)), shares, buckets, sources)


def largest_budget(supply: Supply, schedule: Schedule) -> int:
    return _limit(supply, schedule, 1 + schedule.max_repeats).steps


def unbounded_steps(supply: Supply, schedule: Schedule) -> dict[int, int]:
    """Returns the budget's steps by length, as if the corpus had any amount of text with this length distribution."""
    tokens = supply.tokens
    natural = tokens.sum(0) if supply.weights is None else supply.weights / tokens.sum(1).clip(1) @ tokens
    shares = fixed_shares(schedule, supply.lengths, np.ones(len(natural))) if supply.takes_mixture else None
    shares = np.ones(1) if len(natural) == 1 else shares
    if shares is None and not natural.any():
        raise UserError("the corpus has no piece of these lengths, and so no mixture. Give schedule.mixture.")
    steps = apportion(schedule.budget or 0, natural if shares is None else shares)
    return {length: count for length, count in zip(supply.lengths, steps.tolist(), strict=True) if count}


def fit_budget(supply: Supply, schedule: Schedule) -> Array:
    """Returns the number of sequences to train on, by source set and bucket. Each bucket's total fills whole steps."""
    limit = _limit(supply, schedule, 1 + schedule.max_repeats)
    total = schedule.budget or limit.steps
    if not 0 < total <= limit.steps:
        raise UserError(_refusal(supply, schedule, limit, total))
    # Allow no more repeats than the budget needs.
    passes = 1 + bisect.bisect_left(
        range(schedule.max_repeats), total, key=lambda more: _limit(supply, schedule, 1 + more).steps
    )
    steps = apportion(total, _limit(supply, schedule, passes).shares)
    rows = steps * schedule.tokens_per_step // np.array(supply.lengths)
    if supply.weights is not None:
        return _at_shares(supply.sequences * passes, supply.lengths, supply.weights * (rows @ supply.lengths), rows)
    if supply.corpus_shares is None or len(supply.source_sets) == 1:
        columns = zip(rows.tolist(), supply.sequences.T, strict=True)
        return np.stack([apportion(count, supplied) for count, supplied in columns], 1)
    # No sequence is repeated for the sake of the shares, so only each bucket's last pass is free to choose.
    whole_passes = supply.sequences * (rows // supply.sequences.sum(0).clip(1))
    last_pass = rows - whole_passes.sum(0)
    owed = (supply.corpus_shares * (rows @ supply.lengths) - whole_passes @ supply.lengths).clip(0)
    wanted = owed * (last_pass @ supply.lengths) / max(1, owed.sum())
    return np.asarray(whole_passes + _at_shares(supply.sequences, supply.lengths, wanted, last_pass))


def _at_shares(sequences: Array, lengths: list[int], tokens: Array, rows: Array) -> Array:
    """Takes `rows` from each bucket, with each source set as near to its `tokens` as its `sequences` allow."""
    table = fit(sequences * lengths, tokens, rows * lengths) / np.array(lengths)
    columns = zip(table.T, sequences.T, rows.tolist(), strict=True)
    return np.stack([whole_sequences(*column) for column in columns], 1)


def _refusal(supply: Supply, schedule: Schedule, limit: _Limit, total: int) -> str:
    step, room = schedule.tokens_per_step, supply.tokens * (1 + schedule.max_repeats)
    held = room.sum(0)
    if held.max() < step:
        smaller = int(held.max()) // 8 // supply.lengths[-1] * supply.lengths[-1]
        remedy = (
            f"Set schedule.tokens_per_step to {smaller} or less" if smaller else "Add text, or lower layout.max_length"
        )
        return (
            f"no bucket can fill one step of {step:,} tokens: the fullest holds {held.max():,}. {remedy}"
            f"{'' if smaller else ', layout.min_length and schedule.tokens_per_step'}."
        )
    asked = total or 1
    needed = asked * step * limit.shares / (limit.shares.sum() or 1)
    lines = [f"a budget of {total:,} steps ({total * step:,} tokens) does not fit:" if total else "no step fits:"]
    for length, need, have in zip(supply.lengths, np.ceil(needed).astype(int), held // step * step, strict=True):
        if need > have:
            lines.append(
                f"  bucket {length} needs {need:,} tokens and has {have:,} in whole steps: {need - have:,} short"
            )
    if supply.weights is not None:
        for name, weight, have in zip(supply.source_sets, supply.weights, room[:, needed > 0].sum(1), strict=True):
            if (need := math.ceil(weight * asked * step)) > have:
                lines.append(f"  source {name} needs {need:,} tokens and has {have:,}: {need - have:,} short")
    if len(lines) == 1 and limit.buckets is not None and limit.sources is not None:
        lengths = ", ".join(map(str, np.array(supply.lengths)[limit.buckets]))
        names = ", ".join(np.array(supply.source_sets)[limit.sources])
        lines.append(
            f"  the weights and the mixture conflict: {names} run out of pieces of length {lengths}, "
            "and the other sources cannot make that up within their weights"
        )
    fits = (
        f"The largest budget that fits is {limit.steps:,} steps ({limit.steps * step:,} tokens). "
        if limit.steps
        else ""
    )
    remedies = "Lower the budget, change" if limit.steps else "Lower schedule.tokens_per_step, change"
    return "\n".join([*lines, f"{fits}{remedies} the mixture or the weights, or set schedule.max_repeats."])
