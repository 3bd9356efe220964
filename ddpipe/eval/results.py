"""From examples' results to scores, means and their standard errors."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from ddpipe.eval.catalog import MEANS, TASKS, weights

Results = Sequence[Mapping[str, Any]]
PART_KEYS = ("gold_position", "length", "depth")


def summary(results: Results) -> dict[str, Any]:
    """A task's score, with that of each of its parts if it has any."""
    parts = defaultdict(list)
    for result in results:
        parts[tuple((key, result[key]) for key in PART_KEYS if key in result)].append(result)
    if () in parts:
        return _figures(results)
    return _figures(results) | {"parts": [dict(part) | _figures(some) for part, some in parts.items()]}


def means(results: Mapping[str, Results]) -> dict[str, dict[str, float]]:
    """Those of the paper's means whose tasks were all scored."""
    return {
        name: _mean([(weight, results[task], _family(task)) for task, weight in weights(name).items()])
        for name in MEANS
        if weights(name).keys() <= results.keys()
    }


def _family(task: str) -> str:
    """MDQA's tasks ask the same questions, so they err together."""
    return "mdqa" if TASKS[task].kind == "mdqa" else task


def _figures(results: Results) -> dict[str, Any]:
    truncated = sum(result["truncated"] for result in results)
    return _mean([(1.0, results, "")]) | {"examples": len(results), "truncated": truncated}


def _mean(tasks: Sequence[tuple[float, Results, str]]) -> dict[str, float]:
    """A weighted mean of scores. Questions, not examples, count as independent draws.

    That matters where a question is asked at several gold positions. Elsewhere the error of one task
    is the usual sqrt(p (1 - p) / (n - 1)).
    """
    total = 0.0
    deviations: dict[tuple[str, int], float] = defaultdict(float)
    for weight, results, family in tasks:
        score = sum(result["correct"] for result in results) / len(results)
        total += weight * score
        questions = len({result["index"] for result in results})
        scale = weight / len(results) * math.sqrt(questions / max(1, questions - 1))
        for result in results:
            deviations[family, result["index"]] += scale * (result["correct"] - score)
    return {"score": min(total, 1.0), "stderr": math.hypot(*deviations.values())}
