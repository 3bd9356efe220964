import random

import numpy as np
import pytest

from ddpipe.errors import UserError
from ddpipe.schedule.curriculum import odds_of, order_steps

LENGTHS = [256, 512, 1024, 2048, 4096, 8192]
PAPER_ODDS = {
    "uniform": [1, 1, 1, 1, 1, 1],
    "grow-linear": [6, 5, 4, 3, 2, 1],
    "grow-p2": [32, 16, 8, 4, 2, 1],
    "grow-p100": [100**5, 100**4, 100**3, 100**2, 100, 1],
    "shrink-p100": [1, 100, 100**2, 100**3, 100**4, 100**5],
}


def algorithm_1(steps, odds, cycles, rng):
    order = []
    for _ in range(cycles):
        left = [count // cycles for count in steps]
        while any(left):
            [bucket] = rng.choices(range(len(left)), [odd * (count > 0) for odd, count in zip(odds, left, strict=True)])
            left[bucket] -= 1
            order.append(bucket)
    return order


@pytest.mark.parametrize("name", PAPER_ODDS)
def test_each_curriculum_matches_a_literal_algorithm_1(name, plan_of):
    steps, rng, runs = [4, 10, 6, 2, 8, 4], random.Random(0), 1500
    odds = odds_of(name, LENGTHS)
    assert odds.tolist() == PAPER_ODDS[name]
    ours = np.array([order_steps(np.array(steps), odds, 2, seed) for seed in range(runs)])
    literal = np.array([algorithm_1(steps, PAPER_ODDS[name], 2, rng) for _ in range(runs)])
    for bucket in range(6):  # at every step, each bucket is as likely in both
        a, b = (ours == bucket).mean(0), (literal == bucket).mean(0)
        assert (abs(a - b) <= 4.5 * np.sqrt((a + b) * (2 - a - b) / (2 * runs))).all()
    assert (np.diff(ours) == 0).mean() == pytest.approx((np.diff(literal) == 0).mean(), abs=0.015)

    supply = {"web": {length: 8192 * count for length, count in zip(LENGTHS, steps, strict=True)}}
    plan = plan_of(supply, schedule__curriculum=name, schedule__scale_odds=False, seed=5)
    assert plan.step_buckets.tolist() == ours[5].tolist()


def test_scaled_odds_keep_uniform_free_of_drift(plan_of):
    supply = {"web": {256: 512 * 9000, 512: 512 * 1000}}
    scaled = plan_of(supply, schedule__curriculum="uniform", schedule__cycles=1)
    literal = plan_of(supply, schedule__curriculum="uniform", schedule__cycles=1, schedule__scale_odds=False)
    assert (scaled.lengths[:1500] == 512).mean() == pytest.approx(0.1, abs=0.03)
    assert (literal.lengths[:1500] == 512).mean() == pytest.approx(0.5, abs=0.05)


def test_cycles_lose_no_step_and_are_drawn_afresh():
    order = order_steps(np.array([803, 405, 7]), np.ones(3), 8, 0)
    assert np.bincount(order).tolist() == [803, 405, 7]
    first, second = order_steps(np.array([100, 100]), np.ones(2), 2, 0).reshape(2, -1)
    assert first.sum() == second.sum() == 50
    assert (first != second).sum() > 25


def test_own_odds_must_cover_every_bucket(plan_of):
    supply = {"web": {256: 5120, 512: 5120}}
    plan = plan_of(supply, schedule__curriculum={256: 1, 512: 1e9}, schedule__cycles=1)
    assert plan.lengths.tolist() == [512] * 10 + [256] * 10
    with pytest.raises(UserError, match=r"no odds for the lengths \[512\]"):
        plan_of(supply, schedule__curriculum={256: 1})
