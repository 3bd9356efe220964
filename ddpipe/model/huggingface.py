"""Converts configurations and weight names between ddpipe and transformers. Does not import torch.

Each model family is an entry of `FAMILIES`: options of the built-in transformer, and the names of its weights. The
paper's model corresponds to an OLMoE with a single expert.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import ValidationError

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.context_length import ORIGINAL
from ddpipe.model.transformers_lm.config import describe, settings_of

# Maps each of our modules to the transformers modules that are fused in it.
_LLAMA = {
    "blocks": "model.layers",
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "gate_up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
}
_OLMOE = _LLAMA | {"gate_up": "mlp.experts.0.gate_proj mlp.experts.0.up_proj", "down": "mlp.experts.0.down_proj"}
_OLMO2 = _LLAMA | {"attention_norm": "post_attention_layernorm", "mlp_norm": "post_feedforward_layernorm"}
BY_HEAD = "attention.query_key_value"
"""A fused projection whose rows are interleaved by head: each head's query, key and value in turn."""
_NEOX = _LLAMA | {"blocks": "gpt_neox.layers", "embedding": "gpt_neox.embed_in", "norm": "gpt_neox.final_layer_norm"}
_NEOX |= {"head": "embed_out", "qkv": BY_HEAD, "out": "attention.dense"}
_NEOX |= {"gate_up": "mlp.dense_h_to_4h", "down": "mlp.dense_4h_to_h"}


class Family(NamedTuple):
    architecture: str
    options: Mapping[str, Any] = {}
    """The `ModelConfig` options in which the family differs from Llama."""
    defaults: Mapping[str, Any] = {}
    """transformers' defaults for keys that a config.json omits, where they differ from Llama's."""
    names: Mapping[str, str] = _LLAMA


_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", {}, {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", {"bias": "qkv"}, _QWEN),
    "qwen3": Family("Qwen3ForCausalLM", {"qk_norm": True, "per_head_norm": True}, _QWEN | {"head_dim": 128}),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {},
        {"tie_word_embeddings": True, "rope_theta": 2e6, "no_rope_layer_interval": 4, "use_sliding_window": False},
    ),
    "olmo2": Family("Olmo2ForCausalLM", {"qk_norm": True, "residual": "post"}, {"rms_norm_eps": 1e-5}, _OLMO2),
    "olmoe": Family("OlmoeForCausalLM", {"qk_norm": True}, {"rms_norm_eps": 1e-5}, _OLMOE),
    "gpt_neox": Family(
        "GPTNeoXForCausalLM",
        {"norm": "layer", "bias": "all", "gated": False},
        {"hidden_act": "gelu", "attention_bias": True, "use_parallel_residual": True, "rotary_pct": 0.25}
        | {"layer_norm_eps": 1e-5, "rotary_emb_base": 10_000},
        _NEOX,
    ),
}
# Options for which the built-in transformer supports only one value: this one, or the family's default.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "clip_qkv": None,
    "rope_interleaved": False,
    "quantization_config": None,
}
_LENGTH = "max_position_embeddings"
# For each kind of RoPE scaling, the keys that it needs and those that it may have.
_SCALINGS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", ORIGINAL), ()),
    "yarn": (
        ("factor", ORIGINAL),
        ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
    ),
    "longrope": (("factor", ORIGINAL), ("attention_factor", "short_factor", "long_factor")),
}


class UnsupportedError(UserError):
    """The built-in transformer would compute the model differently."""


def from_transformers(values: dict[str, Any], name: str) -> ModelConfig:
    """Converts a config.json. A model runs on the built-in transformer if it can, and otherwise on transformers."""
    kind = str(values.get("model_type"))
    if kind in FAMILIES and values.get("num_experts", 1 if kind != "olmoe" else 64) == 1:
        if values.get("auto_map"):  # transformers' own class would silently stand in for that code
            raise UserError(f"{name} has an auto_map that replaces {kind}'s code, and ddpipe runs no remote code")
        with suppress(UnsupportedError):
            return _built_in(values, kind, name)
    return describe(values, name)


def _built_in(values: dict[str, Any], kind: str, name: str) -> ModelConfig:
    family = FAMILIES[kind]
    values, neox = {**family.defaults, **values}, kind == "gpt_neox"
    rope = dict(values.get("rope_scaling") or values.get("rope_parameters") or {})
    if rope.get("rope_type", rope.get("type")) == "longrope" and not rope.keys() >= {
        "factor",
        "short_factor",
        "long_factor",
        ORIGINAL,
    }:
        raise UnsupportedError(f"{name} leaves some of LongRoPE's settings to transformers")
    share = rope.pop("partial_rotary_factor", values.get("rotary_pct" if neox else "partial_rotary_factor"))
    fixed = {key: (values.get(key), family.defaults.get(key, only)) for key, only in _FIXED.items()}
    for key, (value, only) in (fixed | {"partial_rotary_factor": (share, share if neox else 1)}).items():
        if value not in (only, None):
            raise UnsupportedError(f"{name} has {key} = {value!r:.80}, which is not supported for {kind}")
    try:
        heads, layers, length = (values[key] for key in ("num_attention_heads", "num_hidden_layers", _LENGTH))
        every = values["no_rope_layer_interval"] if kind == "smollm3" else None
        with_rope = (values.get("no_rope_layers") or [(at + 1) % every for at in range(layers)]) if every else []
        options = {"norm": "rms", "qk_norm": False, **family.options}
        if neox and values["use_parallel_residual"]:
            options["residual"] = "parallel"
        base = rope.pop("rope_theta", values.get("rotary_emb_base" if neox else "rope_theta", 10_000))
        return ModelConfig(
            vocab_size=values["vocab_size"],
            width=values["hidden_size"],
            layers=layers,
            heads=heads,
            kv_heads=heads if neox else values.get("num_key_value_heads") or heads,
            head_size=values.get("head_dim") or values["hidden_size"] // heads,
            hidden=values["intermediate_size"],
            max_length=length,
            norm_eps=values.get("layer_norm_eps" if neox else "rms_norm_eps", 1e-6),
            tied=values.get("tie_word_embeddings", False),
            rope_base=base,
            rope_scaling=checked_scaling(rope, length, f"the RoPE scaling of {name}", strict=False),
            family=None if kind in ("llama", "olmoe") else kind,
            rotary_share=share or 1,
            no_rope=tuple(at for at, used in enumerate(with_rope[:layers]) if not used),
            window=values.get("sliding_window") if _slides(values) else None,
            **options,
        )
    except (KeyError, TypeError, ZeroDivisionError, ValidationError) as error:
        raise UserError(f"the config.json of {name} lacks a value or has a wrong one: {error}") from None


