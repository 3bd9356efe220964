"""Loss on a run's held-out documents, by source and by position, for any model.

Each document is scored alone, from its start, so that the figures of all layouts are comparable. Of a conversation,
only the assistant's turns are scored.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ddpipe.data.shard import turns_of
from ddpipe.eval.language_model import LanguageModel
from ddpipe.eval.scoring import finite
from ddpipe.eval.texts import Texts
from ddpipe.layout.holdout import HeldOut
from ddpipe.model.loss import PADDING
from ddpipe.ranks import context_parallel
from ddpipe.ranks.launch import ranks_per_row
from ddpipe.ranks.world import ALONE, ProcessGroup, World
from ddpipe.store.arrow import Array

FIRST_SPAN = 16
SHORT = 512
"""`short_loss` covers this many tokens at the start of each document."""
GROUPS = 32
"""Documents are dealt into this many groups, whose sums give the error of a difference between two models."""


def score_texts(texts: Texts, score: Callable[[list[HeldOut]], dict[str, Any] | None]) -> dict[str, Any] | None:
    held_out, sets = map(score, texts)
    return (held_out or {}) | {"validation": sets["by_source"]} if sets else held_out


@torch.no_grad()
def score_held_out(
    token_losses: Callable[[Tensor, Tensor, ProcessGroup], Tensor],
    documents: Sequence[HeldOut],
    *,
    bos_id: int,
    decode: Callable[[list[int]], str],
    max_length: int,
    batch_tokens: int,
    device: torch.device,
    world: World = ALONE,
    cp_size_at: Callable[[int], int] = lambda length: 1,
    switch: int | None = None,
) -> dict[str, Any] | None:
    """Scores the first `max_length` tokens of each document. Returns None if there is no document.

    `token_losses(inputs, targets, group)` returns the loss at each position of two [rows, length] tensors. The
    `cp_size_at(length)` ranks of a context-parallel group pass it the same rows. All ranks call it equally often, as
    FSDP requires, and all get the result. A rank's part of a batch has at most `batch_tokens` tokens, or one row.

    With LongRoPE, a row of more than `switch` tokens gets other frequencies from its first token on. So short
    documents are batched apart from long ones, and a long one's start is scored again alone, as a short text.
    """
    if not (documents := with_targets(documents, max_length)):
        return None
    max_length = min(max_length, _row_length(max(len(document.tokens) for document in documents)))
    sources = sorted({document.source for document in documents})
    # Rows: nats, tokens and bytes, and the first two again for short context and for the EOS token.
    by_source = torch.zeros(7, len(sources), GROUPS, dtype=torch.float64)
    groups = {id(document): number % GROUPS for number, document in enumerate(documents)}
    by_position = torch.zeros(2, max_length, dtype=torch.float64)

    def rows_at(length: int) -> int:
        return world.size // cp_size_at(length) * max(1, batch_tokens * cp_size_at(length) // length)

    def is_long(length: int) -> bool:
        return switch is not None and length > switch

    def batches(long: bool) -> Iterator[tuple[int, Sequence[HeldOut]]]:
        return in_batches([one for one in documents if is_long(len(one.tokens)) == long], max_length, rows_at)

    for length, batch in itertools.chain(batches(long=True), batches(long=False)):
        scores_start_alone = is_long(length) and not is_long(SHORT)  # the same on all ranks
        group = world.process_group(cp_size_at(length))
        assigned = batch[world.rank // group.size :: world.size // group.size]
        longest = max((len(document.tokens) for document in assigned), default=1)
        length = min(length, -(-longest // group.size) * group.size)
        inputs, targets = padded_rows(assigned, max(1, len(assigned)), length, bos_id)
        real = targets != PADDING
        inputs, targets = inputs.to(device), targets.to(device)
        short_losses = losses = token_losses(inputs, targets, group).cpu().double().where(real, 0)
        if scores_start_alone:
            start = slice(-(-SHORT // group.size) * group.size)
            short_losses = token_losses(inputs[:, start].contiguous(), targets[:, start].contiguous(), group)
            short_losses = short_losses.cpu().double().where(real[:, start], 0)
        if group.rank:
            continue
        by_position[:, :length] += torch.stack([losses.sum(0), real.sum(0)])
        for row, document in enumerate(assigned):
            text, ends = _text_and_ends(document, length)
            sums = [
                losses[row].sum(),
                real[row].sum(),
                len(decode(text.tolist()).encode()),
                short_losses[row, :SHORT].sum(),
                real[row, :SHORT].sum(),
                losses[row, ends].sum(),
                real[row, ends].sum(),
            ]
            by_source[:, sources.index(document.source), groups[id(document)]] += torch.tensor(
                sums, dtype=torch.float64
            )

    by_source, by_position = (torch.stack(world.all_gather(sums)).sum(0) for sums in (by_source, by_position))
    return _figures(by_source.sum(1)) | {
        "by_source": {name: _figures(sums) for name, sums in zip(sources, by_source.unbind(1), strict=True)},
        "by_position": list(_spans(by_position)),
    }


def with_targets(documents: Sequence[HeldOut], length: int) -> list[HeldOut]:
    """Leaves out the conversations whose first `length` tokens are all prompt."""
    return [document for document in documents if document.loss_mask is None or document.loss_mask[:length].any()]


def _text_and_ends(document: HeldOut, length: int) -> tuple[Array, list[int]]:
    """The scored tokens that are text, and the columns that predict the others: EOS, or each turn's stop token."""
    is_chat = document.loss_mask is not None
    is_text = np.ones(len(document.tokens), bool) if document.loss_mask is None else document.loss_mask.copy()
    is_text[ends := turns_of(is_text)[1::2] - 1] = False
    return document.tokens[:length][is_text[:length]], (ends[ends < length] - is_chat).tolist()


