"""One row over several ranks. Each holds a run of its tokens, and only attention needs the others'.

Around attention the ranks trade tokens for heads, so that each has the whole row for some heads (DeepSpeed-Ulysses,
arXiv 2309.14509). The kernels stay as they are, masks too, and every rank has the same work under any mask.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ddpipe.model.attention import Backend, Segments
from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import Transformer
from ddpipe.ranks.world import Team


class _Trade(torch.autograd.Function):
    """The gradient goes back the way that the values came."""

    @staticmethod
    def forward(context: Any, parts: Tensor, team: Team) -> Tensor:
        context.team = team
        return team.trade(parts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.team.trade(gradient), None


_trade: Callable[[Tensor, Team], Tensor] = _Trade.apply


def _over_whole_rows(
    config: ModelConfig, team: Team, attention: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    """Takes and gives [rows, this rank's tokens, heads, head size]. Heads of zeros make up an equal number for all."""
    heads, kv_heads = config.heads_of_one(team.size)
    copies = config.heads // config.kv_heads // (heads // kv_heads)

    def by_rank(part: Tensor, count: int, repeats: int = 1) -> Tensor:
        part = part.repeat_interleave(repeats, 2) if repeats > 1 else part
        missing = team.size * count - part.size(2)
        part = F.pad(part, (0, 0, 0, missing)) if missing else part
        return torch.unflatten(part, 2, (team.size, count)).movedim(2, 0)

    whole = _trade(torch.cat([by_rank(q, heads), by_rank(k, kv_heads, copies), by_rank(v, kv_heads, copies)], 3), team)
    attended: Tensor = attention(*whole.movedim(0, 1).flatten(1, 2).split([heads, kv_heads, kv_heads], 2))
    own = _trade(attended.unflatten(1, (team.size, -1)).movedim(1, 0), team)
    return own.movedim(0, 2).flatten(2, 3)[:, :, : config.heads]


@contextmanager
def sharing(model: Transformer, team: Team, length: int) -> Iterator[slice]:
    """Within this, the model takes the team's rows of this length as each rank's columns of them, which it gives.
    Positions and segments are those in the whole rows."""
    backend, held = model.backend, length // team.size
    around = partial(_over_whole_rows, model.config, team)

    def segments(q: Tensor, k: Tensor, v: Tensor, within: Segments) -> Tensor:
        def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            flat = backend.segments(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), within)
            return torch.unflatten(flat, 0, (-1, length))

        return around(masked, *(part.unflatten(0, (-1, held)) for part in (q, k, v))).flatten(0, 1)

    if team.size > 1:
        model.backend = Backend(backend.name, partial(around, backend.rows), segments)
    try:
        yield slice(team.rank * held, (team.rank + 1) * held)
    finally:
        model.backend = backend


def token_losses(model: Transformer, inputs: Tensor, targets: Tensor, team: Team) -> Tensor:
    """As the model's own, for rows that every rank of the team gives."""
    with sharing(model, team, inputs.size(1)) as own:
        positions = torch.arange(inputs.size(1), device=inputs.device).expand_as(inputs)
        losses = model.token_losses(inputs[:, own], targets[:, own], positions[:, own])
    return team.trade(losses.expand(team.size, -1, -1)).movedim(0, 1).flatten(1)
