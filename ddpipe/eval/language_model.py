"""What evaluation needs of a model and its tokenizer, whether ddpipe or transformers runs it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddpipe.model.protocol import TrainableModel

Ids = NDArray[np.integer[Any]]


class Inference(NamedTuple):
    """The first fields of a `LanguageModel`, which do not depend on its tokenizer."""

    logits_at: Callable[[Tensor, Tensor, Any], Tensor]
    new_cache: Callable[[Tensor, int], Any]
    select: Callable[[Any, Tensor], None]
    switch: int | None = None


def without_cache(run: Callable[[Tensor, Tensor, None], Tensor]) -> Inference:
    """For a model that has no KV cache to offer: the earlier tokens are kept, and run again."""

    def logits_at(tokens: Tensor, at: Tensor, earlier: list[Tensor] | None) -> Tensor:
        if earlier is not None:
            earlier[:] = [tokens := torch.cat([*earlier, tokens], dim=1)]
            at = torch.nn.functional.pad(at, (tokens.shape[1] - at.shape[1], 0))
        return run(tokens, at, None)

    def select(earlier: list[Tensor], rows: Tensor) -> None:
        earlier[0] = earlier[0][rows]

    return Inference(logits_at, lambda first, room: [], select)


def refilling_at(switch: int | None, inner: Inference) -> Inference:
    """For LongRoPE. Once a sequence outgrows `switch`, its cached keys have the wrong frequencies, so it runs again."""
    if switch is None:
        return inner

    def new_cache(first: Tensor, room: int) -> dict[str, Any]:
        return {"inner": inner.new_cache(first, room), "tokens": first[:, :0], "most": first.size(1) + room}

    def logits_at(tokens: Tensor, at: Tensor, cache: dict[str, Any] | None) -> Tensor:
        if cache is None:
            return inner.logits_at(tokens, at, None)
        before, cache["tokens"] = cache["tokens"].size(1), torch.cat([cache["tokens"], tokens], 1)
        if 0 < before <= switch < cache["tokens"].size(1):
            tokens, at = cache["tokens"], torch.nn.functional.pad(at, (before, 0))
            cache["inner"] = inner.new_cache(tokens, cache["most"] - tokens.size(1))
        return inner.logits_at(tokens, at, cache["inner"])

    def select(cache: dict[str, Any], rows: Tensor) -> None:
        cache["tokens"] = cache["tokens"][rows]
        inner.select(cache["inner"], rows)

    return Inference(logits_at, new_cache, select, switch)


@dataclass(frozen=True)
class LanguageModel:
    logits_at: Callable[[Tensor, Tensor, Any], Tensor]
    """`logits_at(tokens, at, cache)` returns the logits at the positions where the mask `at` is true.
    If there is a KV cache, the tokens follow those in it, and are added to it."""
    new_cache: Callable[[Tensor, int], Any]
    """`new_cache(tokens, room)` makes an empty KV cache, for these tokens and then at most `room` more in each row."""
    select: Callable[[Any, Tensor], None]
    """Keeps these rows of a cache, in this order. A row may be named twice."""
    switch: int | None
    """With LongRoPE, the length beyond which a whole sequence gets other frequencies."""
    encode: Callable[[list[str]], Sequence[Ids]]
    """Adds no BOS or EOS. Text that spells a special token is encoded as ordinary text."""
    decode: Callable[[list[int]], str]
    bos_ids: list[int]
    """The tokens that preceded a text in training. There may be none."""
    ends: list[int]
    """The EOS tokens."""
    max_length: int
    device: torch.device
    tokenizer_id: str | None = None
    """The id of a ddpipe checkpoint's tokenizer."""
    network: TrainableModel | None = None
    """The model itself, if ddpipe runs it."""

    def prompt(self, context: Ids) -> Ids:
        """Prepends BOS. The first token must be predicted from something, so an empty prompt becomes EOS."""
        prefix = self.bos_ids if self.bos_ids or len(context) else self.ends[:1]
        return np.concatenate([np.array(prefix, dtype=np.int32), context], dtype=np.int32, casting="unsafe")

    def shortened(self, prompt: Ids, excess: int) -> Ids:
        """Drops the `excess` oldest tokens, but keeps BOS and the last token."""
        if excess <= 0:
            return prompt
        kept = len(self.bos_ids)
        return np.concatenate([prompt[:kept], prompt[max(kept, min(kept + excess, len(prompt) - 1)) :]])

    def encode_continuations(self, texts: list[str]) -> list[Ids]:
        """Encodes texts as if they followed other text. On its own, some tokenizers would add a space before each."""
        found: dict[str, Ids] = {}
        for before in ("a", "\n"):  # a text may merge with the letter, and then seldom with the line end
            left = [text for text in texts if text not in found]
            anchor, *joined = self.encode([before, *(before + text for text in left)])
            pairs = zip(left, joined, strict=True)
            found |= {text: ids[len(anchor) :] for text, ids in pairs if np.array_equal(ids[: len(anchor)], anchor)}
        return [found[text] if text in found else self.encode([text])[0] for text in texts]

    def padded(self, rows: Sequence[Ids]) -> Tensor:
        """Padding on the right needs no mask, since no token attends to a later one."""
        table = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return torch.from_numpy(table).to(self.device)
