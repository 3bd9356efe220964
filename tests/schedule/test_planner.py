import itertools
import re

import numpy as np
import pytest
from scipy.optimize import linprog

from ddpipe.errors import UserError
from ddpipe.schedule.quotas import _path, bottleneck, taken_before

TABLE_1 = {
    "paper-natural": (482.18, 1017.83),
    "paper-equal": (257.00, 1019.5),
    "paper-1k-only": (1024, 511.5),
    "paper-le-2k": (195.05, 335.5),
    "paper-ge-256": (780.19, 1343.5),
    "paper-mid": (546.13, 479.5),
    "paper-ge-1k": (2184.53, 1919.5),
}


@pytest.mark.parametrize("mixture", TABLE_1)
def test_the_papers_mixtures_have_its_average_lengths(mixture, plan_of):
    supply = {"web": {1 << bit: 100 * 2**30 for bit in range(6, 14)}}
    plan = plan_of(supply, schedule__tokens_per_step="2^19", schedule__tokens="96*2^30", schedule__mixture=mixture)
    assert (plan.average_sequence_length, plan.average_context_length) == pytest.approx(TABLE_1[mixture], abs=0.005)
    assert (plan.steps, plan.cycles) == (96 * 2**11, 8)


def most_tokens(room, weights, shares):
    """By linear programming: the cells, and last the budget, which is maximized."""
    sources, buckets = room.shape
    rows = np.c_[np.kron(np.eye(sources), np.ones(buckets)), -weights]
    columns = np.c_[np.kron(np.ones(sources), np.eye(buckets)), -shares]
    bounds = [(0, cell) for cell in room.ravel()] + [(0, None)]
    return linprog(
        [0] * room.size + [-1], A_eq=np.r_[rows, columns], b_eq=np.zeros(sources + buckets), bounds=bounds
    ).x[-1]


