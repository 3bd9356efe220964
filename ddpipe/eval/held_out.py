"""Loss on a run's held-out documents, by source and by position, for any model.

Each document is scored alone, from its start, so that the figures of all layouts compare.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ddpipe.eval.language_model import LanguageModel
from ddpipe.eval.scoring import finite
from ddpipe.eval.texts import Texts
from ddpipe.layout.holdout import HeldOut
from ddpipe.model.loss import PADDING
from ddpipe.ranks.launch import ranks_per_row
from ddpipe.ranks.rows import token_losses as shared_losses
from ddpipe.ranks.world import ALONE, Team, World

FIRST_SPAN = 16
SHORT = 512
"""`short_loss` is on each document's first so many tokens."""


def score_texts(texts: Texts, score: Callable[[list[HeldOut]], dict[str, Any] | None]) -> dict[str, Any] | None:
    held_out, sets = map(score, texts)
    return (held_out or {}) | {"validation": sets["by_source"]} if sets else held_out


@torch.no_grad()
def score_held_out(
    token_losses: Callable[[Tensor, Tensor, Team], Tensor],
    documents: Sequence[HeldOut],
    *,
    start: int,
    decode: Callable[[list[int]], str],
    max_length: int,
    batch_tokens: int,
    device: torch.device,
    world: World = ALONE,
    ranks_at: Callable[[int], int] = lambda length: 1,
) -> dict[str, Any] | None:
    """Score the first `max_length` tokens of each document. None if there is no document.

    `token_losses(inputs, targets, team)` gives the loss at each place of two [rows, length] tensors, which all
    `ranks_at(length)` ranks of the team have. All ranks call it equally often, as a sharded model needs, and all get
    the result. A rank's part of a batch has at most the tokens of a micro-batch, or of one row.
    """
    if not documents:
        return None
    sources = sorted({document.source for document in documents})
    # Rows: nats, tokens and bytes, and the first two again for short context.
    by_source = torch.zeros(5, len(sources), dtype=torch.float64)
    by_position = torch.zeros(2, max_length, dtype=torch.float64)

    def rows_at(length: int) -> int:
        return world.size // ranks_at(length) * max(1, batch_tokens * ranks_at(length) // length)

    for length, batch in in_batches(documents, max_length, rows_at):
        team = world.team(ranks_at(length))
        group = batch[world.rank // team.size :: world.size // team.size]
        longest = max((len(document.tokens) for document in group), default=1)
        length = min(length, -(-longest // team.size) * team.size)
        inputs, targets = padded_rows(group, max(1, len(group)), length, start)
        real = targets != PADDING
        losses = token_losses(inputs.to(device), targets.to(device), team).cpu().double().where(real, 0)
        if team.rank:
            continue
        by_position[:, :length] += torch.stack([losses.sum(0), real.sum(0)])
        for row, document in enumerate(group):
            text = decode(document.tokens[:-1][:length].tolist())
            sums = [
                losses[row].sum(),
                real[row].sum(),
                len(text.encode()),
                losses[row, :SHORT].sum(),
                real[row, :SHORT].sum(),
            ]
            by_source[:, sources.index(document.source)] += torch.tensor(sums, dtype=torch.float64)

    by_source, by_position = (torch.stack(world.gather(sums)).sum(0) for sums in (by_source, by_position))
    return _figures(by_source.sum(1)) | {
        "by_source": {name: _figures(sums) for name, sums in zip(sources, by_source.T, strict=True)},
        "by_position": list(_spans(by_position)),
    }


def padded_rows(documents: Sequence[HeldOut], rows: int, length: int, start: int) -> tuple[Tensor, Tensor]:
    """Inputs and targets, with a document's first tokens in each row."""
    targets = torch.full((rows, length), PADDING)
    for row, document in enumerate(documents):
        targets[row, : len(document.tokens)] = torch.tensor(document.tokens[:length].astype("int64"))
    inputs = targets.clamp(min=0).roll(1, dims=1)
    inputs[:, 0] = start
    return inputs, targets


def in_batches(
    documents: Sequence[HeldOut], max_length: int, rows_at: Callable[[int], int]
) -> Iterator[tuple[int, Sequence[HeldOut]]]:
    """The longest documents first, so that shorter ones fill the spare rows of a length."""
    ordered = sorted(documents, key=lambda document: -len(document.tokens))
    done = 0
    while done < len(ordered):
        length = min(max_length, max(FIRST_SPAN, 1 << (len(ordered[done].tokens) - 1).bit_length()))
        rows = rows_at(length)
        yield length, ordered[done : done + rows]
        done += rows


def _figures(sums: Tensor) -> dict[str, Any]:
    nats, tokens, size, short_nats, short_tokens = sums.tolist()
    return {
        "loss": nats / tokens,
        "bits_per_byte": nats / math.log(2) / max(size, 1),
        "tokens": int(tokens),
        "short_loss": short_nats / short_tokens,
    }


def _spans(by_position: Tensor) -> Iterator[dict[str, Any]]:
    """Positions 0 to 16, 16 to 32, 32 to 64 and so on, as far as any document reaches."""
    start, longest = 0, by_position.shape[1]
    while start < longest and by_position[1, start]:
        end = min(longest, max(FIRST_SPAN, 2 * start))
        nats, tokens = by_position[:, start:end].sum(1).tolist()
        yield {"start": start, "end": end, "loss": nats / tokens, "tokens": int(tokens)}
        start = end


# A batch's logits are all needed, so it is kept small, and a long document is read in pieces.
PIECE = 2048


def held_out_loss(
    model: LanguageModel, documents: list[HeldOut], world: World = ALONE, piece: int = PIECE
) -> dict[str, Any] | None:
    """On our own transformer, ranks share a row of more than `piece` tokens."""

    def token_losses(inputs: Tensor, targets: Tensor, team: Team) -> Tensor:
        if not model.network:
            return _through_cache(model, inputs, targets)
        return finite(shared_losses(model.network, inputs, targets, team))

    return score_held_out(
        token_losses,
        documents,
        start=(model.start or model.ends)[0],
        decode=model.decode,
        max_length=model.max_length,
        batch_tokens=PIECE,
        device=model.device,
        world=world,
        ranks_at=lambda length: ranks_per_row(length, piece, world.size) if model.network else 1,
    )


def _through_cache(model: LanguageModel, inputs: Tensor, targets: Tensor) -> Tensor:
    losses = torch.zeros(inputs.shape, device=model.device)
    length = int((targets != PADDING).sum(1).max())
    cache = model.new_cache(inputs[:, :PIECE], length - PIECE) if length > PIECE else None
    for start in range(0, length, PIECE):
        piece = slice(start, min(length, start + PIECE))
        at = targets[:, piece] != PADDING
        logits = finite(model.read(inputs[:, piece], at, cache))
        losses[:, piece][at] = cross_entropy(logits, targets[:, piece][at], reduction="none")
    return losses
