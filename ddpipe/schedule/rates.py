"""The learning rate of every step."""

import math
from typing import NamedTuple

import numpy as np

from ddpipe.errors import UserError
from ddpipe.recipe import Recipe
from ddpipe.schedule.curriculum import split_into_cycles
from ddpipe.schedule.plan import Plan

FINAL_LR = 3e-5


class Rates(NamedTuple):
    """A linear rise for `rising` steps. Then one cosine over all cycles to 3e-5, or to a tenth of a lower peak;
    or else the peak, and a linear fall toward 0 over the last `cooling` steps."""

    steps: int
    peak: float
    rising: int
    cooling: int | None = None

    def at(self, step: int) -> float:
        if step < self.rising:
            return self.peak * (step + 1) / self.rising
        if self.cooling is not None:
            return self.peak * min(1, (self.steps - step) / (self.cooling + 1))
        final, done = min(FINAL_LR, self.peak / 10), (step - self.rising) / (self.steps - self.rising)
        return final + (self.peak - final) * (1 + math.cos(math.pi * done)) / 2


def in_steps(amount: float, steps: int) -> int:
    """Below 1 an amount is a fraction of the run."""
    return round(amount * steps if amount < 1 else amount)


def rates_of(recipe: Recipe, plan: Plan, peak: float) -> Rates:
    train, steps = recipe.train, plan.steps
    rising = in_steps(train.warmup, steps)
    if train.lr_schedule == "cosine":
        return Rates(steps, peak, rising)
    asked = max(1, in_steps(train.cooldown, steps)) if train.cooldown else 0
    if asked and rising + asked > steps:
        after = f", {rising:,} of which warm up" if rising else ""
        raise UserError(
            f"train.cooldown is {asked:,} steps, and the run has {steps:,}{after}. Lower train.cooldown or "
            "train.warmup, or raise schedule.steps."
        )
    ordered = len(plan.bucket_steps) > 1 and (recipe.schedule.curriculum != "uniform" or plan.cycles > 1)
    if not (asked and ordered):
        return Rates(steps, peak, rising, asked)
    # A cycle runs from short rows to long ones, so a part of one would cool down on some lengths only.
    sizes = split_into_cycles(np.array([bucket.steps for bucket in plan.buckets]), plan.cycles).sum(1)
    whole = np.cumsum(sizes[::-1])
    whole = whole[whole <= max(whole[0], steps - rising)]
    return Rates(steps, peak, rising, min(int(whole[np.abs(whole - asked).argmin()]), steps - rising))
