"""A model's architecture and sizes, and the paper's presets. Does not import torch, so that planning can use it."""

import math
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from ddpipe.errors import UserError


class Preset(NamedTuple):
    width: int
    layers: int
    heads: int
    lr: float
    weight_decay: float


PRESETS = {
    "tiny": Preset(64, 2, 2, 1e-2, 0.033),
    "160m": Preset(768, 12, 12, 5e-3, 0.033),
    "410m": Preset(1024, 24, 16, 4e-3, 0.066),
    "1b": Preset(2048, 24, 16, 3e-3, 0.1),
    "3b": Preset(2560, 32, 32, 2e-3, 0.1),
    "7b": Preset(4096, 32, 32, 1e-3, 0.1),
}


class Base(BaseModel):
    """The pretrained model that weights descend from. Checkpoints store it, so that an export needs nothing else."""

    name: str
    files: dict[str, str] = Field(repr=False)
    """Its configuration and tokenizer files, each compressed with zlib and encoded in base64."""


class TransformersSpec(BaseModel):
    """A model that transformers runs. Its sizes are 0 if it was described where transformers is not installed."""

    settings: dict[str, Any] = Field(repr=False)
    """The transformers configuration of its text model."""
    parameters: int = 0
    block_parameters: int = 0
    """Of all blocks."""
    active_parameters: int = 0
    """Those of the blocks that one token meets, which are fewer in a mixture of experts."""


class ModelConfig(BaseModel):
    """The built-in transformer's options. The defaults are the paper's; `huggingface.FAMILIES` has other models'.

    For a model that `transformers` runs, the sizes only describe it, and a `rope_base` of 0 means that it has no RoPE.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    vocab_size: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    max_length: int
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    qk_norm: bool = True
    tied: bool = False
    rope_base: float = 100_000.0
    rope_scaling: dict[str, Any] | None = None
    chat_template: str | None = Field(None, repr=False)
    """A pretrained model's chat template, in a checkpoint that has no `base`."""
    family: str | None = None
    """The `model_type` in transformers, unless the options above imply it."""
    per_head_norm: bool = False
    """Whether QK-norm normalizes each head separately, with one weight shared by all heads."""
    residual: Literal["pre", "post", "parallel"] = "pre"
    """Pre-norm, post-norm, or pre-norm with attention and the MLP in parallel on the same input."""
    bias: Literal["none", "qkv", "all"] = "none"
    """Which layers have a bias. `all` means the norms and every linear layer except the output head."""
    gated: bool = True
    """Whether the MLP is SwiGLU. Otherwise it is a plain GELU MLP."""
    rotary_share: float = 1.0
    """The fraction of each head's features that RoPE applies to."""
    no_rope: tuple[int, ...] = ()
    """The layers that have no position encoding (NoPE)."""
    window: int | None = None
    """The sliding attention window. The built-in transformer does not implement one, so no row may be longer."""
    base: Base | None = None
    transformers: TransformersSpec | None = None

    @property
    def model_type(self) -> str:
        return self.family or ("olmoe" if self.qk_norm else "llama")

    @property
    def pretrained(self) -> bool:
        """Whether the model was trained outside ddpipe. The paper's presets have LayerNorm, and others a family."""
        return bool(self.base or self.transformers) or (self.norm == "rms" and not self.family)

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_share)

    def base_for(self, length: int) -> float:
        """The RoPE base at which the lowest frequency spans the same angles over `length` as it does now."""
        return float(self.rope_base * (length / self.max_length) ** (self.rotary_size / max(1, self.rotary_size - 2)))

    def as_qwen3(self) -> "ModelConfig":
        return self.model_copy(update={"family": "qwen3", "norm": "rms", "per_head_norm": True})

    @classmethod
    def preset(cls, name: str, vocab_size: int, max_length: int, rope_base: float | None = None) -> "ModelConfig":
        width, layers, heads, _, _ = PRESETS[name]
        return cls(
            vocab_size=_round_up(vocab_size),
            width=width,
            layers=layers,
            heads=heads,
            kv_heads=heads,
            head_size=width // heads,
            hidden=_round_up(8 * width // 3),
            max_length=max_length,
            rope_base=rope_base or 100_000.0,
        )

    def resized(
        self, width: int, layers: int, heads: int | None = None, kv_heads: int | None = None, tied: bool = False
    ) -> "ModelConfig":
        if not heads and width % self.head_size:
            raise UserError(f"model.width {width} must be a multiple of the preset's head size, {self.head_size}")
        heads = heads or width // self.head_size
        if width % (2 * heads):  # RoPE rotates pairs of features
            fitting = _divisors(width // 2) if width % 2 == 0 else "none, as the width is odd"
            raise UserError(f"model.heads {heads} must divide the width, {width}, into an even size. Use {fitting}.")
        if heads % (kv_heads := kv_heads or heads):
            raise UserError(f"model.kv_heads {kv_heads} must divide the {heads} heads. Use {_divisors(heads)}.")
        sizes = {"width": width, "layers": layers, "heads": heads, "kv_heads": kv_heads, "head_size": width // heads}
        return self.model_copy(update=sizes | {"hidden": _round_up(8 * width // 3), "tied": tied})

    @property
    def _layer_weights(self) -> int:
        if self.transformers:
            return self.transformers.active_parameters // self.layers
        return (
            2 * self.width * self.head_size * (self.heads + self.kv_heads) + (2 + self.gated) * self.width * self.hidden
        )

    @property
    def block_parameters(self) -> int:
        if self.transformers:
            return self.transformers.block_parameters // self.layers
        gains = 2 * self.width + self.qk_norm * self.head_size * (
            2 if self.per_head_norm else self.heads + self.kv_heads
        )
        biases = (self.bias != "none") * self.head_size * (self.heads + 2 * self.kv_heads)
        biases += (self.bias == "all") * (4 * self.width + (1 + self.gated) * self.hidden)
        return self._layer_weights + gains + biases

    @property
    def parameters(self) -> int:
        if self.transformers:
            return self.transformers.parameters
        embeddings = (1 if self.tied else 2) * self.vocab_size * self.width
        return self.layers * self.block_parameters + embeddings + self.width * (1 + (self.bias == "all"))

    def flops_per_token(self, context: float) -> float:
        """Training FLOPs per token, when a token attends to `context` earlier ones on average.

        Only the causal half of attention counts, since that is all that a flash kernel computes.
        """
        dense = self.layers * self._layer_weights + self.vocab_size * self.width
        return 6 * dense + 12 * self.layers * self.heads * self.head_size * (context + 1)


def heads_per_rank(heads: int, kv_heads: int, ranks: int) -> tuple[int, int]:
    """The query heads and key-value heads that each rank attends with under context parallelism.

    If a group of query heads is split between ranks, each of them gets a copy of the group's key-value head.
    """
    local_heads = -(-heads // ranks)
    return local_heads, local_heads // math.gcd(local_heads, heads // kv_heads)


def loss_chunk_size(vocab_size: int, width: int, cuda: bool) -> int:
    """The number of tokens whose logits exist at once: enough to keep a GPU busy, or few enough for a CPU's cache.

    Each chunk also makes a pass over the output head's gradient, which would dominate if the chunk were too small.
    """
    tokens = 2**29 // vocab_size if cuda else max(2**20 // vocab_size, min(2 * width, 1024))
    return 1 << max(8, tokens.bit_length() - 1)


def _round_up(size: int) -> int:
    return -(-size // 256) * 256


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def _divisors(number: int) -> str:
    return ", ".join(map(str, divisors(number)))
