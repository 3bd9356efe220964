"""One training step. Nothing in it makes the host wait for a GPU."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.model.attention import SDPA, Segments, to_device
from ddpipe.ranks import parallel
from ddpipe.ranks.rows import sharing
from ddpipe.ranks.world import World
from ddpipe.recipe import Recipe, Site
from ddpipe.runs.models import weight_decay
from ddpipe.train import compiling
from ddpipe.train.estimate import ERROR, choose, no_room
from ddpipe.train.gpus import CPU, UNKNOWN, Gpu, recognise
from ddpipe.train.loader import Batch
from ddpipe.train.optimizer import AdamW, Muon
from ddpipe.train.setup import Work, check_ranks

log = logging.getLogger(__name__)


def this_machine(world: World, dtype: torch.dtype) -> Gpu:
    """As the estimates see it, and alike on all ranks."""
    kind = recognise(world.device_name) if world.device.type == "cuda" else CPU
    if not kind:
        log.info(f"{world.device_name} is not a known GPU, so the estimates take it for an A100 on PCIe.")
    here = (kind or UNKNOWN)._replace(name=world.device_name, memory=world.memory, node=len(world.neighbours))
    smallest = min(world.gather(here), key=lambda gpu: gpu.memory)
    return smallest.in_fp32() if dtype == torch.float32 else smallest


class Stepper:
    """A rank's model and optimizer, in the set-up that suits the work. The weights are still to be filled."""

    def __init__(
        self,
        work: Work,
        site: Site,
        world: World,
        *,
        decay: float = 0.1,
        clip: float | None = 1.0,
        z_loss: float = 1e-4,
        dtype: torch.dtype | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        rotary_only: bool = False,
    ) -> None:
        self.work, self.world, self.clip, self.z_loss = work, world, clip, z_loss
        self.dtype = dtype or world.fastest_dtype()
        if len(set(world.gather(world.device_name))) > 1:  # they draw other first weights, and round differently
            if site.shard_group not in (None, world.size):
                raise UserError(
                    "the GPUs are of several kinds, whose copies would drift apart. Leave out --shard-group."
                )
            site = site.model_copy(update={"shard_group": world.size})
        if site.compile is None:
            site = site.model_copy(update={"compile": compiling.by_default(work, self.dtype, world)})
        self.estimate = choose(work, this_machine(world, self.dtype), world.size, site)
        self.setup = setup = self.estimate.setup
        if self.estimate.memory > (1 + ERROR) * self.estimate.gpu.memory:  # nearer than that, a trial decides
            raise UserError(no_room(self.estimate, site))
        self.shards = world.team(setup.shard_group)
        self.model = parallel.build_model(work.model, world, self.dtype, setup.shard_group, setup.gathered, work.fp8)
        # Taken now, since the modules compute with copies.
        self.parameters = dict(self.model.named_parameters())
        own_copies = world.size == 1 and self.dtype != torch.float32
        self._cast = parallel.WorkingCopies(self.model, self.dtype).refresh if own_copies else lambda: None
        if setup.compiled:
            compiling.compile_model(self.model)
        self.compiled_error: float | None = None
        self.mix_order_off = False
        masks = self.model.rotary_rows() if rotary_only else {}
        self._still = {name: ~rows[self.shards.rows(len(rows))].to(world.device) for name, rows in masks.items()}
        self.changing = {name: self.parameters[name] for name in masks or self.parameters}
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(name in self.changing)
        matrices = {name: rows for name, rows in self.model.matrices().items() if name in self.changing}
        shared = self.changing, decay, betas
        self.optimizer = Muon(*shared, matrices, self.shards, self.dtype) if work.muon else AdamW(*shared)

    @classmethod
    def for_recipe(cls, recipe: Recipe, work: Work, site: Site, world: World, dtype: torch.dtype) -> Self:
        train = recipe.train
        check_ranks(work.tokens, recipe.layout.max_length, world.size, site)
        settings = {"decay": weight_decay(recipe), "clip": train.clip, "z_loss": train.z_loss, "betas": train.betas}
        return cls(work, site, world, dtype=dtype, rotary_only=train.weights == "rotary", **settings)  # type: ignore[arg-type]

    @property
    def precision(self) -> str:
        return "fp8" if self.work.fp8 else str(self.dtype).removeprefix("torch.")

    def verify(self, sizes: set[int]) -> None:
        """Hold what is compiled against eager kernels, on micro-batches of these sizes."""
        if self.setup.compiled:
            self._cast()
            self.compiled_error, turned_off = compiling.verify(self.model, self.world, sizes, self.precision)
            self.mix_order_off |= turned_off

    def weights(self) -> dict[str, Tensor]:
        return {name: parallel.local(weight) for name, weight in self.parameters.items()}

    def fill(self, whole: Iterable[tuple[str, Tensor]]) -> None:
        parallel.fill(self.weights(), whole, self.shards)

    def step(self, batch: Batch, lr: float) -> Tensor:
        """Train on this rank's rows of a step. Gives the whole step's loss and gradient norm."""
        return self.update(self.accumulate(batch), lr)

    def update(self, loss: Tensor, lr: float) -> Tensor:
        for name, rows in self._still.items():
            parallel.local(self.parameters[name].grad).transpose(0, -1).masked_fill_(rows, 0)
        gradients = [parallel.local(weight.grad) for weight in self.changing.values()]
        copies = self.world.size // self.shards.size
        sums = torch.stack([loss, torch.nn.utils.get_total_norm(gradients).square() / copies])
        if self.world.size > 1:
            dist.all_reduce(sums)
        norm = sums[1].sqrt()
        self.optimizer.update(lr, (norm / self.clip).clamp(min=1) if self.clip else None)
        self.clear()
        return torch.stack([sums[0], norm])

    def accumulate(self, batch: Batch) -> Tensor:
        """Add the batch's gradient to the weights', and give this rank's share of the loss."""
        setup, device, (rows, length) = self.setup, self.world.device, batch.inputs.shape
        inputs, targets = to_device(batch.inputs, device), to_device(batch.targets, device)
        positions = torch.arange(length, device=device).expand(rows, -1)
        positions = positions if batch.position_ids is None else to_device(batch.position_ids, device)
        self._cast()
        each, losses = setup.rows_of(length // batch.shared_by), []
        with (
            sharing(self.model, self.world.team(batch.shared_by), length) as own,
            parallel.paced(self.model, setup.tile(length), setup.recompute.get(length, 0)),
        ):
            for start in range(0, rows, each):
                end = min(rows, start + each)
                if self.world.size > 1:
                    parallel.set_last_micro_batch(self.model, end == rows, setup.gathered)
                objective, entropy = self.model.loss(
                    inputs[start:end, own],
                    targets[start:end, own],
                    self.z_loss,
                    _segments(batch, start * length, end * length, device),
                    positions[start:end, own],
                )
                # FSDP2 averages over ranks, and the step wants their sum.
                (objective * (self.world.size / batch.step_targets)).backward()
                losses.append(entropy)
        return torch.stack(losses).sum() / batch.step_targets

    def clear(self) -> None:
        for weight in self.parameters.values():
            weight.grad = None

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """For `model.token_losses`: eager, and on attention kernels that build nothing for a new shape."""
        self._cast()
        backend, self.model.backend = self.model.backend, SDPA
        eager = torch.compiler.set_stance("force_eager") if self.setup.compiled else nullcontext()
        try:
            with eager, parallel.without_fp8(self.model), torch.no_grad():
                yield
        finally:
            self.model.backend = backend
            parallel.reshard(self.model)


def _segments(batch: Batch, start: int, end: int, device: torch.device) -> Segments | None:
    if batch.cu_seqlens is None:
        return None
    edges = batch.cu_seqlens.numpy()
    return Segments(edges[(start <= edges) & (edges <= end)] - start, device)
