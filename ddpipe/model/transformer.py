"""The built-in decoder: the paper's model, with the options that make it a Llama, a Qwen and so on.

It knows nothing of parallelism. Rows are concatenated, so every tensor outside attention is [tokens, features]. A step
has the same number of tokens at every length, and so one compilation serves all lengths.
"""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ddpipe.model.attention import KVCache, Segments, attend
from ddpipe.model.config import ModelConfig
from ddpipe.model.execution import EAGER, Execution
from ddpipe.model.parameter_groups import UNIFORM, Groups, Role
from ddpipe.model.protocol import Attention, ParameterGroups, TrainableModel
from ddpipe.model.rope import Rope, rotate
from ddpipe.recipe.ids import make_key


class Norm(nn.Module):
    """A LayerNorm or RMSNorm, computed in fp32 whatever the input's dtype."""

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
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__()
        self.layer = layer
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

    def before_attention(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv(x if self.residual == "post" else self.attention_norm(x)).split(self.sizes, dim=-1)
        heads = len(x), -1, self.head_size
        q = rotate(self.query_norm(q.view(len(x), -1, self.normed[0])).view(heads), cos, sin)
        k = rotate(self.key_norm(k.view(len(x), -1, self.normed[1])).view(heads), cos, sin)
        # `v` is a view, and so keeps the whole projection alive. QK-norm saves that for the backward pass anyway;
        # without QK-norm, copying `v` frees the rest.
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

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention, execution: Execution = EAGER
    ) -> Tensor:
        tokenwise = partial(execution.run_tokenwise, layer=self.layer)

        def block(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            attended = attention(*tokenwise(self.before_attention, x, cos, sin))
            return tokenwise(self.after_attention, x, attended.flatten(1).contiguous())

        return execution.run_block(block, x, cos, sin, layer=self.layer)


class Transformer(TrainableModel):
    """Built on the meta device, it has no weights yet. On any other it starts with those of seed 0."""

    norm: Norm

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.width)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.norm = Norm(config, config.width)
        self.head = None if config.tied else nn.Linear(config.width, config.vocab_size, bias=False)
        self.rope = Rope(config)
        if not self.head_weight.is_meta:
            self.load_state_dict(dict(self.initial_weights(0, self.head_weight.device)))

    @property
    def head_weight(self) -> Tensor:
        return (self.head or self.embedding).weight

    def hidden_states(
        self,
        inputs: Tensor,
        segments: Segments | None = None,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        execution: Execution = EAGER,
    ) -> Tensor:
        rows, length = inputs.shape
        if cache:
            positions = cache.advance(inputs)
        elif positions is None:
            positions = torch.arange(length, device=inputs.device).expand(rows, -1)
        cos, sin = (execution.rope or self.rope)(positions, cache.used if cache else execution.span or length)
        x = self.embedding(inputs.flatten())
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        attention = partial(attend, backend=execution.backend, within=segments or length)
        for layer, block in enumerate(self.blocks):
            # A layer without RoPE gets the identity rotation, so that it shares the other layers' compiled graph.
            rotation = (torch.ones_like(cos), torch.zeros_like(sin)) if layer in self.config.no_rope else (cos, sin)
            x = block(x, *rotation, partial(cache.attend, layer) if cache else attention, execution)
        return execution.run_tokenwise(self.norm.forward, x).view(rows, length, -1)

    def first_block_and_norm(self, x: Tensor, positions: Tensor, attention: Attention, execution: Execution) -> Tensor:
        x = self.blocks[0].forward(x, *self.rope(positions), attention, execution)
        return execution.run_tokenwise(self.norm.forward, x)

    def parameter_groups(self) -> ParameterGroups:
        config, layers = self.config, range(self.config.layers)
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        fused = {
            "qkv": [queries, keys, keys],
            "gate_up": [config.hidden] * (1 + config.gated),
            "out": [config.width],
            "down": [config.width],
        }
        rotated = torch.zeros(config.heads + 2 * config.kv_heads, config.head_size, dtype=torch.bool)
        rotated[: -config.kv_heads, : config.rotary_size] = True
        qkv = (name for name, _ in self.named_parameters() if ".qkv." in name)
        return ParameterGroups(
            roles={name: self._role(name, weight) for name, weight in self.named_parameters()},
            matrices={f"blocks.{layer}.{name}.weight": rows for name, rows in fused.items() for layer in layers},
            rotary_rows={name: rotated.flatten() for name in qkv if int(name.split(".")[1]) not in config.no_rope},
        )

    def _role(self, name: str, weight: Tensor) -> Role:
        if weight.ndim == 1:
            return "qk_norm" if ".query_norm." in name or ".key_norm." in name else "norm"
        roles: dict[str, Role] = {"gate_up": "mlp_input", "out": "projection", "down": "projection"}
        roles |= {} if self.config.tied else {"embedding": "embedding", "head": "head"}
        return roles.get(name.split(".")[-2], "matrix")

    def flops_per_token(self, context: float) -> float:
        return self.config.flops_per_token(context)

    def initial_weights(
        self, seed: int, device: torch.device, groups: Groups = UNIFORM
    ) -> Iterator[tuple[str, Tensor]]:
        """Truncated normals. The paper scales them by fan-in, and output projections also by depth."""
        for name, parameter in self.named_parameters():
            weight = torch.full(parameter.shape, float(name.endswith("weight")), device=device)
            if weight.ndim == 2:
                role = self._role(name, weight)
                if (deviation := groups[role].deviation) is None:
                    depth = 2 * (int(name.split(".")[1]) + 1) if role == "projection" else 1
                    deviation = weight.size(1) ** -0.5 / math.sqrt(depth)
                if deviation:
                    generator = torch.Generator(device).manual_seed(make_key("weights", seed, name))
                    nn.init.trunc_normal_(weight, 0, deviation, -3 * deviation, 3 * deviation, generator)
                else:
                    weight.zero_()
            yield name, weight
