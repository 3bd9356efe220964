"""The learning rate schedule."""

import math
from typing import NamedTuple

import numpy as np

from ddpipe.errors import UserError
from ddpipe.recipe.schedule import Schedule
from ddpipe.recipe.training import TrainSettings
from ddpipe.schedule.curriculum import split_into_cycles
from ddpipe.schedule.plan import Plan

FINAL_LR = 3e-5
REWARM, FEWEST_REWARM_STEPS = 0.1, 10
"""The fraction of a branch over which its rate returns to the peak."""


class LrSchedule(NamedTuple):
    """A linear warm-up of `warmup` steps. Then either one cosine over all cycles, down to 3e-5 or to a tenth of a lower
    peak, or the peak followed by a linear cool-down toward 0 over the last `cooldown` steps.

    A branch from a point where its parent's rate had fallen starts at that rate, and rises linearly from there.
    """

    steps: int
    peak: float
    warmup: int
    cooldown: int | None = None
    start: float | None = None
    """The parent's rate."""

    def at(self, step: int) -> float:
        if self.start is None or self.start >= self.peak or self.warmup:
            return self._scheduled(step)
        # It stops rising where the cool-down begins.
        risen = min(step, self.steps - (self.cooldown or 0)) / max(FEWEST_REWARM_STEPS, REWARM * self.steps)
        return self._scheduled(step) * min(1, risen + (1 - risen) * self.start / self.peak)

    def _scheduled(self, step: int) -> float:
        if step < self.warmup:
            return self.peak * (step + 1) / self.warmup
        if self.cooldown is not None:
            return self.peak * min(1, (self.steps - step) / (self.cooldown + 1))
        final, done = min(FINAL_LR, self.peak / 10), (step - self.warmup) / (self.steps - self.warmup)
        return final + (self.peak - final) * (1 + math.cos(math.pi * done)) / 2


def in_steps(amount: float, steps: int) -> int:
    """Below 1 an amount is a fraction of the run."""
    return round(amount * steps if amount < 1 else amount)


def lr_schedule(
    train: TrainSettings, schedule: Schedule, plan: Plan, peak: float, start: float | None = None
) -> LrSchedule:
    return _from_settings(train, schedule, plan, peak)._replace(start=start)


def _from_settings(train: TrainSettings, schedule: Schedule, plan: Plan, peak: float) -> LrSchedule:
    steps = plan.steps
    warmup = in_steps(train.warmup, steps)
    if train.lr_schedule == "cosine":
        return LrSchedule(steps, peak, warmup)
    asked = max(1, in_steps(train.cooldown, steps)) if train.cooldown else 0
    asked = min(asked, max(0, steps - warmup)) if train.cooldown < 1 else asked  # a long warm-up leaves less
    if asked and warmup + asked > steps:
        after = f", {warmup:,} of which warm up" if warmup else ""
        raise UserError(
            f"train.cooldown is {asked:,} steps, and the run has {steps:,}{after}. Lower train.cooldown or "
            "train.warmup, or raise schedule.steps."
        )
    ordered = len(plan.bucket_steps) > 1 and (schedule.curriculum != "uniform" or plan.cycles > 1)
    if not (asked and ordered) or plan.layout_kind.packed:  # a baseline's two stages are no cycle
        return LrSchedule(steps, peak, warmup, asked)
    # A cycle runs from short rows to long ones, so a part of one would cool down on some lengths only.
    sizes = split_into_cycles(np.array([bucket.steps for bucket in plan.buckets]), plan.cycles).sum(1)
    whole = np.cumsum(sizes[::-1])
    whole = whole[whole <= max(whole[0], steps - warmup)]
    return LrSchedule(steps, peak, warmup, min(int(whole[np.abs(whole - asked).argmin()]), steps - warmup))
