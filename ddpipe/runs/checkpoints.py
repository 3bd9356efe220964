"""A run's checkpoints: finding, checking, fetching and removing them. Needs no torch.

With a remote store, the store holds the truth and the run's folder holds copies.
"""

import itertools
import json
import os
import re
import shutil
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddpipe.recipe import Site
from ddpipe.runs.manifest import MANIFEST, TOKENIZER, Manifest
from ddpipe.runs.metrics import HELD_OUT, METRICS, SAMPLES, TRAINER
from ddpipe.runs.run import COPY_MARK, Run
from ddpipe.store.files import QUARANTINE, Store, file_id


def _name(step: int) -> str:
    return f"checkpoints/step-{step:08d}"


def damaged_files(store: Store, run: Run) -> tuple[int, list[str]]:
    """Returns how many files the run's complete checkpoints have, and the keys of those that are missing or damaged."""
    count, damaged = 0, []
    for marker in sorted(key for key in store.sizes(f"{run.key}/checkpoints") if key.endswith(f"/{MANIFEST}")):
        manifest, folder = store.find(marker, Manifest), marker.removesuffix(MANIFEST)
        files = manifest.files if manifest else {}
        wrong = [folder + name for name, content in files.items() if store.id_of(folder + name) != content]
        if store.exists(marker):  # or a trainer has just removed the checkpoint
            count += 1 + len(files)
            damaged += wrong if manifest else [marker]
    return count, damaged


class Checkpoints:
    """A checkpoint is named by the number of steps done."""

    def __init__(self, run: Run, site: Site) -> None:
        self.store, self.run_key, self.run_dir = Store.of(site), run.key, run.folder(site)

    def folder(self, step: int) -> Path:
        return self.run_dir / _name(step)

    def key(self, step: int, name: str) -> str:
        return f"{self.run_key}/{_name(step)}/{name}"

    def steps(self, marked: bool = False) -> list[int]:
        """Newest first. Unless `marked` is set, they include checkpoints whose writing was cut short."""
        pattern = re.compile(r"/checkpoints/step-(\d+)/" + (re.escape(MANIFEST) if marked else "[^/]+") + "$")
        found = map(pattern.search, self.store.sizes(f"{self.run_key}/checkpoints"))
        return sorted({int(match[1]) for match in found if match}, reverse=True)

    def manifest(self, step: int) -> Manifest | None:
        return self.store.find(self.key(step, MANIFEST), Manifest)

    def fetch(self, step: int, manifest: Manifest, names: Iterable[str]) -> list[str]:
        """Makes sure that these files are in the checkpoint's local folder. Returns those that are missing or
        damaged."""

        def intact(name: str) -> bool:
            path = self.folder(step) / name
            if file_id(path) == manifest.files[name]:
                return True
            if not (self.store.remote and self.store.exists(self.key(step, name))):
                return False
            self.store.download(self.key(step, name), path)
            return file_id(path) == manifest.files[name]

        damaged = [name for name in names if not intact(name)]
        if not damaged:
            self._copy_manifest(step)
        return damaged

    def mark(self, step: int, manifest: Manifest) -> None:
        """Marks the checkpoint as complete. No rename is needed, since a file appears whole or not at all."""
        self.secure_metrics()
        self.store.save(self.key(step, MANIFEST), manifest)
        self._copy_manifest(step)

    def _copy_manifest(self, step: int) -> None:
        """Byte for byte, since its hash identifies the checkpoint to runs that start from it."""
        if self.store.remote:
            self.store.download(self.key(step, MANIFEST), self.folder(step) / MANIFEST)
            (self.run_dir / COPY_MARK).touch()

    def model(self, step: int) -> Path | None:
        """The checkpoint's folder, with all that loading the model needs, or None if that is not whole."""
        manifest = self.manifest(step)
        if not manifest or self.fetch(step, manifest, [TOKENIZER, *manifest.named("weights")]):
            return None
        return self.folder(step)

    def discard(self, step: int) -> None:
        self.store.delete(self.key(step, MANIFEST))  # first, so that what is left never looks complete
        for key in self.store.sizes(f"{self.run_key}/{_name(step)}"):
            self.store.delete(key)
        shutil.rmtree(self.folder(step), ignore_errors=True)

    def set_aside(self, step: int) -> None:
        """Moves a checkpoint that has diverged or is not whole to the run's `damaged/`, since it may still be of use.
        With a remote store, both the store's files and this machine's are kept. No earlier copy is replaced."""
        folder = self.folder(step)
        for number in itertools.count(1):
            kept = f"{QUARANTINE}/{folder.name}" + f"-{number}" * (number > 1)
            if not ((self.run_dir / kept).exists() or self.store.sizes(f"{self.run_key}/{kept}")):
                break
        keys = self.store.sizes(f"{self.run_key}/{_name(step)}") if self.store.remote else {}
        for key in sorted(keys, key=lambda key: key != self.key(step, MANIFEST)):
            self.store.move(key, f"{self.run_key}/{kept}/{key.rpartition('/')[2]}")
        if folder.is_dir():
            (self.run_dir / QUARANTINE).mkdir(exist_ok=True)
            folder.rename(self.run_dir / kept)

    def with_state(self) -> list[int]:
        """The steps that a branch can start from, newest first."""
        return [
            step
            for step in self.steps(marked=True)
            if (manifest := self.manifest(step)) and manifest.named("optimizer")
        ]

    def newest_up_to(self, step: int) -> int | None:
        """The newest step that a branch can start from, among those up to `step`."""
        return next((saved for saved in self.with_state() if saved <= step), None)

    def trained_with(self) -> dict[str, Any]:
        """How the trainer that last had this run was set up, if the run has a checkpoint to resume from."""
        key = f"{self.run_key}/{TRAINER}"
        with suppress(ValueError):  # a damaged record only costs choosing again
            if self.steps(marked=True) and self.store.exists(key):
                return dict(json.loads(self.store.read(key)))
        return {}

    def prune(self, keep: int, wanted: Container[int] = ()) -> None:
        """Deletes what is older than the `keep` newest checkpoints whose manifests are intact, unless it is wanted."""
        newest = list(itertools.islice(filter(self.manifest, self.steps(marked=True)), keep))
        for step in self.steps() if len(newest) == keep else ():
            if step < newest[-1] and step not in wanted:
                self.discard(step)

    def prune_copies(self, step: int, wanted: Iterable[int] = ()) -> None:
        """Of a remote store's checkpoints, a machine keeps only the newest and those that are wanted."""
        kept = set(map(self.folder, wanted))
        for folder in self.folder(step).parent.glob("step-*") if self.store.remote else ():
            if folder < self.folder(step) and folder not in kept:  # another rank may already be writing a later one
                shutil.rmtree(folder, ignore_errors=True)

    def secure_metrics(self) -> None:
        """Makes the metrics as durable as a checkpoint."""
        for name in (METRICS, HELD_OUT, TRAINER):
            if self.store.remote:
                self.store.upload(f"{self.run_key}/{name}", self.run_dir / name)
            else:
                with (self.run_dir / name).open("rb") as file:
                    os.fsync(file.fileno())

    def fetch_metrics(self) -> None:
        for name in (METRICS, HELD_OUT, TRAINER, SAMPLES) if self.store.remote else ():
            if self.store.exists(key := f"{self.run_key}/{name}"):
                self.store.download(key, self.run_dir / name)
