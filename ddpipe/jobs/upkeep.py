"""Looking after a store: its runs, its damaged files, and those that nothing needs."""

import re
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ddpipe.data.marks import Marks
from ddpipe.data.progress import Progress
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.sums import sums_key
from ddpipe.data.units import Receipt
from ddpipe.errors import UserError
from ddpipe.layout.layout import Layout
from ddpipe.recipe import Site
from ddpipe.runs import metrics
from ddpipe.runs.checkpoints import Checkpoints, damaged_files
from ddpipe.runs.lease import RunLease
from ddpipe.runs.run import Run, all_runs, run_records, waiting_branches
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import PARTIAL, DamagedError, Store
from ddpipe.store.locks import collecting, preparing

_OWN_NAME = re.compile(r"(damaged/)?\w+/\.?[0-9a-f]{32}(-[0-9a-f]{32})?\.(arrow|json|lz4|partial)")
_NAMED_BY_CONTENT = ("shards", "indexes", "tokenizers", "texts")
_OF_A_SNAPSHOT = ("snapshots", "histograms", "rejects")
_REBUILT = (
    *_NAMED_BY_CONTENT,
    *_OF_A_SNAPSHOT,
    "receipts",
    "counts",
    "layouts",
    "plans",
    "fingerprints",
    "heads",
    "used",
    "marks",
)


class Findings(NamedTuple):
    checked: int
    damaged: list[str]
    missing: list[str]
    runs: dict[str, list[str]]
    """For each of those files, the runs whose data it is part of."""


def _files(store: Store, *folders: str) -> dict[str, int]:
    """Only files with names that ddpipe gives: the user may keep a `shards/` of their own in the same place."""
    found = {key: size for folder in folders for key, size in sorted(store.sizes(folder).items())}
    return {key: size for key, size in found.items() if _OWN_NAME.fullmatch(key)}


def _roots(store: Store) -> list[str]:
    """Runs, plans served to other trainers, and each corpus's latest preparation."""
    return _records(store, "pins") + _records(store, "heads") + run_records(store)


def _check_exists(store: Store) -> None:
    if not _files(store, "tokenizers", "snapshots", "receipts"):
        raise UserError(
            f"{store.address} holds no prepared data. Give the --workspace or --store that you prepared in."
        )


def verify(site: Site, progress: Progress) -> Findings:
    """A damaged file that can be rebuilt is moved to damaged/, so that the next preparation misses it."""
    store = Store.of(site)
    _check_exists(store)
    with preparing(site), ThreadPoolExecutor(8) as pool:
        roots, files = _roots(store), [key for key in _files(store, *_REBUILT) if not key.endswith(PARTIAL)]
        keys, damaged = list(dict.fromkeys(files + roots)), []
        checks = pool.map(lambda key: _is_whole(store, key), keys)
        for done, (key, whole) in enumerate(zip(keys, checks, strict=True), 1):
            progress("verify", done, len(keys))
            if not whole:
                damaged.append(key)
        missing = sorted(set(_references(store, [store.body(key) for key in roots if key not in damaged])) - set(keys))
        runs: dict[str, list[str]] = {}
        for run in all_runs(store) if damaged or missing else ():
            root = {"snapshot": run.snapshot, "plan": run.plan}
            for key in sorted({*damaged, *missing}.intersection(_references(store, [root]))):
                runs.setdefault(key, []).append(run.name)
        for key in damaged:
            if key.startswith(_REBUILT):
                store.write(f"damaged/{key}", store.read(key))
                store.delete(key)
    # A damaged checkpoint stays where it is: the trainer passes over it, to the last whole one.
    saved = [damaged_files(store, run) for run in all_runs(store)]
    damaged += [key for _, found in saved for key in found]
    return Findings(len(keys) + sum(checked for checked, _ in saved), damaged, missing, runs)


def _is_whole(store: Store, key: str) -> bool:
    if key.startswith(_NAMED_BY_CONTENT) or key.endswith(".arrow"):
        return store.id_of(key) == PurePosixPath(key).stem
    try:
        return store.body(key) is not None
    except DamagedError:
        return False


def _references(store: Store, roots: list[dict[str, str]]) -> Iterator[str]:
    """The files that these records need, as far as they can be followed."""
    for id in {root["snapshot"] for root in roots}:  # many runs share one, and it may list many shards
        yield f"snapshots/{id}.json"
        if snapshot := store.find(f"snapshots/{id}.json", Snapshot):
            yield from (snapshot.tokenizer.key, *(shard.key for shard in snapshot.shards))
    plans = {root["plan"] for root in roots if "plan" in root}
    yield from (f"plans/{id}.json" for id in plans)
    for id in {plan.layout for id in plans if (plan := store.find(f"plans/{id}.json", Plan))}:
        yield f"layouts/{id}.json"
        if layout := store.find(f"layouts/{id}.json", Layout):
            yield from (group.index.key for group in layout.groups)


