"""Loads a model to evaluate or to sample from: a ddpipe checkpoint or a Hugging Face model."""

import itertools
import logging
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpipe.data.special_tokens import with_added_tokens
from ddpipe.data.tokenizer import Tokenizer, declared_special_tokens, find_tokenizer, tokenizer_files
from ddpipe.errors import UserError
from ddpipe.eval.generation import continuation, decode_until_eos
from ddpipe.eval.language_model import Inference, LanguageModel, refilling_at, without_cache
from ddpipe.eval.precision import load_in_best_dtype
from ddpipe.model import hub
from ddpipe.model.attention import KVCache
from ddpipe.model.config import ModelConfig
from ddpipe.model.context_length import switch_length
from ddpipe.model.protocol import TrainableModel
from ddpipe.model.transformer import Transformer
from ddpipe.model.transformers_lm.config import need_transformers
from ddpipe.ranks.device import local_device
from ddpipe.ranks.world import World
from ddpipe.recipe.data import Data
from ddpipe.recipe.training import ModelSettings
from ddpipe.runs.manifest import is_checkpoint, read_manifest
from ddpipe.runs.models import with_positions
from ddpipe.runs.weights import stream_weights, tokenizer_file

log = logging.getLogger(__name__)


def load(
    name: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    rope_base: float | None = None,
    rope_scaling: dict[str, Any] | None = None,
    length: int | None = None,
) -> LanguageModel:
    """A Hugging Face model runs on transformers. Without that, or with new RoPE settings, it is built as for
    training. `length` is the longest row that it will get."""
    new_rope = bool(rope_base) or rope_scaling is not None

    def built(config: ModelConfig, *tokens: Any) -> LanguageModel:
        scaling = None if rope_scaling == (config.rope_scaling or {}) else rope_scaling  # its own may be of any kind
        changed = with_positions(config, ModelSettings(rope_base=rope_base, rope_scaling=scaling), length or 1)
        changed = changed.model_copy(update={"max_length": config.max_length})
        # Each weight goes to the device as it is read, so that no rank's host memory holds them all.
        weights = {part: weight.to(device, dtype) for part, weight in stream_weights(name)}
        if config.transformers:
            from ddpipe.eval.transformers_model import inference
            from ddpipe.model.transformers_lm.network import stock_model

            stock = stock_model(changed, weights, dtype).to(device)
            return _with_tokenizer(inference(stock, name), config, device, *tokens)
        with torch.device("meta"):
            ours = Transformer(changed)
        ours.load_state_dict(weights, assign=True)
        return language_model(ours.to(device, dtype).eval(), config, *tokens)

    if is_checkpoint(name):
        manifest = read_manifest(Path(name))
        config, spec = manifest.config, manifest.tokenizer
        if config.transformers:
            need_transformers(name)
        # A continued model is prompted like its base model, so that their scores are comparable.
        bos_ids = [] if config.pretrained and spec.bos is None else [spec.start]
        tokenizer = Tokenizer(tokenizer_file(Path(name)), {spec.start, spec.eos})
        return replace(built(config, tokenizer, bos_ids, [spec.eos]), tokenizer_id=spec.id)
    settings = hub.read_json(hub.need_file(name, "config.json"))
    declared = declared_special_tokens(hub.read_json(hub.find_file(name, "tokenizer_config.json")))
    if find_spec("transformers") or hub.hub_config(name).transformers:
        need_transformers(name)
    if find_spec("transformers") and not new_rope:
        from ddpipe.eval.transformers_model import load_transformers_model

        return _ending_as_in_training(load_transformers_model(name, device, dtype, declared["bos"]), name)
    hub.need_file(name, "tokenizer.json")
    config, files = hub.hub_config(name), tokenizer_files(name)
    tokenizer = Tokenizer(with_added_tokens(files.json, files.settings, declared.values()))
    eos, bos = (tokenizer.id_of(token) if isinstance(token, str) else None for token in declared.values())
    stated = settings.get("eos_token_id", 2)  # Llama's default
    eos_ids = [token for token in (eos, *(stated if isinstance(stated, list) else [stated])) if token is not None]
    bos_ids = tokenizer.prefix if bos is None else [bos]
    return _ending_as_in_training(built(config, tokenizer, bos_ids, eos_ids), name)


def _ending_as_in_training(model: LanguageModel, name: str) -> LanguageModel:
    """Documents end in the first of `ends`, which must not be an instruct model's chat stop token."""
    try:
        spec, _ = find_tokenizer(Data.model_construct(tokenizer=name, sources=[]))
    except UserError:  # it has no tokenizer.json, or only its config.json names an EOS
        return model
    return replace(model, ends=list(dict.fromkeys([spec.eos, *model.ends])))


def language_model(
    network: TrainableModel, config: ModelConfig, tokenizer: Tokenizer, bos_ids: list[int], eos_ids: list[int]
) -> LanguageModel:
    def new_cache(first: Tensor, room: int) -> KVCache:
        return KVCache(torch.full_like(first[:, 0], first.shape[1]), room)

    switch = switch_length(network.config.rope_scaling)
    cached = refilling_at(switch, Inference(network.logits_at, new_cache, KVCache.select))
    inference = without_cache(network.logits_at)._replace(switch=switch) if config.transformers else cached
    model = _with_tokenizer(inference, config, network.head_weight.device, tokenizer, bos_ids, eos_ids)
    return replace(model, network=network)


def _with_tokenizer(
    inference: Inference,
    config: ModelConfig,
    device: torch.device,
    tokenizer: Tokenizer,
    bos_ids: list[int],
    eos_ids: list[int],
) -> LanguageModel:
    return LanguageModel(
        *inference,
        encode=tokenizer.encode,
        # A padded vocabulary has ids that the tokenizer does not know.
        decode=lambda ids: tokenizer.decode([token for token in ids if token < tokenizer.vocab_size]),
        bos_ids=bos_ids,
        ends=eos_ids,
        max_length=min(config.max_length, config.window or config.max_length),
        device=device,
    )


def reply(
    name: str, prompt: list[int], stops: list[int], tokens: int, temperature: float, seed: int
) -> tuple[str, bool]:
    """The answer to a prompt that a chat template made, and whether the model ended it."""
    model, _ = load_in_best_dtype(partial(load, name), World(local_device()))
    model, context = replace(model, bos_ids=[], ends=[*stops, *model.ends]), np.array(prompt)
    if len(prompt) > model.max_length:
        raise UserError(
            f"the chat has {len(prompt):,} tokens, and the model's context {model.max_length:,}. Shorten it."
        )
    sampled = itertools.islice(continuation(model, context, temperature, seed), tokens)
    answer = list(itertools.takewhile(lambda token: token not in model.ends, sampled))
    return decode_until_eos(model, context, answer), len(answer) < tokens


def sample(name: str, prompt: str, tokens: int, temperature: float, seed: int) -> str:
    model, _ = load_in_best_dtype(partial(load, name), World(local_device()))
    [context] = model.encode([prompt])
    if (excess := len(model.prompt(context)) - model.max_length) > 0:
        log.warning(f"The prompt is longer than the model's context, so its first {excess:,} tokens are dropped.")
    return decode_until_eos(model, context, itertools.islice(continuation(model, context, temperature, seed), tokens))
