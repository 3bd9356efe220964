"""FSDP2, applied to a model from outside. With more than one shard group it is HSDP.

Each rank holds its shard of the fp32 weights, gradients and optimizer state: a slice of each tensor's first axis.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from ddpipe.model.protocol import TrainableModel
from ddpipe.ranks.world import ProcessGroup, World


def apply_fsdp(model: TrainableModel, world: World, dtype: torch.dtype, shard_group: int, keep_unsharded: bool) -> None:
    """Shards each block, and the remaining weights as one unit. The model computes in `dtype`."""
    mesh = world.mesh(shard_group)
    # Casting a block's inputs would round RoPE's angles to bf16.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in model.blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=not keep_unsharded)
    fully_shard(model, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    for method in ("loss", "token_losses", "logits_at", "reference_loss", "teacher_outputs", "distillation_loss"):
        register_fsdp_forward_method(model, method)


def set_last_micro_batch(model: nn.Module, last: bool, keep_unsharded: bool) -> None:
    """Under gradient accumulation, only the last micro-batch all-reduces gradients between shard groups.

    With `keep_unsharded`, the reduce-scatter within a group waits for the last one too.
    """
    if not isinstance(model, FSDPModule):
        return
    if keep_unsharded:
        model.set_requires_gradient_sync(last)
        model.set_reshard_after_backward(last)
        model.set_is_last_backward(last)
    else:
        model.set_requires_all_reduce(last)


def reshard(model: nn.Module) -> None:
    """Frees the all-gathered weights that a forward pass leaves when no backward pass follows."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


@contextmanager
def unsharded(*modules: nn.Module) -> Iterator[None]:
    """All-gathers these modules' weights, as FSDP2 does for a forward pass."""
    sharded = [module for module in modules if isinstance(module, FSDPModule)]
    for module in sharded:
        module.unshard()
    try:
        yield
    finally:
        for module in sharded:
            module.reshard()


def local_shard(tensor: Tensor | None) -> Tensor:
    """This rank's rows of a weight or gradient, sharing its memory."""
    assert tensor is not None, "the weight has no gradient"
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def copy_to_shards(shards: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], group: ProcessGroup) -> None:
    """Copies this rank's rows of each unsharded tensor into the shard of the same name."""
    missing = set(shards)
    for name, tensor in tensors:
        rows = group.shard_rows(len(tensor))
        part = tensor[rows.start : rows.stop]
        if part.shape != shards[name].shape:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, which does not fit the model")
        shards[name].copy_(part)
        missing.remove(name)
    if missing:
        raise ValueError(f"no values were given for {', '.join(sorted(missing))}")
