"""The paper's decoder, with the options that make it a Llama, a Qwen and so on.
It knows nothing of parallelism.

Rows are laid end to end, so every tensor outside attention is [tokens, features]. A step has the same
number of tokens at every length, and so one compilation serves all lengths.
"""

import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ddpipe.model import loss
from ddpipe.model.attention import SDPA, Cache, Segments, attend
from ddpipe.model.config import ModelConfig
from ddpipe.model.rope import Rope, rotate
from ddpipe.recipe.ids import make_key


def at_once(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Runs a function that treats each token alone. A trainer may put another way in its place."""
    return function(*tensors)


class Norm(nn.Module):
    """A LayerNorm or RMSNorm, computed in fp32 whatever comes in."""

    def __init__(self, config: ModelConfig, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size)) if config.bias == "all" else None
        self.centred, self.eps = config.norm == "layer", config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        if not self.centred:
            return F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.eps).to(x.dtype)
        bias = None if self.bias is None else self.bias.float()
        return F.layer_norm(x.float(), x.shape[-1:], self.weight.float(), bias, self.eps).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        queries, keys, bias = config.heads * config.head_size, config.kv_heads * config.head_size, config.bias == "all"
        self.sizes, self.head_size, self.qk_norm = [queries, keys, keys], config.head_size, config.qk_norm
        self.normed = [config.head_size] * 2 if config.per_head_norm else [queries, keys]
        self.residual, self.gated = config.residual, config.gated
        self.attention_norm = Norm(config, config.width)
        self.qkv = nn.Linear(config.width, sum(self.sizes), bias=config.bias != "none")
        self.query_norm = Norm(config, self.normed[0]) if config.qk_norm else nn.Identity()
        self.key_norm = Norm(config, self.normed[1]) if config.qk_norm else nn.Identity()
        self.out = nn.Linear(queries, config.width, bias=bias)
        self.mlp_norm = Norm(config, config.width)
        self.gate_up = nn.Linear(config.width, (1 + config.gated) * config.hidden, bias=bias)
        self.down = nn.Linear(config.hidden, config.width, bias=bias)
        self.by_token = at_once

    def before_attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv(x if self.residual == "post" else self.attention_norm(x)).split(self.sizes, dim=-1)
        heads = len(x), -1, self.head_size
        q = rotate(self.query_norm(q.view(len(x), -1, self.normed[0])).view(heads), cos, sin)
        k = rotate(self.key_norm(k.view(len(x), -1, self.normed[1])).view(heads), cos, sin)
        # `v` is a view, and so keeps the whole projection alive. The norms of `q` and `k` keep that anyway;
        # without them, a copy frees the rest.
        return q.to(v.dtype), k.to(v.dtype), (v if self.qk_norm else v.contiguous()).view(heads)

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        added: Tensor = self.out(attended)
        if self.residual == "parallel":
            return self.mlp(self.mlp_norm(x)) + added + x
        if self.residual == "post":
            x = x + self.attention_norm.forward(added)
            return x + self.mlp_norm.forward(self.mlp(x))
        x = x + added
        return x + self.mlp(self.mlp_norm(x))

    def mlp(self, x: Tensor) -> Tensor:
        gate, *up = self.gate_up(x).chunk(1 + self.gated, dim=-1)
        result: Tensor = self.down(F.silu(gate) * up[0] if self.gated else F.gelu(gate))
        return result

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attention: Callable[..., Tensor]) -> Tensor:
        attended = attention(*self.by_token(self.before_attention, x, cos, sin))
        result: Tensor = self.by_token(self.after_attention, x, attended.flatten(1).contiguous())
        return result


class Transformer(nn.Module):
    """Inputs are [rows, length]. `segments` confine attention, and come with their `positions`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # Giving a weight skips torch's own draw, which on the meta device imports the whole compiler.
        table = torch.zeros(config.vocab_size, config.width)
        self.embedding = nn.Embedding(config.vocab_size, config.width, _weight=table)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = Norm(config, config.width)
        self.head = None if config.tied else nn.Linear(config.width, config.vocab_size, bias=False)
        self.rope = Rope(config)
        self.backend = SDPA
        self.loss_chunk: loss.Chunk = loss.chunk_in_place
        self.by_token, self.tile = at_once, sys.maxsize
        if not table.is_meta:
            self.load_state_dict(dict(first_weights(self, 0, table.device)))

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def hidden(
        self,
        inputs: Tensor,
        segments: Segments | None = None,
        positions: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """The last layer's normalised states, [rows, length, width]."""
        rows, length = inputs.shape
        if cache:
            positions = cache.advance(inputs)
        elif positions is None:
            positions = torch.arange(length, device=inputs.device).expand(rows, -1)
        cos, sin = self.rope(positions)
        x = self.embedding(inputs.flatten())
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        attention = partial(attend, backend=self.backend, within=segments or length)
        for layer, block in enumerate(self.blocks):
            # No turn at all is the same graph as any other.
            turn = (torch.ones_like(cos), torch.zeros_like(sin)) if layer in self.config.no_rope else (cos, sin)
            x = block(x, *turn, partial(cache.attend, layer) if cache else attention)
        states: Tensor = self.by_token(self.norm, x)
        return states.view(rows, length, -1)

    def matrices(self) -> dict[str, list[int]]:
        """The blocks' 2-D weights, each with the rows of the matrices that are stacked in it."""
        config = self.config
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        parts = {"qkv": [queries, keys, keys], "gate_up": [config.hidden] * (1 + config.gated), "out": [config.width]}
        parts["down"] = [config.width]
        return {f"blocks.{layer}.{name}.weight": rows for name, rows in parts.items() for layer in range(config.layers)}

    def rotary_rows(self) -> dict[str, Tensor]:
        """The weights that make queries and keys, each with a mask of the rows whose features RoPE turns."""
        config = self.config
        rows = torch.zeros(config.heads + 2 * config.kv_heads, config.head_size, dtype=torch.bool)
        rows[: -config.kv_heads, : config.rotary_size] = True
        names = (name for name, _ in self.named_parameters() if ".qkv." in name)
        return {name: rows.flatten() for name in names if int(name.split(".")[1]) not in config.no_rope}

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.head_weight)

    def forward(self, inputs: Tensor, segments: Segments | None = None, positions: Tensor | None = None) -> Tensor:
        """All the logits, [rows, length, vocabulary]."""
        return self.logits(self.hidden(inputs, segments, positions))

    def read(self, inputs: Tensor, at: Tensor, cache: Cache | None) -> Tensor:
        """The logits at the places where `at` is true."""
        return self.logits(self.hidden(inputs, cache=cache)[at])

    def token_losses(self, inputs: Tensor, targets: Tensor, positions: Tensor | None = None) -> Tensor:
        """Each target's cross-entropy in fp32, and 0 for padding."""
        hidden = self.hidden(inputs, positions=positions).flatten(0, 1)
        size = min(self.config.loss_chunk(hidden.is_cuda), 2048)
        return loss.token_losses(hidden, self.head_weight, targets.flatten(), size).view(targets.shape)

    def loss(
        self,
        inputs: Tensor,
        targets: Tensor,
        z_loss: float = 0.0,
        segments: Segments | None = None,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The objective to differentiate and the cross-entropy alone, each summed over the targets."""
        hidden = self.hidden(inputs, segments, positions).flatten(0, 1)
        size = min(self.config.loss_chunk(hidden.is_cuda), self.tile)
        return loss.head_loss(hidden, self.head_weight, targets.flatten(), z_loss, self.loss_chunk, size)


def first_weights(model: Transformer, seed: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """The paper's initial weights, whole and one at a time, so that sharding changes none of them."""
    for name, parameter in model.named_parameters():
        weight = torch.full(parameter.shape, float(name.endswith("weight")), device=device)
        if weight.ndim == 2:
            deviation = weight.size(1) ** -0.5
            if name.endswith((".out.weight", ".down.weight")):
                deviation /= math.sqrt(2 * (int(name.split(".")[1]) + 1))
            generator = torch.Generator(device).manual_seed(make_key("weights", seed, name))
            nn.init.trunc_normal_(weight, 0, deviation, -3 * deviation, 3 * deviation, generator)
        yield name, weight
