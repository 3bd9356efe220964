"""Upkeep of a store: finding its damaged files, and removing those that nothing needs.

Both follow the dependencies that artifacts declare, so a new kind of artifact needs no code here.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import NamedTuple

from ddpipe.data.progress import Progress
from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.runs.catalog import KINDS
from ddpipe.runs.checkpoints import damaged_files
from ddpipe.runs.migration import migrate
from ddpipe.runs.run import all_runs
from ddpipe.store.artifacts import Artifact, Blobs, all_needs, find_artifact, generated_files, kind_of
from ddpipe.store.files import PARTIAL, QUARANTINE, Store
from ddpipe.store.locks import collecting, preparing


class Findings(NamedTuple):
    checked: int
    damaged: list[str]
    missing: list[str]
    runs: dict[str, list[str]]
    """For each of those files, the runs whose data it is part of."""


def _opened(site: Site) -> Store:
    store = Store.of(site)
    if not any(kind.stored_files(store) for kind in KINDS.values()):
        raise UserError(
            f"{store.address} holds no prepared data. Give the --workspace or --store that you prepared in."
        )
    migrate(site)
    return store


def _stored_files(store: Store) -> dict[str, int]:
    """Records come before blobs, so that an interrupted `gc` leaves no record without its files."""
    folders = sorted(KINDS, key=lambda folder: (isinstance(KINDS[folder], Blobs), folder))
    return {key: size for folder in folders for key, size in KINDS[folder].stored_files(store).items()}


def _expected_keys(store: Store) -> set[str]:
    return {key for kind in KINDS.values() if not isinstance(kind, Blobs) for key in kind.expected_keys(store)}


def _is_rebuildable(key: str) -> bool:
    return isinstance(kind := kind_of(key), Blobs) or kind.rebuildable


def _is_root(key: str) -> bool:
    return not isinstance(kind := kind_of(key), Blobs) and kind.is_root and not key.endswith(PARTIAL)


def verify(site: Site, progress: Progress) -> Findings:
    """A damaged file that can be rebuilt is moved to damaged/, so that the next preparation finds it missing."""
    store = _opened(site)
    with preparing(site), ThreadPoolExecutor(8) as pool:
        keys, damaged = [key for key in _stored_files(store) if _can_be_checked(key)], []
        for done, (key, whole) in enumerate(zip(keys, pool.map(lambda key: _is_whole(store, key), keys), strict=True)):
            progress("verify", done + 1, len(keys))
            if not whole:
                damaged.append(key)
        roots = [root for key in keys if _is_root(key) and key not in damaged and (root := find_artifact(store, key))]
        needs = {needed.key for needed in all_needs(store, roots, history=True)}
        missing = sorted((needs | _expected_keys(store)) - set(keys))
        runs: dict[str, list[str]] = {}
        for run in all_runs(store) if damaged or missing else ():
            for key in sorted({*damaged, *missing} & {needed.key for needed in all_needs(store, [run], history=True)}):
                runs.setdefault(key, []).append(run.name)
        for key in filter(_is_rebuildable, damaged):
            store.move(key, f"{QUARANTINE}/{key}")
    # A damaged checkpoint stays where it is: the trainer skips it, and resumes from the last whole one.
    checkpoints = [damaged_files(store, run) for run in all_runs(store)]
    damaged += [key for _, found in checkpoints for key in found]
    return Findings(len(keys) + sum(checked for checked, _ in checkpoints), damaged, missing, runs)


def _can_be_checked(key: str) -> bool:
    return not key.endswith(PARTIAL) and (not isinstance(kind := kind_of(key), Blobs) or kind.content_addressed)


def _is_whole(store: Store, key: str) -> bool:
    if isinstance(kind_of(key), Blobs):
        return store.id_of(key) == PurePosixPath(key).stem
    try:
        nodes: list[str] = []  # a record that leads to a damaged list is itself whole
        return find_artifact(store, key, nodes) is not None or bool(nodes)
    except UserError:  # a later release wrote it
        if _is_rebuildable(key):
            raise
        return False


def collect_garbage(site: Site, dry_run: bool) -> dict[str, int]:
    """Returns the files removed, with their sizes. Runs' own files are never among them."""
    store = _opened(site)
    with collecting(site):
        files = _stored_files(store)
        quarantined = generated_files(store, QUARANTINE)
        lost = {key.removeprefix(f"{QUARANTINE}/") for key in quarantined} - files.keys()
        stored = [key for key in files if not key.endswith(PARTIAL)]
        kept = _Reachable(store, stored, filter(_is_root, sorted({*stored, *lost, *_expected_keys(store)}))).keys
        garbage = {key: size for key, size in files.items() if key not in kept and _is_rebuildable(key)}
        last_copies = {f"{QUARANTINE}/{key}" for key in lost & kept}  # needed, and not rebuilt
        garbage |= {key: size for key, size in quarantined.items() if key not in last_copies}
        for key in () if dry_run else garbage:
            store.delete(key)
    return garbage


class _Reachable:
    """The roots, all that they refer to, and the artifacts that are kept with any of those."""

    def __init__(self, store: Store, stored: list[str], roots: Iterable[str]) -> None:
        self.store, self.stored, self.keys = store, set(stored), set[str]()
        self._add(roots, required=True)
        waiting = {
            key: set(conditions)
            for key in stored
            if key not in self.keys
            and (artifact := find_artifact(store, key))
            and (conditions := artifact.kept_with(PurePosixPath(key).stem)) is not None
        }
        while ready := [key for key, conditions in waiting.items() if key not in self.keys and conditions <= self.keys]:
            self._add(ready, required=False)

    def _add(self, keys: Iterable[str], required: bool) -> None:
        """If what is `required` cannot be read, nothing may be removed."""
        pending = [(key, required) for key in keys]
        while pending:
            key, needed = pending.pop()
            if key not in self.keys:
                self.keys.add(key)
                if artifact := self._read(key, needed):
                    pending += [(dependency.key, needed) for dependency in artifact.needs()]
                    pending += [(earlier, needed) for earlier in artifact.builds_on()]
                    pending += [(retained, False) for retained in artifact.retains()]

    def _read(self, key: str, needed: bool) -> Artifact | None:
        if isinstance(kind_of(key), Blobs):
            return None
        artifact = find_artifact(self.store, key, nodes := list[str]())
        self.keys.update(nodes)
        if artifact:
            return artifact
        if not needed:
            return None
        if not _is_root(key):
            remedy = "remove the runs that use it"
        elif key in self.stored:
            remedy = "delete that file"
        else:
            left = f"{QUARANTINE}/{key}" if _is_rebuildable(key) else key.rpartition("/")[0]
            remedy = f"delete {self.store.path(left)}"
        raise UserError(
            f"{self.store.path(key)} is {'damaged' if key in self.stored else 'missing'}, so the data that it needs is "
            f"unknown. Run its recipe again, or {remedy} to let the data go."
        )
