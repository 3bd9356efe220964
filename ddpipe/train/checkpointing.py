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


def restore(stepper: Stepper, checkpoints: Checkpoints) -> int:
    """Load the newest whole checkpoint and give its step, or 0 if there is none."""
    world = stepper.world
    for step in world.first(checkpoints.steps):
        manifest = world.first(partial(checkpoints.manifest, step))
        damaged = _damaged(checkpoints, step, manifest, world) if manifest else [MANIFEST]
        if manifest and not damaged:
            for kind, shards in (("weights", stepper.weights()), ("optimizer", stepper.optimizer.moments())):
                if names := manifest.named(kind):  # the last checkpoint has no moments
                    fill(shards, read_parts([checkpoints.folder(step) / name for name in names]), world)
            stepper.optimizer.seek(step)
            log.info("Resuming from the checkpoint at step %d.", step)
            return step
        log.warning(
            "The checkpoint at step %d is not whole (%s: missing or damaged), so it is passed over.",
            step,
            ", ".join(damaged),
        )
        world.first(partial(checkpoints.set_aside if manifest else checkpoints.discard, step))
    return 0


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
        keep: int,
        check_lease: Callable[[], None],
    ) -> None:
        self.stepper, self.checkpoints, self.tokenizer = stepper, checkpoints, tokenizer
        self.keep, self.check_lease = keep, check_lease
        # Two threads must not share a group: their messages would cross.
        self.world = dataclasses.replace(stepper.world, group=stepper.world.size > 1 and host_group())
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None

    def save(self, step: int, resumable: bool) -> None:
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
        self._saving = self._thread.submit(self._write, step, copies)

    def poll(self) -> None:
        """Raise the cause if a save has failed."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _write(self, step: int, parts: dict[str, dict[str, Tensor]]) -> None:
        written = self.world.each(lambda: self._write_own(step, parts))
        files = {name: content for own in written for name, content in own.items()}
        self.world.first(lambda: self._mark(step, files))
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

    def _mark(self, step: int, files: dict[str, str]) -> None:
        self.check_lease()
        manifest = Manifest(config=self.stepper.model.config, tokenizer=self.tokenizer, files=files)
        self.checkpoints.mark(step, manifest)
        self.checkpoints.prune(self.keep)
