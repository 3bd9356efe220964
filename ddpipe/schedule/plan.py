"""The saved plan, and the pins on plans that were served to people's own trainers.

A step's global batch is a pure function of the plan and the step's number.
"""

import base64
import functools
import logging
import zlib
from datetime import datetime
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field

from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.recipe import Recipe
from ddpipe.recipe.ids import make_key
from ddpipe.schedule.quotas import taken_before
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

FIRST_WINDOW = 32
FULL_WINDOW_AT = 0.64


class Ledger(BaseModel):
    """What becomes of every token: read = trained + held_out + too_short + unused + duplicate + contaminated."""

    read: int
    trained: int
    held_out: int
    too_short: int
    unused: int
    duplicate: int = 0
    contaminated: int = 0
    repeated: int
    """Targets that are trained on again. Like padding, they stand beside the sum."""
    padding: int
    ancestors: int = 0
    """The tokens that a branch's ancestors trained on. They are among `unused`, unless it may repeat them."""


class Ancestor(BaseModel):
    """The part of an earlier run that a branch comes after."""

    plan: str
    steps: int
    """Its steps up to the branch, and those that the branch skips."""


class Bucket(BaseModel):
    length: int
    piece_length: int
    """The layout's bucket that it is served from: another only under a transform."""
    steps: int
    supply: list[int]
    """Sequences by source set, like the next."""
    quotas: list[int]


class Plan(BaseModel, validate_by_name=True, serialize_by_alias=True):
    id: str
    layout: str
    snapshot: str
    tokenizer: TokenizerSpec
    seed: int
    kind: str
    masked: bool
    tokens_per_step: int
    cycles: int
    source_sets: list[str] = Field(alias="pools")
    buckets: list[Bucket]
    order: str
    """Each step's bucket, a byte a step, deflated and in base64."""
    sources: dict[str, Ledger]
    average_sequence_length: float
    average_context_length: float
    warnings: list[str] = []
    ancestors: list[Ancestor] = []
    lead: str = "previous"
    passes_before: int = 0
    """The most times that a branch's ancestors trained on any token."""
    replays: bool = False
    """Whether it draws from their tokens too."""

    @classmethod
    def load(cls, store: Store, id: str) -> Self:
        return store.load(f"plans/{id}.json", cls)

    def save(self, store: Store) -> None:
        store.save(f"plans/{self.id}.json", self)

    @staticmethod
    def encode_order(buckets: Array) -> str:
        return base64.b64encode(zlib.compress(buckets.astype(np.uint8).tobytes(), 1)).decode()

    @functools.cached_property
    def step_buckets(self) -> Array:
        return np.frombuffer(zlib.decompress(base64.b64decode(self.order)), np.uint8)

    @functools.cached_property
    def step_turns(self) -> Array:
        """For every step, how many earlier ones had its bucket."""
        turns = np.empty(self.steps, np.int64)
        for number, bucket in enumerate(self.buckets):
            turns[self.step_buckets == number] = np.arange(bucket.steps)
        return turns

    @functools.cached_property
    def lengths(self) -> Array:
        return np.asarray(np.array([bucket.length for bucket in self.buckets])[self.step_buckets])

    @property
    def steps(self) -> int:
        return sum(bucket.steps for bucket in self.buckets)

    @property
    def bucket_steps(self) -> dict[int, int]:
        return {bucket.length: bucket.steps for bucket in self.buckets if bucket.steps}

    @property
    def max_length(self) -> int:
        return max(self.bucket_steps)

    def taken_by(self, step: int) -> list[list[int]]:
        """The sequences that the steps before this one draw, by bucket and source set."""
        counts = np.bincount(self.step_buckets[:step], minlength=len(self.buckets)).tolist()
        return [
            taken_before(count * self.tokens_per_step // bucket.length, bucket.quotas)
            for count, bucket in zip(counts, self.buckets, strict=True)
        ]

    def passes_by(self, step: int) -> int:
        """The most times that those steps and the ancestors together train on any token."""
        taken, supply = np.array(self.taken_by(step)), np.array([bucket.supply for bucket in self.buckets])
        own = int((-(-taken // np.maximum(supply, 1))).max())
        return self.passes_before + own if self.replays else max(self.passes_before, own)

    @property
    def segmented(self) -> bool:
        """Whether attention is confined to segments of a row."""
        return self.masked or self.kind == "skyladder"

    @property
    def ledger(self) -> Ledger:
        totals = {name: sum(getattr(own, name) for own in self.sources.values()) for name in Ledger.model_fields}
        return Ledger(**totals)

    def window(self, step: int) -> int:
        return skyladder_window(step, self.steps, self.max_length) if self.kind == "skyladder" else self.max_length

    def check_step(self, step: int) -> None:
        if not 0 <= step < self.steps:
            raise UserError(f"there is no step {step}: the plan's steps run from 0 to {self.steps - 1}")

    def check_start(self, step: int) -> None:
        if not 0 <= step <= self.steps:
            raise UserError(f"cannot start at step {step}: the plan has {self.steps} steps")

    def check_rank(self, rank: int, world_size: int) -> None:
        """For ranks that each take whole rows."""
        rows = self.tokens_per_step // self.max_length
        if world_size not in (valid := [size for size in range(1, rows + 1) if rows % size == 0]):
            raise UserError(
                f"{world_size} ranks cannot share a step of {rows} sequences of {self.max_length} tokens. "
                f"These counts would work: {', '.join(map(str, valid))}. Or change schedule.tokens_per_step."
            )
        if not 0 <= rank < world_size:
            raise UserError(f"rank {rank} is not one of {world_size} ranks, which count from 0")


class Outlook(NamedTuple):
    """A budget that the corpus cannot fill, divided by the mixture alone. It can be priced, but not trained."""

    snapshot: str
    tokenizer: TokenizerSpec
    bucket_steps: dict[int, int]
    filled: int
    """The steps that the corpus can fill."""


def skyladder_window(step: int, steps: int, length: int) -> int:
    """SkyLadder's attention window grows evenly, and reaches the row's length at 64% of the run."""
    return min(length, FIRST_WINDOW + int(max(0, length - FIRST_WINDOW) * step / (FULL_WINDOW_AT * steps)))


def shuffle_key(seed: int, source_set: str, length: int, repeat: int) -> int:
    """Each pass over each source set's part of each bucket has its own order."""
    return make_key("shuffle", seed, source_set, length, repeat)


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
