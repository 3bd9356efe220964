"""The data stages, and the ways in which commands and flows chain them."""

import logging
from dataclasses import dataclass

from ddpipe.cluster import Cluster
from ddpipe.data.histogram import Histogram, histograms
from ddpipe.data.layout import Layout, decompose
from ddpipe.data.novelty import new_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenize import Tokenized, tokenize
from ddpipe.errors import UserError
from ddpipe.locks import preparing
from ddpipe.pins import pinned_plan
from ddpipe.progress import Progress, silent
from ddpipe.recipe import Recipe, Site
from ddpipe.runs import Run, all_runs, unfinished_run
from ddpipe.schedule.plan import Plan
from ddpipe.schedule.planner import make_plan
from ddpipe.storage import DamagedError, Store

__all__ = [
    "Prepared", "choose_run", "decompose", "histograms", "make_plan", "new_documents",
    "plan_recipe", "prepare", "preparing", "tokenize", "trained_plan",
]  # fmt: skip

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    tokenized: Tokenized
    layout: Layout
    histogram: Histogram


def prepare(recipe: Recipe, site: Site, progress: Progress = silent, spawn: bool = True) -> Prepared:
    with preparing(site), Cluster(site, spawn=spawn) as cluster:
        tokenized = tokenize(recipe, site, cluster, progress)
        layout = decompose(recipe, site, tokenized.snapshot, cluster, progress)
        return Prepared(tokenized, layout, histograms(site, tokenized.snapshot, cluster, progress))


def plan_recipe(recipe: Recipe, site: Site, progress: Progress = silent, spawn: bool = True) -> Plan:
    """The plan for the corpus as it is today."""
    with preparing(site):
        return make_plan(recipe, site, prepare(recipe, site, progress, spawn).layout)


def choose_run(recipe: Recipe, site: Site, fresh: bool = False, progress: Progress = silent) -> Run:
    """The recipe's unfinished run, or else the run for today's corpus."""
    store = Store.of(site)
    with preparing(site):
        if not fresh and (run := unfinished_run(store, recipe)):
            log.info(f"Resuming the unfinished run {run.name} on its own snapshot. --fresh starts on today's data.")
            if not _is_whole(store, run.plan):
                plan_recipe(recipe, site, progress)  # rebuilds whatever today's corpus still has
            return run
        plan = plan_recipe(recipe, site, progress)
        for warning in plan.warnings:
            log.warning(warning)
        return Run.start(store, recipe, plan.id, plan.snapshot)


def trained_plan(recipe: Recipe, site: Site, run_name: str | None, progress: Progress = silent) -> Plan:
    """The plan that the recipe was last trained on, which may be of an older corpus. Failing that, today's."""
    store = Store.of(site)
    runs = [run for run in all_runs(store) if run.recipe.data_key == recipe.data_key]
    if run_name:
        names = ", ".join(run.name for run in runs) or "none"
        if not (runs := [run for run in runs if run_name in (run.name, run.id)]):
            raise UserError(f"this recipe has no run {run_name!r}. Its runs are: {names}.")
    if runs:
        log.info(f"Using the plan of the run {runs[-1].name}.")
    id = runs[-1].plan if runs else pinned_plan(store, recipe)
    return Plan.load(store, id) if id else plan_recipe(recipe, site, progress)


def _is_whole(store: Store, plan_id: str) -> bool:
    try:
        plan = Plan.load(store, plan_id)
        shards, groups = Snapshot.load(store, plan.snapshot).shards, Layout.load(store, plan.layout).groups
    except DamagedError:
        return False
    needed = {shard.key: shard.size for shard in shards} | {group.index.key: group.index.size for group in groups}
    return (
        store.exists(plan.tokenizer.key) and needed.items() <= (store.sizes("shards") | store.sizes("indexes")).items()
    )
