"""Writing checkpoints in the background, and resuming from them on any number of ranks.

Each rank of the first shard group writes its own rows as safetensors, and each rank reads only its own. torch's
distributed checkpoints would need a pickle, a shared folder, and a second copy of the weights for `eval`
and `export` to read.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial

import torch
from safetensors import safe_open
from torch import Tensor

from ddpipe.data.tokenizer import TokenizerSpec, tokenizer_json
from ddpipe.ranks.world import Team, host_group
from ddpipe.runs.checkpoints import MANIFEST, TOKENIZER, Checkpoints, Manifest
from ddpipe.runs.weights import write_part
from ddpipe.store.files import Store, file_id
from ddpipe.train.stepper import Stepper

log = logging.getLogger(__name__)


def restore(stepper: Stepper, checkpoints: Checkpoints) -> tuple[int, int] | None:
    """Load the newest whole checkpoint. Gives its step, and the updates that its optimizer had made."""
    world = stepper.world
    for step in world.first(checkpoints.steps):
        manifest = world.first(partial(checkpoints.manifest, step))
        damaged = _damaged(checkpoints, step, manifest, stepper) if manifest else [MANIFEST]
        if manifest and not damaged:
            return step, _load(stepper, checkpoints, step, manifest)
        log.warning(
            "The checkpoint at step %d is not whole (%s: missing or damaged), so it is passed over.",
            step,
            ", ".join(damaged),
        )
        world.first(partial(checkpoints.set_aside if manifest else checkpoints.discard, step))
    return None


def inherit(stepper: Stepper, parent: Checkpoints, step: int | None) -> int | None:
    """Load another run's checkpoint, by default its last. Gives its optimizer's updates, or None if it is not whole."""
    step = step or stepper.world.first(lambda: max(parent.steps(marked=True), default=0))
    manifest = stepper.world.first(partial(parent.manifest, step))
    whole = manifest and not _damaged(parent, step, manifest, stepper)
    return _load(stepper, parent, step, manifest) if manifest and whole else None


def _load(stepper: Stepper, checkpoints: Checkpoints, step: int, manifest: Manifest) -> int:
    for kind, shards in (("weights", stepper.weights()), ("optimizer", stepper.optimizer.moments())):
        if names := manifest.named(kind):  # a model that has cooled down has no optimizer state
            with ExitStack() as stack:
                opened = cache(lambda path: stack.enter_context(safe_open(path, "pt")))
                for name, shard in shards.items():
                    weight = stepper.parameters[name if kind == "weights" else name.rpartition(".")[0]]
                    runs = _runs(len(weight), len(names), stepper.shards)
                    parts = [opened(checkpoints.folder(step) / names[at]).get_slice(name)[rows] for at, rows in runs]
                    shard.copy_(torch.cat(parts).view(shard.shape) if parts else shard)
    updates = manifest.updates or step if manifest.named("optimizer") else 0
    stepper.optimizer.seek(updates)
    return updates


def _runs(count: int, files: int, team: Team) -> Iterator[tuple[int, slice]]:
    """Where this rank's rows of a tensor lie: in which of the files, and where in each."""
    wanted, each = team.rows(count), -(-count // files)
    for at in range(wanted.start // each, -(-wanted.stop // each)) if wanted else ():
        yield at, slice(max(0, wanted.start - at * each), min(each, wanted.stop - at * each))


def _damaged(checkpoints: Checkpoints, step: int, manifest: Manifest, stepper: Stepper) -> list[str]:
    """A machine needs only the files with its ranks' rows, and those ranks share out the fetching and checking."""
    world, counts = stepper.world, {len(weight) for weight in stepper.parameters.values()}
    teams = {Team(rank % stepper.shards.size, stepper.shards.size) for rank in world.neighbours}
    needed = {TOKENIZER}
    for names in filter(None, map(manifest.named, ("weights", "optimizer"))):
        needed |= {names[at] for team in teams for count in counts for at, _ in _runs(count, len(names), team)}
    mine = sorted(needed)[world.neighbours.index(world.rank) :: len(world.neighbours)]
    return sorted(set().union(*world.each(lambda: checkpoints.fetch(step, manifest, mine))))


class Saver:
    """Training waits only for the copy to host memory, and for the save before, if that still runs."""

    def __init__(
        self,
        stepper: Stepper,
        checkpoints: Checkpoints,
        tokenizer: TokenizerSpec,
        prune: Callable[[], None],
        check_lease: Callable[[], None],
    ) -> None:
        self.stepper, self.checkpoints, self.tokenizer = stepper, checkpoints, tokenizer
        self.prune, self.check_lease = prune, check_lease
        # Two threads must not share a group: their messages would cross.
        self.world = dataclasses.replace(stepper.world, group=stepper.world.size > 1 and host_group())
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def save(self, step: int, updates: int, resumable: bool) -> None:
        self.wait()
        parts = {"weights": self.stepper.weights()}
        if resumable:
            parts["optimizer"] = self.stepper.optimizer.moments()
        copies = {
            f"{kind}-{self.world.rank:05d}.safetensors": {
                name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()
            }
            for kind, tensors in parts.items()
            if self.world.rank < self.stepper.shards.size
        }
        self._saving = self._thread.submit(self._write, step, updates, copies)

    def poll(self) -> None:
        """Raise the cause if a save has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _write(self, step: int, updates: int, parts: dict[str, dict[str, Tensor]]) -> None:
        written = self.world.each(lambda: self._write_own(step, parts))
        files = {name: content for own in written for name, content in own.items()}
        self.world.first(lambda: self._mark(step, updates, files))
        self.checkpoints.prune_copies(step)

    def _write_own(self, step: int, parts: dict[str, dict[str, Tensor]]) -> dict[str, str]:
        checkpoints, folder = self.checkpoints, self.checkpoints.folder(step)
        names = list(parts)
        for name in names:
            write_part(folder / name, parts.pop(name))
        if self.world.rank == 0:
            Store(str(folder)).write(TOKENIZER, tokenizer_json(checkpoints.store, self.tokenizer))
            names.append(TOKENIZER)
            self.check_lease()
        for name in names:
            checkpoints.store.upload(checkpoints.key(step, name), folder / name)
        return {name: str(file_id(folder / name)) for name in names}

    def _mark(self, step: int, updates: int, files: dict[str, str]) -> None:
        self.check_lease()
        manifest = Manifest(config=self.stepper.model.config, tokenizer=self.tokenizer, files=files, updates=updates)
        self.checkpoints.mark(step, manifest)
        self.prune()
