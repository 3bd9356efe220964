"""A causal language model of transformers, as a `TrainableModel`.

The model's own forward pass runs, with three changes. Its blocks, MLPs and norms go through the `Execution`. Its
attention goes to the trainer's backend. And its output head only hands over its input, so that the loss can be chunked.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.pytorch_utils import Conv1D

from ddpipe.errors import UserError
from ddpipe.model.attention import KVCache, Segments
from ddpipe.model.config import ModelConfig
from ddpipe.model.execution import EAGER, Execution
from ddpipe.model.hub import need_file, read_json
from ddpipe.model.loss import PADDING
from ddpipe.model.parameter_groups import UNIFORM, Groups, Role
from ddpipe.model.protocol import Attention, ParameterGroups, TrainableModel
from ddpipe.model.transformers_lm import attention
from ddpipe.model.transformers_lm.config import PREFIX, settings_of
from ddpipe.model.transformers_lm.network import blocks_of, empty_network, explained, text_weights

_RANDOM = re.compile("dropout|pdrop|layerdrop|rescale_every")
"""Settings that are set to zero, since a step must be the same when it is run again. The last is RWKV's, which would
change its weights whenever it is evaluated."""
_PROBE = 2.0**-10, 2.0**60


class TiedHead(nn.Module):
    """An output head that reads the embedding's weight. A shared parameter would not survive being replaced."""

    def __init__(self, embedding: nn.Embedding, bias: nn.Parameter | None) -> None:
        super().__init__()
        self._embedding, self.bias = (embedding,), bias

    @property
    def weight(self) -> Tensor:
        return self._embedding[0].weight


