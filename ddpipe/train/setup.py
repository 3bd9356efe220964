"""What the ranks have to train, and one way to divide it among them. Needs no torch.

Every rank holds the same number of tokens, and at most `piece` tokens of any row. With 4 ranks, 16 tokens a step and
a piece of 4, only the last two lengths are shared, and only they exchange anything:

    length  4    aaaa bbbb cccc dddd
    length  8    aaaa aaaa bbbb bbbb
    length 16    aaaa aaaa aaaa aaaa
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig, divisors
from ddpipe.ranks.launch import ranks_per_row
from ddpipe.recipe import Recipe, Site
from ddpipe.schedule.plan import Plan


@dataclass(frozen=True)
class Work:
    model: ModelConfig
    tokens: int
    """Of a step, over all ranks."""
    steps: Mapping[int, float]
    """By length."""
    masked_context: float | None = None
    """If rows are masked: the earlier tokens that a token attends to, on average."""
    muon: bool = False
    fp8: bool = False
    compile_as: float | None = None
    """The `workload` that decides whether a CPU compiles, if not this work's own."""

    @classmethod
    def of(cls, recipe: Recipe, model: ModelConfig, steps: Mapping[int, float], context: float | None = None) -> Self:
        train = recipe.train
        muon, fp8 = train.optimizer == "muon", train.precision == "fp8"
        return cls(model, recipe.schedule.tokens_per_step, steps, context, muon, fp8)

    @classmethod
    def planned(cls, recipe: Recipe, model: ModelConfig, plan: Plan) -> Self:
        return cls.of(recipe, model, plan.bucket_steps, plan.average_context_length if plan.segmented else None)

    @property
    def longest(self) -> int:
        return max(self.steps)

    @property
    def workload(self) -> float:
        """FLOPs over the model's width. The elementwise work, which compiling speeds up, is about in proportion."""
        flops = sum(steps * self.model.flops_per_token(self.context(length)) for length, steps in self.steps.items())
        return self.tokens * flops / self.model.width

    @property
    def masked(self) -> bool:
        return self.masked_context is not None

    def context(self, length: int) -> float:
        return (length - 1) / 2 if self.masked_context is None else self.masked_context


@dataclass(frozen=True)
class Setup:
    ranks: int
    shard_group: int
    """The neighbouring ranks that hold one copy of the weights and the optimizer's state between them."""
    gathered: bool
    """Whether each keeps whole weights and gradients through a step, to exchange them once and not in every pass."""
    piece: int
    micro_batch: int
    """The tokens in a pass, unless one piece has more."""
    compiled: bool
    recompute: Mapping[int, int] = field(default_factory=dict)
    """By length: how many blocks compute their activations again in the backward pass, except those of attention.
    What exceeds the number of blocks is how many repeat attention too."""

    def ranks_at(self, length: int) -> int:
        """The ranks that share a row."""
        return ranks_per_row(length, self.piece, self.ranks)

    def held(self, length: int) -> int:
        """One rank's tokens of a row."""
        return length // self.ranks_at(length)

    def rows_at(self, length: int) -> int:
        """Rows in a pass."""
        return self.rows_of(self.held(length))

    def rows_of(self, held: int) -> int:
        return max(1, self.micro_batch // held)

    def passes(self, length: int, tokens: int) -> tuple[int, int]:
        """How many passes a step of so many tokens takes, and a rank's tokens in the first."""
        own = tokens // self.ranks
        size = min(own, self.rows_at(length) * self.held(length))
        return -(-own // size), size

    def tile(self, length: int) -> int | None:
        """A piece beyond the micro-batch goes through all but attention in runs of this size. Compiled graphs then
        meet no new shape, and only one run's activations are recomputed at a time."""
        needed = self.held(length) > self.micro_batch and (self.compiled or self.recompute.get(length))
        return 1 << (self.micro_batch.bit_length() - 1) if needed else None

    def facts(self, work: Work) -> Iterator[str]:
        """What it does beyond sharding over all ranks."""
        if shared := [length for length in sorted(work.steps) if self.ranks_at(length) > 1]:
            yield f"Ranks that share a row: {', '.join(f'{self.ranks_at(n)} at length {n}' for n in shared)}."
        if self.shard_group < self.ranks:
            yield f"Weights are sharded in groups of {self.shard_group}."
        if self.recompute:
            blocks = (f"{self.recomputed(n, work.model.layers)} at length {n}" for n in sorted(self.recompute))
            yield f"Blocks that recompute: {', '.join(blocks)}."

    def recomputed(self, length: int, layers: int) -> str:
        again = self.recompute.get(length, 0)
        return f"{min(again, layers)}" + f" ({again - layers} with attention)" * (again > layers)


def check_ranks(tokens: int, longest: int, ranks: int, site: Site) -> None:
    """For steps of so many tokens, under a `layout.max_length`."""
    if tokens % ranks:
        unit = math.lcm(ranks, longest)
        below, above = tokens // unit * unit, (tokens // unit + 1) * unit
        nearest = below if below and tokens - below <= above - tokens else above
        counts = [count for count in range(1, min(2 * ranks, 4096)) if tokens % count == 0][-6:]
        raise UserError(
            f"{ranks} ranks cannot hold equal shares of a step of {tokens} tokens. The nearest "
            f"schedule.tokens_per_step that they can is {nearest}. As it is, these counts would work: "
            f"{', '.join(map(str, counts))}."
        )
    most = math.gcd(ranks, longest)
    for flag, wanted, whole in (
        ("--shard-group", site.shard_group, ranks),
        ("--ranks-per-row", site.ranks_per_row, most),
    ):
        if wanted and whole % wanted:
            row = f" and a row of {longest} tokens" * (flag == "--ranks-per-row")
            raise UserError(
                f"{flag} {wanted} must divide the number of ranks, {ranks}{',' * bool(row)}{row}. "
                f"Use {', '.join(map(str, divisors(whole)))}, or leave it out."
            )
