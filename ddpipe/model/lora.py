"""LoRA (arXiv 2106.09685), applied to a model from outside: the blocks' linear layers are frozen, and each learns a
low-rank update, `ALPHA / rank * lora_B @ lora_A`. The model's own parameters keep their names.
"""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ddpipe.model.protocol import TrainableModel
from ddpipe.recipe.ids import make_key

ALPHA = 32
"""It does not grow with the rank, so that one learning rate suits all ranks."""
FACTORS = "lora_A", "lora_B"


class LoraLayer(nn.Module):
    """Mixed into the class of a linear layer, whose own forward pass stays as it is."""

    lora_A: nn.Parameter
    """[rank, inputs]"""
    lora_B: nn.Parameter
    """[outputs, rank]"""

    def forward(self, x: Tensor) -> Tensor:
        frozen: Tensor = super().forward(x)
        return frozen + F.linear(F.linear(x, self.lora_A) * (ALPHA / len(self.lora_A)), self.lora_B)


@functools.cache  # layers of one class share their compiled graphs
def _with_lora(kind: type[nn.Module]) -> type[nn.Module]:
    return type(f"Lora{kind.__name__}", (LoraLayer, kind, nn.Module), {})


def is_conv1d(layer: nn.Module) -> bool:
    """Whether this is transformers' `Conv1D`: a linear layer whose weight is [inputs, outputs]."""
    return hasattr(layer, "nf") and hasattr(layer, "nx")


def is_factor(name: str) -> bool:
    return name.endswith(FACTORS)


def apply_lora(model: TrainableModel, rank: int, embeddings_and_norms: bool, dtype: torch.dtype) -> None:
    """Adds fp32 factors to a model on the meta device. Its own weights are frozen and cast to `dtype`, except for the
    input embeddings and the norms if those are to train."""
    roles = model.parameter_groups().roles
    layers = [layer for layer in model.blocks.modules() if isinstance(layer, nn.Linear) or is_conv1d(layer)]
    for name, weight in model.named_parameters():
        module = model.get_submodule(name.rpartition(".")[0])
        # Biases and other vectors have that role too.
        is_norm = "norm" in roles[name] and all(part.ndim == 1 for part in module.parameters())
        if not (embeddings_and_norms and (is_norm or isinstance(module, nn.Embedding))):
            weight.requires_grad_(False).data = weight.data.to(dtype)
    layer: Any
    for layer in layers:
        outputs, inputs = (layer.nf, layer.nx) if is_conv1d(layer) else layer.weight.shape
        layer.__class__ = _with_lora(layer.__class__)
        layer.lora_A = nn.Parameter(torch.empty(rank, inputs, device="meta"))
        layer.lora_B = nn.Parameter(torch.empty(outputs, rank, device="meta"))


def conv1d_layers(model: nn.Module) -> list[str]:
    return [name for name, layer in model.named_modules() if isinstance(layer, LoraLayer) and is_conv1d(layer)]


def initial_factors(parameters: Mapping[str, Tensor], seed: int) -> Iterator[tuple[str, Tensor]]:
    """As in peft, `lora_A` starts like a linear layer and `lora_B` at zero, so the model starts unchanged."""
    for name in filter(is_factor, parameters):
        factor = torch.zeros(parameters[name].shape)
        if name.endswith("lora_A"):
            bound = factor.size(1) ** -0.5
            factor.uniform_(-bound, bound, generator=torch.Generator().manual_seed(make_key("weights", seed, name)))
        yield name, factor


def merged(
    base: Iterable[tuple[str, Tensor]], trained: Mapping[str, Tensor], alpha: float, transposed: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """Yields the base model's weights in fp32, with what was trained. `transposed` are the `Conv1D` layers."""
    for name, weight in base:
        layer, _, kind = name.rpartition(".")
        if kind == "weight" and f"{layer}.lora_A" in trained:
            a, b = (trained[f"{layer}.{factor}"] for factor in FACTORS)
            update = b @ a * (alpha / len(a))
            yield name, weight.float() + (update.T if layer in transposed else update)
        else:
            yield name, trained.get(name, weight).float()