class TransformersLM(TrainableModel):
    """It has no weights until they are loaded."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.norm, self._execution = config, nn.Identity(), EAGER
        settings = settings_of(config)
        settings |= {
            key: value * 0 for key, value in settings.items() if _RANDOM.search(key) and type(value) in (int, float)
        }
        self.network: Any = empty_network(settings)
        network, embedding = self.network, self.network.get_input_embeddings()
        # The indexer of a sparse attention needs the dense mask that transformers would build.
        self._routes_attention = bool(network.is_backend_compatible()) and "index_topk" not in settings
        if self._routes_attention:
            network.set_attn_implementation(attention.NAME)
        only_attention = set(settings.get("layer_types") or ()) <= {"full_attention", "sliding_attention"}
        convolves = any(isinstance(module, nn.Conv1d) for module in network.modules())
        self.can_mask = self._routes_attention and only_attention and not convolves
        self._has_router_loss = "output_router_logits" in settings

        head = network.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise UserError(f"{config.model_type} has no linear output head, so ddpipe cannot train it")
        if head.weight is embedding.weight:
            network.set_output_embeddings(TiedHead(embedding, head.bias))
        self._scale = 0.0
        network.loss_function = lambda logits, *_, **__: logits.new_zeros(())  # leaves only what the model adds to it
        _buffers_to_parameters(network, config.model_type)

        self._blocks = (blocks_of(network),)
        for layer, block in enumerate(self.blocks):
            block.forward = partial(self._run_block, block.forward, layer)
            for module in _tokenwise_modules(block):
                module.forward = partial(self._run_tokenwise, module.forward)
        self.train()

    @property
    def blocks(self) -> nn.ModuleList:  # type: ignore[override]
        return self._blocks[0]

    @property
    def head_weight(self) -> Tensor:
        return self.network.get_output_embeddings().weight  # type: ignore[no-any-return]

    def train(self, mode: bool = True) -> Self:
        """Mixtures of experts stay in eval mode, since some would route at random."""
        for module in super().train(mode).modules():
            module.training &= not type(module).__name__.endswith(("Router", "MoeBlock"))
        return self

    def to_empty(self, *, device: Any, recurse: bool = True) -> Self:
        """Keeps the buffers' values, which no checkpoint holds."""
        buffers = dict(self.named_buffers(remove_duplicate=False))
        super().to_empty(device=device, recurse=recurse)
        for name, buffer in buffers.items():
            self.get_buffer(name).copy_(buffer)
        return self

    def _run_block(self, forward: Callable[..., Any], layer: int, *arguments: Any, **options: Any) -> Any:
        return self._execution.run_block(lambda x: forward(x, *arguments[1:], **options), arguments[0], layer=layer)

    def _run_tokenwise(self, forward: Callable[..., Any], x: Tensor, *arguments: Any, **options: Any) -> Any:
        if arguments or options:
            return forward(x, *arguments, **options)
        return self._execution.run_tokenwise(forward, x.flatten(0, -2)).unflatten(0, x.shape[:-1])

    def _run(self, inputs: Tensor, head: Callable[[Tensor], Tensor], **options: Any) -> Any:
        self.network.get_output_embeddings().forward = head
        return self.network(input_ids=inputs, use_cache=False, **options)

    def _until_head(
        self, inputs: Tensor, segments: Segments | None, positions: Tensor | None, execution: Execution, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The output head's input, and the loss that the model adds to the cross-entropy.

        The head returns a tiny and a huge logit, which show how the model scales and caps its logits."""
        assert self.can_mask or not segments
        # Attention is not apart from the rest of a block here, so a checkpointed block recomputes all of itself.
        layers = execution.checkpointing
        whole = layers._replace(full=range(max(layers.full.stop, layers.selective.stop)))
        self._execution = replace(execution, checkpointing=whole)
        if self._routes_attention:
            options["ddpipe_rows"] = attention.Rows(execution.backend, segments, positions)
        if segments or (execution.span or 0) > inputs.size(1):
            # Without a padding mask, transformers would search the positions for documents, and wait for the GPU.
            options = {"position_ids": positions, "attention_mask": torch.ones_like(inputs)} | options
        received = []

        def head(hidden: Tensor) -> Tensor:
            received.append(hidden)
            logits = torch.full((1, 1, len(self.head_weight)), _PROBE[0], device=hidden.device)
            logits[..., 1].fill_(_PROBE[1])
            return logits

        with nullcontext() if self._scale else explained(self.config.model_type, "run"):
            output = self._run(inputs, head, **options)
        if not self._scale:
            tiny, huge = output.logits[0, 0, :2].tolist()
            self._scale = tiny / _PROBE[0]
            self.logit_cap = huge if huge < self._scale * _PROBE[1] / 2 else None
        return received[0], output.get("loss")

    def hidden_states(
        self,
        inputs: Tensor,
        segments: Segments | None = None,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        execution: Execution = EAGER,
    ) -> Tensor:
        assert cache is None, "this model generates by running its tokens again, or as a `stock_model`"
        return self._until_head(inputs, segments, positions, execution)[0]

    def head_operands(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self.head_weight, self.network.get_output_embeddings().bias
        if bias is not None:  # one more feature that is always 1, and padding that keeps the matrices aligned
            hidden, weight = F.pad(hidden, (0, 8), value=1), F.pad(torch.cat([weight, bias[:, None]], 1), (0, 7))
        return (hidden if self._scale == 1 else hidden * self._scale).to(weight.dtype), weight

    def hidden_and_auxiliary_loss(
        self, inputs: Tensor, targets: Tensor, segments: Segments | None, positions: Tensor | None, execution: Execution
    ) -> tuple[Tensor, Tensor | None]:
        return self._until_head(inputs, segments, positions, execution, **self._router_options(targets))

    def _router_options(self, targets: Tensor) -> dict[str, Any]:
        """Asks a mixture of experts for its load-balancing loss, over the tokens that are not padding."""
        if not self._has_router_loss:
            return {}
        real = (targets != PADDING).flip(1).cummax(1).values.flip(1)
        real[:, 0] = True
        return {"output_router_logits": True, "labels": targets, "attention_mask": real}

    def reference_loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        network, head, ours = self.network, self.network.get_output_embeddings(), self.network.loss_function
        options = self._router_options(targets) | {"labels": inputs}
        self._execution, network.loss_function = EAGER, ForCausalLMLoss
        if self._routes_attention:
            network.set_attn_implementation("eager")
        try:
            return self._run(inputs, lambda x: F.linear(x, head.weight, head.bias), **options).loss  # type: ignore[no-any-return]
        finally:
            network.loss_function = ours
            if self._routes_attention:
                network.set_attn_implementation(attention.NAME)

    def first_block_and_norm(self, x: Tensor, positions: Tensor, attention: Attention, execution: Execution) -> Tensor:
        """Runs the parts of the first block that are compiled."""
        self._execution = execution
        return sum((module.forward(x) for module in _tokenwise_modules(self.blocks[0])), x)

    def parameter_groups(self) -> ParameterGroups:
        tables = {self.network.get_input_embeddings(): "embedding", self.network.get_output_embeddings(): "head"}
        in_blocks, roles, matrices = set(self.blocks.modules()), {}, {}
        for path, module in self.named_modules():
            for name, weight in module.named_parameters(path, recurse=False):
                roles[name] = "norm" if weight.ndim == 1 else tables.get(module, "matrix")
                if weight.ndim == 2 and module in in_blocks and isinstance(module, nn.Linear | Conv1D):
                    matrices[name] = [len(weight)]
        return ParameterGroups(cast(dict[str, Role], roles), matrices, {})

    def flops_per_token(self, context: float) -> float:
        return self.config.flops_per_token(context)

    def initial_weights(
        self, seed: int, device: torch.device, groups: Groups = UNIFORM
    ) -> Iterator[tuple[str, Tensor]]:
        """Small random values, for timing it. Training starts from pretrained weights."""
        generator = torch.Generator(device).manual_seed(seed)
        for name, weight in self.named_parameters():
            yield name, (weight.ndim == 1) + 0.02 * torch.randn(weight.shape, generator=generator, device=device)


def loaded_weights(name: str, config: ModelConfig) -> dict[str, Tensor]:
    """A pretrained model's weights, under our names."""
    weights = text_weights(name, read_json(need_file(name, "config.json")), settings_of(config))
    model = TransformersLM(config)
    for part, constant in model.network.named_buffers():
        if part in weights and not torch.allclose(weights[part].float(), constant.float(), rtol=0.01):
            raise UserError(f"{name} has a value of its own for the constant {part}, so ddpipe cannot train it")
    return {ours: weights[ours.removeprefix(PREFIX)] for ours, _ in model.named_parameters()}


def _tokenwise_modules(block: nn.Module) -> list[nn.Module]:
    """The dense MLPs and the norms of the residual stream."""

    def is_tokenwise(module: nn.Module) -> bool:
        mixes = any(re.search("expert|router|conv", name) for name, _ in module.named_modules())
        return type(module).__name__.endswith(("MLP", "RMSNorm", "LayerNorm")) and not mixes

    return list(filter(is_tokenwise, block.children()))


def _buffers_to_parameters(network: nn.Module, model_type: str) -> None:
    """Makes the buffers that are saved with the weights, such as a router's bias, parameters that do not train.

    Scalars and integers cannot be sharded or cast like weights, so they stay constants, which no checkpoint holds.
    """
    for name, value in network.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        module = network.get_submodule(path)
        if isinstance(value, nn.Parameter):
            continue
        if value.is_floating_point() and value.ndim:
            setattr(module, attribute, nn.Parameter(value.to("meta"), requires_grad=False))
        else:
            module.register_buffer(attribute, value, persistent=False)
    if len(network.state_dict()) > len(weights := list(network.parameters())):
        raise UserError(f"{model_type} shares weights between its layers, so ddpipe cannot train it")
    if not all(weight.ndim for weight in weights):
        raise UserError(f"{model_type} has a scalar weight, which cannot be sharded, so ddpipe cannot train it")