def _slides(values: dict[str, Any]) -> bool:
    """Whether any layer may have the sliding window. Mistral's all do, whatever else its config.json says."""
    if values["model_type"] == "mistral":
        return True
    if kinds := values.get("layer_types"):
        return any(kind != "full_attention" for kind in kinds)
    return bool(
        values.get("use_sliding_window", True) and values.get("max_window_layers", 0) < values["num_hidden_layers"]
    )


def checked_scaling(scaling: dict[str, Any], length: int, where: str, strict: bool = True) -> dict[str, Any] | None:
    """Validates RoPE scaling and normalizes its keys. The original length is filled in, so a new length cannot move it.

    An unknown key is an error in a recipe (`strict`), but transformers ignores one in a model's configuration.
    """
    given = {key: value for key, value in scaling.items() if value is not None}
    kind = given.pop("rope_type", given.pop("type", "default"))
    if str(kind) not in _SCALINGS:
        raise UnsupportedError(f"{where} is {kind!r}, which is not supported; {', '.join(_SCALINGS)} are")
    needed, optional = _SCALINGS[kind]
    if strict and (unknown := sorted(given.keys() - {*needed, *optional})):
        raise UserError(f"{where} has {unknown[0]}, which rope_type {kind} does not take")
    values = {key: value for key, value in ({ORIGINAL: length} | given).items() if key in needed + optional}
    for key in [*needed, *values]:
        value, is_list = values.get(key), key in ("short_factor", "long_factor")
        least, wanted = (
            (key in needed or is_list) * 1e-9,
            "a list of positive numbers" if is_list else "a positive number",
        )
        numbers = value if isinstance(value, list) else [value]
        if isinstance(value, list) != is_list or not all(
            isinstance(n, int | float) and least <= n < 2**62 for n in numbers
        ):
            raise UserError(f"{where} needs {wanted} for {key}, not {value!r:.80}")
    if kind == "default":
        return None
    return {"rope_type": kind} | values | {"factor": float(values["factor"])}


def is_centred(config: ModelConfig) -> bool:
    """Whether it has the paper's LayerNorms, which an export turns into RMSNorms by centring their inputs."""
    return config.norm == "layer" and not config.family


def as_exported(config: ModelConfig) -> ModelConfig:
    return config.model_copy(update={"tied": config.tied and not is_centred(config)})


def to_transformers(config: ModelConfig, base: dict[str, Any] | None = None) -> dict[str, Any]:
    """Returns a config.json: the base model's with the new context length and RoPE settings, or one for a preset.

    The RoPE settings use the keys that both transformers 4 and 5 read.
    """
    if config.transformers:
        return settings_of(config)
    kind = config.model_type
    positions = {_LENGTH: config.max_length, "rope_theta": config.rope_base, "rope_scaling": config.rope_scaling}
    if kind == "gpt_neox":
        positions |= {"rotary_emb_base": config.rope_base}
        positions |= dict.fromkeys(["rotary_pct", "partial_rotary_factor"], config.rotary_share)
    if base:
        return {
            key: value for key, value in base.items() if key not in ("rope_parameters", "_name_or_path")
        } | positions
    one_expert = {"num_experts": 1, "num_experts_per_tok": 1, "router_aux_loss_coef": 0.0} if kind == "olmoe" else {}
    return {
        "architectures": [FAMILIES[kind].architecture],
        "model_type": kind,
        **one_expert,
        "vocab_size": config.vocab_size,
        "hidden_size": config.width,
        "intermediate_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "tie_word_embeddings": config.tied,
        **positions,
    }


def their_parts(config: ModelConfig, ours: str, rows: int) -> dict[str, int]:
    """The transformers names of the weights that are fused in one of ours, with the number of rows of each."""
    names, (*block, module, kind) = FAMILIES[config.model_type].names, ours.split(".")
    parts, keys = names[module].split(), config.kv_heads * config.head_size
    sizes = [rows - 2 * keys, keys, keys] if len(parts) == 3 else [rows // len(parts)] * len(parts)
    prefix = f"{names['blocks']}.{block[1]}." if block else ""
    return {f"{prefix}{part}.{kind}": size for part, size in zip(parts, sizes, strict=True)}
