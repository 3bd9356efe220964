"""Rotary position embedding (RoPE), with transformers' half-split layout and fp32 arithmetic, so that logits agree."""

import math
from typing import Any

import torch
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.context_length import ORIGINAL, switch_length, yarn_range


def frequencies(config: ModelConfig, long: bool = False) -> tuple[Tensor, float]:
    """The radians per position for each pair of a head's features, and the attention factor that scales the result.

    Only LongRoPE has other frequencies for `long` sequences."""
    size, base = config.rotary_size, config.rope_base
    plain = 1.0 / base ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)
    scaling = config.rope_scaling or {}
    match scaling.get("rope_type") or scaling.get("type") or "default":
        case "default":
            return plain, 1.0
        case "linear":
            return plain / scaling["factor"], 1.0
        case "llama3":
            rotations = scaling["original_max_position_embeddings"] / (2 * math.pi / plain)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = ((rotations - low) / (high - low)).clamp(0, 1)
            return (1 - kept) * plain / scaling["factor"] + kept * plain, 1.0
        case "yarn":
            return _yarn(plain, config, scaling)
        case "longrope":
            factors = torch.tensor(scaling["long_factor" if long else "short_factor"], device="cpu")
            growth = math.sqrt(1 + math.log(max(1, scaling["factor"])) / math.log(scaling[ORIGINAL]))
            return plain / factors, scaling.get("attention_factor") or growth
        case other:
            raise UserError(f"RoPE scaling {other!r} is not supported; linear, llama3, yarn and longrope are")


def _yarn(plain: Tensor, config: ModelConfig, scaling: dict[str, Any]) -> tuple[Tensor, float]:
    original = scaling.get("original_max_position_embeddings") or config.max_length
    factor = scaling.get("factor") or config.max_length / original

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    low, high = yarn_range(config, scaling)
    ramp = ((torch.arange(len(plain), device="cpu") - low) / (high - low or 1e-3)).clamp(0, 1)
    weights = scaling.get("mscale"), scaling.get("mscale_all_dim")
    mscale = growth(weights[0]) / growth(weights[1]) if weights[0] and weights[1] else growth(1)
    return plain / factor * ramp + plain * (1 - ramp), scaling.get("attention_factor") or mscale


class Rope:
    """Computes RoPE's angles. It is not a module with a buffer, since `model.to(torch.bfloat16)` would round that."""

    def __init__(self, config: ModelConfig) -> None:
        self.frequencies, self.attention_factor = frequencies(config)
        self.switch, self.long = switch_length(config.rope_scaling), frequencies(config, long=True)[0]

    def __call__(self, positions: Tensor, span: int = 0) -> tuple[Tensor, Tensor]:
        """Cosines and sines in fp32, each [tokens, 1, rotary size / 2]. Whole sequences `span` so many positions."""
        self.frequencies, self.long = self.frequencies.to(positions.device), self.long.to(positions.device)
        is_long = self.switch is not None and span > self.switch
        angles = positions.reshape(-1, 1, 1).float() * (self.long if is_long else self.frequencies)
        return angles.cos() * self.attention_factor, angles.sin() * self.attention_factor


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE. With partial RoPE, the features beyond the rotary size pass through unchanged."""
    half = cos.size(-1)
    rest = heads.size(-1) - 2 * half
    first, second, *unrotated = heads.split([half, half, rest] if rest else half, dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, *unrotated), dim=-1)
