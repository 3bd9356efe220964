"""The shape of a model, and the paper's presets. Needs no torch, so that planning stays quick."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_serializer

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
    """The pretrained model that weights descend from. It travels with them, so that an export needs nothing else."""

    name: str
    files: dict[str, str] = Field(repr=False)
    """Its settings and its tokenizer's side files, each deflated and in base64."""


class ModelConfig(BaseModel):
    """One transformer with options. The defaults are the paper's; `huggingface.FAMILIES` has the others'."""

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
    """A pretrained model's, in a checkpoint that has no `base`."""
    family: str | None = None
    """Its `model_type` in transformers, unless the options above tell that."""
    per_head_norm: bool = False
    """The norms of queries and keys take each head alone, with one gain for all."""
    residual: Literal["pre", "post", "parallel"] = "pre"
    """Norms before attention and the MLP; or after each; or before both, which then read the same input."""
    bias: Literal["none", "qkv", "all"] = "none"
    """`all` is every matrix but the head, and the norms."""
    gated: bool = True
    """SwiGLU, or else a plain GELU."""
    rotary_share: float = 1.0
    """The part of each head that RoPE turns."""
    no_rope: tuple[int, ...] = ()
    """The layers that get no positions."""
    window: int | None = None
    """Of sliding attention, which the transformer lacks. So no row may be longer."""
    base: Base | None = None

    @model_serializer(mode="wrap")
    def _as_stored(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """A copy of an old manifest must keep its bytes, so the options from `family` on are left out while unused."""
        fields = type(self).model_fields
        later = list(fields)[list(fields).index("family") :]
        unused = {name for name in later if getattr(self, name) == fields[name].default}
        return {name: value for name, value in dump(self).items() if name not in unused}

    @property
    def model_type(self) -> str:
        return self.family or ("olmoe" if self.qk_norm else "llama")

    @property
    def pretrained(self) -> bool:
        """Whether it comes from outside. The paper's presets have LayerNorms, and others have a family."""
        return bool(self.base) or (self.norm == "rms" and not self.family)

    @property
    def rotary_size(self) -> int:
        return int(self.head_size * self.rotary_share)

    def base_for(self, length: int) -> float:
        """The RoPE base at which the slowest rotation covers `length` with the angles that it has now."""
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
        if width % (2 * heads):  # rotary positions turn pairs
            fitting = _divisors(width // 2) if width % 2 == 0 else "none, as the width is odd"
            raise UserError(f"model.heads {heads} must divide the width, {width}, into an even size. Use {fitting}.")
        if heads % (kv_heads := kv_heads or heads):
            raise UserError(f"model.kv_heads {kv_heads} must divide the {heads} heads. Use {_divisors(heads)}.")
        sizes = {"width": width, "layers": layers, "heads": heads, "kv_heads": kv_heads, "head_size": width // heads}
        return self.model_copy(update=sizes | {"hidden": _round_up(8 * width // 3), "tied": tied})

    @property
    def _layer_weights(self) -> int:
        return (
            2 * self.width * self.head_size * (self.heads + self.kv_heads) + (2 + self.gated) * self.width * self.hidden
        )

    @property
    def block_parameters(self) -> int:
        gains = 2 * self.width + self.qk_norm * self.head_size * (
            2 if self.per_head_norm else self.heads + self.kv_heads
        )
        biases = (self.bias != "none") * self.head_size * (self.heads + 2 * self.kv_heads)
        biases += (self.bias == "all") * (4 * self.width + (1 + self.gated) * self.hidden)
        return self._layer_weights + gains + biases

    @property
    def parameters(self) -> int:
        embeddings = (1 if self.tied else 2) * self.vocab_size * self.width
        return self.layers * self.block_parameters + embeddings + self.width * (1 + (self.bias == "all"))

    def heads_of_one(self, ranks: int) -> tuple[int, int]:
        """The heads of queries, and of keys, for each of the ranks that share a row. A group of queries that is cut
        between ranks takes a copy of its key to each."""
        heads = -(-self.heads // ranks)
        return heads, heads // math.gcd(heads, self.heads // self.kv_heads)

    def loss_chunk(self, cuda: bool) -> int:
        """The tokens whose logits exist at once: enough to keep a GPU busy, or few enough for a CPU's cache. But each
        chunk also makes a pass over the head's gradient, which outweighs its logits if it has few tokens."""
        tokens = 2**29 // self.vocab_size if cuda else max(2**20 // self.vocab_size, min(2 * self.width, 1024))
        return 1 << max(8, tokens.bit_length() - 1)

    def flops_per_token(self, context: float) -> float:
        """Training FLOPs, for tokens that attend to `context` earlier ones on average.

        Only the causal half of attention counts, since that is all that a flash kernel computes.
        """
        dense = self.layers * self._layer_weights + self.vocab_size * self.width
        return 6 * dense + 12 * self.layers * self.heads * self.head_size * (context + 1)


def _round_up(size: int) -> int:
    return -(-size // 256) * 256


def divisors(number: int) -> list[int]:
    small = [own for own in range(1, math.isqrt(number) + 1) if number % own == 0]
    return sorted({*small, *(number // own for own in small)})


def _divisors(number: int) -> str:
    return ", ".join(map(str, divisors(number)))
