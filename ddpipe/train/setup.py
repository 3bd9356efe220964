"""The workload to train, and the parallelism plan that divides it among the ranks. Does not import torch.

Every rank holds the same number of tokens, and at most `max_local_length` tokens of any row. With 4 ranks, 16 tokens a
step and a `max_local_length` of 4, only the last two lengths use context parallelism (each letter is a row):

    length  4    aaaa bbbb cccc dddd
    length  8    aaaa aaaa bbbb bbbb
    length 16    aaaa aaaa aaaa aaaa
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig, divisors
from ddpipe.ranks.launch import ranks_per_row
from ddpipe.recipe import Recipe, Site
from ddpipe.runs.models import pretrained_config
from ddpipe.runs.settings import resolved
from ddpipe.schedule.plan import Plan

MIN_CPU_WORKLOAD = {"bfloat16": 2.5e10, "float32": 1e11}
"""The `Work.workload` from which a CPU compiles. Compiling takes about 5 seconds, or 30 with an empty cache. At these
workloads, compiled steps save about 8 seconds in bf16 and 25 in fp32."""


class Trained(NamedTuple):
    """Counts of the parameters that have gradients and optimizer state."""

    block: int
    """In each block."""
    root: int
    """Outside the blocks."""
    head: int
    """Those of the root's that are the output head."""


@dataclass(frozen=True)
class Work:
    """What the choice of a parallelism plan needs to know about a run."""

    model: ModelConfig
    tokens: int
    """The tokens in a step, over all ranks."""
    steps: Mapping[int, float]
    """The number of steps at each row length."""
    masked_context: float | None = None
    """If the shortest rows have a document mask: the earlier tokens that a token of theirs attends to, on average."""
    muon: bool = False
    fp8: bool = False
    compile_as: float | None = None
    """Stands in for `workload` in deciding whether a CPU compiles."""
    pretrained: bool = False
    """Whether the run starts from a pretrained model, so that it could use LoRA."""
    lora_rank: int | None = None
    """None without LoRA."""
    extends_context: bool = False
    """Whether RoPE changes or the rows outgrow the model's context. With LoRA, embeddings and norms then train too."""
    masked_lengths: Mapping[int, float] = field(default_factory=dict)
    """The same for each length whose rows have a mask, as conversations and a short stage give it to longer ones too.
    Default: only the shortest."""
    context_length: int | None = None
    """The positions that the longest rows span, if they skip some."""
    distill: float = 0

    @classmethod
    def of(cls, recipe: Recipe, model: ModelConfig, steps: Mapping[int, float], context: float | None = None) -> Self:
        train = resolved(recipe).train
        muon, fp8 = train.optimizer == "muon", train.precision == "fp8"
        source, rank = recipe.model.from_pretrained, train.lora_rank if train.weights == "lora" else None
        extends = bool(recipe.model.rope_base) or recipe.model.rope_scaling is not None
        if source and rank and not extends:  # any other run may outlive its pretrained model's files
            extends = model.max_length > pretrained_config(source).max_length
        return cls(
            model,
            recipe.schedule.tokens_per_step,
            steps,
            context,
            muon,
            fp8,
            pretrained=bool(source),
            lora_rank=rank,
            extends_context=extends,
            context_length=recipe.model.context_length,
            distill=train.distill,
        )

    @classmethod
    def planned(cls, recipe: Recipe, model: ModelConfig, plan: Plan) -> Self:
        work = cls.of(recipe, model, plan.bucket_steps, plan.masked_context)
        return replace(work, masked_lengths=plan.masked_contexts)

    @property
    def longest(self) -> int:
        return max(self.steps)

    @property
    def trained(self) -> Trained:
        model, table = self.model, self.model.vocab_size * self.model.width
        if not self.lora_rank:
            return Trained(model.block_parameters, model.parameters - model.layers * model.block_parameters, table)
        # An adapter has `rank` parameters for each input and each output of its layer. The norms are too few to count.
        sides = 4 * model.width + 2 * (model.heads + model.kv_heads) * model.head_size
        sides += (2 + model.gated) * model.hidden
        embedding = table * self.extends_context
        return Trained(self.lora_rank * sides, embedding, embedding * model.tied)

    def flops_per_token(self, context: float) -> float:
        """Frozen weights get no gradient, which saves a third of their matmuls."""
        return self.model.flops_per_token(context) - bool(self.lora_rank) * self.model.flops_per_token(0) / 3

    def repays_compiling(self, precision: str, ranks: int) -> bool:
        """On CPUs."""
        return (self.compile_as or self.workload) / ranks >= MIN_CPU_WORKLOAD[precision]

    @property
    def workload(self) -> float:
        """FLOPs divided by the model's width: a proxy for the elementwise work that compiling speeds up."""
        flops = sum(steps * self.model.flops_per_token(self.context(length)) for length, steps in self.steps.items())
        return self.tokens * flops / self.model.width

    def is_masked(self, length: int) -> bool:
        return self.masked_context is not None and length in (self.masked_lengths or [min(self.steps)])

    def context(self, length: int) -> float:
        """The earlier tokens that a token in a row of this length attends to, on average."""
        if self.masked_context is None or not self.is_masked(length):
            return (length - 1) / 2
        return self.masked_lengths.get(length, self.masked_context)


