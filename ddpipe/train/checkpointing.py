"""Writes checkpoints in the background, and resumes from them on any number of ranks.

Each rank of the first FSDP shard group writes its shards as safetensors, and each rank reads only the rows that it
needs. torch.distributed.checkpoint would need a pickle, a shared folder, and a second copy of the weights for `eval`
and `export` to read.
"""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import torch
from safetensors import safe_open
from torch import Tensor

from ddpipe.data.tokenizer import TokenizerSpec, tokenizer_json
from ddpipe.model.lora import ALPHA, conv1d_layers, is_factor
from ddpipe.ranks.world import ProcessGroup, new_host_group
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.manifest import MANIFEST, TOKENIZER, BaseWeights, Lora, Manifest
from ddpipe.runs.weights import write_part
from ddpipe.store.files import QUARANTINE, Store, file_id
from ddpipe.train.health import HEALTH, Health
from ddpipe.train.train_step import TrainStep

log = logging.getLogger(__name__)


def restore(train_step: TrainStep, checkpoints: Checkpoints) -> tuple[int, int] | None:
    """Loads the newest intact checkpoint. Returns its step, and the number of updates that its optimizer had made."""
    world = train_step.world
    for step in world.on_rank_0(checkpoints.steps):
        manifest = world.on_rank_0(partial(checkpoints.manifest, step))
        damaged = _damaged(checkpoints, step, manifest, train_step) if manifest else [MANIFEST]
        if manifest and not damaged:
            return step, _load(train_step, checkpoints, step, manifest)
        log.warning(
            "The checkpoint at step %d is not whole (%s: missing or damaged), so it is moved to %s/ and skipped.",
            step,
            ", ".join(damaged),
            QUARANTINE,
        )
        world.on_rank_0(partial(checkpoints.set_aside, step))
    return None


def saved_health(checkpoints: Checkpoints, step: int) -> Health | None:
    """That of a checkpoint that `restore` has checked. Earlier releases saved none."""
    manifest = checkpoints.manifest(step)
    if not manifest or HEALTH not in manifest.files:
        return None
    return Health.model_validate_json((checkpoints.folder(step) / HEALTH).read_bytes())


def inherit(train_step: TrainStep, parent: Checkpoints, step: int | None) -> int | None:
    """Loads another run's checkpoint, by default its last. Returns its optimizer's updates, or None if damaged."""
    step = step or train_step.world.on_rank_0(lambda: max(parent.steps(marked=True), default=0))
    manifest = train_step.world.on_rank_0(partial(parent.manifest, step))
    intact = manifest and not _damaged(parent, step, manifest, train_step)
    return _load(train_step, parent, step, manifest) if manifest and intact else None


def _load(train_step: TrainStep, checkpoints: Checkpoints, step: int, manifest: Manifest) -> int:
    # A LoRA run that extends the context trains embeddings and norms, which its parent may have left as in the base.
    only_factors = manifest.lora and not manifest.lora.extends_context
    for kind, shards in (("weights", train_step.master_weights()), ("optimizer", train_step.optimizer.state())):
        if names := manifest.named(kind):  # a model that has cooled down has no optimizer state
            with ExitStack() as stack:
                opened = cache(lambda path: stack.enter_context(safe_open(path, "pt")))
                for name, shard in shards.items():
                    parameter = name if kind == "weights" else name.rpartition(".")[0]
                    if only_factors and not is_factor(parameter):
                        continue
                    slices = _file_slices(len(train_step.parameters[parameter]), len(names), train_step.shard_group)
                    parts = [opened(checkpoints.folder(step) / names[at]).get_slice(name)[rows] for at, rows in slices]
                    shard.copy_(torch.cat(parts).view(shard.shape) if parts else shard)
    updates = (step if manifest.updates is None else manifest.updates) if manifest.named("optimizer") else 0
    train_step.optimizer.set_step_count(updates)
    return updates


