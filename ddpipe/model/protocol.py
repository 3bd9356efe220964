"""What the trainer needs of a model.

A model supplies its blocks, hidden states, output head, parameter groups and FLOPs. The losses and logits are derived
from those here. FSDP and mixed precision are applied from outside, and all else arrives as an `Execution` argument.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ddpipe.model import loss
from ddpipe.model.attention import KVCache, Segments
from ddpipe.model.config import ModelConfig, loss_chunk_size
from ddpipe.model.execution import EAGER, Execution
from ddpipe.model.loss import CrossEntropy
from ddpipe.model.parameter_groups import UNIFORM, Groups, Role

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes queries, keys and values, each [tokens, heads, head size]."""


class ParameterGroups(NamedTuple):
    """What the optimizers need to know of the parameters, by name."""

    roles: Mapping[str, Role]
    """Every parameter's, which decides its learning rate and weight decay."""
    matrices: Mapping[str, list[int]]
    """The blocks' 2-D weights, which Muon updates, each with the row counts of the matrices that are fused in it."""
    rotary_rows: Mapping[str, Tensor]
    """The query and key projections, each with a mask of the rows that RoPE applies to."""


class TrainableModel(nn.Module, ABC):
    """A causal language model. `inputs`, `targets` and `positions` are [rows, length]."""

    config: ModelConfig
    blocks: nn.ModuleList
    """The units of FSDP sharding, fp8 conversion and activation checkpointing."""
    norm: nn.Module
    """The final norm."""
    can_mask = True
    """Whether it can keep the documents of a packed row apart. Recurrent and convolutional layers cannot."""
    logit_cap: float | None = None
    """The bound that the logits are soft-capped to."""

    @property
    @abstractmethod
    def head_weight(self) -> Tensor:
        """The output head, [vocabulary, width]."""

    @abstractmethod
    def hidden_states(
        self,
        inputs: Tensor,
        segments: Segments | None = None,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        execution: Execution = EAGER,
    ) -> Tensor:
        """The output of the final norm, [rows, length, width]. `segments` are a document mask, and need `positions`.

        Attention must go through `execution.backend`, which is how context parallelism reaches it. Each block goes
        through `execution.run_block`, and whatever may be compiled through `execution.run_tokenwise`.
        """

    @abstractmethod
    def first_block_and_norm(self, x: Tensor, positions: Tensor, attention: Attention, execution: Execution) -> Tensor:
        """Runs just these two on [tokens, width], bypassing module hooks, to check compiled kernels against eager."""

    @abstractmethod
    def parameter_groups(self) -> ParameterGroups: ...

    @abstractmethod
    def flops_per_token(self, context: float) -> float:
        """Training FLOPs per token, when a token attends to `context` earlier ones on average."""

    @abstractmethod
    def initial_weights(
        self, seed: int, device: torch.device, groups: Groups = UNIFORM
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields each parameter's initial value, unsharded and one at a time, so that sharding changes none."""

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The input and the weight of a linear map without a bias, which gives the logits before `logit_cap`."""
        return hidden, self.head_weight

    def hidden_and_auxiliary_loss(
        self, inputs: Tensor, targets: Tensor, segments: Segments | None, positions: Tensor | None, execution: Execution
    ) -> tuple[Tensor, Tensor | None]:
        """`hidden_states`, and what the model adds to each target's loss, such as a router's load-balancing loss."""
        return self.hidden_states(inputs, segments, positions, execution=execution), None

    def reference_loss(self, inputs: Tensor, targets: Tensor) -> Tensor | None:
        """The mean objective by the model's own code, if it has any. The targets are the inputs, shifted by one."""
        return None

    def logits(self, hidden: Tensor) -> Tensor:
        return loss.soft_cap(F.linear(*self.head_operands(hidden)), self.logit_cap)

    def forward(
        self,
        inputs: Tensor,
        segments: Segments | None = None,
        positions: Tensor | None = None,
        execution: Execution = EAGER,
    ) -> Tensor:
        """All the logits, [rows, length, vocabulary]."""
        return self.logits(self.hidden_states(inputs, segments, positions, execution=execution))

    def logits_at(self, inputs: Tensor, at: Tensor, cache: KVCache | None, execution: Execution = EAGER) -> Tensor:
        """The logits at the positions where the mask `at` is true."""
        return self.logits(self.hidden_states(inputs, cache=cache, execution=execution)[at])

    def token_losses(
        self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None, execution: Execution = EAGER
    ) -> Tensor:
        """Each target's cross-entropy in fp32, and 0 for padding."""
        hidden = self.hidden_states(inputs, positions=positions, execution=execution).flatten(0, 1)
        size = min(self._loss_chunk_size(), 2048)
        losses = loss.token_losses(*self.head_operands(hidden), targets.flatten(), size, self.logit_cap)
        return losses.view(targets.shape)

    def loss(
        self,
        inputs: Tensor,
        targets: Tensor,
        z_loss: float = 0.0,
        segments: Segments | None = None,
        positions: Tensor | None = None,
        execution: Execution = EAGER,
    ) -> tuple[Tensor, Tensor]:
        """The objective to differentiate and the cross-entropy alone, each summed over the targets."""
        hidden, auxiliary = self.hidden_and_auxiliary_loss(inputs, targets, segments, positions, execution)
        hidden, weight = self.head_operands(hidden.flatten(0, 1))
        size, kernel = min(self._loss_chunk_size(), execution.tile or len(hidden)), execution.cross_entropy
        kernel = loss.soft_capped(kernel, self.logit_cap) if self.logit_cap else kernel
        objective, entropy = loss.linear_cross_entropy(hidden, weight, targets.flatten(), z_loss, kernel, size)
        return objective if auxiliary is None else objective + auxiliary * (targets != loss.PADDING).sum(), entropy

    def teacher_outputs(
        self, inputs: Tensor, segments: Segments | None, positions: Tensor, execution: Execution, with_head: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The head's input, and a copy of the head that outlives a change of weights."""
        hidden, head = self.head_operands(self.hidden_states(inputs, segments, positions, execution=execution))
        return hidden.flatten(0, 1), head.clone() if with_head else None

    def distillation_loss(
        self,
        inputs: Tensor,
        kernel: CrossEntropy,
        segments: Segments | None,
        positions: Tensor,
        execution: Execution,
    ) -> tuple[Tensor, Tensor]:
        """As `loss`, with a `loss.distilling` kernel. That holds more logits at once, so its chunks are smaller."""
        hidden = self.hidden_states(inputs, segments, positions, execution=execution).flatten(0, 1)
        at, size = torch.arange(inputs.numel(), device=inputs.device), max(256, self._loss_chunk_size() // 4)
        return loss.linear_cross_entropy(*self.head_operands(hidden), at, 0.0, kernel, size)

    def _loss_chunk_size(self) -> int:
        vocab_size, width = self.head_weight.shape
        return loss_chunk_size(vocab_size, width, self.head_weight.is_cuda)