def mask_conversation(inputs: Array, targets: Array, loss_mask: Array, from_start: bool = True) -> None:
    """Changes a span's inputs and targets in place. A conversation gets no BOS beyond its template's, so `from_start`
    its inputs are its own tokens, and the last of them predicts nothing."""
    if from_start:
        inputs[:], targets[:] = targets, np.roll(targets, -1)
        loss_mask = np.append(loss_mask[1:], False)
    targets[~loss_mask] = PADDING


def padded_rows(documents: Sequence[HeldOut], rows: int, length: int, bos_id: int) -> tuple[Tensor, Tensor]:
    """Inputs and targets, with a document's first tokens in each row."""
    targets = torch.full((rows, length), PADDING)
    for row, document in enumerate(documents):
        targets[row, : len(document.tokens)] = torch.tensor(document.tokens[:length].astype("int64"))
    inputs = targets.clamp(min=0).roll(1, dims=1)
    inputs[:, 0] = bos_id
    for row, (_, tokens, loss_mask) in enumerate(documents):
        if loss_mask is not None:
            mask_conversation(
                inputs[row, : len(tokens)].numpy(), targets[row, : len(tokens)].numpy(), loss_mask[:length]
            )
    return inputs, targets


def in_batches(
    documents: Sequence[HeldOut], max_length: int, rows_at: Callable[[int], int]
) -> Iterator[tuple[int, Sequence[HeldOut]]]:
    """Yields each batch's length and documents. The longest come first, so that shorter ones fill the spare rows."""
    ordered = sorted(documents, key=lambda document: -len(document.tokens))
    done = 0
    while done < len(ordered):
        length = min(max_length, _row_length(len(ordered[done].tokens)))
        rows = rows_at(length)
        yield length, ordered[done : done + rows]
        done += rows


def _row_length(tokens: int) -> int:
    return max(FIRST_SPAN, 1 << (tokens - 1).bit_length())


def _figures(sums: Tensor) -> dict[str, Any]:
    nats, tokens, size, short_nats, short_tokens, eos_nats, endings = sums.sum(1).tolist()
    return {
        "loss": nats / tokens,
        "bits_per_byte": nats / math.log(2) / max(size, 1),
        "tokens": int(tokens),
        **({"short_loss": short_nats / short_tokens} if short_tokens else {}),
        "eos_loss": eos_nats / endings if endings else None,
        "groups": [[round(value, 4) for value in group] for group in sums[[0, 1, 3, 4]].T.tolist() if group[1]],
    }


def _spans(by_position: Tensor) -> Iterator[dict[str, Any]]:
    """Positions 0 to 16, 16 to 32, 32 to 64 and so on, where any document has targets."""
    start, longest = 0, by_position.shape[1]
    while start < longest:
        end = min(longest, max(FIRST_SPAN, 2 * start))
        nats, tokens = by_position[:, start:end].sum(1).tolist()
        if tokens:
            yield {"start": start, "end": end, "loss": nats / tokens, "tokens": int(tokens)}
        start = end


CHUNK = 2048
"""All of a batch's logits are needed, so a batch has this few tokens, and a longer document is run in chunks."""


def held_out_loss(
    model: LanguageModel, documents: list[HeldOut], world: World = ALONE, max_local_length: int = CHUNK
) -> dict[str, Any] | None:
    """On the built-in transformer, rows of more than `max_local_length` tokens use context parallelism."""

    def token_losses(inputs: Tensor, targets: Tensor, group: ProcessGroup) -> Tensor:
        if not model.network:
            return _through_cache(model, inputs, targets)
        return finite(context_parallel.token_losses(model.network, inputs, targets, group))

    return score_held_out(
        token_losses,
        documents,
        bos_id=(model.bos_ids or model.ends)[0],
        decode=model.decode,
        max_length=model.max_length,
        batch_tokens=CHUNK,
        device=model.device,
        world=world,
        cp_size_at=lambda length: ranks_per_row(length, max_local_length, world.size) if model.network else 1,
        switch=model.switch,
    )


def _through_cache(model: LanguageModel, inputs: Tensor, targets: Tensor) -> Tensor:
    losses = torch.zeros(inputs.shape, device=model.device)
    length = int((targets != PADDING).nonzero()[:, 1].max()) + 1 if (targets != PADDING).any() else 0
    cache = model.new_cache(inputs[:, :CHUNK], length - CHUNK) if length > CHUNK else None
    for start in range(0, length, CHUNK):
        chunk = slice(start, min(length, start + CHUNK))
        at = targets[:, chunk] != PADDING
        logits = model.logits_at(inputs[:, chunk], at, cache)
        if at.any():  # a chunk may be all prompt
            losses[:, chunk][at] = cross_entropy(finite(logits), targets[:, chunk][at], reduction="none")
    return losses
