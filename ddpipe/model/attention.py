"""Causal attention, with document masks for training and a KV cache for generation.

Attention is the only part of the model that sees a row's length. Queries, keys and values are
[tokens, heads, head size], with the rows concatenated along the first axis.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from ddpipe.model.config import divisors

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask


FLEX_BLOCK = 128
DENSE_MASK_LENGTH = 256
"""On a CPU's masked rows up to this long, one call with a dense mask is faster than a call for each size of segment."""


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies through pinned memory, since a copy from pageable memory makes the host wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Segments:
    """A document mask: each segment of tokens attends only to itself. `edges` rise from 0 to the number of tokens."""

    def __init__(self, edges: NDArray[np.integer], device: torch.device) -> None:
        self.edges, self.device = edges, device
        self.sizes = np.diff(edges)
        self.longest = int(self.sizes.max())

    @functools.cached_property
    def cu_seqlens(self) -> Tensor:
        return self._to_device(self.edges.astype(np.int32))

    @functools.cached_property
    def row_starts(self) -> NDArray[np.integer]:
        """Splits the tokens into the shortest equal rows that no segment crosses. Returns [rows, length]: where in its
        row each token's segment starts."""
        tokens = int(self.edges[-1])
        lengths = (length for length in divisors(tokens) if length >= self.longest)
        length = next(length for length in lengths if np.count_nonzero(self.edges % length == 0) > tokens // length)
        return np.repeat(self.edges[:-1] % length, self.sizes).reshape(-1, length)

    @functools.cached_property
    def dense_mask(self) -> Tensor:
        """[rows, 1, queries, keys] for the rows of `row_starts`: whether each query sees each key."""
        keys = torch.arange(self.row_starts.shape[1], device=self.device)
        return (self._to_device(self.row_starts)[:, None, :, None] <= keys) & (keys <= keys[:, None])

    @functools.cached_property
    def batches(self) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
        """Groups segments of similar size into padded batches.

        Returns the batches' shapes, the indices that gather their tokens, and the indices that restore the original
        order. Causal attention never looks at padding on the right, so the padding needs no mask.
        """
        kinds = np.where(self.sizes > 512, self.sizes, np.ceil(4 * np.log2(self.sizes.clip(8))))
        shapes, tokens, real = [], [], []
        for kind in np.unique(kinds):
            starts, sizes = self.edges[:-1][kinds == kind, None], self.sizes[kinds == kind, None]
            places = np.arange(sizes.max())
            shapes.append((len(starts), len(places)))
            tokens.append((starts + np.minimum(places, sizes - 1)).ravel())
            real.append((places < sizes).ravel())
        gather, kept = np.concatenate(tokens), np.flatnonzero(np.concatenate(real))
        restore = np.empty_like(kept)
        restore[gather[kept]] = kept
        return shapes, self._to_device(gather), self._to_device(restore)

    @functools.cached_property
    def block_mask(self) -> "BlockMask":
        """The mask for FlexAttention, built directly because `create_block_mask` evaluates every pair of tokens."""
        from torch.nn.attention.flex_attention import BlockMask

        tokens = int(self.edges[-1])
        starts = np.pad(np.repeat(self.edges[:-1], self.sizes), (0, -tokens % FLEX_BLOCK), "edge").astype(np.int32)
        by_block = starts.reshape(-1, FLEX_BLOCK)
        keys = np.arange(len(by_block))
        # A block of queries sees back to where its first token's segment starts. It needs no mask for the
        # earlier blocks that lie wholly in its last token's segment.
        seen = (by_block[:, :1] // FLEX_BLOCK <= keys) & (keys <= keys[:, None])
        whole = (by_block[:, -1:] <= keys * FLEX_BLOCK) & (keys < keys[:, None])
        lists = [part for kind in (seen & ~whole, whole) for part in (kind.sum(1), np.argsort(~kind, stable=True))]
        counts, blocks, whole_counts, whole_blocks = (
            self._to_device(part.astype(np.int32)[None, None]) for part in lists
        )
        start_of = self._to_device(starts)

        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (start_of[query] <= key) & (key <= query)

        return BlockMask.from_kv_blocks(
            counts, blocks, whole_counts, whole_blocks, FLEX_BLOCK, visible, (tokens, tokens)
        )

    def _to_device(self, array: NDArray[np.integer]) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)


class Backend(NamedTuple):
    """An attention implementation, with one kernel for plain rows and one for rows under a document mask."""

    name: str
    rows: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Takes and returns [rows, length, heads, head size]."""
    segments: Callable[[Tensor, Tensor, Tensor, Segments], Tensor]
    """Takes and returns [tokens, heads, head size]."""
    windows: Callable[[Tensor, Tensor, Tensor, int, Segments | None], Tensor] | None = None
    """As `rows`, under a sliding window and any document mask, if the backend has such a kernel."""


def attend(q: Tensor, k: Tensor, v: Tensor, *, backend: Backend, within: int | Segments) -> Tensor:
    """Causal attention within rows of one length, or within segments."""
    if isinstance(within, Segments):
        return backend.segments(q, k, v, within)
    return backend.rows(*(part.unflatten(0, (-1, within)) for part in (q, k, v))).flatten(0, 1)


def repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Expands grouped-query attention, so that every query head has a key head and a value head."""
    group = q.size(-2) // k.size(-2)
    return (q, k, v) if group == 1 else (q, k.repeat_interleave(group, -2), v.repeat_interleave(group, -2))


def without_cudnn() -> AbstractContextManager[Any]:
    """Disables cuDNN attention, for shapes that keep changing.

    From Hopper on, torch prefers cuDNN, which takes tenths of a second to build a plan for every new shape.
    """
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    with without_cudnn():
        return causal(q, k, v, mask)


def causal(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Causal attention on whichever of the enabled kernels torch prefers. A `mask` must itself be causal."""
    if not q.is_cuda and q.dtype != torch.float32:
        # In bf16 the CPU's kernel is up to four times as slow on short rows, and builds code for every new shape.
        with torch.autocast("cpu", enabled=False):
            return causal(q.float(), k.float(), v.float(), mask).to(q.dtype)
    if q.is_cuda and q.dtype == torch.float32:  # with grouped queries, torch would use a kernel of quadratic memory
        q, k, v = repeat_kv(q, k, v)
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    grouped = q.size(1) != k.size(1)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped).transpose(1, 2)


def _by_document(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    if not q.is_cuda and segments.row_starts.shape[1] <= DENSE_MASK_LENGTH:
        q, k, v = (part.unflatten(0, segments.row_starts.shape) for part in (q, k, v))
        return sdpa(q, k, v, segments.dense_mask).flatten(0, 1)
    shapes, gather, restore = segments.batches
    sizes = [rows * length for rows, length in shapes]
    batches = zip(shapes, *(part.index_select(0, gather).split(sizes) for part in (q, k, v)), strict=True)
    results = [sdpa(*(part.unflatten(0, shape) for part in parts)).flatten(0, 1) for shape, *parts in batches]
    return torch.cat(results).index_select(0, restore)


SDPA = Backend("sdpa", sdpa, _by_document)
"""Works on every device, in every precision, and at no cost for a new shape."""


class KVCache:
    """The keys and values of earlier tokens, for generation.

    The first forward pass takes prompts padded on the right. Each later one appends after every row's last real token.
    `lengths` are the prompts' lengths without padding, and `room` is how many more tokens a row may get.
    """

    def __init__(self, lengths: Tensor, room: int) -> None:
        self.lengths, self.room = lengths, room
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.used = 0

    def advance(self, inputs: Tensor) -> Tensor:
        """Reserves space for these tokens, and returns their positions."""
        rows, length = inputs.shape
        self._positions = torch.arange(length, device=inputs.device).expand(rows, -1)
        if self.layers:
            if length > self.room:
                raise ValueError(f"the cache has room for {self.room} more tokens, not {length}")
            self._positions = self._positions + self.lengths[:, None]
            self.lengths, self.room = self.lengths + length, self.room - length
        self.lengths = self.lengths.to(inputs.device)
        self.used += length
        return self._positions

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (part.unflatten(0, self._positions.shape) for part in (q, k, v))
        if layer == len(self.layers):
            keys, values = (F.pad(part.transpose(1, 2), (0, 0, 0, self.room)) for part in (k, v))
            self.layers.append((keys, values))
            return sdpa(q, k, v).flatten(0, 1)
        keys, values = (part[:, :, : self.used] for part in self.layers[layer])
        rows = torch.arange(len(q), device=q.device)[:, None]
        keys[rows, :, self._positions], values[rows, :, self._positions] = k, v
        seen = torch.arange(self.used, device=q.device) <= self._positions[:, None, :, None]
        # Of the kernels that take a mask, only cuDNN and the unfused one support grouped queries. So the query
        # heads of a group are folded into the sequence axis, as extra queries of their shared key head.
        groups = q.unflatten(2, (k.size(2), -1)).permute(0, 2, 3, 1, 4)
        seen = seen.repeat(1, 1, groups.size(2), 1)
        with without_cudnn():
            result = F.scaled_dot_product_attention(groups.flatten(2, 3), keys, values, seen)
        return result.reshape(groups.shape).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)

    def select(self, rows: Tensor) -> None:
        """Keeps these rows, by index or mask. Repeating an index lets several continuations share a prompt."""
        self.lengths = self.lengths[rows]
        self.layers = [(keys[rows], values[rows]) for keys, values in self.layers]
