"""Which plans have been served to people's own trainers."""

import logging
from datetime import datetime

from pydantic import BaseModel

from ddpipe.recipe import Recipe
from ddpipe.schedule.plan import Plan
from ddpipe.storage import Store

log = logging.getLogger(__name__)


class Pin(BaseModel):
    """A plan that was served to someone's own trainer. `gc` keeps its data, as it does a run's."""

    recipe: str
    plan: str
    snapshot: str
    served: datetime | None
    """When its batches were last read. Only looking at a dataset does not count."""


def pin(store: Store, recipe: Recipe, plan: Plan, served: datetime | None) -> None:
    key = f"pins/{plan.id}-{recipe.data_key}.json"
    if served or not store.find(key, Pin):
        store.save(key, Pin(recipe=recipe.data_key, plan=plan.id, snapshot=plan.snapshot, served=served))


def pinned_plan(store: Store, recipe: Recipe) -> str | None:
    """The plan that the recipe was last served from."""
    pins = [store.load(key, Pin) for key in store.sizes("pins") if key.endswith(f"-{recipe.data_key}.json")]
    served = sorted((pin.served, pin.plan) for pin in pins if pin.served)
    if not served:
        return None
    when, plan = served[-1]
    if len(served) > 1:
        log.warning(
            f"This recipe has been served from {len(served)} states of its corpus. Taking the last, "
            f"plan {plan[:12]} of {when:%Y-%m-%d %H:%M} UTC."
        )
    return plan