@dataclass(frozen=True)
class Setup:
    """A parallelism plan: FSDP, context parallelism, gradient accumulation and activation checkpointing."""

    ranks: int
    shard_group: int
    """The FSDP shard group size: the ranks that one copy of the model is sharded across. Below `ranks`, it is HSDP."""
    keep_unsharded: bool
    """Whether unsharded weights and gradients are kept through a step, to communicate once, not every micro-batch."""
    max_local_length: int
    """The most tokens of one row that a rank holds. Longer rows use context parallelism."""
    micro_batch: int
    """A rank's tokens in one forward pass, unless its part of a single row has more."""
    compiled: bool
    recompute: Mapping[int, int] = field(default_factory=dict)
    """The activation checkpointing level, by length. Up to the number of layers, it counts the blocks that recompute
    all but attention. Up to twice that, the excess counts those that recompute attention too. The rest counts those
    whose input is offloaded to host memory."""

    def ranks_at(self, length: int) -> int:
        """The context-parallel size: the number of ranks that split a row of this length."""
        return ranks_per_row(length, self.max_local_length, self.ranks)

    def local_length(self, length: int) -> int:
        """One rank's tokens of a row."""
        return length // self.ranks_at(length)

    def rows_at(self, length: int) -> int:
        """The rows in a micro-batch."""
        return max(1, self.micro_batch // self.local_length(length))

    def accumulation(self, length: int, tokens: int) -> tuple[int, int]:
        """For a step of `tokens`: the number of gradient accumulation steps, and a rank's tokens in the first."""
        local_tokens = tokens // self.ranks
        size = min(local_tokens, self.rows_at(length) * self.local_length(length))
        return -(-local_tokens // size), size

    def tile(self, length: int) -> int | None:
        """If a rank's part of a row exceeds the micro-batch, all but attention runs on tiles of this many tokens.

        Compiled graphs then meet no new shape, and only one tile's activations are recomputed at a time.
        """
        needed = self.local_length(length) > self.micro_batch and (self.compiled or self.recompute.get(length))
        return 1 << (self.micro_batch.bit_length() - 1) if needed else None

    def offloaded(self, length: int, layers: int) -> int:
        """The number of blocks whose input waits in host memory."""
        return max(0, self.recompute.get(length, 0) - 2 * layers)

    def describe(self, work: Work) -> Iterator[str]:
        """Sentences on what the plan does beyond plain FSDP over all ranks."""
        if split := [length for length in sorted(work.steps) if self.ranks_at(length) > 1]:
            yield f"Context parallelism: {', '.join(f'{self.ranks_at(n)} ranks at length {n}' for n in split)}."
        if self.shard_group < self.ranks:
            yield f"HSDP: weights are sharded in groups of {self.shard_group} and replicated across them."
        if self.recompute:
            blocks = (f"{self.recomputed(n, work.model.layers)} at length {n}" for n in sorted(self.recompute))
            yield f"Blocks with activation checkpointing: {', '.join(blocks)}."

    def recomputed(self, length: int, layers: int) -> str:
        """The number of checkpointed blocks at this length, as text."""
        level, offloaded = min(self.recompute.get(length, 0), 2 * layers), self.offloaded(length, layers)
        details = f"{level - layers} with attention" + f", {offloaded} offloaded to host memory" * bool(offloaded)
        return f"{min(level, layers)}" + f" ({details})" * (level > layers)


def keeps_rows_whole(tokens: int, longest: int, ranks: int) -> bool:
    return tokens // longest % ranks == 0


def check_whole_rows(model: ModelConfig, tokens: int, longest: int, ranks: int, site: Site) -> None:
    """A model that transformers runs may mix tokens outside attention, so its rows cannot be split between ranks."""
    if not model.transformers:
        return
    cause = f"{model.model_type} runs on transformers, and so without context parallelism"
    if (site.ranks_per_row or 1) > 1:
        raise UserError(f"{cause}. Leave out --ranks-per-row.")
    if not keeps_rows_whole(tokens, longest, ranks):
        raise UserError(
            f"{cause}: each of {ranks} ranks needs whole rows of {longest} tokens. Make schedule.tokens_per_step a "
            f"multiple of {ranks * longest}, or use fewer GPUs."
        )


def check_ranks(tokens: int, longest: int, ranks: int, site: Site) -> None:
    """Refuses a number of ranks, or a group size, that does not divide steps of `tokens` with rows up to `longest`."""
    if tokens % ranks:
        unit = math.lcm(ranks, longest)
        below, above = tokens // unit * unit, (tokens // unit + 1) * unit
        nearest = below if below and tokens - below <= above - tokens else above
        counts = [count for count in range(1, min(2 * ranks, 4096)) if tokens % count == 0][-6:]
        raise UserError(
            f"a step of {tokens} tokens cannot be divided equally among {ranks} ranks. The nearest "
            f"schedule.tokens_per_step that can be is {nearest}. With the present one, these rank counts would work: "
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
