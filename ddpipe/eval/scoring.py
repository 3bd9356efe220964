"""The three scoring rules, which all come from the loss of a continuation after a context.

Prompts of similar length share a batch. The prefix that an example's candidates have in common, such as its shots or a
long text, is run once. The KV cache is then copied for each candidate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from ddpipe.errors import UserError
from ddpipe.eval.examples import Example
from ddpipe.eval.language_model import Ids, LanguageModel


class Size(NamedTuple):
    shared: int
    """The length of the prefix that is run once, into the KV cache, before anything is scored or generated."""
    rows: int
    length: int


def batches(sizes: Sequence[Size], tokens: int, spread: int) -> Iterator[list[int]]:
    """Yields the indexes of the items in each batch, the longest first, so that a lack of memory shows at once.

    A batch holds at most `tokens`, padding included, unless it is a single item. Its cache is filled
    only as far as its shortest item allows, so their shared parts differ by at most `spread`.
    """
    batch: list[int] = []
    rows = length = 0
    for index in sorted(range(len(sizes)), key=lambda index: (-sizes[index].shared, -sizes[index].length)):
        size = sizes[index]
        rows, length = rows + size.rows, max(length, size.length)
        if batch and (rows * length > tokens or sizes[batch[0]].shared - size.shared > spread):
            yield batch
            batch, rows, length = [], size.rows, size.length
        batch.append(index)
    if batch:
        yield batch


SPREAD = 16


@dataclass(frozen=True)
class Encoded:
    pairs: list[tuple[Ids, Ids]]
    """Each candidate's prompt and continuation. They fit the model's context."""
    gold: int
    truncated: bool

    @property
    def size(self) -> Size:
        length = max(len(prompt) + len(continuation) - 1 for prompt, continuation in self.pairs)
        if len(self.pairs) == 1:
            return Size(0, 1, length)
        # A prompt's last token is run with the continuation, whose first token it predicts.
        shared = min(len(prompt) for prompt, _ in self.pairs) - 1
        starts = np.stack([prompt[:shared] for prompt, _ in self.pairs])
        differing = np.flatnonzero((starts != starts[0]).any(axis=0))
        return Size(int(differing[0]) if len(differing) else shared, len(self.pairs), length)


def encode(model: LanguageModel, examples: Sequence[Example]) -> list[Encoded]:
    contexts = list({context: None for example in examples for context, _ in example.candidates})
    endings = list({ending: None for example in examples for _, ending in example.candidates})
    prompts = dict(zip(contexts, map(model.prompt, model.encode(contexts)), strict=True))
    continuations = dict(zip(endings, model.encode_continuations(endings), strict=True))
    if lost := [text for text, ids in continuations.items() if not len(ids)]:
        raise UserError(f"the model's tokenizer gives no token for the continuation {lost[0]!r:.80}")
    return [
        fitted(model, [(prompts[text], continuations[end]) for text, end in example.candidates], example.gold)
        for example in examples
    ]


def fitted(model: LanguageModel, pairs: list[tuple[Ids, Ids]], gold: int = 0) -> Encoded:
    """Truncates to the model's context. All candidates lose the same tokens, so that none is judged on more context."""
    excess = max(len(prompt) + len(continuation) - 1 for prompt, continuation in pairs) - model.max_length
    pairs = [(model.shortened(prompt, excess), continuation) for prompt, continuation in pairs]
    pairs = [(prompt, continuation[: model.max_length + 1 - len(prompt)]) for prompt, continuation in pairs]
    return Encoded(pairs, gold, excess > 0)


def score(model: LanguageModel, examples: Sequence[Encoded], batch_tokens: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each example's index and result, in no particular order."""
    sizes = [example.size for example in examples]
    for batch in batches(sizes, batch_tokens, SPREAD):
        shared = min(sizes[index].shared for index in batch)
        scores = iter(_score_batch(model, [examples[index] for index in batch], shared))
        for index in batch:
            example = examples[index]
            losses, greedy = zip(*(next(scores) for _ in example.pairs), strict=True)
            if len(losses) == 1:
                result = {"correct": greedy[0], "loss": losses[0]}
            else:
                chosen = losses.index(min(losses))
                result = {"correct": chosen == example.gold, "chosen": chosen, "gold": example.gold}
                result["losses"] = list(losses)
            yield index, result | {"truncated": example.truncated}


@torch.no_grad()
def _score_batch(model: LanguageModel, examples: list[Encoded], shared: int) -> list[tuple[float, bool]]:
    """For each candidate, its mean token loss, and whether each of its tokens is the likeliest."""
    pairs = [pair for example in examples for pair in example.pairs]
    tokens = model.padded([np.concatenate(pair)[shared:] for pair in pairs])
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    cache = None
    if shared:
        starts = model.padded([example.pairs[0][0][:shared] for example in examples])
        cache = model.new_cache(starts, inputs.shape[1])
        model.logits_at(starts, torch.zeros_like(starts, dtype=torch.bool), cache)
        rows = [row for row, example in enumerate(examples) for _ in example.pairs]
        model.select(cache, torch.tensor(rows, device=model.device))

    at = torch.zeros(inputs.shape, dtype=torch.bool)
    for row, (prompt, continuation) in enumerate(pairs):
        at[row, len(prompt) - 1 - shared :][: len(continuation)] = True
    at = at.to(model.device)
    logits, targets = finite(model.logits_at(inputs, at, cache)), targets[at]
    counts = [len(continuation) for _, continuation in pairs]
    losses = cross_entropy(logits, targets, reduction="none").cpu().split(counts)
    likeliest = (logits.argmax(-1) == targets).cpu().split(counts)
    return [(loss.mean().item(), bool(hits.all())) for loss, hits in zip(losses, likeliest, strict=True)]


def finite(logits: torch.Tensor) -> torch.Tensor:
    """Refuses logits that are not finite. A broken model would otherwise always pick the first option, at chance."""
    if not logits.amax().isfinite():
        raise UserError("the model's logits are not finite; check its weights, or try --dtype float32")
    return logits.float()
