"""How long a context a model's RoPE covers, and what covers a longer one. Does not import torch.

A model has up to three lengths. `max_length` is what its config.json states. The original length is the one that it
was pre-trained at, which a scaling factor multiplies. Its context length is what it handles with its RoPE as it is.
With `{rope_type: yarn, factor: 4}` added to Qwen3's config.json, they are 40,960, 32,768 and 131,072.
"""

import math
from typing import Any

from ddpipe.errors import UserError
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


def yarn_range(config: ModelConfig, scaling: dict[str, Any]) -> tuple[float, float]:
    """The pairs of features between which YaRN goes from keeping a frequency to dividing it by the whole factor."""

    def pair_with(rotations: float) -> float:
        wavelength = (scaling.get(ORIGINAL) or config.max_length) / (2 * math.pi * rotations)
        return config.rotary_size // 2 * math.log(wavelength) / math.log(config.rope_base)

    low, high = pair_with(scaling.get("beta_fast") or 32), pair_with(scaling.get("beta_slow") or 1)
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, config.rotary_size - 1)


def with_longrope_factors(config: ModelConfig, scaling: dict[str, Any]) -> dict[str, Any]:
    """By default, short sequences keep their frequencies. For long ones, the divisor rises linearly over YaRN's range.

    YaRN interpolates the frequency there, which left Pythia-70m's untrained loss at 8,192 tokens 0.25 higher.
    """
    (low, high), pairs = yarn_range(config, scaling), config.rotary_size // 2
    ramp = (min(1, max(0, (pair - low) / (high - low or 1e-3))) for pair in range(pairs))
    factors = {"short_factor": [1.0] * pairs, "long_factor": [1 + at * (scaling["factor"] - 1) for at in ramp]}
    for key in factors.keys() & scaling.keys():
        if len(scaling[key]) != pairs:
            raise UserError(f"RoPE's {key} needs {pairs} numbers, one for each frequency, not {len(scaling[key])}")
    return factors | scaling


def switch_length(scaling: dict[str, Any] | None) -> int | None:
    """The length beyond which a whole sequence gets other frequencies, if there is one."""
    return scaling[ORIGINAL] if scaling and scaling.get("rope_type") == "longrope" else None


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
    for key in ("attention_factor", "long_factor"):  # they follow from the factor
        scaling.pop(key, None)
    return scaling | {"factor": factor_for(config, length, scaling["rope_type"])}


def base_for(config: ModelConfig, length: int, covered: float | None = None) -> float:
    """The RoPE base that extends the `covered` length, by default the model's context, to `length`."""
    return config.base_for(round(config.max_length * length / (covered or context_length(config))))


def uncovered(old: ModelConfig, new: ModelConfig, length: int) -> tuple[int, str] | None:
    """If `new`, which continues `old`, has a RoPE too short for `length`: the length that it covers, and the remedy."""
    if not old.rope_base:
        return None
    needed = factor_for(old, length, _kind(new))
    if _kind(new) in ("yarn", "longrope"):
        needed = max(needed, length / original_length(new))
    covered = context_length(old) if new.rope_scaling == old.rope_scaling else round(length * _factor(new) / needed)
    if length <= covered or new.rope_base >= 0.9 * (base := base_for(old, length, covered)):
        return None
    if new.rope_scaling:
        return covered, f"the factor {needed:g} in model.rope_scaling"
    scaling = f"model.rope_scaling {{rope_type: yarn, factor: {needed:g}}}"
    return covered, f"a model.rope_base of {float(f'{base:.2g}'):.0f} or more, or {scaling}"
