"""Precision, sharding and recomputation, applied to the model from outside.

Weights, gradients and moments are kept in fp32. The model computes with copies of the weights in a lower
precision, which FSDP2 makes on several ranks, and `WorkingCopies` on one.
"""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import Block, Transformer, at_once
from ddpipe.ranks.world import Team, World

FP8_MULTIPLE = 16
"""Every side of an fp8 matmul must be a multiple of this."""


def build_model(
    config: ModelConfig, world: World, dtype: torch.dtype, shard_group: int, gathered: bool, fp8: bool = False
) -> Transformer:
    """This rank's part of the model, in fp32 and not yet filled. The whole never exists anywhere."""
    with torch.device("meta"):
        model = Transformer(config)
    if fp8:
        _use_fp8(model, world)
    if world.size > 1:
        _shard(model, world, dtype, shard_group, gathered)
        return model.to_empty(device=world.device)
    # `to_empty` would import sympy, which one rank that compiles nothing has no other use for.
    empty = {name: torch.empty(own.shape, device=world.device) for name, own in model.state_dict().items()}
    model.load_state_dict(empty, assign=True)
    return model


@contextmanager
def paced(model: Any, tile: int | None, recompute: int) -> Iterator[None]:
    """Within this, both passes follow a `Setup`'s `tile` and `recompute`. The first blocks are those that recompute,
    since the last ones' activations are freed by the time that they do."""

    def apply(tile: int | None, recompute: int) -> None:
        model.tile = tile or sys.maxsize
        model.by_token = partial(_in_tiles, model.tile, at_once)
        for layer, block in enumerate(model.blocks):
            wholly = layer < recompute - len(model.blocks)
            block.by_token = partial(_in_tiles, model.tile, _again if layer < recompute and not wholly else at_once)
            block.forward = partial(_again if wholly else at_once, MethodType(Block.forward, block))

    apply(tile, recompute)
    try:
        yield
    finally:
        apply(None, 0)


_again = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def _in_tiles(tile: int, run: Callable[..., Any], function: Callable[..., Any], *tensors: Tensor) -> Any:
    if len(tensors[0]) <= tile:
        return run(function, *tensors)
    results = [run(function, *own) for own in zip(*(tensor.split(tile) for tensor in tensors), strict=True)]
    return torch.cat(results) if isinstance(results[0], Tensor) else tuple(map(torch.cat, zip(*results, strict=True)))


class WorkingCopies:
    """Puts copies in `dtype` in the place of a model's weights. Their gradients add up in the weights' own.

    Autocast would cast every weight, and every gradient, again for each micro-batch.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.weights: list[Tensor] = []
        self.copies: list[Tensor] = []
        for name, weight in list(model.named_parameters()):
            copy = nn.Parameter(torch.empty_like(weight, dtype=dtype))
            copy.register_post_accumulate_grad_hook(partial(self._hand_over, weight))
            module, _, own_name = name.rpartition(".")
            model.get_submodule(module).register_parameter(own_name, copy)
            self.weights.append(weight)
            self.copies.append(copy)

    @torch.no_grad()
    def refresh(self) -> None:
        torch._foreach_copy_(self.copies, self.weights)

    @staticmethod
    def _hand_over(weight: Tensor, copy: Any) -> None:
        weight.grad = copy.grad.float() if weight.grad is None else weight.grad.add_(copy.grad)
        copy.grad = None


def _use_fp8(model: Transformer, world: World) -> None:
    """torchao scales each operand of the blocks' matmuls by its largest value. A CPU emulates the products."""
    cuda = world.device.type == "cuda"
    if cuda and torch.cuda.get_device_capability(world.device) < (8, 9):
        raise UserError(f"train.precision is fp8, which {world.device_name} cannot compute. Use bf16, or an H100.")
    logging.getLogger("torchao").setLevel(logging.ERROR)  # it warns about kernels of its own that are not used here
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError as error:
        raise UserError(f"train.precision is fp8, which needs torchao: pip install torchao ({error})") from None

    def suits(linear: nn.Linear, _: str) -> bool:
        return not (linear.in_features % FP8_MULTIPLE or linear.out_features % FP8_MULTIPLE)

    convert_to_float8_training(model.blocks, module_filter_fn=suits, config=Float8LinearConfig(emulate=not cuda))


@contextmanager
def without_fp8(model: Transformer) -> Iterator[None]:
    """A score should be that of the exported model, and not depend on what shares its batch."""
    linears: list[Any] = [module for module in model.modules() if isinstance(module, nn.Linear)]
    for linear in linears:
        linear.forward = partial(nn.Linear.forward, linear)
    try:
        yield
    finally:
        for linear in linears:
            del linear.forward


def _shard(model: Transformer, world: World, dtype: torch.dtype, group: int, gathered: bool) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    mesh = world.mesh(group)
    # Casting a block's inputs would round the rotary angles to bf16.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=not gathered)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    for method in ("loss", "token_losses", "read"):
        register_fsdp_forward_method(model, method)


def set_last_micro_batch(model: Any, last: bool, gathered: bool) -> None:
    """Shard groups exchange gradients once a step, not once a micro-batch. So do their ranks, if `gathered`."""
    if gathered:
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)
        model.set_is_last_backward(last)
    else:
        model.set_requires_all_reduce(last)


def reshard(model: Transformer) -> None:
    """Free the whole weights that a forward pass with no backward pass leaves."""
    for module in model.modules():
        if release := getattr(module, "reshard", None):
            release()


def local(tensor: Any) -> Tensor:
    """This rank's rows of a weight or gradient, sharing its memory."""
    with torch.no_grad():
        rows: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        return rows.detach()


def fill(shards: Mapping[str, Tensor], whole: Iterable[tuple[str, Tensor]], team: Team) -> None:
    """Copy this rank's rows of each whole tensor."""
    missing = set(shards)
    for name, tensor in whole:
        rows = team.rows(len(tensor))
        part = tensor[rows.start : rows.stop]
        if part.shape != shards[name].shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, which does not fit the model")
        shards[name].copy_(part)
        missing.remove(name)
    if missing:
        raise ValueError(f"no values were given for {', '.join(sorted(missing))}")
