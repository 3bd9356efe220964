"""Loading a model to score or to sample from: a checkpoint, or a model from elsewhere."""

import itertools
import logging
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ddpipe.data.tokenizer import Tokenizer, declared_markers
from ddpipe.errors import UserError
from ddpipe.eval.generation import continuation, until_end
from ddpipe.eval.language_model import LanguageModel
from ddpipe.eval.precision import load_in_best_dtype
from ddpipe.model import hub
from ddpipe.model.attention import Cache
from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import Transformer
from ddpipe.ranks.device import local_device
from ddpipe.ranks.world import World
from ddpipe.recipe.training import ModelSettings
from ddpipe.runs.checkpoints import is_checkpoint
from ddpipe.runs.models import with_positions
from ddpipe.runs.weights import load_model, pretrained_weights

log = logging.getLogger(__name__)


def load(
    name: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    rope_base: float | None = None,
    rope_scaling: dict[str, Any] | None = None,
    length: int | None = None,
) -> LanguageModel:
    """Without transformers, or with new RoPE settings, a model of a known family runs on our own transformer. `length`
    is the longest row that it will get."""
    stretched = bool(rope_base) or rope_scaling is not None

    def network(config: ModelConfig, weights: dict[str, Tensor]) -> Transformer:
        changed = with_positions(config, ModelSettings(rope_base=rope_base, rope_scaling=rope_scaling), length or 1)
        with torch.device("meta"):
            ours = Transformer(changed.model_copy(update={"max_length": config.max_length}))
        ours.load_state_dict(weights, assign=True)
        return ours.to(device, dtype).eval()

    if is_checkpoint(name):
        model, spec, tokenizer_json = load_model(Path(name))
        # A continued model is prompted as its base is, so that the two compare.
        start = [] if model.config.pretrained and spec.bos is None else [spec.start]
        tokenizer = Tokenizer(tokenizer_json, {spec.start, spec.eos})
        ours = language_model(network(model.config, model.state_dict()), tokenizer, start, [spec.eos])
        return replace(ours, tokenizer_id=spec.id)
    settings = hub.read_json(hub.need_file(name, "config.json"))
    declared = declared_markers(hub.read_json(hub.find_file(name, "tokenizer_config.json")))
    if find_spec("transformers") and not stretched:
        try:
            from ddpipe.eval.transformers_model import load_transformers_model
        except ImportError as error:
            raise UserError(f"transformers is installed, but does not import: {error}") from None
        return load_transformers_model(name, device, dtype, declared["bos"])
    try:
        config = hub.hub_config(name)
    except UserError as error:
        remedy = "leave out --rope-base and --rope-scaling" if stretched else "install transformers"
        raise UserError(f"{error} To score it, {remedy}.") from None
    tokenizer = Tokenizer(hub.need_file(name, "tokenizer.json").read_bytes())
    end, first = (tokenizer.id_of(token) if isinstance(token, str) else None for token in declared.values())
    stated = settings.get("eos_token_id", 2)  # Llama's default
    ends = [own for own in (end, *(stated if isinstance(stated, list) else [stated])) if own is not None]
    start = tokenizer.prefix if first is None else [first]
    return language_model(network(config, pretrained_weights(name)), tokenizer, start, ends)


def language_model(network: Transformer, tokenizer: Tokenizer, start: list[int], ends: list[int]) -> LanguageModel:
    return LanguageModel(
        read=network.read,
        new_cache=lambda first, room: Cache(torch.full_like(first[:, 0], first.shape[1]), room),
        select=Cache.select,
        encode=tokenizer.encode,
        # A padded vocabulary has ids that spell nothing.
        decode=lambda ids: tokenizer.decode([token for token in ids if token < tokenizer.vocab_size]),
        start=start,
        ends=ends,
        max_length=min(network.config.max_length, network.config.window or network.config.max_length),
        device=network.head_weight.device,
        network=network,
    )


def sample(name: str, prompt: str, tokens: int, temperature: float, seed: int) -> str:
    model, _ = load_in_best_dtype(partial(load, name), World(local_device()))
    [context] = model.encode([prompt])
    if (excess := len(model.prompt(context)) - model.max_length) > 0:
        log.warning(f"The prompt is longer than the model's context, so its first {excess:,} tokens are dropped.")
    return until_end(model, context, itertools.islice(continuation(model, context, temperature, seed), tokens))