def _file_slices(count: int, files: int, group: ProcessGroup) -> Iterator[tuple[int, slice]]:
    """Locates this rank's shard of a tensor with `count` rows: yields the index of each file, and the rows in it."""
    wanted, per_file = group.shard_rows(count), -(-count // files)
    for at in range(wanted.start // per_file, -(-wanted.stop // per_file)) if wanted else ():
        yield at, slice(max(0, wanted.start - at * per_file), min(per_file, wanted.stop - at * per_file))


def _damaged(checkpoints: Checkpoints, step: int, manifest: Manifest, train_step: TrainStep) -> list[str]:
    """Fetches and checks a checkpoint's files, and returns the names of those that are missing or damaged.

    A machine needs only the files with its ranks' shards, and those ranks divide the work among them.
    """
    world, counts = train_step.world, {len(weight) for weight in train_step.parameters.values()}
    members = {
        ProcessGroup(rank % train_step.shard_group.size, train_step.shard_group.size) for rank in world.node_ranks
    }
    needed = {TOKENIZER} | ({HEALTH} & manifest.files.keys())
    for names in filter(None, map(manifest.named, ("weights", "optimizer"))):
        for member, count in itertools.product(members, counts):
            needed |= {names[at] for at, _ in _file_slices(count, len(names), member)}
    assigned = sorted(needed)[world.node_ranks.index(world.rank) :: len(world.node_ranks)]
    return sorted(set().union(*world.on_all(lambda: checkpoints.fetch(step, manifest, assigned))))


def _lora_record(train_step: TrainStep, base: BaseWeights) -> Lora:
    work, transposed = train_step.work, conv1d_layers(train_step.model)
    assert work.lora_rank
    return Lora(
        base=base, rank=work.lora_rank, alpha=ALPHA, extends_context=work.extends_context, transposed=transposed
    )


class AsyncCheckpointer:
    """Saves in a thread. Training waits only for the copy to host memory, and for a previous save that still runs."""

    def __init__(
        self,
        train_step: TrainStep,
        checkpoints: Checkpoints,
        tokenizer: TokenizerSpec,
        base: BaseWeights | None,
        prune: Callable[[int], list[int]],
        check_lease: Callable[[], None],
    ) -> None:
        """`base` is a LoRA run's. `prune` deletes old checkpoints, given the last step that is known to be healthy, and
        returns the steps that other runs read."""
        self.train_step, self.checkpoints, self.tokenizer = train_step, checkpoints, tokenizer
        self.lora = _lora_record(train_step, base) if base else None
        self.prune, self.check_lease = prune, check_lease
        # Two threads must not share a process group, since their messages would cross.
        self.world = dataclasses.replace(train_step.world, host_group=train_step.world.size > 1 and new_host_group())
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def save(self, step: int, health: Health, resumable: bool) -> None:
        self.wait()
        parts = {"weights": self.train_step.master_weights()}
        if resumable:
            parts["optimizer"] = self.train_step.optimizer.state()
        copies = {
            f"{kind}-{self.world.rank:05d}.safetensors": {
                name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()
            }
            for kind, tensors in parts.items()
            if self.world.rank < self.train_step.shard_group.size
        }
        records = {HEALTH: health.model_dump_json().encode()} if resumable else {}
        healthy_step = step if step == health.steps else health.healthy_step
        updates = self.train_step.optimizer.step_count()
        self._saving = self._thread.submit(self._write, step, updates, healthy_step, copies, records)

    def poll(self) -> None:
        """Raises the error of a save that has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _write(
        self, step: int, updates: int, healthy_step: int, parts: dict[str, dict[str, Tensor]], records: dict[str, bytes]
    ) -> None:
        written = self.world.on_all(lambda: self._write_shards(step, parts, records))
        files = {name: content for by_rank in written for name, content in by_rank.items()}
        self.world.on_rank_0(lambda: self._mark(step, updates, files))
        self.checkpoints.prune_copies(step, self.world.on_rank_0(lambda: self.prune(healthy_step)))

    def _write_shards(
        self, step: int, parts: dict[str, dict[str, Tensor]], records: dict[str, bytes]
    ) -> dict[str, str]:
        checkpoints, folder = self.checkpoints, self.checkpoints.folder(step)
        names = list(parts)
        for name in names:
            write_part(folder / name, parts.pop(name))
        if self.world.rank == 0:
            for name, content in (records | {TOKENIZER: tokenizer_json(checkpoints.store, self.tokenizer)}).items():
                Store(str(folder)).write(name, content)
                names.append(name)
            self.check_lease()
        for name in names:
            checkpoints.store.upload(checkpoints.key(step, name), folder / name)
        return {name: str(file_id(folder / name)) for name in names}

    def _mark(self, step: int, updates: int, files: dict[str, str]) -> None:
        self.check_lease()
        config = self.train_step.work.model
        manifest = Manifest(config=config, tokenizer=self.tokenizer, files=files, updates=updates, lora=self.lora)
        self.checkpoints.mark(step, manifest)
