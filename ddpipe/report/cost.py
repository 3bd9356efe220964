"""What a plan costs, beside concat-and-chunk on as many tokens at its longest length."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ddpipe.data.histogram import Histogram
from ddpipe.model.config import ModelConfig
from ddpipe.schedule.plan import Plan


class Cost(NamedTuple):
    context: float
    flops: float
    hours: float | None


def masked_context(histogram: Histogram, length: int) -> float:
    """The average context when documents are joined, cut at `length` and masked.

    A document's token `i` sees `min(i, u)` others, for a uniform `u` below `length`. Each bin of the
    histogram stands in with its mean length, so this is an estimate.
    """
    documents, tokens = (np.sum(list(counts.values()), 0) for counts in (histogram.documents, histogram.tokens))
    size = tokens / np.maximum(documents, 1)
    head = np.minimum(size, length)
    seen = head**2 / 2 - head**3 / (6 * length) + (size - head) * length / 2
    return float(documents @ seen / tokens.sum())


def costs(plan: Plan, model: ModelConfig, histogram: Histogram, measured: Mapping[str, Any] | None) -> dict[str, Cost]:
    longest, tokens = plan.max_length, plan.steps * plan.tokens_per_step
    contexts = {
        "plan": plan.average_context_length,
        "concat": (longest - 1) / 2,
        "concat-masked": masked_context(histogram, longest),
    }
    hours = {}
    if measured:
        seconds = measured["seconds"]
        own = sum(steps * seconds[length] for length, steps in plan.bucket_steps.items())
        hours = {
            "plan": (plan.steps * measured["masked"] if plan.segmented else own) / 3600,
            "concat": plan.steps * seconds[longest] / 3600,
            "concat-masked": plan.steps * measured["masked"] / 3600,
        }
    return {
        name: Cost(context, tokens * model.flops_per_token(context), hours.get(name))
        for name, context in contexts.items()
    }
