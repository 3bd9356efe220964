"""A comparison: several arms, each trained with several seeds on one snapshot and one token budget."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ddpipe.data.progress import silent
from ddpipe.data.snapshot import Snapshot
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import Pipeline, plainly
from ddpipe.recipe import Recipe, override
from ddpipe.recipe.ids import make_key
from ddpipe.recipe.recipe import BUILT_IN_ARMS
from ddpipe.runs.branches import origin_of
from ddpipe.runs.run import Comparison
from ddpipe.schedule.mixture import largest_budget
from ddpipe.schedule.planner import supply_of
from ddpipe.schedule.rates import rates_of


@contextmanager
def _naming(arm: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"arm {arm}: {error}") from None


def arm_recipes(recipe: Recipe, names: Sequence[str] = (), seeds: int | None = None) -> dict[str, list[Recipe]]:
    """Each arm's recipe for each seed. The first seed is the recipe's own."""
    own = recipe.compare.arms
    names = list(dict.fromkeys(names or own or BUILT_IN_ARMS))
    if unknown := [name for name in names if name not in BUILT_IN_ARMS and own.get(name) is None]:
        known = ", ".join(dict.fromkeys([*BUILT_IN_ARMS, *(name for name in own if own[name] is not None)]))
        raise UserError(f"there is no arm {unknown[0]!r}. Use {known}, or give its overrides under compare.arms.")
    if len(names) < 2:
        raise UserError("a comparison needs two arms at least, such as --arms decompose,concat-masked")
    if not recipe.data.holdout:
        raise UserError("a comparison scores held-out documents. Set data.holdout above 0.")
    later = [make_key("seed", recipe.seed, number) % 10**9 for number in range(1, seeds or recipe.compare.seeds)]
    arms = {}
    for name in names:
        changes: dict[str, Any] = BUILT_IN_ARMS.get(name, {}) | (own.get(name) or {}) | {"compare": {}}
        with _naming(name):
            arms[name] = [override(recipe, changes | {"seed": seed}) for seed in [recipe.seed, *later]]
    return arms


def plan_comparison(recipe: Recipe, arms: dict[str, list[Recipe]], stages: Pipeline) -> Comparison:
    """Tokenize once, and plan every arm before any is trained."""
    snapshot = stages.tokenize(recipe, scored=True, new=[recipes[0] for recipes in arms.values()]).snapshot
    stages.histograms(snapshot)
    return stages.stage("plan", lambda: _plan_arms(recipe, arms, snapshot, stages))


def _plan_arms(recipe: Recipe, arms: dict[str, list[Recipe]], snapshot: Snapshot, stages: Pipeline) -> Comparison:
    """Arms with no budget get the largest that fits them all."""
    site, store, quietly = stages.site, stages.store, replace(stages, progress=silent, stage=plainly)
    jobs = [(name, own) for name, recipes in arms.items() for own in recipes]
    fits, origins = [], {name: origin_of(recipes[0], site) for name, recipes in arms.items()}
    for done, (name, own) in enumerate(jobs, 1):
        origin = origins[name]
        layout = quietly.layout(own, snapshot, origin.ancestors if origin else ())
        if not own.schedule.budget:
            with _naming(name):
                steps = largest_budget(supply_of(own, layout), own.schedule) or quietly.plan(own, snapshot).steps
            fits.append((steps * own.schedule.tokens_per_step, own.schedule.tokens_per_step))
        stages.progress("layouts", done, len(jobs))
    whole_steps = math.lcm(*(step for _, step in fits))
    tokens = min((tokens for tokens, _ in fits), default=0) // whole_steps * whole_steps

    planned = []
    for name, own in jobs:
        with _naming(name):
            own = own if own.schedule.budget else override(own, {"schedule.tokens": tokens})
            planned.append((name, own, plan := quietly.plan(own, snapshot, origins[name])))
            rates_of(own, plan, 1)
    if not planned[0][2].ledger.held_out:
        raise UserError("no document is held out, so the arms cannot be scored. Raise data.holdout.")

    runs: dict[str, list[str]] = {name: [] for name in arms}
    for name, own, plan in planned:
        quietly.add_validation(run := stages.start(own, plan, snapshot, origins[name], quiet=True))
        runs[name].append(run.name)
    baseline = next(name for name in (recipe.compare.baseline, "concat", *arms) if name in arms)
    comparison = Comparison(name=recipe.name, baseline=baseline, arms=runs)
    comparison.save(store)
    return comparison
