"""A comparison: several arms, each trained with several seeds on one snapshot and one token budget."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel

from ddpipe.data.histogram import histograms
from ddpipe.data.layout import decompose
from ddpipe.data.snapshot import Snapshot
from ddpipe.errors import UserError
from ddpipe.ids import make_id, make_key
from ddpipe.progress import Mapper, Progress, silent
from ddpipe.recipe import Recipe, Site, override
from ddpipe.recipe.comparison import BUILT_IN_ARMS
from ddpipe.runs import Run
from ddpipe.schedule.budget import largest_budget
from ddpipe.schedule.planner import make_plan, supply_of
from ddpipe.storage import Store


class Comparison(BaseModel):
    name: str
    baseline: str
    arms: dict[str, list[str]]
    """Each arm's runs, by seed."""

    @property
    def id(self) -> str:
        return make_id(self.model_dump())[:12]

    @classmethod
    def load(cls, store: Store, id: str) -> Self:
        return store.load(f"comparisons/{id}.json", cls)

    def save(self, store: Store) -> None:
        store.save(f"comparisons/{self.id}.json", self)

    def in_order(self) -> Iterator[tuple[str, str]]:
        """Arm and run. Seed by seed, so that a machine's drift in speed hits all arms alike."""
        for runs in zip(*self.arms.values(), strict=True):
            yield from zip(self.arms, runs, strict=True)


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


def plan_comparison(
    recipe: Recipe, arms: dict[str, list[Recipe]], site: Site, snapshot: Snapshot, cluster: Mapper, progress: Progress
) -> Comparison:
    """Plan every arm before any is trained. Arms with no budget get the largest that fits them all."""
    store, jobs = Store.of(site), [(name, own) for name, recipes in arms.items() for own in recipes]
    histograms(site, snapshot, cluster, progress)
    layouts, fits = [], []
    for done, (name, own) in enumerate(jobs, 1):
        layouts.append(decompose(own, site, snapshot, cluster, silent))
        if not own.schedule.budget:
            with _naming(name):
                steps = (
                    largest_budget(supply_of(own, layouts[-1]), own.schedule) or make_plan(own, site, layouts[-1]).steps
                )
            fits.append((steps * own.schedule.tokens_per_step, own.schedule.tokens_per_step))
        progress("layouts", done, len(jobs))
    whole_steps = math.lcm(*(step for _, step in fits))
    tokens = min((tokens for tokens, _ in fits), default=0) // whole_steps * whole_steps

    planned = []
    for (name, own), layout in zip(jobs, layouts, strict=True):
        with _naming(name):
            own = own if own.schedule.budget else override(own, {"schedule.tokens": tokens})
            planned.append((name, own, make_plan(own, site, layout)))
    if not planned[0][2].ledger.held_out:
        raise UserError("no document is held out, so the arms cannot be scored. Raise data.holdout.")

    runs: dict[str, list[str]] = {name: [] for name in arms}
    for name, own, plan in planned:
        runs[name].append(Run.start(store, own, plan.id, snapshot.id).name)
    baseline = next(name for name in (recipe.compare.baseline, "concat", *arms) if name in arms)
    comparison = Comparison(name=recipe.name, baseline=baseline, arms=runs)
    comparison.save(store)
    return comparison
