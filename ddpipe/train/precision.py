"""Chooses between bf16 and fp32 for a run. Master weights, gradients and optimizer state are fp32 either way.

bf16 ruins some pretrained models: Pythia-70m's gradient in bf16 is unrelated to its true one. So a model that has been
trained before runs one batch in both precisions, and the two results are compared.
"""

import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.model.loss import PADDING
from ddpipe.model.tiled import tiled
from ddpipe.ranks import fsdp
from ddpipe.ranks.world import World
from ddpipe.recipe import Recipe, Site
from ddpipe.train.estimate import choose
from ddpipe.train.loader import Batch
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep, this_machine

log = logging.getLogger(__name__)

PROBE_TOKENS = 512


class Deviation(NamedTuple):
    """How far a batch's results in bf16 are from those in fp32."""

    loss: float
    """In nats."""
    gradient: float
    """The relative error by norm, as the median over the weights. Even in a sound model, one token on the edge of
    becoming an attention sink can dominate the error of a few layers."""

    def within(self, limit: "Deviation") -> bool:
        return abs(self.loss) <= limit.loss and self.gradient <= limit.gradient


AUTO = Deviation(0.02, 0.2)
"""An independent error of a fifth adds 4% to the variance that sampling the batch already gives a gradient."""
RUINOUS = Deviation(0.1, 0.5)
"""Beyond this, not even a recipe that asks for bf16 gets it."""


def fastest_dtype(precision: str, world: World) -> torch.dtype:
    """The dtype for a `train.precision`, provided that the model tolerates bf16. A CPU emulates fp8 in fp32."""
    exact = precision == "fp32" or (precision == "fp8" and world.device.type == "cpu")
    return torch.float32 if exact else world.fastest_dtype()


def measured_dtype(
    recipe: Recipe, work: Work, site: Site, world: World, rows: Batch, load: Callable[[TrainStep], object]
) -> torch.dtype:
    """bf16 if the weights that `load` loads tolerate it on `rows`: real text, and the same on every rank."""
    precision = recipe.train.precision
    found = deviation(work, site, world, rows, load, rotary_only=recipe.train.weights == "rotary")
    if not found:
        log.warning("This model does not fit in memory in fp32, so it trains in bf16 with no check of that precision.")
        return torch.bfloat16
    facts = f"its loss changes by {found.loss:+.3f} nats and its gradient by {found.gradient:.0%}"
    if found.within(AUTO if precision == "auto" else RUINOUS):
        log.info(f"The model tolerates bf16: on one batch, {facts}.")
        return torch.bfloat16
    if precision == "fp8":
        raise UserError(f"train.precision is fp8, but even bf16 ruins this model: on one batch, {facts}. Use auto.")
    level = logging.INFO if precision == "auto" and world.device.type == "cpu" else logging.WARNING
    log.log(level, f"This model trains in fp32, which is slower. In bf16, on one batch, {facts}.")
    return torch.float32


def deviation(
    work: Work, site: Site, world: World, rows: Batch, load: Callable[[TrainStep], object], rotary_only: bool = False
) -> Deviation | None:
    """Runs both precisions. Only one model is on the device at a time, fully sharded, so this fits if full training
    does. LoRA may have room for its frozen weights only in bf16, and then there is no result."""
    length = min(rows.inputs.size(1), PROBE_TOKENS)
    inputs, targets = (part[: PROBE_TOKENS // length, :length] for part in (rows.inputs, rows.targets))
    batch = Batch(rows.step, inputs, targets, int((targets != PADDING).sum()) * world.size, length)
    probe = replace(work, tokens=inputs.numel() * world.size, steps={length: 1}, masked_context=None, fp8=False)
    site = Site(workspace=site.workspace, shard_group=world.size, micro_batch=inputs.numel(), compile=False)
    if work.lora_rank and not choose(probe, this_machine(world, torch.float32), world.size, site).fits:
        return None
    weights: dict[str, Tensor] = {}

    def loss_and_gradient(dtype: torch.dtype) -> tuple[float, list[Tensor]]:
        train_step = TrainStep(probe, site, world, dtype=dtype, z_loss=0, rotary_only=rotary_only)
        if weights:
            torch._foreach_copy_(list(train_step.weights().values()), list(weights.values()))
        else:
            load(train_step)
            weights.update({name: weight.cpu() for name, weight in train_step.weights().items()})
        if dtype == torch.bfloat16 and world.device.type == "cpu":  # of the CPU's kernels, this one rounds most
            train_step.backend = tiled(compiled=False)
        loss = sum(world.all_gather(float(train_step.accumulate(batch))))
        return loss, [fsdp.local_shard(weight.grad).cpu() for weight in train_step.trainable.values()]

    results = []
    for dtype in (torch.float32, torch.bfloat16):
        results.append(loss_and_gradient(dtype))
        gc.collect()  # a model's hooks form reference cycles
        torch.cuda.empty_cache()
    (true_loss, true), (loss, found) = results
    squares = [(float((a - b).norm()) ** 2, float(b.norm()) ** 2) for a, b in zip(found, true, strict=True)]
    errors, sizes = torch.tensor(world.all_gather(squares), dtype=torch.float64).sum(0).sqrt().T
    # While `lora_B` is zero, `lora_A` has no gradient in either precision, and that is no sign of agreement.
    return Deviation(loss - true_loss, float((errors / sizes).nanmedian().nan_to_num()))
