"""How long a context a model's RoPE covers, and what covers a longer one. Does not import torch.

A model has up to three lengths. `max_length` is what its config.json states. The original length is the one that it
was pre-trained at, which a scaling factor multiplies. Its context length is what it handles with its RoPE as it is.
With `{rope_type: yarn, factor: 4}` added to Qwen3's config.json, they are 40,960, 32,768 and 131,072.
"""

from typing import Any

from ddpipe.model.config import ModelConfig

ORIGINAL = "original_max_position_embeddings"


def _kind(config: ModelConfig) -> str | None:
    return (config.rope_scaling or {}).get("rope_type")


def _factor(config: ModelConfig) -> float:
    return float((config.rope_scaling or {}).get("factor", 1))


def original_length(config: ModelConfig) -> int:
    if config.rope_scaling:  # linear scaling does not record it
        return int(config.rope_scaling.get(ORIGINAL) or max(1, round(config.max_length / _factor(config))))
    if config.model_type.startswith("qwen3") and config.max_length == 40_960:  # which leaves room for a prompt
        return 32_768
    return config.max_length


def context_length(config: ModelConfig) -> int:
    """A YaRN model often states only its original length. The factor of `llama3` scaling does not give a length."""
    if _kind(config) == "yarn":
        return max(config.max_length, int(_factor(config) * original_length(config)))
    return config.max_length if config.rope_scaling else original_length(config)


def factor_for(config: ModelConfig, length: int, kind: str | None) -> float:
    """The factor at which scaling of this kind, in place of the model's own, covers `length`."""
    if kind == _kind(config) == "llama3":
        return _factor(config) * length / config.max_length
    return length / original_length(config)


def scaling_for(config: ModelConfig, length: int) -> dict[str, Any]:
    """The model's own scaling with a factor that covers `length`, or YaRN if it has none."""
    scaling = dict(config.rope_scaling or {"rope_type": "yarn", "factor": 1, ORIGINAL: original_length(config)})
    scaling.pop("attention_factor", None)  # it follows from the factor
    return scaling | {"factor": factor_for(config, length, scaling["rope_type"])}


def base_for(config: ModelConfig, length: int, covered: float | None = None) -> float:
    """The RoPE base that extends the `covered` length, by default the model's context, to `length`."""
    return config.base_for(round(config.max_length * length / (covered or context_length(config))))


def uncovered(old: ModelConfig, new: ModelConfig, length: int) -> tuple[int, str] | None:
    """If `new`, which continues `old`, has a RoPE too short for `length`: the length that it covers, and the remedy."""
    if not old.rope_base:
        return None
    needed = factor_for(old, length, _kind(new))
    if _kind(new) == "yarn":
        needed = max(needed, length / original_length(new))
    covered = context_length(old) if new.rope_scaling == old.rope_scaling else round(length * _factor(new) / needed)
    if length <= covered or new.rope_base >= 0.9 * (base := base_for(old, length, covered)):
        return None
    if new.rope_scaling:
        return covered, f"the factor {needed:g} in model.rope_scaling"
    scaling = f"model.rope_scaling {{rope_type: yarn, factor: {needed:g}}}"
    return covered, f"a model.rope_base of {float(f'{base:.2g}'):.0f} or more, or {scaling}"
