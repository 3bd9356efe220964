"""The saved plan. A step's global batch is a pure function of the plan and the step's number."""

import base64
import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel

from ddpipe.data.exclusions import HELD_OUT, REASONS, USED
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.layout.kinds import KINDS, LayoutKind
from ddpipe.layout.layout import Layout
from ddpipe.recipe.ids import content_id, make_id, make_key
from ddpipe.recipe.schedule import Window
from ddpipe.schedule.quotas import taken_before
from ddpipe.store.arrow import Array
from ddpipe.store.artifacts import Artifact, Dependency
from ddpipe.store.files import Store

LEDGER_REASONS = [reason for reason in REASONS if reason != USED]
"""What a branch's ancestors used is not lost to the chain, so the ledger counts it as unused."""


class Ledger(BaseModel):
    """Accounts for every token: read = trained + context_only + too_short + unused + excluded."""

    read: int
    trained: int
    context_only: int = 0
    """The tokens of conversations that are in the batches, but are not targets."""
    too_short: int
    unused: int
    excluded: dict[str, int]
    """By reason."""
    repeated: int
    """Targets that are trained on again. Like padding, they are no part of the sum."""
    padding: int
    ancestors: int = 0
    """The tokens that a branch's ancestors trained on. They are among `unused`, unless it may repeat them."""

    @property
    def held_out(self) -> int:
        return self.excluded.get(HELD_OUT, 0)

    def columns(self) -> dict[str, int]:
        """As reports and JSON show it, with an entry for every reason."""
        summed = {"read": self.read, "trained": self.trained, "context_only": self.context_only, HELD_OUT: 0}
        summed |= {"too_short": self.too_short, "unused": self.unused}
        summed |= {reason: self.excluded.get(reason, 0) for reason in LEDGER_REASONS}
        return summed | {"repeated": self.repeated, "padding": self.padding, "ancestors": self.ancestors}


class Ancestor(BaseModel):
    """The part of an earlier run that a branch builds on."""

    plan: str
    steps: int
    """Its steps up to the branch, and those that the branch skips."""


class Bucket(BaseModel):
    length: int
    piece_length: int
    """The length of the layout's bucket that serves it. It differs from `length` only under a transform."""
    steps: int
    supply: list[int]
    """The sequences that each source set has."""
    quotas: list[int]
    """The sequences that each source set contributes."""
    packed_context: float | None = None
    """If it has packed remainders or conversations, or is one of two masked stages: the earlier tokens that
    its tokens attend to, on average."""


