"""Loading a model to score or to sample from: a checkpoint, or a model from elsewhere."""

import itertools
import logging
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from ddpipe.data.tokenizer import Tokenizer
from ddpipe.errors import UserError
from ddpipe.eval.generation import continuation, until_end
from ddpipe.eval.language_model import LanguageModel
from ddpipe.model import hub
from ddpipe.model.attention import Cache
from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import Transformer
from ddpipe.ranks.world import local_device
from ddpipe.runs.checkpoints import is_checkpoint
from ddpipe.runs.weights import load_model, pretrained_weights

log = logging.getLogger(__name__)


def load(
    name: str, device: torch.device, dtype: torch.dtype = torch.float32, rope_base: float | None = None
) -> LanguageModel:
    """Without transformers, or with a new RoPE base, a Llama or an export runs on our own transformer."""
    if is_checkpoint(name):
        model, spec, tokenizer_json = load_model(Path(name))
        tokenizer = Tokenizer(tokenizer_json, {spec.start, spec.eos})
        network = _network(model.config, model.state_dict(), device, dtype, rope_base)
        ours = language_model(network, tokenizer, [spec.start], [spec.eos])
        return replace(ours, tokenizer_id=spec.id)
    settings = hub.read_json(hub.need_file(name, "config.json"))
    if find_spec("transformers") and not rope_base:
        try:
            from ddpipe.eval.transformers_model import load_transformers_model
        except ImportError as error:
            raise UserError(f"transformers is installed, but does not import: {error}") from None
        return load_transformers_model(name, device, dtype)
    try:
        config = hub.hub_config(name)
    except UserError as error:
        remedy = "leave out --rope-base" if rope_base else "install transformers"
        raise UserError(f"{error} To score it, {remedy}.") from None
    tokenizer = Tokenizer(hub.need_file(name, "tokenizer.json").read_bytes())
    ends = settings.get("eos_token_id", 2)  # Llama's default
    network = _network(config, pretrained_weights(name), device, dtype, rope_base)
    return language_model(network, tokenizer, tokenizer.prefix, ends if isinstance(ends, list) else [ends])


def _network(
    config: ModelConfig, weights: dict[str, Tensor], device: torch.device, dtype: torch.dtype, rope_base: float | None
) -> Transformer:
    with torch.device("meta"):
        network = Transformer(config.model_copy(update={"rope_base": rope_base or config.rope_base}))
    network.load_state_dict(weights, assign=True)
    return network.to(device, dtype).eval()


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
        max_length=network.config.max_length,
        device=network.head_weight.device,
        network=network,
    )


def sample(name: str, prompt: str, tokens: int, temperature: float, seed: int) -> str:
    device = local_device()
    model = load(name, device, torch.bfloat16 if device.type == "cuda" else torch.float32)
    [context] = model.encode([prompt])
    if (excess := len(model.prompt(context)) - model.max_length) > 0:
        log.warning(f"The prompt is longer than the model's context, so its first {excess:,} tokens are dropped.")
    return until_end(model, context, itertools.islice(continuation(model, context, temperature, seed), tokens))
