"""The chain of stages, and which run a recipe means. Commands, flows and `ddpipe.batches` all come through here.

check -> tokenize -> (find new documents) -> histograms -> (duplicates, decontaminate) -> decompose -> plan -> run
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from ddpipe.data.contamination import Contamination, find_contamination
from ddpipe.data.duplicates import find_duplicates
from ddpipe.data.histogram import Histogram, histograms
from ddpipe.data.marks import Marks
from ddpipe.data.progress import Progress, silent
from ddpipe.data.snapshot import Snapshot, new_documents
from ddpipe.data.tokenize import Tokenized, list_corpus, tokenize
from ddpipe.errors import UserError
from ddpipe.eval.tasks import ReadyTask, check_tasks, named_tasks, sought_tasks
from ddpipe.jobs.cluster import Cluster
from ddpipe.layout.layout import Layout, build_layout
from ddpipe.layout.neighbours import check_installed
from ddpipe.ranks.launch import given_rank
from ddpipe.recipe import Recipe, Site, override
from ddpipe.recipe.ids import make_id, make_key
from ddpipe.runs.branches import Origin, origin_in, origin_of, warnings_on
from ddpipe.runs.models import check_model, starts_as_before
from ddpipe.runs.run import Run, all_runs, latest_run
from ddpipe.schedule.ancestry import used_spans
from ddpipe.schedule.mixture import largest_budget, unbounded_steps
from ddpipe.schedule.plan import Ancestor, Outlook, Plan, pinned_plan
from ddpipe.schedule.planner import make_plan, supply_of
from ddpipe.store.files import DamagedError, Store, file_id
from ddpipe.store.locks import preparing
from ddpipe.train.setup import check_ranks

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
    duplicates: Marks
    contamination: Contamination | None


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
        `scored`, and the ranks and models of the `new` runs."""
        named_tasks(recipe.eval.tasks if scored else ())
        if any(own.layout.kind == "iclm" for own in (recipe, *new)):
            check_installed()
        for own in new if self.site.nproc and not given_rank() else ():
            check_ranks(own.schedule.tokens_per_step, own.layout.max_length, self.site.nproc or 1, self.site)
        corpus = list_corpus(recipe, self.site)
        sets = scored and recipe.eval.validation and list_corpus(_validation_recipe(recipe), self.site)
        if sets and (both := corpus.addresses & sets.addresses):
            log.warning(f"{min(both)} is in eval.validation and is trained on too. Move it out of the sources.")
        for own in new:
            if not origin_of(own, self.site):
                check_model(own)
        if scored:
            self._fetch_tasks(recipe)
        sought_tasks(recipe, self.site)
        return self.stage("tokenize", lambda: tokenize(recipe, self.site, corpus, self.cluster, self.progress))

    def histograms(self, snapshot: Snapshot) -> Histogram:
        return self.stage("histograms", lambda: histograms(self.site, snapshot, self.cluster, self.progress))

    def duplicates(self, snapshot: Snapshot) -> Marks:
        return self.stage(
            "duplicates", lambda: find_duplicates(self.store, snapshot.shards, self.cluster, self.progress)
        )

    def contamination(self, recipe: Recipe, snapshot: Snapshot) -> Contamination | None:
        if not (tasks := sought_tasks(recipe, self.site)):
            return None
        work = self.store, snapshot, _id_of(tasks), lambda: {own.task.name: own.solved() for own in tasks}
        return self.stage("decontaminate", lambda: find_contamination(*work, self.cluster, self.progress))

    def layout(
        self, recipe: Recipe, snapshot: Snapshot, ancestors: Sequence[Ancestor] = (), corpus: Snapshot | None = None
    ) -> Layout:
        """Of the tokens that the ancestors have left. `corpus` is the whole, if `snapshot` is its new documents."""
        marks = self.duplicates(snapshot) if recipe.data.deduplicate else None, self.contamination(recipe, snapshot)

        def work() -> Layout:
            used = used_spans(self.store, ancestors, snapshot, corpus or snapshot, self.cluster, self.progress)
            return build_layout(recipe, self.site, snapshot, self.cluster, self.progress, used, *marks)

        return self.stage("decompose", work)

    def plan(self, recipe: Recipe, snapshot: Snapshot, origin: Origin | None = None) -> Plan:
        """A caller that will start the run gives its `origin`, since the parent may save again in the meantime."""
        self.histograms(snapshot)  # a plan's report needs them
        origin = origin or origin_of(recipe, self.site)
        ancestors = origin.ancestors if origin else []
        left = self.layout(recipe, snapshot, ancestors)
        if ancestors and (again := self._with_repeats(recipe, snapshot, left, ancestors)):
            return self.stage("plan", lambda: make_plan(again[0], self.site, again[1], ancestors, left))
        return self.stage("plan", lambda: make_plan(recipe, self.site, left, ancestors))

    def _with_repeats(
        self, recipe: Recipe, snapshot: Snapshot, left: Layout, ancestors: Sequence[Ancestor]
    ) -> tuple[Recipe, Layout] | None:
        """Where a branch asks for more than is left, and `max_repeats` allows a pass beyond its ancestors': the
        recipe and layout for going over all tokens again."""
        schedule, supply = recipe.schedule, supply_of(recipe, left)
        spare = schedule.max_repeats - Plan.load(self.store, ancestors[-1].plan).passes_by(ancestors[-1].steps)
        asked = schedule.budget or math.inf
        if spare < 0 or asked <= largest_budget(supply, schedule.model_copy(update={"max_repeats": 0})):
            return None
        seed = make_key("again", recipe.seed, len(ancestors)) >> 1  # or it would replay its parent's order
        again = override(recipe, {"schedule.max_repeats": spare, "seed": seed})
        whole = self.layout(again, snapshot)
        enough = min(asked, largest_budget(supply, schedule))  # repeating just what is left may go further
        return (again, whole) if largest_budget(supply_of(again, whole), again.schedule) >= enough else None

    def choose_run(self, recipe: Recipe, fresh: bool = False) -> Choice:
        """The recipe's latest run if that is unfinished, or if too little has changed. Else a new one."""
        choice = self._choose(recipe, fresh)
        self.add_validation(choice.run)
        return choice

    def _choose(self, recipe: Recipe, fresh: bool) -> Choice:
        last = None if fresh else latest_run(self.store, recipe)
        if last and not last.finished:  # new data must not orphan it, and its corpus and model may be gone
            log.info(f"Resuming the unfinished run {last.name} on its own snapshot. --fresh starts on today's data.")
            self._fetch_tasks(recipe)
            return Choice(self._mended(last))
        if not last or not starts_as_before(self.store, last):
            return self._start(recipe, self.tokenize(recipe, scored=True, new=[recipe]).snapshot)

        corpus = new = self.tokenize(recipe, scored=True).snapshot
        if last.sought and last.sought != _id_of(sought_tasks(recipe, self.site)):
            log.warning(
                f"The tasks of data.decontaminate have changed since {last.name} started, so it may have trained on "
                "their new examples. --fresh trains without them."
            )
        if last.corpus == corpus.id:
            return Choice(self._mended(last), f"The corpus has not changed since {last.name}.")
        continuing = recipe.operations.on_new_data == "continue"
        if needed := recipe.operations.min_new_tokens or int(continuing):
            arguments = self.site, corpus, last.corpus, self.cluster, self.progress, recipe.data.deduplicate
            new = self.stage("find new documents", lambda: new_documents(*arguments))
            if new.tokens < needed:
                return Choice(last, f"{new.tokens:,} tokens are new since {last.name}; {needed:,} are needed.")
        if not continuing:
            return self._start(recipe, corpus)
        if joined := [source.name for source in recipe.data.sources if source.group_by]:
            log.warning(f"A group of {joined[0]} that has gained records is a new document, with its old text too.")
        origin = origin_in(self.store, self._mended(last))
        self.histograms(new)
        layout = self.layout(recipe, new, origin.ancestors, corpus)
        plan = self.stage("plan", lambda: _plan_that_fits(recipe, self.site, layout, origin.ancestors))
        if isinstance(plan, str):
            return Choice(last, f"The documents that are new since {last.name} do not fill a step: {plan}")
        log.info(f"Continuing {last.name} on {new.tokens:,} new tokens.")
        return Choice(self.start(recipe, plan, corpus, origin))

    def _start(self, recipe: Recipe, corpus: Snapshot) -> Choice:
        origin = origin_of(recipe, self.site)
        return Choice(self.start(recipe, self.plan(recipe, corpus, origin), corpus, origin))

    def start(self, recipe: Recipe, plan: Plan, corpus: Snapshot, origin: Origin | None, quiet: bool = False) -> Run:
        for warning in warnings_on(recipe, plan, self.site):
            log.log(logging.DEBUG if quiet else logging.WARNING, warning)
        sought = _id_of(tasks) if (tasks := sought_tasks(recipe, self.site)) else None
        parent = origin[:3] if origin else ()
        return Run.start(self.store, recipe, plan.id, plan.snapshot, corpus.id, *parent, sought=sought)

    def add_validation(self, run: Run) -> None:
        """The sets as they are today. They are no part of the run's id, so they may change under it."""
        snapshot = None
        if run.recipe.eval.validation:
            own = _validation_recipe(run.recipe)
            work = own, self.site, list_corpus(own, self.site), self.cluster, self.progress
            snapshot = self.stage("tokenize validation", lambda: tokenize(*work)).snapshot.id
        if snapshot != run.validation:
            run.validation = snapshot
            run.save(self.store)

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
            self.layout(recipe, Snapshot.load(self.store, plan.snapshot))  # such a plan has no ancestors