def collect_garbage(site: Site, dry_run: bool) -> dict[str, int]:
    """The files removed, with their sizes. Runs' own files are never among them."""
    store = Store.of(site)
    _check_exists(store)
    with collecting(site):
        needed = _needed(store)
        # Records go before the files that they vouch for, in case this is interrupted.
        folders = (
            "plans",
            "layouts",
            "receipts",
            *_OF_A_SNAPSHOT,
            *_NAMED_BY_CONTENT,
            "sums",
            "used",
            "marks",
            "scratch",
            "damaged",
        )
        garbage = {key: size for key, size in _files(store, *folders).items() if key not in needed}
        for key in () if dry_run else garbage:
            store.delete(key)
    return garbage


def _root(store: Store, key: str) -> dict[str, str]:
    try:
        return dict(store.body(key))
    except DamagedError:
        raise UserError(
            f"{store.path(key)} is damaged, so the data that it needs is unknown. "
            "Run its recipe again, or delete that file to let the data go."
        ) from None


def _needed(store: Store) -> set[str]:
    roots = [_root(store, key) for key in _roots(store)]
    # A later branch must be able to tell what each ancestor used, even one whose run has been removed.
    plans = [plan for root in roots if "plan" in root and (plan := store.find(f"plans/{root['plan']}.json", Plan))]
    for id in {ancestor.plan for plan in plans for ancestor in plan.ancestors}:
        roots.append({"plan": id, "snapshot": Plan.load(store, id).snapshot})
    live = {root[name] for root in roots for name in ("snapshot", "corpus", "validation") if root.get(name)}
    needed = set(_references(store, roots))
    for snapshot in (Snapshot.load(store, id) for id in live):
        needed |= {snapshot.tokenizer.key, *(shard.key for shard in snapshot.shards)}
        needed |= {f"{folder}/{snapshot.id}.json" for folder in _OF_A_SNAPSHOT}
        needed |= {sums_key(shard.id) for shard in snapshot.shards}
    for key in _records(store, "layouts"):
        if (layout := store.load(key, Layout)).snapshot in live:
            needed |= {key, *(group.index.key for group in layout.groups)}
    needed |= {key for key in _records(store, "plans") if store.body(key)["snapshot"] in live}
    for key in _records(store, "receipts"):
        if (receipt := store.find(key, Receipt)) and all(shard.key in needed for shard in receipt.shards):
            needed.add(key)
    for key in _records(store, "marks"):
        marks = store.find(key, Marks)
        if marks and marks.of and all(f"shards/{id}.arrow" in needed for id in marks.of):
            needed |= {key, *(own.key for own in marks.every)}
    return needed


def _records(store: Store, folder: str) -> list[str]:
    return [key for key in _files(store, folder) if key.endswith(".json")]


def list_runs(site: Site) -> list[dict[str, Any]]:
    store, rows = Store.of(site), []
    for run in all_runs(store):
        checkpoints, plan = Checkpoints(run, site), store.find(f"plans/{run.plan}.json", Plan)
        saved, steps = checkpoints.steps(marked=True), plan.steps if plan else None
        step = steps if run.finished else max([metrics.last_step(run.folder(site) / metrics.METRICS) + 1, *saved])
        state = "training" if RunLease(run, site).is_held() else "stopped" if step else "planned"
        rows.append(
            {
                "name": run.name,
                "state": "finished" if run.finished else state,
                "step": step,
                "steps": steps,
                "checkpoints": sorted(saved),
                "with_optimizer": sorted(checkpoints.with_state()),
                "parent": run.continues,
                "parent_step": run.parent_step,
                "bytes": sum(store.sizes(run.key).values()),
            }
        )
    return rows


def remove_run(site: Site, name: str, confirm: Callable[[str, int], object]) -> tuple[str, int]:
    """Gives the run's name and its bytes. `confirm` is told both, and may raise. Its tokens stay until `gc`."""
    store = Store.of(site)
    run = Run.named(store, name)

    def check() -> None:
        if branches := [own.name for own in waiting_branches(store, run)]:
            raise UserError(
                f"{run.name} is needed by unfinished runs that branch from it: {', '.join(branches)}. "
                "Finish or remove those first."
            )

    check()
    with RunLease(run, site):
        confirm(run.name, sum(store.sizes(run.key).values()))
        check()
        files = store.sizes(run.key)
        for key in sorted(files, key=lambda key: key.endswith("/run.json")):  # last, so that a rerun finds the rest
            store.delete(key)
    shutil.rmtree(run.folder(site), ignore_errors=True)
    return run.name, sum(files.values())
