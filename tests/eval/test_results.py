import math
import random
import statistics

import pytest

from ddpipe.eval.catalog import MEANS
from ddpipe.eval.evaluate import means, summary


def results(outcomes, **part):
    return [{"index": n, "correct": right, "truncated": n == 0, **part} for n, right in enumerate(outcomes)]


def draws(seed, count):
    generator = random.Random(seed)
    return [generator.random() < 0.4 for _ in range(count)]


def error_of(values):
    return statistics.stdev(values) / math.sqrt(len(values))


def test_a_score_has_the_standard_error_of_a_mean():
    outcomes = draws(0, 50)
    assert summary(results(outcomes)) == pytest.approx(
        {"score": sum(outcomes) / 50, "stderr": error_of(outcomes), "examples": 50, "truncated": 1}
    )
    assert summary(results([True]))["stderr"] == 0


def test_a_question_asked_at_several_positions_counts_once_in_the_error():
    first, last = draws(1, 40), draws(2, 40)
    found = summary(results(first, gold_position=0) + results(last, gold_position=9))
    assert found["stderr"] == pytest.approx(error_of([(a + b) / 2 for a, b in zip(first, last, strict=True)]))
    assert [(part["gold_position"], part["score"]) for part in found["parts"]] == [
        (0, sum(first) / 40),
        (9, sum(last) / 40),
    ]


def test_regular_is_the_plain_mean_of_fourteen_and_needs_them_all():
    outcomes = {task: draws(task, 10 + 5 * n) for n, task in enumerate(MEANS["regular"])}
    scored = {task: results(some) for task, some in outcomes.items()}
    assert means(scored)["regular"] == pytest.approx(
        {
            "score": statistics.mean(map(statistics.mean, outcomes.values())),
            "stderr": math.hypot(*map(error_of, outcomes.values())) / 14,
        }
    )
    del scored["boolq"]
    assert list(means(scored)) == ["commonsense", "language_understanding", "world_knowledge"]


def test_long_gives_mdqa_a_third_and_its_three_sizes_err_together():
    same = draws(3, 30)
    scored = {task: results(same) for task in MEANS["mdqa"]}
    found = means(scored | {"toefl": results([True] * 9), "quality": results([False] * 9)})
    assert found["mdqa"]["stderr"] == pytest.approx(error_of(same))
    assert found["long"] == pytest.approx({"score": (sum(same) / 30 + 1) / 3, "stderr": error_of(same) / 3})