@contextmanager
def pipeline(site: Site, progress: Progress = silent, stage: Stage = plainly, **dask: bool) -> Iterator[Pipeline]:
    """`gc` is held off until the end, by when a run or a pin keeps the data. `dask` is for `Cluster`."""
    with preparing(site), Cluster(site, **dask) as cluster:
        yield Pipeline(site, cluster, progress, stage)


def prepare(recipe: Recipe, site: Site, progress: Progress = silent, spawn: bool = True) -> Prepared:
    with pipeline(site, progress, spawn=spawn) as stages:
        tokenized = stages.tokenize(recipe)
        snapshot = tokenized.snapshot
        marks = stages.duplicates(snapshot), stages.contamination(recipe, snapshot)
        return Prepared(tokenized, stages.layout(recipe, snapshot), stages.histograms(snapshot), *marks)


def plan_recipe(recipe: Recipe, site: Site, progress: Progress = silent, spawn: bool = True) -> Plan:
    """The plan for the corpus as it is today."""
    with pipeline(site, progress, spawn=spawn) as stages:
        origin_of(recipe, site)  # before the costly work
        return stages.plan(recipe, stages.tokenize(recipe).snapshot)


def plan_or_outlook(recipe: Recipe, site: Site, progress: Progress = silent) -> Plan | Outlook:
    """For pricing a job from a sample of its corpus."""
    with pipeline(site, progress) as stages:
        origin, snapshot = origin_of(recipe, site), stages.tokenize(recipe).snapshot
        try:
            return stages.plan(recipe, snapshot, origin)
        except UserError:
            left, whole = (stages.layout(recipe, snapshot, own) for own in (origin.ancestors if origin else (), ()))
            if (recipe.schedule.budget or 0) <= (filled := largest_budget(supply_of(recipe, left), recipe.schedule)):
                raise
            steps = unbounded_steps(supply_of(recipe, whole), recipe.schedule)
            return Outlook(snapshot.id, snapshot.tokenizer, steps, filled)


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


def _id_of(tasks: Sequence[ReadyTask]) -> str:
    return make_id({own.task.name: list(map(file_id, own.paths)) for own in tasks})


def _validation_recipe(recipe: Recipe) -> Recipe:
    """The sets go through the same readers as the corpus, as the sources of a snapshot of their own."""
    data = recipe.data.model_copy(update={"sources": list(recipe.eval.validation.values())})
    return recipe.model_copy(update={"name": f"{recipe.name}-validation", "data": data})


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


def _plan_that_fits(recipe: Recipe, site: Site, layout: Layout, ancestors: Sequence[Ancestor]) -> Plan | str:
    """The recipe's budget was set for the whole corpus, so for new documents it is only a cap."""
    for attempt in (recipe, override(recipe, {"schedule.steps": None, "schedule.tokens": None})):
        try:
            return make_plan(attempt, site, layout, ancestors)
        except DamagedError:
            raise
        except UserError as error:
            problem = str(error)
    return problem
