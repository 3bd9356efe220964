"""How a forward pass runs. The trainer passes this to the model as an argument, since it varies with the row length."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ddpipe.model.activation_checkpoint import ActivationCheckpointing, checkpointed, offloaded
from ddpipe.model.attention import SDPA, Backend
from ddpipe.model.loss import CrossEntropy, eager_cross_entropy, fusable_cross_entropy
from ddpipe.model.rope import Rope

Result = TypeVar("Result", bound=Tensor | tuple[Tensor, ...])
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]
"""Returns a function's compiled version. It is called in every forward pass, so it must cache."""


@dataclass(frozen=True)
class Execution:
    """Choices that change a forward pass's speed and memory, and its result only by rounding. The last two fields
    say how to read its positions."""

    backend: Backend = SDPA
    compiler: Compiler | None = None
    tile: int | None = None
    """The most tokens that a tokenwise function or the loss takes at once."""
    checkpointing: ActivationCheckpointing = field(default_factory=ActivationCheckpointing)
    span: int | None = None
    """The positions that a whole row spans, if the inputs are a slice of it or skip some."""
    rope: Rope | None = None
    """In place of the built-in transformer's own."""

    def run_block(self, block: Callable[..., Tensor], *tensors: Tensor, layer: int) -> Tensor:
        """Runs a whole block, attention included. The first tensor is its hidden states."""
        if layer in self.checkpointing.offloaded:
            return offloaded(block, *tensors)
        return cast(Tensor, checkpointed(block, *tensors)) if layer in self.checkpointing.full else block(*tensors)

    def run_tokenwise(self, function: Callable[..., Result], *tensors: Tensor, layer: int | None = None) -> Result:
        """Runs a function that treats each token independently, on tensors whose first axis is the tokens.

        Only such functions are compiled, so no compiled graph sees a row's length.
        """
        if self.compiler:
            function = self.compiler(function)
        if layer in self.checkpointing.selective:
            function = partial(checkpointed, function)
        if self.tile is None or len(tensors[0]) <= self.tile:
            return function(*tensors)
        tiles = zip(*(tensor.split(self.tile) for tensor in tensors), strict=True)
        results: list[Any] = [function(*tile) for tile in tiles]
        if isinstance(results[0], Tensor):
            return cast(Result, torch.cat(results))
        return cast(Result, tuple(map(torch.cat, zip(*results, strict=True))))

    @property
    def cross_entropy(self) -> CrossEntropy:
        return self.compiler(fusable_cross_entropy) if self.compiler else eager_cross_entropy


EAGER = Execution()
"""Eager kernels, with attention that builds nothing for a new shape. Evaluation and generation use this."""
