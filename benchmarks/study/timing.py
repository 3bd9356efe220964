"""Times the arms' steps on a CPU in turns, one step of each at a time.

A shared machine's speed drifts by a tenth within minutes, which is as much as the arms differ. Pilots that run one
after another mistake that drift for a difference between arms. Here it meets all arms alike.
"""

import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from ddpipe.jobs.comparison import Design, usual_mean
from ddpipe.ranks.world import ALONE
from ddpipe.recipe import Recipe, Site
from ddpipe.recipe.ids import make_id
from ddpipe.runs.models import model_config
from ddpipe.runs.settings import peak_lr, resolved
from ddpipe.schedule.plan import Plan
from ddpipe.train.loader import Loader
from ddpipe.train.loop import masked_samples
from ddpipe.train.memory_probe import fit
from ddpipe.train.precision import fastest_dtype
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep


def step_seconds(design: Design, site: Site, rounds: int) -> dict[str, float]:
    """By arm, the mean CPU seconds to load and train a step. They are stored, so that the study resumes as it began."""
    first = {arm: runs[0] for arm, runs in design.runs.items()}
    path = site.workspace / f"timing-{make_id({arm: plan.id for arm, (_, plan) in first.items()}, rounds)}.json"
    if not path.exists():
        with ExitStack() as stack:
            by_plan = {plan.id: (recipe, plan) for recipe, plan in first.values()}  # learning rates share a plan
            timers = {id: _timer(*run, design.workload, site, stack) for id, run in by_plan.items()}
            for timer in timers.values():  # compiles
                timer(0), timer(0.5), timer(0.99)
            places = np.random.default_rng(0).permutation((np.arange(rounds) + 0.5) / rounds)
            times = np.array([[timer(place) for timer in timers.values()] for place in places])
        seconds = dict(zip(timers, map(usual_mean, times.T), strict=True))
        path.write_text(json.dumps({arm: seconds[plan.id] for arm, (_, plan) in first.items()}))
    return json.loads(path.read_text())


def _timer(
    recipe: Recipe, plan: Plan, workload: float | None, site: Site, stack: ExitStack
) -> Callable[[float], float]:
    """Its argument is a quantile of the plan's steps, by their length and then by their order."""
    recipe, steps = resolved(recipe), np.argsort(plan.lengths, kind="stable")
    model = model_config(recipe.model, plan.tokenizer.vocab_size, plan.max_length)
    work = replace(Work.planned(recipe, model, plan), compile_as=workload)
    train_step = TrainStep.for_recipe(recipe, work, site, ALONE, fastest_dtype(recipe.train.precision, ALONE))
    train_step.initialize(recipe.seed)
    loader = stack.enter_context(Loader(plan, site, setup=train_step.setup))
    fit(train_step, site.attention, [loader.batch(step) for step in masked_samples(plan)])

    def timer(quantile: float) -> float:
        start = time.process_time()
        train_step.step(loader.batch(int(steps[int(quantile * len(steps))])), peak_lr(recipe) / 10)
        return time.process_time() - start

    return timer
