"""The chain of stages, and which run a recipe means. Commands, flows and `ddpipe.batches` all come through here.

check -> tokenize -> (find new documents) -> histograms -> decompose -> plan -> run
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from ddpipe.data.histogram import Histogram, histograms
from ddpipe.data.progress import Progress, silent
from ddpipe.data.snapshot import Snapshot, new_documents
from ddpipe.data.tokenize import Tokenized, list_corpus, tokenize
from ddpipe.errors import UserError
from ddpipe.eval.tasks import check_tasks, named_tasks
from ddpipe.jobs.cluster import Cluster
from ddpipe.layout.layout import Layout, build_layout
from ddpipe.recipe import Recipe, Site, override
from ddpipe.runs.models import model_config, starts_as_before
from ddpipe.runs.run import Run, all_runs, latest_run
from ddpipe.schedule.plan import Plan, pinned_plan
from ddpipe.schedule.planner import make_plan
from ddpipe.store.files import DamagedError, Store
from ddpipe.store.locks import preparing

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Stage(Protocol):
    def __call__(self, name: str, work: Callable[[], Result]) -> Result:
        """Do a stage's work. A flow makes a Prefect task of it."""


def plainly(name: str, work: Callable[[], Result]) -> Result:
    return work()


class Prepared(NamedTuple):
    tokenized: Tokenized
    layout: Layout
    histogram: Histogram


class Choice(NamedTuple):
    run: Run
    reason: str = "This recipe has been trained on this corpus."
    """Why no new run was started, where `run` is a finished one."""


@dataclass(frozen=True)
class Pipeline:
    """Every stage skips what is stored, so calling one again costs little."""

    site: Site
    cluster: Cluster
    progress: Progress
    stage: Stage

    @property
    def store(self) -> Store:
        return Store.of(self.site)

    def tokenize(self, recipe: Recipe, scored: bool = False, new: Sequence[Recipe] = ()) -> Tokenized:
        """What could stop a run later is tried first, from the cheapest to the dearest: its tasks if it will be
        `scored`, and the models of the `new` runs."""
        named_tasks(recipe.eval.tasks if scored else ())
        corpus = list_corpus(recipe, self.site)
        for own in new:
            model_config(own.model, 1, own.layout.max_length)
        if scored:
            self._fetch_tasks(recipe)
        return self.stage("tokenize", lambda: tokenize(recipe, self.site, corpus, self.cluster, self.progress))

    def histograms(self, snapshot: Snapshot) -> Histogram:
        return self.stage("histograms", lambda: histograms(self.site, snapshot, self.cluster, self.progress))

    def layout(self, recipe: Recipe, snapshot: Snapshot) -> Layout:
        return self.stage("decompose", lambda: build_layout(recipe, self.site, snapshot, self.cluster, self.progress))

    def plan(self, recipe: Recipe, snapshot: Snapshot, planner: Callable[..., Any] = make_plan) -> Any:
        self.histograms(snapshot)  # a plan's report needs them
        layout = self.layout(recipe, snapshot)
        return self.stage("plan", lambda: planner(recipe, self.site, layout))

    def choose_run(self, recipe: Recipe, fresh: bool = False) -> Choice:
        """The recipe's latest run if that is unfinished, or if too little has changed. Else a new one."""
        last = None if fresh else latest_run(self.store, recipe)
        if last and not last.finished:  # new data must not orphan it, and its corpus and model may be gone
            log.info(f"Resuming the unfinished run {last.name} on its own snapshot. --fresh starts on today's data.")
            self._fetch_tasks(recipe)
            return Choice(self._mended(last))
        if not last or not starts_as_before(self.store, last):
            return self._start(recipe, self.tokenize(recipe, scored=True, new=[recipe]).snapshot)

        corpus = new = self.tokenize(recipe, scored=True).snapshot
        if last.corpus == corpus.id:
            return Choice(self._mended(last), f"The corpus has not changed since {last.name}.")
        continuing = recipe.operations.on_new_data == "continue"
        if needed := recipe.operations.min_new_tokens or int(continuing):
            arguments = self.site, corpus, last.corpus, self.cluster, self.progress
            new = self.stage("find new documents", lambda: new_documents(*arguments))
            if new.tokens < needed:
                return Choice(last, f"{new.tokens:,} tokens are new since {last.name}; {needed:,} are needed.")
        if not continuing:
            return self._start(recipe, corpus)
        if isinstance(plan := self.plan(recipe, new, _plan_that_fits), str):
            return Choice(last, f"The documents that are new since {last.name} do not fill a step: {plan}")
        log.info(f"Continuing {last.name} on {new.tokens:,} new tokens.")
        return self._started(recipe, plan, corpus, continues=last.name)

    def _start(self, recipe: Recipe, corpus: Snapshot) -> Choice:
        return self._started(recipe, self.plan(recipe, corpus), corpus)

    def _started(self, recipe: Recipe, plan: Plan, corpus: Snapshot, continues: str | None = None) -> Choice:
        for warning in plan.warnings:
            log.warning(warning)
        return Choice(Run.start(self.store, recipe, plan.id, plan.snapshot, corpus.id, continues))

    def _fetch_tasks(self, recipe: Recipe) -> None:
        if recipe.eval.tasks:
            self.stage("check tasks", lambda: check_tasks(recipe.eval, self.site))

    def _mended(self, run: Run) -> Run:
        """What `verify` has set aside is built again, as far as today's corpus still has it."""
        if not _is_whole(self.store, run.plan):
            self.plan(run.recipe, self.tokenize(run.recipe).snapshot)
        if not run.finished:
            self.add_checks(run.recipe, Plan.load(self.store, run.plan))
        return run

    def add_checks(self, recipe: Recipe, plan: Plan) -> None:
        """To a layout that was stored without them. It needs no corpus."""
        if not Layout.load(self.store, plan.layout).checked:
            log.info("Adding checks to this plan's indexes, which reads its tokens once.")
            self.layout(recipe, Snapshot.load(self.store, plan.snapshot))


