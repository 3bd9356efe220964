"""Sharding, compilation and recomputation, applied to the model from outside."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ddpipe.model.config import ModelConfig
from ddpipe.model.loss import chunk_to_compile
from ddpipe.model.transformer import Transformer
from ddpipe.train.world import World


def build_model(
    config: ModelConfig, world: World, dtype: torch.dtype, *, compiled: bool, recompute: bool
) -> Transformer:
    """This rank's part of the model, in fp32 and not yet filled. The whole never exists anywhere."""
    with torch.device("meta"):
        model = Transformer(config)
    if compiled:
        _compile(model)
    if recompute:
        for block in model.blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
    if world.size > 1:
        _shard(model, world, dtype)
    return model.to_empty(device=world.device)


def _compile(model: Any) -> None:
    """All blocks share two graphs, and attention runs between them, so no graph sees a length.

    With `fullgraph`, what cannot be compiled is an error and never a quiet return to eager kernels.
    """
    torch._dynamo.config.recompile_limit = 64  # a micro-batch that divides no step gives several sizes
    compile_ = partial(torch.compile, fullgraph=True, dynamic=False)
    for block in model.blocks:
        block.before_attention = compile_(block.before_attention)
        block.after_attention = compile_(block.after_attention)
    model.norm.forward = compile_(model.norm.forward)
    model.loss_chunk = compile_(chunk_to_compile)


def stays_gathered(config: ModelConfig, device: torch.device) -> bool:
    """Whether a GPU has room to keep whole weights and gradients through a step's micro-batches."""
    if device.type != "cuda":
        return config.parameters < 10**8
    return bool(8 * config.parameters < torch.cuda.get_device_properties(device).total_memory / 6)


def _shard(model: Transformer, world: World, dtype: torch.dtype) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

    mesh = init_device_mesh(world.device.type, (world.size,))
    # Casting a block's inputs would round the rotary angles to bf16.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    reshard = not stays_gathered(model.config, world.device)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    for method in ("loss", "token_losses"):
        register_fsdp_forward_method(model, method)


def set_last_micro_batch(model: Any, last: bool) -> None:
    """Ranks exchange weights and gradients once a step, not once a micro-batch."""
    model.set_requires_gradient_sync(last)
    model.set_reshard_after_backward(last)
    model.set_is_last_backward(last)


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


def fill(shards: Mapping[str, Tensor], whole: Iterable[tuple[str, Tensor]], world: World) -> None:
    """Copy this rank's rows of each whole tensor. FSDP2 splits the first axis into equal runs."""
    missing = set(shards)
    for name, tensor in whole:
        rows = -(-len(tensor) // world.size)
        part = tensor[world.rank * rows : (world.rank + 1) * rows]
        if part.shape != shards[name].shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, which does not fit the model")
        shards[name].copy_(part)
        missing.remove(name)
    if missing:
        raise ValueError(f"no values were given for {', '.join(sorted(missing))}")
