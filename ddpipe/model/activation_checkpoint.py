"""Activation checkpointing: a block drops its activations in the forward pass and recomputes them in the backward.

When even the blocks' inputs take too much memory, they are offloaded to the host in between.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

checkpointed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def to_host(tensor: Tensor) -> Tensor:
    """The copy is queued on the compute stream, into pinned memory, so the host does not wait for it."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach(), non_blocking=True)


def offloaded(block: Callable[..., Tensor], hidden: Tensor, *shared: Tensor) -> Tensor:
    """Checkpoints a block, and keeps its input in host memory. What all blocks share stays on the device."""
    shape, device = hidden.shape, hidden.device  # the hooks live until the backward pass, so must not hold `hidden`

    def pack(tensor: Tensor) -> Tensor:
        return to_host(tensor) if tensor.shape == shape else tensor.detach()

    def unpack(tensor: Tensor) -> Tensor:
        return tensor.to(device, non_blocking=True, copy=True) if tensor.shape == shape else tensor

    with saved_tensors_hooks(pack, unpack):
        return cast(Tensor, checkpointed(block, hidden, *shared))


class ActivationCheckpointing(NamedTuple):
    """The layers that are checkpointed, in each of two ways, and those that are offloaded."""

    full: range = range(0)
    """These keep only their input, and recompute attention too."""
    selective: range = range(0)
    """These also keep attention's inputs and output, which cost the most to recompute."""
    offloaded: range = range(0)
    """These are among the `full` ones, and keep their input in host memory."""

    @classmethod
    def at_level(cls, level: int, layers: int) -> Self:
        """Each level up to `layers` checkpoints one more block selectively, each of the next `layers` makes one of
        them full, and each beyond offloads one.

        The first blocks are chosen, since the last ones' activations are freed by the time that the first recompute.
        """
        full = min(layers, max(0, level - layers))
        return cls(range(full), range(full, min(level, layers)), range(max(0, level - 2 * layers)))