@contextmanager
def pipeline(site: Site, progress: Progress = silent, stage: Stage = plainly, **dask: bool) -> Iterator[Pipeline]:
    """`gc` is held off until the end, by when a run or a pin keeps the data. `dask` is for `Cluster`."""
    with preparing(site), Cluster(site, **dask) as cluster:
        yield Pipeline(site, cluster, progress, stage)


def prepare(recipe: Recipe, site: Site, progress: Progress = silent, spawn: bool = True) -> Prepared:
    with pipeline(site, progress, spawn=spawn) as stages:
        tokenized = stages.tokenize(recipe)
        return Prepared(tokenized, stages.layout(recipe, tokenized.snapshot), stages.histograms(tokenized.snapshot))


def plan_recipe(recipe: Recipe, site: Site, progress: Progress = silent, spawn: bool = True) -> Plan:
    """The plan for the corpus as it is today."""
    with pipeline(site, progress, spawn=spawn) as stages:
        plan: Plan = stages.plan(recipe, stages.tokenize(recipe).snapshot)
        return plan


def choose_run(recipe: Recipe, site: Site, fresh: bool = False, progress: Progress = silent) -> Run:
    with pipeline(site, progress) as stages:
        return stages.choose_run(recipe, fresh).run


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


def _plan_that_fits(recipe: Recipe, site: Site, layout: Layout) -> Plan | str:
    """The recipe's budget was set for the whole corpus, so for new documents it is only a cap."""
    for attempt in (recipe, override(recipe, {"schedule.steps": None, "schedule.tokens": None})):
        try:
            return make_plan(attempt, site, layout)
        except DamagedError:
            raise
        except UserError as error:
            problem = str(error)
    return problem
