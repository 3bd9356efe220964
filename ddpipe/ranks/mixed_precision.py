"""Mixed precision, applied to a model from outside.

Master weights, gradients and optimizer state are fp32. The model computes with copies of the weights in a lower
precision, which FSDP2 makes on several ranks and `LowPrecisionCopies` on one.
"""

import logging
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ddpipe.errors import UserError
from ddpipe.model.protocol import TrainableModel
from ddpipe.ranks.world import World

FP8_MULTIPLE = 16
"""Every dimension of an fp8 matmul must be a multiple of this."""


class LowPrecisionCopies:
    """Replaces a model's parameters with copies in `dtype`, whose gradients accumulate in the fp32 master weights.

    Autocast would instead cast every weight, and every gradient, again for each micro-batch.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.masters: list[Tensor] = []
        self.copies: list[Tensor] = []
        for name, master in list(model.named_parameters()):
            if master.dtype == dtype:  # a frozen weight has no master
                continue
            copy = nn.Parameter(torch.empty_like(master, dtype=dtype))
            copy.register_post_accumulate_grad_hook(partial(self._move_gradient, master))
            module, _, parameter = name.rpartition(".")
            model.get_submodule(module).register_parameter(parameter, copy)
            self.masters.append(master)
            self.copies.append(copy)

    @torch.no_grad()
    def refresh(self) -> None:
        torch._foreach_copy_(self.copies, self.masters)

    @staticmethod
    def _move_gradient(master: Tensor, copy: Any) -> None:
        master.grad = copy.grad.float() if master.grad is None else master.grad.add_(copy.grad)
        copy.grad = None


def apply_fp8(model: TrainableModel, world: World) -> None:
    """Runs the blocks' matmuls in fp8 while training, with torchao's dynamic per-tensor scaling. A CPU emulates it."""
    cuda = world.device.type == "cuda"
    if cuda and torch.cuda.get_device_capability(world.device) < (8, 9):
        raise UserError(f"train.precision is fp8, which {world.device_name} does not support. Use bf16, or an H100.")
    logging.getLogger("torchao").setLevel(logging.ERROR)  # it warns about kernels that are not used here
    try:
        from torchao.float8 import Float8LinearConfig
        from torchao.float8.float8_linear_utils import swap_linear_layers

        from ddpipe.ranks.float8 import Float8WhileTraining
    except ImportError as error:
        raise UserError(f"train.precision is fp8, which needs torchao: pip install torchao ({error})") from None

    def is_aligned(linear: nn.Linear, _: str) -> bool:
        return not (linear.in_features % FP8_MULTIPLE or linear.out_features % FP8_MULTIPLE)

    convert = partial(Float8WhileTraining.from_float, config=Float8LinearConfig(emulate=not cuda))
    swap_linear_layers(model.blocks, convert, module_filter_fn=is_aligned)
