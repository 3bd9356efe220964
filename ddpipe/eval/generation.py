"""Greedy generation with a KV cache, for the tasks whose answer the model writes."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ddpipe.eval.examples import Example, holds_answer
from ddpipe.eval.language_model import Ids, LanguageModel
from ddpipe.eval.scoring import Size, batches, finite

NEW_TOKENS = 100
SPREAD = 32


def answer(
    model: LanguageModel, examples: Sequence[Example], batch_tokens: int
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each example's index and result, in no particular order."""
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
    """The first line that is not empty of what the model writes after each prompt.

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
        likeliest = finite(model.read(tokens, at, cache)).argmax(-1).tolist()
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