class Plan(Artifact):
    folder_name: ClassVar[str] = "plans"

    id: str
    layout: str
    snapshot: str
    tokenizer: TokenizerSpec
    seed: int
    kind: str
    masked: bool
    given_window: Window | None = None
    """The recipe's `layout.window`."""
    tokens_per_step: int
    cycles: int
    source_sets: list[str]
    buckets: list[Bucket]
    order: str
    """Each step's bucket, a byte a step, deflated and in base64."""
    sources: dict[str, Ledger]
    average_sequence_length: float
    average_context_length: float
    warnings: list[str] = []
    ancestors: list[Ancestor] = []
    """Its parent. Formats 1 and 2 listed the older ones before it. `lineage` gives them all."""
    lead: str = "previous"
    passes_before: int = 0
    """The most times that a branch's ancestors trained on any token."""
    replays: bool = False
    """Whether it may train on its ancestors' tokens too."""

    def needs(self) -> Iterable[Dependency]:
        return [Dependency(Layout.key_for(self.layout)), Dependency(Snapshot.key_for(self.snapshot))]

    def builds_on(self) -> Iterable[str]:
        """A later branch must be able to tell what each ancestor used, even one whose run has been removed."""
        return (self.key_for(ancestor.plan) for ancestor in self.ancestors)

    def kept_with(self, id: str) -> Iterable[str]:
        """A branch's plan that no run needs must not keep its ancestors' tokens in the store."""
        return [Snapshot.key_for(self.snapshot), *self.builds_on()]

    def batches_id(self, store: Store) -> str:
        """Equal for plans that give the same batches, whatever ids they and their layouts are stored under."""
        fields = {"seed", "kind", "masked", "lead", "tokens_per_step", "buckets", "ancestors"}
        fields |= {"given_window"} if self.given_window else set()
        layout = Layout.load(store, self.layout).content_id()
        return make_id(layout, self.model_dump(include=fields), content_id(self.step_buckets))

    @staticmethod
    def encode_order(buckets: Array) -> str:
        return base64.b64encode(zlib.compress(buckets.astype(np.uint8).tobytes(), 1)).decode()

    @functools.cached_property
    def step_buckets(self) -> Array:
        return np.frombuffer(zlib.decompress(base64.b64decode(self.order)), np.uint8)

    @functools.cached_property
    def step_positions(self) -> Array:
        """For every step, how many earlier ones had its bucket."""
        positions = np.empty(self.steps, np.int64)
        for number, bucket in enumerate(self.buckets):
            positions[self.step_buckets == number] = np.arange(bucket.steps)
        return positions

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
        """Returns the most times that the steps before this one, with the ancestors, train on any token."""
        taken, supply = np.array(self.taken_by(step)), np.array([bucket.supply for bucket in self.buckets])
        passes = int((-(-taken // np.maximum(supply, 1))).max())
        return self.passes_before + passes if self.replays else max(self.passes_before, passes)

    def is_packed(self, length: int) -> bool:
        """Whether rows of this length may have several spans, which the index lists."""
        return self.layout_kind.packed or length in self.masked_contexts

    @property
    def masked_contexts(self) -> dict[int, float]:
        """The average context at each length that is trained on with attention confined to segments."""
        if (self.masked or self.windows) and len(self.buckets) == 1:
            return {self.max_length: self.average_context_length}
        return {b.length: b.packed_context for b in self.buckets if b.steps and b.packed_context is not None}

    @property
    def masked_context(self) -> float | None:
        """That of the shortest masked rows, if there are any."""
        return next(iter(self.masked_contexts.values()), None)

    @property
    def laid_out_after(self) -> list[Ancestor]:
        """The ancestors whose tokens its layout leaves out."""
        return [] if self.replays else self.ancestors

    @property
    def layout_kind(self) -> LayoutKind:
        return KINDS[self.kind]

    @property
    def ledger(self) -> Ledger:
        ledgers, counts = self.sources.values(), Ledger.model_fields.keys() - {"excluded"}
        excluded = {reason: sum(ledger.excluded.get(reason, 0) for ledger in ledgers) for reason in LEDGER_REASONS}
        return Ledger(excluded=excluded, **{name: sum(getattr(ledger, name) for ledger in ledgers) for name in counts})

    @property
    def windows(self) -> Window | None:
        return self.given_window or self.layout_kind.window

    def window(self, step: int) -> int:
        return self.windows.at(step, self.steps, self.max_length) if self.windows else self.max_length

    def check_step(self, step: int) -> None:
        if not 0 <= step < self.steps:
            raise UserError(f"there is no step {step}: the plan's steps run from 0 to {self.steps - 1}")

    def check_start(self, step: int) -> None:
        if not 0 <= step <= self.steps:
            raise UserError(f"cannot start at step {step}: the plan has {self.steps} steps")

    def check_rank(self, rank: int, world_size: int) -> None:
        """Checks that a step's rows can be divided among data-parallel ranks."""
        rows = self.tokens_per_step // self.max_length
        if world_size not in (valid := [size for size in range(1, rows + 1) if rows % size == 0]):
            raise UserError(
                f"{world_size} ranks cannot share a step of {rows} sequences of {self.max_length} tokens. "
                f"These counts would work: {', '.join(map(str, valid))}. Or change schedule.tokens_per_step."
            )
        if not 0 <= rank < world_size:
            raise UserError(f"rank {rank} is not one of {world_size} ranks, which count from 0")


def lineage(store: Store, ancestors: Sequence[Ancestor]) -> list[tuple[Ancestor, Plan]]:
    """A plan's `ancestors` and all of theirs, each with its plan, the oldest first."""
    found: list[tuple[Ancestor, Plan]] = []
    while ancestors:
        found += [(ancestor, Plan.load(store, ancestor.plan)) for ancestor in reversed(ancestors)]
        ancestors = found[-1][1].ancestors
    return found[::-1]


class Outlook(NamedTuple):
    """Stands in for a plan whose budget the corpus cannot fill. Its cost can be estimated, but it cannot be trained."""

    snapshot: str
    tokenizer: TokenizerSpec
    bucket_steps: dict[int, int]
    filled: int
    """The steps that the corpus can fill."""


def shuffle_key(seed: int, source_set: str, length: int, repeat: int) -> int:
    """Each pass over each source set's part of each bucket has its own order."""
    return make_key("shuffle", seed, source_set, length, repeat)
