"""Causal attention behind one function. It is the only part of the model that sees a row's length.

Queries, keys and values are [tokens, heads, head size], with the rows laid end to end.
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

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

FLEX_BLOCK = 128


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, since a copy from any other makes the host wait for the GPU."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Segments:
    """Runs of tokens that attend only to themselves. `edges` rise from 0 to the number of tokens."""

    def __init__(self, edges: NDArray[np.integer], device: torch.device) -> None:
        self.edges, self.device = edges, device
        self.sizes = np.diff(edges)
        self.longest = int(self.sizes.max())

    @functools.cached_property
    def cu_seqlens(self) -> Tensor:
        return self._placed(self.edges.astype(np.int32))

    @functools.cached_property
    def batches(self) -> tuple[list[tuple[int, int]], Tensor, Tensor]:
        """Segments of like size as padded batches: their shapes, the tokens in them, and the way back.

        Causal attention never looks at padding on the right, so it needs no mask.
        """
        kinds = np.where(self.sizes > 512, self.sizes, np.ceil(4 * np.log2(self.sizes.clip(8))))
        shapes, tokens, real = [], [], []
        for kind in np.unique(kinds):
            starts, sizes = self.edges[:-1][kinds == kind, None], self.sizes[kinds == kind, None]
            places = np.arange(sizes.max())
            shapes.append((len(starts), len(places)))
            tokens.append((starts + np.minimum(places, sizes - 1)).ravel())
            real.append((places < sizes).ravel())
        there, kept = np.concatenate(tokens), np.flatnonzero(np.concatenate(real))
        back = np.empty_like(kept)
        back[there[kept]] = kept
        return shapes, self._placed(there), self._placed(back)

    @functools.cached_property
    def block_mask(self) -> "BlockMask":
        """For FlexAttention. torch's `create_block_mask` would look at every pair of tokens."""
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
        counts, blocks, whole_counts, whole_blocks = (self._placed(part.astype(np.int32)[None, None]) for part in lists)
        start_of = self._placed(starts)

        def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (start_of[query] <= key) & (key <= query)

        return BlockMask.from_kv_blocks(
            counts, blocks, whole_counts, whole_blocks, FLEX_BLOCK, visible, (tokens, tokens)
        )

    def _placed(self, array: NDArray[np.integer]) -> Tensor:
        return to_device(torch.from_numpy(array), self.device)


class Backend(NamedTuple):
    name: str
    rows: Callable[[Tensor, Tensor, Tensor], Tensor]
    """Takes and gives [rows, length, heads, head size]."""
    segments: Callable[[Tensor, Tensor, Tensor, Segments], Tensor]


def attend(q: Tensor, k: Tensor, v: Tensor, *, backend: Backend, within: int | Segments) -> Tensor:
    """Causal attention within rows of one length, or within segments."""
    if isinstance(within, Segments):
        return backend.segments(q, k, v, within)
    return backend.rows(*(part.unflatten(0, (-1, within)) for part in (q, k, v))).flatten(0, 1)


def ungrouped(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A key and a value for every query head."""
    group = q.size(-2) // k.size(-2)
    return (q, k, v) if group == 1 else (q, k.repeat_interleave(group, -2), v.repeat_interleave(group, -2))


def without_cudnn() -> AbstractContextManager[Any]:
    """For attention whose shapes keep changing. From Hopper on, torch prefers cuDNN, which builds a plan for every
    new shape, in tenths of a second."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with without_cudnn():
        return causal(q, k, v)


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On whichever kernel torch prefers, of those that are enabled."""
    if q.is_cuda and q.dtype == torch.float32:  # else torch falls back to a kernel of quadratic memory
        q, k, v = ungrouped(q, k, v)
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    grouped = q.size(1) != k.size(1)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped).transpose(1, 2)


def _by_document(q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
    shapes, there, back = segments.batches
    sizes = [rows * length for rows, length in shapes]
    batches = zip(shapes, *(part.index_select(0, there).split(sizes) for part in (q, k, v)), strict=True)
    results = [sdpa(*(part.unflatten(0, shape) for part in parts)).flatten(0, 1) for shape, *parts in batches]
    return torch.cat(results).index_select(0, back)


SDPA = Backend("sdpa", sdpa, _by_document)
"""Works on every device, in every precision, and at no cost for a new shape."""
