"""Making a plan from a layout's table of counts."""

import numpy as np

from ddpipe.data.layout import Layout
from ddpipe.data.snapshot import Snapshot
from ddpipe.errors import UserError
from ddpipe.ids import make_id
from ddpipe.recipe import Recipe, Site
from ddpipe.schedule.advice import warnings_for
from ddpipe.schedule.budget import Supply, fit_budget
from ddpipe.schedule.curriculum import odds_of, order_steps
from ddpipe.schedule.plan import Bucket, Plan
from ddpipe.schedule.usage import decomposed_usage, packed_usage
from ddpipe.storage import FORMAT, Store

DEFAULT_CYCLES = 8
MOST_STEPS = 10**8


def _piece_lengths(recipe: Recipe, layout: Layout) -> dict[int, int]:
    """For each length that is served, the layout's bucket that serves it."""
    served = {length: length for length in layout.lengths}
    if transform := recipe.layout.transform:
        served[transform.to_length] = served.pop(transform.from_length)
    return served


def supply_of(recipe: Recipe, layout: Layout) -> Supply:
    served, pieces = _piece_lengths(recipe, layout), layout.supply()
    if not layout.packed and (absent := sorted(set(recipe.schedule.shares or ()) - set(served))):
        raise UserError(f"schedule.mixture asks for length {absent[0]}, which layout.transform turns into another.")
    sequences = np.stack([pieces[:, layout.lengths.index(own)] * own // length for length, own in served.items()], 1)
    weights = np.array([recipe.data.weights[pool] for pool in layout.pools]) if recipe.data.weights else None
    return Supply(layout.pools, list(served), sequences, None if weights is None else weights / weights.sum())


def make_plan(recipe: Recipe, site: Site, layout: Layout) -> Plan:
    """The stored plan if there is one, so that a run's order can never change under it."""
    store, schedule, settings = Store.of(site), recipe.schedule, recipe.layout
    unused = {"mixture", "curriculum", "cycles", "scale_odds"} if layout.packed else set()
    id = make_id(
        layout.id,
        schedule.model_dump(mode="json", exclude={"steps", "tokens", *unused}, exclude_defaults=True),
        schedule.budget,
        settings.model_dump(mode="json", include={"kind", "transform"}),
        settings.masked,
        recipe.data.weights,
        recipe.seed,
        FORMAT,
    )
    if stored := store.find(f"plans/{id}.json", Plan):
        return stored

    supply = supply_of(recipe, layout)
    quotas = fit_budget(supply, schedule)
    buckets = [
        Bucket(
            length=length,
            piece_length=piece_length,
            steps=int(quota.sum()) * length // schedule.tokens_per_step,
            supply=held.tolist(),
            quotas=quota.tolist(),
        )
        for (length, piece_length), held, quota in zip(
            _piece_lengths(recipe, layout).items(), supply.sequences.T, quotas.T, strict=True
        )
    ]
    used = np.flatnonzero([bucket.steps for bucket in buckets])
    steps = np.array([buckets[number].steps for number in used])
    if steps.sum() > MOST_STEPS:
        raise UserError(f"a plan may have {MOST_STEPS:,} steps, not {steps.sum():,}. Raise schedule.tokens_per_step.")
    cycles = 1 if layout.packed else min(schedule.cycles or min(DEFAULT_CYCLES, steps.min()), steps.max())
    odds = odds_of("uniform" if layout.packed else schedule.curriculum, [supply.lengths[number] for number in used])
    order = order_steps(steps, odds * steps if schedule.scale_odds else odds, cycles, recipe.seed)

    snapshot = Snapshot.load(store, layout.snapshot)
    usage = packed_usage(recipe, store, snapshot, layout, buckets[0]) if layout.packed else decomposed_usage(buckets)
    plan = Plan(
        id=id,
        layout=layout.id,
        snapshot=layout.snapshot,
        tokenizer=snapshot.tokenizer,
        seed=recipe.seed,
        kind=settings.kind,
        masked=settings.masked,
        tokens_per_step=schedule.tokens_per_step,
        cycles=int(cycles),
        pools=layout.pools,
        buckets=buckets,
        order=Plan.encode_order(used[order]),
        sources=usage.ledgers(layout),
        average_sequence_length=usage.sequence_length,
        average_context_length=usage.context_length,
    )
    plan.warnings = list(warnings_for(plan, recipe))
    plan.save(store)
    return plan
