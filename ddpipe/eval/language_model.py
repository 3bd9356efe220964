"""What scoring needs of a model, whoever runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddpipe.model.transformer import Transformer

Ids = NDArray[np.integer[Any]]


@dataclass(frozen=True)
class LanguageModel:
    read: Callable[[Tensor, Tensor, Any], Tensor]
    """`read(tokens, at, cache)` gives the logits at the places where `at`, of the same shape, is true.
    The tokens follow those in the cache, if there is one, and are added to it."""
    new_cache: Callable[[Tensor, int], Any]
    """An empty cache, to read these tokens into first, and then at most so many more in each row."""
    select: Callable[[Any, Tensor], None]
    """Keep these rows of a cache, in this order. A row may be named twice."""
    encode: Callable[[list[str]], Sequence[Ids]]
    """Without markers. Text that spells one stays text."""
    decode: Callable[[list[int]], str]
    start: list[int]
    """What stood before a text in training. It may be nothing."""
    ends: list[int]
    """The tokens that end a text."""
    max_length: int
    device: torch.device
    tokenizer_id: str | None = None
    """The id of a ddpipe checkpoint's tokenizer."""
    network: Transformer | None = None
    """If it runs on our own transformer."""

    def prompt(self, context: Ids) -> Ids:
        """The context behind its start. A first token has to follow something: failing all else, an end."""
        start = self.start if self.start or len(context) else self.ends[:1]
        return np.concatenate([np.array(start, dtype=np.int32), context], dtype=np.int32, casting="unsafe")

    def shortened(self, prompt: Ids, excess: int) -> Ids:
        """Drop the oldest tokens, but neither the start nor the last one."""
        if excess <= 0:
            return prompt
        kept = len(self.start)
        return np.concatenate([prompt[:kept], prompt[max(kept, min(kept + excess, len(prompt) - 1)) :]])

    def encode_continuations(self, texts: list[str]) -> list[Ids]:
        """As in mid-text. Alone, some tokenizers would put a second space before each."""
        anchor, *joined = self.encode(["a", *(f"a{text}" for text in texts)])
        return [
            ids[len(anchor) :] if np.array_equal(ids[: len(anchor)], anchor) else self.encode([text])[0]
            for text, ids in zip(texts, joined, strict=True)
        ]

    def padded(self, rows: Sequence[Ids]) -> Tensor:
        """Padding on the right needs no mask, since no token attends to a later one."""
        table = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return torch.from_numpy(table).to(self.device)
