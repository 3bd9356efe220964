"""One training step. Nothing in it makes the host wait for a GPU."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.model.attention import SDPA, Segments, to_device
from ddpipe.model.config import ModelConfig
from ddpipe.ranks import parallel
from ddpipe.ranks.world import World
from ddpipe.recipe import Recipe, Site
from ddpipe.runs.models import weight_decay
from ddpipe.train import compiling
from ddpipe.train.loader import Batch
from ddpipe.train.optimizer import AdamW, Muon

CPU_MICRO_BATCH = 2048


def compute_dtype(device: torch.device) -> torch.dtype:
    """bf16 wherever the hardware has it. Weights and moments stay in fp32."""
    modern = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if modern else torch.float32


class Stepper:
    """A rank's model and optimizer. The weights are still to be filled."""

    def __init__(
        self,
        config: ModelConfig,
        site: Site,
        world: World,
        *,
        decay: float = 0.1,
        clip: float | None = 1.0,
        z_loss: float = 1e-4,
        dtype: torch.dtype | None = None,
        fp8: bool = False,
        muon: bool = False,
        betas: tuple[float, float] = (0.9, 0.95),
    ) -> None:
        world.each(lambda: _check_room(config, world))
        self.world, self.clip, self.z_loss, self.fp8 = world, clip, z_loss, fp8
        self.dtype = dtype or compute_dtype(world.device)
        self.compiled = world.device.type == "cuda" if site.compile is None else site.compile
        self.model = parallel.build_model(config, world, self.dtype, recompute=site.recompute, fp8=fp8)
        # Taken now, since the modules compute with copies.
        self.parameters = dict(self.model.named_parameters())
        own_copies = world.size == 1 and self.dtype != torch.float32
        self._cast = parallel.WorkingCopies(self.model, self.dtype).refresh if own_copies else lambda: None
        if self.compiled:
            compiling.compile_model(self.model)
        self.compiled_error: float | None = None
        self.mix_order_off = False
        shared = self.parameters, decay, betas
        self.optimizer = Muon(*shared, self.model.matrices(), world, self.dtype) if muon else AdamW(*shared)
        self.micro_batch = site.micro_batch or CPU_MICRO_BATCH
        self._exchange_once = world.size > 1 and parallel.stays_gathered(config, world.device)

    @classmethod
    def for_recipe(cls, recipe: Recipe, config: ModelConfig, site: Site, world: World) -> Self:
        train = recipe.train
        return cls(
            config,
            site,
            world,
            decay=weight_decay(recipe),
            clip=train.clip,
            z_loss=train.z_loss,
            fp8=train.precision == "fp8",
            muon=train.optimizer == "muon",
            betas=train.betas,
        )

    @property
    def precision(self) -> str:
        return "fp8" if self.fp8 else str(self.dtype).removeprefix("torch.")

    def verify(self, sizes: set[int]) -> None:
        """Hold what is compiled against eager kernels, on micro-batches of these sizes."""
        if self.compiled:
            self._cast()
            self.compiled_error, turned_off = compiling.verify(self.model, self.world, sizes, self.precision)
            self.mix_order_off |= turned_off

    def weights(self) -> dict[str, Tensor]:
        return {name: parallel.local(weight) for name, weight in self.parameters.items()}

    def rows_at(self, length: int) -> int:
        """Rows in a micro-batch."""
        return max(1, self.micro_batch // length)

    def step(self, batch: Batch, lr: float) -> Tensor:
        """Train on this rank's rows of a step. Gives the whole step's loss and gradient norm."""
        return self.update(self.accumulate(batch), lr)

    def update(self, loss: Tensor, lr: float) -> Tensor:
        gradients = [parallel.local(weight.grad) for weight in self.parameters.values()]
        sums = torch.stack([loss, torch.nn.utils.get_total_norm(gradients).square()])
        if self.world.size > 1:
            dist.all_reduce(sums)
        norm = sums[1].sqrt()
        self.optimizer.update(lr, (norm / self.clip).clamp(min=1) if self.clip else None)
        self.clear()
        return torch.stack([sums[0], norm])

    def accumulate(self, batch: Batch) -> Tensor:
        """Add the batch's gradient to the weights', and give this rank's share of the loss."""
        device, (rows, length) = self.world.device, batch.inputs.shape
        inputs, targets = to_device(batch.inputs, device), to_device(batch.targets, device)
        positions = None if batch.position_ids is None else to_device(batch.position_ids, device)
        self._cast()
        losses = []
        for start in range(0, rows, self.rows_at(length)):
            end = min(rows, start + self.rows_at(length))
            if self._exchange_once:
                parallel.set_last_micro_batch(self.model, end == rows)
            objective, entropy = self.model.loss(
                inputs[start:end],
                targets[start:end],
                self.z_loss,
                _segments(batch, start * length, end * length, device),
                None if positions is None else positions[start:end],
            )
            # FSDP2 averages over ranks, and the step wants their sum.
            (objective * (self.world.size / batch.step_targets)).backward()
            losses.append(entropy)
        return torch.stack(losses).sum() / batch.step_targets

    def clear(self) -> None:
        for weight in self.parameters.values():
            weight.grad = None

    @contextmanager
    def any_shape(self) -> Iterator[None]:
        """Eager, and on attention kernels that build nothing for a new shape."""
        backend, self.model.backend = self.model.backend, SDPA
        try:
            with torch.compiler.set_stance("force_eager") if self.compiled else nullcontext():
                yield
        finally:
            self.model.backend = backend

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """For `model.token_losses`."""
        self._cast()
        try:
            with self.any_shape(), parallel.without_fp8(self.model), torch.no_grad():
                yield
        finally:
            parallel.reshard(self.model)


def _check_room(config: ModelConfig, world: World) -> None:
    needed = 16 * config.parameters / world.size  # weights, gradients and two moments
    if needed > world.memory:
        raise UserError(
            f"training {config.parameters:,} parameters takes over {needed / 1e9:.1f} GB for each of "
            f"{world.size} ranks, and {world.device_name} has {world.memory / 1e9:.1f} GB. "
            "Use more GPUs or a smaller model."
        )


def _segments(batch: Batch, start: int, end: int, device: torch.device) -> Segments | None:
    if batch.cu_seqlens is None:
        return None
    edges = batch.cu_seqlens.numpy()
    return Segments(edges[(start <= edges) & (edges <= end)] - start, device)
