"""Writing checkpoints in the background, and resuming from them on any number of ranks.

Each rank writes its own rows as safetensors. torch's distributed checkpoints would need a pickle, a
shared folder, and a second copy of the weights for `eval` and `export` to read.
"""

import dataclasses
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from torch import Tensor

from ddpipe.data.tokenizer import TokenizerSpec, tokenizer_json
from ddpipe.ranks.parallel import fill
from ddpipe.ranks.world import World, host_group
from ddpipe.runs.checkpoints import MANIFEST, TOKENIZER, Checkpoints, Manifest, file_id
from ddpipe.runs.weights import read_parts, write_part
from ddpipe.store.files import Store
from ddpipe.train.stepper import Stepper

log = logging.getLogger(__name__)


def restore(stepper: Stepper, checkpoints: Checkpoints) -> tuple[int, int] | None:
    """Load the newest whole checkpoint. Gives its step, and the updates that its optimizer had made."""
    world = stepper.world
    for step in world.first(checkpoints.steps):
        manifest = world.first(partial(checkpoints.manifest, step))
        damaged = _damaged(checkpoints, step, manifest, world) if manifest else [MANIFEST]
        if manifest and not damaged:
            log.info("Resuming from the checkpoint at step %d.", step)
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
    whole = manifest and not _damaged(parent, step, manifest, stepper.world)
    return _load(stepper, parent, step, manifest) if manifest and whole else None


def _load(stepper: Stepper, checkpoints: Checkpoints, step: int, manifest: Manifest) -> int:
    for kind, shards in (("weights", stepper.weights()), ("optimizer", stepper.optimizer.moments())):
        if names := manifest.named(kind):  # a model that has cooled down has no optimizer state
            fill(shards, read_parts([checkpoints.folder(step) / name for name in names]), stepper.world)
    updates = manifest.updates or step if manifest.named("optimizer") else 0
    stepper.optimizer.seek(updates)
    return updates


def _damaged(checkpoints: Checkpoints, step: int, manifest: Manifest, world: World) -> list[str]:
    """Each machine needs every file, and its ranks share out the fetching and checking."""
    mine = manifest.named("")[world.neighbours.index(world.rank) :: len(world.neighbours)]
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
