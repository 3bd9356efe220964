"""Lists, accepts and removes a store's runs."""

import shutil
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.runs import metrics
from ddpipe.runs.base_weights import dependents_of
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.lease import RunLease
from ddpipe.runs.run import Run, all_runs, waiting_branches
from ddpipe.runs.verdicts import Verdict, standing_of, why_refused
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store


def list_runs(site: Site) -> list[dict[str, Any]]:
    store, rows = Store.of(site), []
    for run in all_runs(store):
        checkpoints, plan = Checkpoints(run, site), Plan.find(store, run.plan)
        saved, steps = checkpoints.steps(marked=True), plan.steps if plan else None
        step = steps if run.finished else max([metrics.last_step(run.folder(site) / metrics.METRICS) + 1, *saved])
        state = "training" if RunLease(run, site).is_held() else "stopped" if step else "planned"
        state, standing = "finished" if run.finished else state, standing_of(store, run)
        rows.append(
            {
                "name": run.name,
                "state": standing if standing in ("rejected", "diverged", "unjudged") else state,
                "reason": why_refused(store, run),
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


def accept_run(site: Site, name: str) -> Run:
    """Accepts a rejected or unjudged model, which makes it the one that its recipe's next run starts from."""
    store = Store.of(site)
    run = Run.named(store, name)
    match standing_of(store, run):
        case "accepted":
            raise UserError(f"{run.name} is already accepted. `ddpipe runs` shows the runs that were rejected.")
        case "diverged" | "unfinished" as standing:
            raise UserError(f"{run.name} has no final model to accept, since its state is `{standing}`.")
    run.restarted = datetime.now(UTC)
    run.save(store)
    (Verdict.find(store, run) or Verdict()).model_copy(update={"overruled": True}).save(store, run)
    return run


def remove_run(site: Site, name: str, confirm: Callable[[str, int], object]) -> tuple[str, int]:
    """Gives the run's name and its bytes. `confirm` is told both, and may raise. Its tokens stay until `gc`."""
    store = Store.of(site)
    run = Run.named(store, name)

    def check() -> None:
        if branches := [branch.name for branch in waiting_branches(store, run)]:
            raise UserError(
                f"{run.name} is needed by unfinished runs that branch from it: {', '.join(branches)}. "
                "Finish or remove those first."
            )
        if dependents := dependents_of(run, site):
            raise UserError(
                f"{run.name} is the base model of LoRA runs, or the teacher of runs that distil it: "
                f"{', '.join(dependents)}. Remove those first. To keep their models, export them before that."
            )

    check()
    with RunLease(run, site):
        confirm(run.name, sum(store.sizes(run.key).values()))
        check()
        files = store.sizes(run.key)
        for key in sorted(files, key=lambda key: key == Run.key_for(run.name)):  # last, so that a rerun finds the rest
            store.delete(key)
    shutil.rmtree(run.folder(site), ignore_errors=True)
    return run.name, sum(files.values())
