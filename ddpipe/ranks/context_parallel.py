"""Context (sequence) parallelism: each rank of a group holds a slice of a row's tokens.

Only attention needs the other ranks' tokens. An all-to-all before it gives each rank the whole row for some of the
heads, and another one after it restores the slices (DeepSpeed-Ulysses, arXiv 2309.14509). So the attention kernels and
masks are the usual ones, and every rank has the same work under any mask.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ddpipe.model.attention import SDPA, Backend, Segments
from ddpipe.model.config import heads_per_rank
from ddpipe.model.execution import Execution
from ddpipe.model.protocol import Attention, TrainableModel
from ddpipe.ranks.world import ProcessGroup


class _AllToAll(torch.autograd.Function):
    """An all-to-all is its own transpose, so the backward pass is another one."""

    @staticmethod
    def forward(context: Any, parts: Tensor, group: ProcessGroup) -> Tensor:
        context.group = group
        return group.all_to_all(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.group.all_to_all(gradient), None


_all_to_all: Callable[[Tensor, ProcessGroup], Tensor] = _AllToAll.apply


def _ulysses(group: ProcessGroup, attention: Attention, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Takes and returns [rows, this rank's tokens, heads, head size]. Zero heads pad every rank to an equal number."""
    heads, kv_heads = heads_per_rank(q.size(2), k.size(2), group.size)
    copies = q.size(2) // k.size(2) // (heads // kv_heads)

    def by_rank(part: Tensor, count: int, repeats: int = 1) -> Tensor:
        part = part.repeat_interleave(repeats, 2) if repeats > 1 else part
        missing = group.size * count - part.size(2)
        part = F.pad(part, (0, 0, 0, missing)) if missing else part
        return torch.unflatten(part, 2, (group.size, count)).movedim(2, 0)

    # The concatenation has no name, so that it is freed before attention runs.
    whole_rows = _all_to_all(
        torch.cat([by_rank(q, heads), by_rank(k, kv_heads, copies), by_rank(v, kv_heads, copies)], 3), group
    )
    attended = attention(*whole_rows.movedim(0, 1).flatten(1, 2).split([heads, kv_heads, kv_heads], 2))
    local = _all_to_all(attended.unflatten(1, (group.size, -1)).movedim(1, 0), group)
    return local.movedim(0, 2).flatten(2, 3)[:, :, : q.size(2)]


def local_columns(group: ProcessGroup, length: int) -> slice:
    """This rank's slice of rows of `length` tokens."""
    local_length = length // group.size
    return slice(group.rank * local_length, (group.rank + 1) * local_length)


def wrap_backend(backend: Backend, group: ProcessGroup, length: int) -> Backend:
    """A backend for this rank's `local_columns` that attends over whole rows. Segments refer to the whole rows."""
    if group.size == 1:
        return backend

    def segments(q: Tensor, k: Tensor, v: Tensor, within: Segments) -> Tensor:
        def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            flat = backend.segments(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), within)
            return torch.unflatten(flat, 0, (-1, length))

        rows = (part.unflatten(0, (-1, length // group.size)) for part in (q, k, v))
        return _ulysses(group, masked, *rows).flatten(0, 1)

    return Backend(backend.name, partial(_ulysses, group, backend.rows), segments)


def token_losses(model: TrainableModel, inputs: Tensor, targets: Tensor, group: ProcessGroup) -> Tensor:
    """`model.token_losses` under context parallelism. Every rank of the group passes, and gets back, whole rows."""
    length = inputs.size(1)
    columns, execution = local_columns(group, length), Execution(wrap_backend(SDPA, group, length), span=length)
    positions = torch.arange(length, device=inputs.device).expand_as(inputs)
    losses = model.token_losses(inputs[:, columns], targets[:, columns], positions[:, columns], execution)
    return group.all_to_all(losses.expand(group.size, -1, -1)).movedim(0, 1).flatten(1)
