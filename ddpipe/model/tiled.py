"""Causal attention for a CPU in bf16: batched matmuls, with a softmax between them that is worth compiling.

torch's fused CPU kernel reaches a fifth of the bf16 matmul throughput on long rows, and far less on short ones. Here
each tile of queries is multiplied with all the keys that it can see at once. As in FlashAttention, only each query's
log-sum-exp is kept and the backward pass recomputes the probabilities, so memory is linear in the length.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddpipe.model.attention import Backend, Segments

TILE = 128
"""Queries in a tile. Smaller ones skip more of what the causal mask hides, and take more calls."""


def _visible(scores: Tensor, first: Tensor, last: Tensor) -> Tensor:
    keys = torch.arange(scores.size(1), dtype=torch.int32)
    return (first <= keys) & (keys <= last)


def _softmax(scores: Tensor, first: Tensor, last: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's probabilities over its keys from `first` to `last`, and its log-sum-exp."""
    logits = (scores.float() * scale).where(_visible(scores, first, last), -math.inf)
    top = logits.amax(1, keepdim=True)
    shares = (logits - top).exp()
    total = shares.sum(1, keepdim=True)
    return (shares * total.reciprocal()).to(scores.dtype), top + total.log()


def _softmax_backward(
    scores: Tensor, first: Tensor, last: Tensor, scale: Tensor, log_z: Tensor, d_probabilities: Tensor
) -> tuple[Tensor, Tensor]:
    """Recomputes the probabilities, and returns them with the scores' gradient."""
    probabilities = (scores.float() * scale - log_z).exp().where(_visible(scores, first, last), 0)
    mean = (probabilities * d_probabilities).sum(1, keepdim=True)
    d_scores = probabilities * (d_probabilities.float() - mean) * scale
    return probabilities.to(scores.dtype), d_scores.to(scores.dtype)


class _Kernels(NamedTuple):
    forward: Callable[..., tuple[Tensor, Tensor]]
    backward: Callable[..., tuple[Tensor, Tensor]]


class _Tile(NamedTuple):
    queries: slice
    keys: slice
    first: Tensor
    last: Tensor
    """For each query of each head, the first and last of the tile's keys that it sees."""


def _tiles(starts: NDArray[np.integer], kv_heads: int, group: int) -> Iterator[_Tile]:
    """`starts` is [rows, length]: where in its row each token's segment starts."""
    rows, length = starts.shape
    for start in range(0, length, TILE):
        end = min(length, start + TILE)
        # Rounding to whole tiles of keys gives few distinct shapes, and oneDNN builds a kernel for each shape.
        earliest = int(starts[:, start].min()) // TILE * TILE
        bounds = np.empty((2, rows, kv_heads, end - start, group), np.int32)
        bounds[0], bounds[1] = starts[:, None, start:end, None], np.arange(start, end)[:, None]
        first, last = (torch.from_numpy(bound.reshape(-1, 1) - earliest) for bound in bounds)
        yield _Tile(slice(start * group, end * group), slice(earliest, end), first, last)


def _by_kv_head(tensor: Tensor, kv_heads: int) -> Tensor:
    """Reshapes [rows, length, heads, head size] to one matrix for each row and key head, with all its query heads."""
    by_head = torch.unflatten(tensor, 2, (kv_heads, -1)).transpose(1, 2)
    return by_head.reshape(len(tensor) * kv_heads, -1, tensor.size(3))


def _by_token(matrices: Tensor, rows: int, length: int) -> Tensor:
    return matrices.view(rows, len(matrices) // rows, length, -1, matrices.size(2)).transpose(1, 2).flatten(2, 3)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, starts: NDArray[np.integer], kernels: _Kernels
    ) -> Tensor:
        kv_heads, scale = k.size(2), torch.tensor(q.size(3) ** -0.5)
        tiles = list(_tiles(starts, kv_heads, q.size(2) // kv_heads))
        queries, keys, values = (_by_kv_head(part, kv_heads) for part in (q, k, v))
        outputs, log_zs = [], []
        for tile in tiles:
            scores = queries[:, tile.queries] @ keys[:, tile.keys].mT
            probabilities, log_z = kernels.forward(scores.flatten(0, 1), tile.first, tile.last, scale)
            outputs.append(probabilities.view_as(scores) @ values[:, tile.keys])
            log_zs.append(log_z)
        context.save_for_backward(q, k, v, *log_zs)
        context.tiles, context.scale, context.kernel = tiles, scale, kernels.backward
        return _by_token(torch.cat(outputs, 1), *starts.shape)

    @staticmethod
    def backward(context: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *log_zs = context.saved_tensors
        queries, keys, values, d_outputs = (_by_kv_head(part, k.size(2)) for part in (q, k, v, d_output))
        d_queries, (d_keys, d_values) = [], torch.zeros(2, *keys.shape)
        for tile, log_z in zip(context.tiles, log_zs, strict=True):
            query, d_attended = (part[:, tile.queries].contiguous() for part in (queries, d_outputs))
            key = keys[:, tile.keys].contiguous()
            scores, d_probabilities = query @ key.mT, d_attended @ values[:, tile.keys].mT
            flat = scores.flatten(0, 1), tile.first, tile.last, context.scale, log_z, d_probabilities.flatten(0, 1)
            probabilities, d_scores = (part.view_as(scores) for part in context.kernel(*flat))
            d_queries.append(d_scores @ key)
            d_keys[:, tile.keys] += d_scores.mT @ query
            d_values[:, tile.keys] += probabilities.mT @ d_attended
        gradients = torch.cat(d_queries, 1), d_keys.to(k.dtype), d_values.to(v.dtype)
        return *(_by_token(gradient, *q.shape[:2]) for gradient in gradients), None, None


_attend: Callable[[Tensor, Tensor, Tensor, NDArray[np.integer], _Kernels], Tensor] = _Attention.apply


def _rows(kernels: _Kernels, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _attend(q, k, v, np.zeros(q.shape[:2], np.int32), kernels)


def _segments(kernels: _Kernels, q: Tensor, k: Tensor, v: Tensor, within: Segments) -> Tensor:
    q, k, v = (part.unflatten(0, within.row_starts.shape) for part in (q, k, v))
    return _attend(q, k, v, within.row_starts, kernels).flatten(0, 1)


def _windows(kernels: _Kernels, q: Tensor, k: Tensor, v: Tensor, window: int, within: Segments | None) -> Tensor:
    starts = within.row_starts if within else np.zeros(q.shape[:2], np.int32)
    return _attend(q, k, v, np.maximum(starts, np.arange(q.size(1)) - window + 1), kernels)


def _for_any_shape(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., tuple[Tensor, Tensor]]:
    """Compiles with dynamic axes. Unlike with `dynamic=True`, two axes of equal size cause no recompilation."""
    compiled = torch.compile(function, fullgraph=True)
    mark_dynamic: Any = torch._dynamo.maybe_mark_dynamic

    def run(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        tensors = tuple(tensor.detach() for tensor in tensors)  # or the base of a view would be guarded on too
        for tensor in tensors:
            mark_dynamic(tensor, [axis for axis, size in enumerate(tensor.shape) if size > 1])
        return compiled(*tensors)

    return run


def tiled(compiled: bool) -> Backend:
    """Without compilation it rounds in the same way, but is slower than torch's own kernel."""
    kernels = _Kernels(*(_for_any_shape(kernel) if compiled else kernel for kernel in (_softmax, _softmax_backward)))
    return Backend("tiled", partial(_rows, kernels), partial(_segments, kernels), partial(_windows, kernels))
