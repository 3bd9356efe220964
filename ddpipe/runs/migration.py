"""Brings a store of format 1 or 2 to today's format. It tokenizes nothing, and changes no name, batch or checkpoint.

Each record is replaced whole, after any file that it needs, and the store's version is written last. So a migration
that is killed leaves a store that can be read, and the next one does what is left.
"""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from ddpipe.data.shard import read_columns
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.units import UnitManifest
from ddpipe.errors import UserError
from ddpipe.layout.index import INDEX_FORMAT, read_index, span_checksums, write_index
from ddpipe.layout.kinds import Tokens
from ddpipe.layout.layout import Layout
from ddpipe.recipe import Site
from ddpipe.runs.catalog import KINDS
from ddpipe.runs.lease import RunLease
from ddpipe.runs.pins import Pin
from ddpipe.runs.run import Run, all_runs, initial_weights_id
from ddpipe.schedule.plan import Ancestor, Plan
from ddpipe.store.arrow import view
from ddpipe.store.artifacts import Artifact, Blobs, generated_files, kind_of
from ddpipe.store.files import DamagedError, Store, check_format
from ddpipe.store.locks import collecting
from ddpipe.store.upgrades import OBSOLETE_FOLDERS, STORE_FORMAT, Json, old_run_id, upgrade

log = logging.getLogger(__name__)

VERSION_FILE = "format.json"


class StoreVersion(BaseModel):
    version: int


def migrate(site: Site) -> None:
    """Called before anything is written to a store. For one that is up to date, it costs one read."""
    store = Store.of(site)
    if _is_current(store):
        return
    if any(kind.stored_files(store) for kind in (Snapshot, UnitManifest, Run, Pin)):
        site.workspace.mkdir(parents=True, exist_ok=True)
        with FileLock(site.workspace / ".migration.lock"):
            if not _is_current(store):  # another process may have had the lock
                with collecting(site):
                    _check_no_trainer(site)
                    log.info(f"Upgrading {store.address} to format {STORE_FORMAT}.")
                    _rewrite(store)
                    store.save(VERSION_FILE, StoreVersion(version=STORE_FORMAT))
    else:
        store.save(VERSION_FILE, StoreVersion(version=STORE_FORMAT))


def _is_current(store: Store) -> bool:
    if found := store.find(VERSION_FILE, StoreVersion):
        check_format(found.version, store.address, STORE_FORMAT)
    return bool(found and found.version == STORE_FORMAT)


def _check_no_trainer(site: Site) -> None:
    for run in all_runs(Store.of(site)):
        if RunLease(run, site).has_living_holder():
            raise UserError(
                f"{Store.of(site).address} must be upgraded to format {STORE_FORMAT}, but an older ddpipe is still "
                f"training {run.name}. Let it end, or stop it with SIGTERM, which saves a checkpoint. "
                "Then run this again."
            )


def _rewrite(store: Store) -> None:
    records = [key for kind in KINDS.values() if not isinstance(kind, Blobs) for key in kind.stored_files(store)]
    store.each(lambda key: _rewrite_record(store, key), [key for key in records if key.endswith(".json")])
    for run in all_runs(store):
        _name_ancestors(store, run)
    for folder in OBSOLETE_FOLDERS:
        store.each(store.delete, generated_files(store, folder))


def _rewrite_record(store: Store, key: str) -> None:
    """A record that is damaged, or whose data is, stays as it is for `verify` to report."""
    with suppress(UserError, ValidationError, KeyError):
        version, old = store.read_record(key)
        if version == STORE_FORMAT:
            return
        new_key, body = upgrade(key, old)
        if new_key and not isinstance(kind := kind_of(new_key), Blobs):
            if artifact := _completed(store, kind.model_validate(body), old):
                artifact.write(store, new_key)
            else:
                new_key = None
        if new_key != key:
            store.delete(key)


def _completed(store: Store, artifact: Artifact, old: Json) -> Artifact | None:
    """Adds what takes reading other files. None drops the record."""
    match artifact:
        case Layout() if any(group["index"].get("format", 1) < INDEX_FORMAT for group in old["groups"]):
            _add_checksums(store, artifact)
        case UnitManifest() if old.get("doubts") is None and _is_imported(store, artifact):
            return None  # format 1 misread token files of 64-bit ids, so token files are imported again
        case Run(continues=None) if (name := artifact.recipe.model.from_pretrained) and Path(name).is_dir():
            with suppress(UserError):
                content = initial_weights_id(name)
                artifact.initial_weights = content if old_run_id(old, content) == artifact.id else "replaced"
    return artifact


def _is_imported(store: Store, manifest: UnitManifest) -> bool:
    """An imported document has no text. A shard that cannot be read has to be built again anyway."""
    try:
        return not all(view(read_columns(store, shard, "text_bytes")["text_bytes"]).all() for shard in manifest.shards)
    except DamagedError:
        return True


def _add_checksums(store: Store, layout: Layout) -> None:
    """The indexes of format 1 have none. Making them reads each shard once."""
    snapshot = Snapshot.load(store, layout.snapshot)
    shards = snapshot.shards
    for group in layout.groups:
        arrays = read_index(store, group.index)
        tokens = Tokens(store, [shards[number] for number in group.shards], snapshot.tokenizer.dtype.itemsize)
        lengths = arrays["length"] if layout.packed else np.repeat(layout.lengths, group.index.sequences)
        shard = arrays.get("shard", np.zeros(len(lengths), np.int64))
        arrays["place"] = arrays["place"] + span_checksums(tokens, shard, arrays["place"] >> 1, lengths)
        group.index.id, group.index.size = write_index(store, arrays)


def _name_ancestors(store: Store, run: Run) -> None:
    """In format 1, the plan of a run that continued another did not say so."""
    if not run.continues or not (plan := Plan.find(store, run.plan)) or plan.ancestors:
        return
    lineage = run.lineage(store)
    if lineage[-1].continues:
        run.lost_ancestor = lineage[-1].continues
        run.save(store)
    plans = (Plan.find(store, ancestor.plan) for ancestor in lineage[:0:-1])
    plan.ancestors = [Ancestor(plan=earlier.id, steps=earlier.steps) for earlier in plans if earlier]
    plan.save(store)
