"""Generation with a KV cache: greedy decoding for tasks with a free-form answer, and sampling."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ddpipe.eval.examples import Example, holds_answer
from ddpipe.eval.language_model import Ids, LanguageModel
from ddpipe.eval.scoring import Size, batches, finite

NEW_TOKENS = 100
SPREAD = 32


def answer(
    model: LanguageModel, examples: Sequence[Example], batch_tokens: int
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each example's index and result, in no particular order."""
    new_tokens = min(NEW_TOKENS, model.max_length // 2)
    whole = [model.prompt(ids) for ids in model.encode([example.candidates[0][0] for example in examples])]
    prompts = [model.shortened(prompt, len(prompt) + new_tokens - 1 - model.max_length) for prompt in whole]
    sizes = [Size(len(prompt), 1, len(prompt) + new_tokens) for prompt in prompts]
    for batch in batches(sizes, batch_tokens, SPREAD):
        lines = first_lines(model, [prompts[index] for index in batch], new_tokens)
        for index, line in zip(batch, lines, strict=True):
            answers = list(examples[index].answers)
            result = {"correct": holds_answer(line, answers), "output": line, "answers": answers}
            yield index, result | {"truncated": len(prompts[index]) < len(whole[index])}


@torch.no_grad()
def first_lines(model: LanguageModel, prompts: Sequence[Ids], new_tokens: int) -> list[str]:
    """Decodes greedily after each prompt, and returns the first line that is not empty.

    All rows stay at one position, so there is no padding and no mask: while the shortest prompt is
    already being continued, longer ones are still fed their own tokens. A finished row leaves the batch.
    """
    position = min(map(len, prompts))
    tokens = model.padded([prompt[:position] for prompt in prompts])
    cache = model.new_cache(tokens, max(map(len, prompts)) - position + new_tokens - 1)
    written: list[list[int]] = [[] for _ in prompts]
    active = list(range(len(prompts)))
    while True:
        at = torch.zeros_like(tokens, dtype=torch.bool)
        at[:, -1] = True
        likeliest = finite(model.logits_at(tokens, at, cache)).argmax(-1).tolist()
        following = {}
        for row, (index, token) in enumerate(zip(active, likeliest, strict=True)):
            if position < len(prompts[index]):
                following[row] = int(prompts[index][position])
            elif token not in model.ends:
                written[index].append(token)
                if len(written[index]) < new_tokens and "\n" not in model.decode(written[index]).lstrip():
                    following[row] = token
        if not following:
            return [model.decode(ids).lstrip().split("\n")[0].rstrip() for ids in written]
        if len(following) < len(active):
            model.select(cache, torch.tensor(list(following), device=model.device))
            active = [active[row] for row in following]
        tokens = torch.tensor(list(following.values()), device=model.device)[:, None]
        position += 1


@torch.no_grad()
def continuation(model: LanguageModel, context: Ids, temperature: float, seed: int) -> Iterator[int]:
    """Samples tokens endlessly. When the model's context is full, its earlier half is dropped."""
    ids, generator = model.prompt(context), torch.Generator().manual_seed(seed)
    window = model.shortened(ids, len(ids) - model.max_length)
    while True:
        tokens, room = model.padded([window]), min(model.max_length - len(window), 1024)
        cache = model.new_cache(tokens, room)
        for _ in range(room + 1):
            at = torch.zeros_like(tokens, dtype=torch.bool)
            at[:, -1] = True
            logits = finite(model.logits_at(tokens, at, cache))[0].double().cpu()
            weights = ((logits - logits.max()) / temperature).softmax(0) if temperature else None
            token = int(logits.argmax() if weights is None else torch.multinomial(weights, 1, generator=generator))
            yield token
            window, tokens = np.append(window, token), torch.tensor([[token]], device=model.device)
        if len(window) > model.max_length:
            window = model.shortened(window, len(window) - max(1, model.max_length // 2))


def whole_characters(model: LanguageModel, ids: Ids) -> Ids:
    """Drops the last tokens if they hold only a part of a character, which has at most four bytes."""
    shorter = (ids[: max(0, len(ids) - dropped)] for dropped in range(4))
    return next((start for start in shorter if not model.decode(start.tolist()).endswith("\ufffd")), ids)


def decode_until_eos(model: LanguageModel, context: Ids, tokens: Iterable[int]) -> str:
    """Decodes the tokens up to EOS, together with their context, since some tokenizers drop a leading space."""
    before, written = context.tolist()[-8:], list(itertools.takewhile(lambda token: token not in model.ends, tokens))
    lead, whole = model.decode(before), model.decode(before + written)
    return whole[len(lead) :] if whole.startswith(lead) else model.decode(written)
