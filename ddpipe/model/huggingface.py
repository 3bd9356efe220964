"""Our configuration and weights' names in the terms of transformers, and back. Needs no torch.

A model without query and key norms is a Llama. One with them is an OLMoE with a single expert.
"""

import math
from typing import Any

from pydantic import ValidationError

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig

# Options of those architectures that our transformer lacks, with the value that turns each off.
_OFF = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "clip_qkv": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "quantization_config": None,
    "sliding_window": None,
    "auto_map": None,
}
_ORIGINAL = "original_max_position_embeddings"
# For each kind of RoPE scaling, the keys that it needs and those that it may have.
_SCALINGS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL), ()),
    "yarn": (
        ("factor", _ORIGINAL),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
}


def from_transformers(values: dict[str, Any], name: str) -> ModelConfig:
    """The model that a config.json describes. What we would compute differently is refused."""
    kind = values.get("model_type")
    if kind != "llama" and (kind, values.get("num_experts")) != ("olmoe", 1):
        raise UserError(
            f"{name} has the architecture {(values.get('architectures') or [kind])[0]} ({kind}), which is "
            "not supported. ddpipe continues LlamaForCausalLM models, and its own checkpoints and exports."
        )
    rope = dict(values.get("rope_scaling") or values.get("rope_parameters") or {})
    for key, off in _OFF.items():
        if (value := rope.pop(key, values.get(key))) not in (off, None):
            raise UserError(f"{name} has {key} = {value!r:.80}, which is not supported; use a plain Llama")
    try:
        heads, length = values["num_attention_heads"], values["max_position_embeddings"]
        base = rope.pop("rope_theta", values.get("rope_theta", 10_000))
        return ModelConfig(
            vocab_size=values["vocab_size"],
            width=values["hidden_size"],
            layers=values["num_hidden_layers"],
            heads=heads,
            kv_heads=values.get("num_key_value_heads") or heads,
            head_size=values.get("head_dim") or values["hidden_size"] // heads,
            hidden=values["intermediate_size"],
            max_length=length,
            norm="rms",
            norm_eps=values.get("rms_norm_eps", 1e-6 if kind == "llama" else 1e-5),
            qk_norm=kind == "olmoe",
            tied=values.get("tie_word_embeddings", False),
            rope_base=base,
            rope_scaling=checked_scaling(rope, length, f"the RoPE scaling of {name}", strict=False),
        )
    except (KeyError, TypeError, ZeroDivisionError, ValidationError) as error:
        raise UserError(f"the config.json of {name} lacks a value or has a wrong one: {error}") from None


def checked_scaling(scaling: dict[str, Any], length: int, where: str, strict: bool = True) -> dict[str, Any] | None:
    """RoPE scaling in one spelling, with the original length fixed, so that a new length cannot move it.

    An unknown key is a slip in a recipe, but transformers ignores it in a model's configuration.
    """
    given = {key: value for key, value in scaling.items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    if str(kind) not in _SCALINGS:
        raise UserError(f"{where} is {kind!r}, which is not supported; {', '.join(_SCALINGS)} are")
    needed, optional = _SCALINGS[kind]
    if strict and (unknown := sorted(given.keys() - {*needed, *optional})):
        raise UserError(f"{where} has {unknown[0]}, which rope_type {kind} does not take")
    values = {key: value for key, value in ({_ORIGINAL: length} | given).items() if key in needed + optional}
    for key in [*needed, *values]:
        value = values.get(key)
        if not isinstance(value, int | float) or not (key in needed) * 1e-9 <= value < math.inf:
            raise UserError(f"{where} needs a positive number for {key}, not {value!r}")
    if kind == "default":
        return None
    return {"rope_type": kind} | values | {"factor": float(values["factor"])}


def to_transformers(config: ModelConfig) -> dict[str, Any]:
    """A config.json, with RoPE in the spelling that both transformers 4 and 5 read."""
    architecture: dict[str, Any] = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    if config.qk_norm:
        architecture = {"architectures": ["OlmoeForCausalLM"], "model_type": "olmoe"}
        architecture |= {"num_experts": 1, "num_experts_per_tok": 1, "router_aux_loss_coef": 0.0}
    return architecture | {
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "hidden_act": "silu",
        "max_position_embeddings": config.max_length,
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tied,
        "rope_theta": config.rope_base,
        "rope_scaling": config.rope_scaling,
    }


def weight_names(config: ModelConfig) -> dict[str, dict[str, tuple[int, ...]]]:
    """For each of our weights, the names and shapes of those that it is made of, stacked."""
    width, hidden = config.width, config.hidden
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    mlp = "mlp.experts.0" if config.qk_norm else "mlp"
    block: dict[str, dict[str, tuple[int, ...]]] = {
        "attention_norm": {"input_layernorm": (width,)},
        "qkv": {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
        },
        "out": {"self_attn.o_proj": (width, queries)},
        "mlp_norm": {"post_attention_layernorm": (width,)},
        "gate_up": {f"{mlp}.gate_proj": (hidden, width), f"{mlp}.up_proj": (hidden, width)},
        "down": {f"{mlp}.down_proj": (width, hidden)},
    }
    if config.qk_norm:
        block |= {"query_norm": {"self_attn.q_norm": (queries,)}, "key_norm": {"self_attn.k_norm": (keys,)}}
    names = {
        f"blocks.{layer}.{ours}.weight": {
            f"model.layers.{layer}.{theirs}.weight": shape for theirs, shape in parts.items()
        }
        for layer in range(config.layers)
        for ours, parts in block.items()
    }
    names["embedding.weight"] = {"model.embed_tokens.weight": (config.vocab_size, width)}
    names["norm.weight"] = {"model.norm.weight": (width,)}
    if not config.tied:
        names["head.weight"] = {"lm_head.weight": (config.vocab_size, width)}
    return names
