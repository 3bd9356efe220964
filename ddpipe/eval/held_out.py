"""Loss on held-out documents, by source and by position. Each is scored alone, from its start, so
that the figures of all layouts compare."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed

from ddpipe.eval.ranks import rank_and_count
from ddpipe.model.loss import PADDING

if TYPE_CHECKING:
    from ddpipe.data.holdout import HeldOut

FIRST_SPAN = 16


@torch.no_grad()
def score_held_out(
    token_losses: Callable[[Tensor, Tensor], Tensor],
    documents: Sequence["HeldOut"],
    *,
    start: int,
    decode: Callable[[list[int]], str],
    max_length: int,
    batch_tokens: int,
    device: torch.device,
) -> dict[str, Any] | None:
    """Score the first `max_length` tokens of each document. None if there is no document.

    `token_losses(inputs, targets)` gives the loss at each place of two [rows, length] tensors. All ranks
    call it equally often, as a sharded model needs, and all get the result. A batch has the tokens of a
    micro-batch and a length that is a power of two, so a compiled model meets no new amount of work.
    """
    if not documents:
        return None
    sources = sorted({document.source for document in documents})
    # Rows: nats, tokens and bytes.
    by_source = torch.zeros(3, len(sources), dtype=torch.float64)
    by_position = torch.zeros(2, max_length, dtype=torch.float64)

    rank, ranks = rank_and_count()
    batches = list(_batches(documents, max_length, batch_tokens))
    batches += [(batches[-1][0], [])] * (-len(batches) % ranks)
    for length, group in batches[rank::ranks]:
        targets = torch.full((max(1, batch_tokens // length), length), PADDING)
        for row, document in enumerate(group):
            targets[row, : len(document.tokens)] = torch.tensor(document.tokens[:length].astype("int64"))
        inputs = targets.clamp(min=0).roll(1, dims=1)
        inputs[:, 0] = start
        real = targets != PADDING
        losses = token_losses(inputs.to(device), targets.to(device)).view_as(targets).cpu().double()
        losses = losses.where(real, 0)
        by_position[:, :length] += torch.stack([losses.sum(0), real.sum(0)])
        for row, document in enumerate(group):
            text = decode(document.tokens[:-1][:length].tolist())
            sums = [losses[row].sum(), real[row].sum(), len(text.encode())]
            by_source[:, sources.index(document.source)] += torch.tensor(sums, dtype=torch.float64)

    by_source, by_position = (_over_ranks(sums, device) for sums in (by_source, by_position))
    return _figures(by_source.sum(1)) | {
        "by_source": {name: _figures(sums) for name, sums in zip(sources, by_source.T, strict=True)},
        "by_position": list(_spans(by_position)),
    }


def _batches(
    documents: Sequence["HeldOut"], max_length: int, batch_tokens: int
) -> Iterator[tuple[int, Sequence["HeldOut"]]]:
    """The longest documents first, so that shorter ones fill the spare rows of a length."""
    ordered = sorted(documents, key=lambda document: -len(document.tokens))
    done = 0
    while done < len(ordered):
        length = min(max_length, max(FIRST_SPAN, 1 << (len(ordered[done].tokens) - 1).bit_length()))
        rows = max(1, batch_tokens // length)
        yield length, ordered[done : done + rows]
        done += rows


def _over_ranks(sums: Tensor, device: torch.device) -> Tensor:
    if rank_and_count()[1] > 1:
        sums = sums.to(device)
        distributed.all_reduce(sums)
    return sums.cpu()


def _figures(sums: Tensor) -> dict[str, Any]:
    nats, tokens, size = sums.tolist()
    return {"loss": nats / tokens, "bits_per_byte": nats / math.log(2) / max(size, 1), "tokens": int(tokens)}


def _spans(by_position: Tensor) -> Iterator[dict[str, Any]]:
    """Positions 0 to 16, 16 to 32, 32 to 64 and so on, as far as any document reaches."""
    start, longest = 0, by_position.shape[1]
    while start < longest and by_position[1, start]:
        end = min(longest, max(FIRST_SPAN, 2 * start))
        nats, tokens = by_position[:, start:end].sum(1).tolist()
        yield {"start": start, "end": end, "loss": nats / tokens, "tokens": int(tokens)}
        start = end
