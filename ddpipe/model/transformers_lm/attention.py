"""The attention function that ddpipe registers with transformers.

Plain causal attention goes to the trainer's backend, with the document mask. So does a sliding window, if the backend
has a kernel for it. All else is computed here, a chunk of queries at a time, so that memory stays linear.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F
from transformers.masking_utils import sdpa_mask

from ddpipe.model.activation_checkpoint import checkpointed
from ddpipe.model.attention import SDPA, Backend, Segments, attend, repeat_kv, sdpa
from ddpipe.model.loss import soft_cap

NAME = "ddpipe"
QUERY_CHUNK = 512


class Rows(NamedTuple):
    """What attention needs to know of a forward pass. transformers hands it down as the keyword `ddpipe_rows`."""

    backend: Backend = SDPA
    segments: Segments | None = None
    positions: Tensor | None = None


@dataclass(frozen=True)
class Mask:
    """A mask that is not simply causal."""

    build: Callable[..., Tensor]
    reach: int | None
    """No query sees more keys than this."""
    window: int | None
    """The same, unless the model has changed the mask in some way of its own."""

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Gemma 4 selects the queries whose logits are wanted, which in training are all."""
        assert all(part in (slice(None), slice(0, None)) for part in index)
        return self


def lazy_mask(q_length: int, local_size: int | None = None, use_vmap: bool = False, **options: Any) -> Mask | None:
    """Replaces transformers' dense masks. Padding is on the right, where no real token sees it."""
    if not use_vmap and (local_size or q_length) >= q_length:  # vmap marks a mask function of the model's own
        return None
    kept = {key: options[key] for key in ("batch_size", "mask_function", "device")}
    return Mask(
        partial(sdpa_mask, **kept, use_vmap=use_vmap, allow_is_causal_skip=False),
        local_size,
        None if use_vmap else local_size,
    )


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    ddpipe_rows: Rows = Rows(),  # noqa: B008 (immutable)
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, heads, length, head size], and returns [rows, length, heads, head size]."""
    q, k, v = (part.transpose(1, 2) for part in (query, key, value))
    rows, length, _, size = q.shape  # type: ignore[assignment]
    if scaling and abs(scaling * size**0.5 - 1) > 1e-9:
        q = q * (scaling * size**0.5)
    q, k = q.to(v.dtype), k.to(v.dtype)
    plain_scores, windows = not softcap and s_aux is None and v.size(-1) == size, ddpipe_rows.backend.windows
    if plain_scores and windows and attention_mask and sliding_window and attention_mask.window == sliding_window:
        return windows(q, k, v, sliding_window, ddpipe_rows.segments), None
    if attention_mask or not plain_scores:
        return _in_chunks(q, k, v, attention_mask, ddpipe_rows, softcap, s_aux), None
    parts = (part.flatten(0, 1).contiguous() for part in (q, k, v))
    attended = attend(*parts, backend=ddpipe_rows.backend, within=ddpipe_rows.segments or length)
    return attended.unflatten(0, (rows, length)).contiguous(), None


def _in_chunks(
    q: Tensor, k: Tensor, v: Tensor, mask: Mask | None, rows: Rows, softcap: float | None, sinks: Tensor | None
) -> Tensor:
    length = q.size(1)
    places = torch.arange(length, device=q.device)

    def chunk(q: Tensor, k: Tensor, v: Tensor, first: int, start: int, end: int) -> Tensor:
        distance = places[start:end, None] - places[first:end]
        seen = (distance >= 0)[None, None]
        if mask:
            seen = mask.build(q_length=end - start, kv_length=end - first, q_offset=start, kv_offset=first)
        if rows.segments and rows.positions is not None:
            seen = seen & (distance <= rows.positions[:, None, start:end, None])
        if not softcap and sinks is None:
            return sdpa(*repeat_kv(q, k, v), seen)
        q, k, v = (part.transpose(1, 2) for part in repeat_kv(q, k, v))
        scores = (q @ k.mT).float() * q.size(-1) ** -0.5
        scores = soft_cap(scores, softcap).masked_fill(~seen, -torch.inf)
        if sinks is not None:  # one more key for each head, whose value is zero
            scores = torch.cat([scores, sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1)
        return (F.softmax(scores, -1)[..., : end - first].to(v.dtype) @ v).transpose(1, 2)

    results = []
    for start in range(0, length, QUERY_CHUNK):
        end, first = min(length, start + QUERY_CHUNK), max(0, start + 1 - ((mask and mask.reach) or length))
        run = partial(checkpointed, chunk) if length > QUERY_CHUNK else chunk
        results.append(run(q[:, start:end], k[:, first:end], v[:, first:end], first, start, end))
    return torch.cat(results, 1)


transformers.AttentionInterface.register(NAME, attention)
transformers.AttentionMaskInterface.register(NAME, lazy_mask)
