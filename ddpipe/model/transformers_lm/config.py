"""Describes a transformers model as a `ModelConfig`. Imports neither transformers nor torch unless they are installed
and such a model is used."""

import copy
import json
from importlib.util import find_spec
from typing import Any

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig, TransformersSpec

PREFIX = "network."
"""Our name of a weight is transformers' name after this."""
UNSTATED_LENGTH = 2048
"""The context of a model that states none, such as a state-space model."""
LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_UNKNOWN = 2**31
"""Stands for a vocabulary or a context whose size only transformers knows."""
_CAUSAL = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def need_transformers(what: str) -> None:
    if not find_spec("transformers"):
        raise UserError(
            f"{what} runs on transformers, which is not installed here. Install ddpipe with its `transformers` extra."
        )
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        raise UserError(f"transformers is installed, but does not import: {error}") from None


def describe(values: dict[str, Any], name: str) -> ModelConfig:
    """Converts a config.json. Without transformers, the defaults of the keys that it omits are not known."""
    architecture = (values.get("architectures") or [None])[0]
    if values.get("is_encoder_decoder") or (architecture and not architecture.endswith(_CAUSAL)):
        raise UserError(f"{name} is a {architecture or values.get('model_type')}, which is not a causal language model")
    # gpt-oss is published only in MXFP4, and transformers dequantizes that.
    if (quantized := values.get("quantization_config")) and quantized.get("quant_method") != "mxfp4":
        raise UserError(
            f"{name} has a quantization_config for {quantized.get('quant_method')}, whose weights cannot be trained. "
            "Give the model that it was quantized from."
        )
    if not isinstance(values.get("model_type"), str):
        raise UserError(f"the config.json of {name} has no model_type")
    spec = TransformersSpec(settings=values.get("text_config") or values)
    if complete := bool(find_spec("transformers")):
        need_transformers(name)
        from ddpipe.model.transformers_lm.network import specify

        spec = specify(json.dumps(values), name)
    settings = spec.settings

    def size(*keys: str, default: int) -> int:
        return next((value for key in keys if isinstance(value := settings.get(key), int) and value > 0), default)

    width = size("hidden_size", "n_embd", "d_model", "n_embed", default=1)
    heads = size("num_attention_heads", "n_head", "n_heads", "num_heads", default=1)
    rope = _global_rope(settings)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta" and value is not None}
    kind = scaling.pop("type", "default")
    scaling = {"rope_type": kind} | scaling
    dense = size("intermediate_size", "n_inner", "ffn_dim", default=4 * width)
    return ModelConfig(
        vocab_size=size("vocab_size", default=_UNKNOWN),
        width=width,
        layers=size("num_hidden_layers", "n_layer", "n_layers", "num_layers", default=1),
        heads=heads,
        kv_heads=size("num_key_value_heads", default=heads),
        head_size=size("head_dim", default=width // heads),
        hidden=size("moe_intermediate_size", default=dense) * size("num_experts_per_tok", default=1),
        max_length=size(*LENGTH_KEYS, default=UNSTATED_LENGTH if complete else _UNKNOWN),
        tied=bool(settings.get("tie_word_embeddings")),
        rope_base=rope.get("rope_theta") or (0 if complete or "n_positions" in settings else 10_000),
        rope_scaling=scaling if scaling["rope_type"] != "default" else None,
        rotary_share=rope.get("partial_rotary_factor") or 1,
        family=settings.get("model_type") or values["model_type"],
        transformers=spec,
    )


def _global_rope(settings: dict[str, Any]) -> dict[str, Any]:
    """The RoPE settings of the layers that see the whole row. Those with a sliding window need no change for longer
    rows. If the settings are in transformers' present form, the result is a part of them and not a copy."""
    if rope := settings.get("rope_parameters"):
        return rope.get("full_attention") or rope  # type: ignore[no-any-return]
    return {"rope_theta": settings.get("rope_theta"), **(settings.get("rope_scaling") or {})}


def check_positions(config: ModelConfig, length: int, new_rope: bool) -> None:
    """Refuses what a model without RoPE cannot do."""
    if not config.transformers or config.rope_base:
        return
    if new_rope:
        raise UserError(f"{config.model_type} has no RoPE settings. Remove model.rope_base and model.rope_scaling.")
    if length > config.max_length and any(map(config.transformers.settings.get, LENGTH_KEYS)):
        raise UserError(
            f"{config.model_type} has {config.max_length} positions and no RoPE that could be stretched, so it cannot "
            f"take rows of {length}. Use rows of at most {config.max_length}."
        )


def settings_of(config: ModelConfig) -> dict[str, Any]:
    """The model's transformers configuration, with the context length and the RoPE settings of `config`."""
    assert config.transformers
    settings = copy.deepcopy(config.transformers.settings)
    if config.rope_base:
        rope = _global_rope(settings)
        for key in [key for key in rope if not key.startswith(("partial_rotary", "mrope"))]:
            del rope[key]
        rope |= {"rope_type": "default", "rope_theta": config.rope_base, **(config.rope_scaling or {})}
    return settings | {key: config.max_length for key in LENGTH_KEYS[:1] if settings.get(key)}
