"""Wraps any causal model of transformers as a `LanguageModel`. No remote code is run."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.eval.language_model import Ids, Inference, LanguageModel, refilling_at, without_cache
from ddpipe.model.attention import without_cudnn
from ddpipe.model.context_length import switch_length
from ddpipe.model.transformers_lm.config import LENGTH_KEYS, UNSTATED_LENGTH
from ddpipe.model.transformers_lm.network import explained, load_pretrained, located


def load_transformers_model(
    name: str, device: torch.device, dtype: torch.dtype, bos: str | None = None
) -> LanguageModel:
    """`bos` is a BOS token that the model declares, which transformers may not add by itself."""
    with explained(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(**located(name))
    network = load_pretrained(name, dtype)
    loaded = language_model(network.to(device).eval(), tokenizer, name)
    return replace(loaded, bos_ids=[tokenizer.convert_tokens_to_ids(bos)]) if bos else loaded


def language_model(network: Any, tokenizer: Any, name: str) -> LanguageModel:
    def encode(texts: list[str]) -> list[Ids]:
        encoded = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return [np.array(ids, dtype=np.int32) for ids in encoded["input_ids"]]

    if not len(encode(["a"])[0]):
        raise UserError(f"{name} has no tokenizer; put its tokenizer.json beside the weights")
    with_special_tokens = tokenizer("a")["input_ids"]
    config = network.config.get_text_config()
    stated = getattr(network.generation_config, "eos_token_id", None)
    ends = [tokenizer.eos_token_id, *(stated if isinstance(stated, list) else [stated])]
    return LanguageModel(
        *inference(network, name),
        encode=encode,
        decode=lambda ids: str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)),
        bos_ids=with_special_tokens[: with_special_tokens.index(encode(["a"])[0][0])],
        ends=[end for end in ends if end is not None],
        max_length=next(filter(None, (getattr(config, key, None) for key in LENGTH_KEYS)), UNSTATED_LENGTH),
        device=network.device,
    )


def inference(network: Any, name: str) -> Inference:
    if not (keyword := _cache_keyword(network, name)):
        return without_cache(lambda tokens, at, _: _logits_at(network, tokens, at, use_cache=False)[0])

    def logits_at(tokens: Tensor, at: Tensor, past: dict[str, Any] | None) -> Tensor:
        logits, output = _logits_at(network, tokens, at, use_cache=past is not None, **past or {})
        if past is not None:
            past[keyword] = output[keyword]
        return logits

    cached = Inference(logits_at, lambda first, room: {}, lambda past, rows: past[keyword].reorder_cache(rows))
    return refilling_at(switch_length(getattr(network.config.get_text_config(), "rope_parameters", None)), cached)


@torch.no_grad()
def _cache_keyword(network: Any, name: str) -> str | None:
    """The name of the model's cache argument, if the cache holds only keys and values. Recurrent states are not used,
    since many such models can append to them only one token at a time."""
    output = network(torch.tensor([[1, 2], [1, 3]], device=network.device), use_cache=True)
    first, second = output.logits[:, 0].float()
    if not torch.allclose(first, second, rtol=0.02, atol=0.02):
        raise UserError(f"{name} looks at later tokens, so it is not a causal language model")
    parameters = inspect.signature(network.forward).parameters
    keyword = "cache" if "cache" in parameters else "past_key_values"
    kinds = {type(layer).__name__ for layer in getattr(output.get(keyword), "layers", [None])}
    return keyword if kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"} else None


def _logits_at(network: Any, tokens: Tensor, at: Tensor, **options: Any) -> tuple[Tensor, Any]:
    """Runs the output head only at the positions in `at`. The model's own processing of its logits still applies."""
    narrowed = []

    def narrow(head: Any, inputs: tuple[Tensor]) -> Tensor:
        narrowed.append(True)
        return inputs[0][at][None]

    head = network.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(narrow), without_cudnn():
        output = network(tokens, **options)
    return output.logits[0] if narrowed else output.logits[at], output