@pytest.mark.parametrize("seed", range(30))
def test_weights_and_mixture_hold_together_up_to_the_true_limit(seed, plan_of):
    rng, lengths, repeats = np.random.default_rng(seed), np.array([64, 128, 256, 512]), seed % 2
    room = rng.lognormal(13, 1.5, (4, 4)).astype(int) // 512 * 512 * (rng.random((4, 4)) > 0.15)
    weights, shares = rng.dirichlet([2] * 4), rng.dirichlet([2] * 4)
    supply = {f"s{n}": dict(zip(lengths.tolist(), row, strict=True)) for n, row in enumerate(room)}
    settings = {"weights": weights.tolist(), "schedule__max_repeats": repeats}
    settings["schedule__mixture"] = dict(zip(lengths.tolist(), shares.tolist(), strict=True))
    limit = int(most_tokens(room * (1 + repeats), weights, shares) / 512)
    with pytest.raises(UserError, match=f"largest budget that fits is {limit:,} steps" if limit else "does not fit"):
        plan_of(supply, schedule__steps=limit + 1, **settings)
    for steps in (None, limit // 3) if limit else ():
        plan = plan_of(supply, schedule__steps=steps, **settings)
        tokens = np.array([bucket.quotas for bucket in plan.buckets]).T * lengths
        assert plan.steps == (steps or limit)
        assert (tokens <= room * (1 + repeats)).all()
        assert np.array_equal(tokens.sum(0), [512 * bucket.steps for bucket in plan.buckets])
        assert abs(tokens.sum(0) / 512 - shares * plan.steps).max() < 1
        assert abs(tokens.sum(1) / 512 - weights * plan.steps).max() < len(lengths)
        assert not (steps and plan.ledger.repeated)


NEWS_AND_BOOKS = {"books": {256: 10_240, 512: 512_000}, "news": {256: 512_000, 512: 10_240}}


def test_weights_reshape_the_natural_mixture(plan_of):
    plan = plan_of(NEWS_AND_BOOKS, weights=[1, 4])
    assert plan.sources["news"].trained == pytest.approx(4 * plan.sources["books"].trained, rel=0.005)
    assert plan.sources["news"].unused <= 1024
    assert plan.bucket_steps == {256: 1005, 512: 270}


def test_a_conflict_between_weights_and_mixture_is_explained(plan_of):
    supply = {"a": {256: 10**6, 512: 0}, "b": {256: 0, 512: 10**6}}
    with pytest.raises(UserError, match="weights and the mixture conflict: a run out of pieces of length 512"):
        plan_of(supply, weights=[3, 1], schedule__mixture="equal")


def test_a_budget_that_does_not_fit_is_refused_with_each_shortfall_and_the_largest_that_does(plan_of):
    supply = {"web": {128: 51_200, 256: 5120, 512: 10_240}}
    with pytest.raises(UserError) as refusal:
        plan_of(supply, schedule__mixture="equal", schedule__steps=90)
    assert re.findall(r"bucket (\d+) .* ([\d,]+) short", str(refusal.value)) == [("256", "10,240"), ("512", "5,120")]
    assert "largest budget that fits is 30 steps (15,360 tokens)" in str(refusal.value)
    ledger = plan_of(supply, schedule__mixture="equal", schedule__steps=90, schedule__max_repeats=2).ledger
    assert (ledger.trained, ledger.repeated) == (30_720, 15_360)
    with pytest.raises(UserError, match=r"source books needs 921,600 tokens and has 522,240"):
        plan_of(NEWS_AND_BOOKS, weights=[9, 1], schedule__steps=2000)


@pytest.mark.parametrize("mixture", ["natural", "equal"])
def test_a_bucket_too_small_for_a_step_is_left_in_the_ledger(mixture, plan_of):
    plan = plan_of({"web": {128: 0, 256: 256, 512: 2048}}, schedule__mixture=mixture)
    assert (plan.bucket_steps, plan.ledger.unused) == ({512: 4}, 256)
    assert not any("No step has length" in warning for warning in plan.warnings)
    plan = plan_of({"web": {128: 0, 256: 2048, 512: 0}}, schedule__mixture=mixture)
    assert any("No step has length 512:" in warning for warning in plan.warnings)


def test_repeats_are_allowed_but_not_taken_when_the_budget_fits_without(plan_of):
    plan = plan_of({"web": {128: 384, 256: 768, 512: 1536}}, schedule__steps=4, schedule__max_repeats=3)
    assert (plan.bucket_steps, plan.ledger.repeated) == ({256: 1, 512: 3}, 0)


def test_a_corpus_too_small_for_any_step_is_told_a_size_that_works(plan_of):
    supply = {"web": {256: 100_000, 512: 100_000}}
    with pytest.raises(UserError, match="tokens_per_step to 12288 or less"):
        plan_of(supply, schedule__tokens_per_step="2^19")
    assert plan_of(supply, schedule__tokens_per_step=12288).steps == 16


def test_a_mixture_or_curriculum_that_moves_the_sources_is_warned_of(plan_of):
    def warnings(supply, **changes):
        return " ".join(plan_of(supply, **changes).warnings)

    assert "move the mix of sources" in warnings(NEWS_AND_BOOKS, schedule__mixture={256: 1, 512: 9})
    assert "move the mix" not in warnings(NEWS_AND_BOOKS)
    assert "curriculum orders sources" in warnings(NEWS_AND_BOOKS, schedule__cycles=1)
    assert "curriculum orders" not in warnings(NEWS_AND_BOOKS)
    assert "curriculum orders" not in warnings({name: {256: 10**6, 512: 10**6} for name in "ab"}, schedule__cycles=1)


def test_sources_take_turns_evenly_even_beyond_64_bit_products():
    quotas = [7, 0, 100, 1, 30]
    taken = np.array([taken_before(position, quotas) for position in range(139)])
    assert (np.diff(taken, axis=0) >= 0).all()
    assert taken.sum(1).tolist() == list(range(139))
    assert taken[-1].tolist() == quotas
    assert abs(taken - np.outer(range(139), quotas) / 138).max() < 1.5
    assert taken_before(10**11, [10**11, 3 * 10**11]) == [25 * 10**9, 75 * 10**9]


def largest_by_every_cut(room, weights, shares):
    """Max-flow min-cut to the letter: each set of buckets against each set of sources."""
    limits = []
    for buckets in map(np.array, itertools.product([False, True], repeat=len(shares))):
        for spent in map(np.array, itertools.product([False, True], repeat=len(weights))):
            if (lacking := shares[buckets].sum() - weights[~spent].sum()) > 1e-12:
                limits.append(room[spent][:, buckets].sum() / lacking)
    return min(limits)


@pytest.mark.parametrize("seed", range(40))
def test_the_largest_weighted_budget_is_that_of_the_tightest_cut(seed):
    rng = np.random.default_rng(seed)
    room = (10 ** rng.uniform(2, 12, (3, 5)) * (rng.random((3, 5)) < 0.8)).astype(np.int64)
    weights, shares = rng.integers(1, 5, 3), rng.integers([1, 0, 0, 0, 0], 5)
    weights, shares = weights / weights.sum(), shares / shares.sum()
    expected = largest_by_every_cut(room, weights, shares)
    assert bottleneck(room, weights, shares).tokens == pytest.approx(expected, rel=1e-9, abs=1e-3)


def test_many_buckets_need_no_look_at_every_set_of_them():
    room = np.full((9, 40), 1000)
    room[:, 7] = 10
    limit = bottleneck(room, np.ones(9) / 9, np.ones(40) / 40)
    assert (limit.tokens, np.flatnonzero(limit.buckets).tolist()) == (pytest.approx(90 * 40), [7])


def path_by_plain_search(table, room, excess):
    """Breadth-first, with a look at every cell for every giver."""
    paths = {source: [] for source in range(len(table)) if excess[source] > 0.5}
    queue = list(paths)
    for giver in queue:
        for taker, bucket in np.ndindex(table.shape):
            if taker not in paths and table[giver, bucket] > 0.5 and room[taker, bucket] - table[taker, bucket] > 0.5:
                paths[taker] = [*paths[giver], (giver, bucket, taker)]
                if excess[taker] < -0.5:
                    return paths[taker]
                queue.append(taker)
    return []


def test_tokens_move_between_sources_along_the_path_that_a_plain_search_finds():
    rng, lengths = np.random.default_rng(0), set()
    for _ in range(1000):
        table = rng.random((12, 8)) < 0.2
        room, excess = table * 1.0 + (rng.random((12, 8)) < 0.2), rng.choice([-1, 0, 1], 12, p=[0.1, 0.75, 0.15])
        expected = path_by_plain_search(table * 1.0, room, excess)
        assert _path(table * 1.0, room, excess) == expected
        lengths.add(len(expected))
    assert lengths >= {0, 1, 2, 3, 4}


def test_sources_without_weights_keep_their_shares_as_far_as_the_mixture_allows(plan_of):
    supply = {"news": {64: 900_000, 1024: 100_000}, "books": {64: 500_000, 1024: 2_500_000}}

    def news(steps, **changes):
        plan = plan_of(supply, schedule__mixture={64: 3, 1024: 1}, schedule__steps=steps, **changes)
        assert list(plan.bucket_steps.values()) == [steps * 3 // 4, steps // 4]
        return plan.sources["news"].trained / plan.ledger.trained, plan.ledger.repeated

    assert news(400) == (pytest.approx(0.25, abs=0.005), 0)
    assert news(400, schedule__keep_source_shares=False)[0] == pytest.approx(0.75 * 9 / 14 + 0.25 / 26, abs=0.005)
    # The books have too few short pieces, and none is repeated to make up for that.
    least = (1200 * 1024 - 500_000) / (1600 * 1024)
    assert news(1600, schedule__max_repeats=3) == (pytest.approx(least, abs=0.005), 0)
