"""The chain of stages, and which run a recipe means. Commands, flows and `ddpipe.batches` all come through here.

    check -> tokenize -> (find new documents) -> histograms -> exclusions -> layout -> plan -> run

This is the only module that sees a whole recipe on the way to its batches. Each stage gets its own settings.
"""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from ddpipe.data.arrivals import by_arrival
from ddpipe.data.contamination import Contamination, find_contamination
from ddpipe.data.duplicates import find_duplicates
from ddpipe.data.exclusions import Exclusions, ShardExclusion
from ddpipe.data.executor import Executor
from ddpipe.data.filtering import Filtering
from ddpipe.data.histogram import Histogram, histograms
from ddpipe.data.listing import list_source
from ddpipe.data.near_duplicates import find_near_duplicates
from ddpipe.data.progress import Progress, silent
from ddpipe.data.repetitive import find_repetitive, repetition_profile
from ddpipe.data.snapshot import Snapshot, new_documents
from ddpipe.data.tokenize import Corpus, Tokenized, list_corpus, tokenize
from ddpipe.data.tokenizer import TokenizerSpec, resolve_tokenizer
from ddpipe.errors import UserError
from ddpipe.eval.tasks import ReadyTask, check_tasks, decontamination_tasks, files_id, named_tasks
from ddpipe.jobs.cluster import Cluster
from ddpipe.layout.holdout import holdout
from ddpipe.layout.kinds import KINDS, IndexSettings
from ddpipe.layout.layout import Layout, build_layout
from ddpipe.ranks.launch import given_rank
from ddpipe.recipe import Recipe, Site, override
from ddpipe.recipe.data import Data
from ddpipe.recipe.defaults import decides_batches
from ddpipe.recipe.ids import make_id, make_key
from ddpipe.recipe.schedule import PlanSettings
from ddpipe.runs.branches import (
    Origin,
    check_overlap,
    check_parent,
    continuation_of,
    origin_of,
    parents_tokenizer,
    warnings_on,
    with_parents_defaults,
)
from ddpipe.runs.migration import migrate
from ddpipe.runs.models import check_model, check_pretrained_weights, starts_as_before
from ddpipe.runs.pins import last_served
from ddpipe.runs.run import Run, runs_of
from ddpipe.runs.settings import for_corpus
from ddpipe.runs.tokenizers import chat_template_of, keep_settings, tokenizer_of
from ddpipe.schedule.ancestry import trained_spans, used_spans
from ddpipe.schedule.mixture import largest_budget, unbounded_steps
from ddpipe.schedule.overlap import find_overlap
from ddpipe.schedule.plan import Ancestor, Outlook, Plan, lineage
from ddpipe.schedule.planner import BudgetError, heavy_filters, make_plan, supply_of
from ddpipe.store.artifacts import is_complete
from ddpipe.store.files import Store, file_id
from ddpipe.store.locks import preparing
from ddpipe.train.setup import check_ranks, check_whole_rows

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Stage(Protocol):
    def __call__(self, name: str, work: Callable[[], Result]) -> Result:
        """Runs a stage's work. A flow wraps it in a Prefect task."""


def plainly(name: str, work: Callable[[], Result]) -> Result:
    return work()


class Prepared(NamedTuple):
    tokenized: Tokenized
    layout: Layout
    histogram: Histogram
    duplicates: Exclusions
    contamination: Contamination | None
    filtering: Filtering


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
    _validation_sets: dict[str, Snapshot] = field(default_factory=dict)

    @property
    def store(self) -> Store:
        return Store.of(self.site)

    @property
    def executor(self) -> Executor:
        return Executor(self.store, self.cluster, self.progress)

    def tokenize(
        self,
        recipe: Recipe,
        scored: bool = False,
        new: Sequence[Recipe] = (),
        continuing: bool = False,
        like: Run | None = None,
    ) -> Tokenized:
        """First checks what could stop a run later, the cheapest first: the tasks if it will be `scored`, and the ranks
        and models of the `new` runs. For `continuing` a model, new text is stored apart from the old. The
        tokenizer is read as it was for the run `like`, or else for a branch's parent."""
        named_tasks(recipe.eval.tasks if scored else ())
        for variant in (recipe, *new):
            KINDS[variant.layout.kind].check_installed()
        for variant in new if self.site.nproc and not given_rank() else ():
            check_ranks(variant.schedule.tokens_per_step, variant.layout.max_length, self.site.nproc or 1, self.site)
        corpus = list_corpus(recipe.data, self.site)
        for source in recipe.eval.validation.values():
            list_source(source)
        for variant in new:
            if not origin_of(variant, self.site):
                step = variant.schedule.tokens_per_step, variant.layout.max_length
                check_whole_rows(check_model(variant), *step, self.site.nproc or 1, self.site)
                check_pretrained_weights(variant.model)
        if scored:
            self._fetch_tasks(recipe)
        decontamination_tasks(recipe, self.site)
        if continuing:
            corpus = corpus._replace(units=by_arrival(corpus.units, self.store))
        earlier = tokenizer_of(self.store, like) if like else parents_tokenizer(recipe, self.site)
        spec = resolve_tokenizer(recipe.data, self.store, earlier)
        if any(source.messages_field for source in recipe.eval.validation.values()):
            chat_template_of(recipe.data.tokenizer, self.site)
        return self._tokenize("tokenize", recipe.name, recipe.data, spec, corpus)

    def _tokenize(self, stage: str, name: str, data: Data, spec: TokenizerSpec, corpus: Corpus) -> Tokenized:
        listing = self.site.workspace / "reports" / f"{name}-rejected.csv"
        template = chat_template_of(data.tokenizer, self.site) if data.has_conversations else None
        return self.stage(stage, lambda: tokenize(self.executor, data, spec, corpus, listing, template))

    def histograms(self, snapshot: Snapshot) -> Histogram:
        return self.stage("histograms", lambda: histograms(self.executor, snapshot))

    def duplicates(self, snapshot: Snapshot) -> Exclusions:
        return self.stage("duplicates", lambda: find_duplicates(self.executor, snapshot.shards))

    def contamination(self, recipe: Recipe, snapshot: Snapshot) -> Contamination | None:
        if not (tasks := decontamination_tasks(recipe, self.site)):
            return None
        work = self.executor, snapshot, _id_of(tasks), lambda: {ready.task.name: ready.solved() for ready in tasks}
        return self.stage("decontaminate", lambda: find_contamination(*work))

    def validation(self, recipe: Recipe, tokenizer: TokenizerSpec | None) -> Snapshot | None:
        """The validation sets as they are today. They go through the corpus's readers, as a snapshot of their own.
        `tokenizer` is the corpus's."""
        if not recipe.eval.validation:
            return None
        data = recipe.data.model_copy(update={"sources": list(recipe.eval.validation.values())})
        if (key := f"{data.model_dump_json()} {tokenizer}") not in self._validation_sets:
            files, name = list_corpus(data, self.site, test_splits=True), f"{recipe.name}-validation"
            spec = resolve_tokenizer(data, self.store, tokenizer)
            self._validation_sets[key] = self._tokenize("tokenize validation", name, data, spec, files).snapshot
        return self._validation_sets[key]

    def validation_copies(self, recipe: Recipe, snapshot: Snapshot) -> Exclusions | None:
        if not (sets := self.validation(recipe, snapshot.tokenizer)):
            return None
        copies = self.stage("validation copies", lambda: find_duplicates(self.executor, snapshot.shards, sets.shards))
        return copies.model_copy(update={"reason": "validation"})

    def repetitive(self, recipe: Recipe, snapshot: Snapshot) -> Exclusions | None:
        if (most := recipe.data.max_repetition) is None:
            return None
        return self.stage("repetition", lambda: find_repetitive(self.executor, snapshot, most))

    def near_duplicates(
        self, recipe: Recipe, snapshot: Snapshot, earlier: Sequence[Exclusions], ancestors: Sequence[Ancestor]
    ) -> Exclusions:
        """Documents that are scored on, or that the ancestors trained on, win over their near-copies."""
        sets = self.validation(recipe, snapshot.tokenizer)

        def work() -> Exclusions:
            trained, held_out = trained_spans(self.executor, ancestors), holdout(recipe.data.holdout).in_shard(0)
            known = {shard.id: shard for shard in (*snapshot.shards, *(shard for shard, _ in trained))}
            scored = [(shard, held_out) for shard in known.values() if recipe.data.holdout]
            scored += [
                (shard, ShardExclusion("validation", hash_fraction=1)) for shard in (sets.shards if sets else ())
            ]
            return find_near_duplicates(self.executor, snapshot, earlier, scored + trained)

        return self.stage("near-duplicates", work)

    def exclusions(self, recipe: Recipe, snapshot: Snapshot, ancestors: Sequence[Ancestor] = ()) -> list[Exclusions]:
        """What the recipe's filters leave out, in the order of `REASONS`. A new filter is added here."""
        filters = [
            self.duplicates(snapshot) if recipe.data.deduplicate else None,
            self.validation_copies(recipe, snapshot),
            holdout(recipe.data.holdout),
            self.contamination(recipe, snapshot),
            self.repetitive(recipe, snapshot),
        ]
        found = list(filter(None, filters))
        if recipe.data.deduplicate == "near":
            found.append(self.near_duplicates(recipe, snapshot, found, ancestors))
        return found

    def filtering(self, recipe: Recipe, snapshot: Snapshot, ancestors: Sequence[Ancestor] = ()) -> Filtering:
        """For the dataset report. Repetition is measured on a sample, unless the recipe filters by it."""
        found, sample = self.exclusions(recipe, snapshot, ancestors), recipe.data.max_repetition is None
        profile = self.stage("repetition profile", lambda: repetition_profile(self.executor, snapshot, sample))
        return Filtering(found, profile, recipe.data.max_repetition)

    def layout(
        self, recipe: Recipe, snapshot: Snapshot, ancestors: Sequence[Ancestor] = (), corpus: Snapshot | None = None
    ) -> Layout:
        """Lays out the tokens that the ancestors have not used. If `snapshot` has only new documents, `corpus` has
        all."""
        settings = IndexSettings.of(recipe.layout, recipe.seed)
        exclusions = self.exclusions(recipe, snapshot, ancestors)

        def work() -> Layout:
            used = used_spans(self.executor, ancestors, snapshot, corpus or snapshot)
            return build_layout(self.executor, snapshot, settings, [*exclusions, used], bool(recipe.data.weights))

        return self.stage("decompose", work)

    def new_documents(self, recipe: Recipe, corpus: Snapshot, since: str) -> Snapshot:
        work = self.executor, corpus, since, bool(recipe.data.deduplicate)
        return self.stage("find new documents", lambda: new_documents(*work))

    def plan(self, recipe: Recipe, corpus: Snapshot, origin: Origin | None = None, new: Snapshot | None = None) -> Plan:
        """A caller that will start the run gives its `origin`, since the parent may save again in the meantime.
        With `new`, only those documents are trained on, and the recipe's budget is merely a limit."""
        snapshot, origin = new or corpus, origin or origin_of(recipe, self.site)
        self.histograms(snapshot)  # a plan's report needs them
        settings, ancestors = recipe.plan_settings, origin.ancestors if origin else []
        if ancestors and not new and not self._has_run(recipe, snapshot):
            overlap = self.stage("find overlap", lambda: find_overlap(self.executor, ancestors, snapshot))
            check_overlap(overlap.shares, self._spare_repeats(recipe, ancestors) >= 0)
        left = self.layout(recipe, snapshot, ancestors, corpus)
        if not new and ancestors and (again := self._with_repeats(recipe, snapshot, left, ancestors)):
            return self.stage("plan", lambda: make_plan(self.store, *again, ancestors, left))
        if new and (settings.schedule.budget or 0) > largest_budget(supply_of(settings, left), settings.schedule):
            settings = override(recipe, {"schedule.steps": None, "schedule.tokens": None}).plan_settings
        return self.stage("plan", lambda: make_plan(self.store, settings, left, ancestors))

    def _has_run(self, recipe: Recipe, snapshot: Snapshot) -> bool:
        return any(run.snapshot == snapshot.id for run in runs_of(self.store, recipe))

    def _spare_repeats(self, recipe: Recipe, ancestors: Sequence[Ancestor]) -> int:
        """What `max_repeats` leaves for a branch that goes over its ancestors' tokens again. Below 0, it may not."""
        return recipe.schedule.max_repeats - Plan.load(self.store, ancestors[-1].plan).passes_by(ancestors[-1].steps)

    def _with_repeats(
        self, recipe: Recipe, snapshot: Snapshot, left: Layout, ancestors: Sequence[Ancestor]
    ) -> tuple[PlanSettings, Layout] | None:
        """If a branch asks for more than is left, and `max_repeats` allows a pass beyond its ancestors': the settings
        and the layout for going over all tokens again."""
        schedule, supply = recipe.schedule, supply_of(recipe.plan_settings, left)
        spare, asked = self._spare_repeats(recipe, ancestors), schedule.budget or math.inf
        if spare < 0 or asked <= largest_budget(supply, schedule.model_copy(update={"max_repeats": 0})):
            return None
        generation = len(lineage(self.store, ancestors))
        seed = make_key("again", recipe.seed, generation) >> 1  # or it would replay its parent's order
        again = override(recipe, {"schedule.max_repeats": spare, "seed": seed})
        settings, whole = again.plan_settings, self.layout(again, snapshot)
        enough = min(asked, largest_budget(supply, schedule))  # repeating just what is left may go further
        return (settings, whole) if largest_budget(supply_of(settings, whole), again.schedule) >= enough else None

    def choose_run(self, recipe: Recipe, fresh: bool = False) -> Choice:
        """The recipe's latest run if that is unfinished, or if too little has changed. Otherwise a new one."""
        choice = self._choose(with_parents_defaults(recipe, self.site), fresh)
        self.add_validation(choice.run)
        return choice

    def _choose(self, recipe: Recipe, fresh: bool) -> Choice:
        last = None if fresh else self._latest_run(recipe)
        if last and not last.finished:  # new data must not orphan it, and its corpus and model may be gone
            log.info(f"Resuming the unfinished run {last.name} on its own snapshot. --fresh starts on today's data.")
            self._fetch_tasks(recipe)
            return Choice(self._repaired(last))
        if not last or not starts_as_before(self.store, last):
            return self._start_anew(recipe, self.tokenize(recipe, scored=True, new=[recipe]).snapshot)

        as_before, continuing = last.defaults_for(recipe), recipe.operations.on_new_data == "continue"
        corpus = new = self.tokenize(as_before, scored=True, continuing=continuing, like=last).snapshot
        if last.decontaminated and last.decontaminated != self._tasks_id(as_before):
            log.warning(
                f"The tasks of data.decontaminate have changed since {last.name} started, so it may have trained on "
                "their new examples. --fresh trains without them."
            )
        if last.corpus == corpus.id:
            return Choice(self._repaired(last), f"The corpus has not changed since {last.name}.")
        if needed := recipe.operations.min_new_tokens or int(continuing):
            new = self.new_documents(as_before, corpus, last.corpus)
            if new.tokens < needed:
                return Choice(last, f"{new.tokens:,} tokens are new since {last.name}; {needed:,} are needed.")
        if not continuing:  # a new model gets today's defaults
            unchanged = as_before.data == recipe.data and corpus.tokenizer == resolve_tokenizer(recipe.data, self.store)
            return self._start_anew(recipe, corpus if unchanged else self.tokenize(recipe).snapshot)
        if joined := [source.name for source in recipe.data.sources if source.group_by]:
            log.warning(f"A group of {joined[0]} that has gained records is a new document, with its old text too.")
        try:
            choice = self._start(as_before, corpus, continuation_of(self.store, self._repaired(last)), new)
        except BudgetError as error:
            return Choice(last, f"The documents that are new since {last.name} do not fill a step: {error}")
        log.info(f"Continuing {last.name} on {new.tokens:,} new tokens.")
        return choice

    def _latest_run(self, recipe: Recipe) -> Run | None:
        if not (runs := runs_of(self.store, recipe)):
            return None
        before = runs[-1].model_copy()
        runs[-1].follow(recipe)
        if runs[-1] != before:
            runs[-1].save(self.store)
        return runs[-1]

    def _start_anew(self, recipe: Recipe, corpus: Snapshot) -> Choice:
        return self._start(for_corpus(recipe, corpus.tokens), corpus)

    def _start(
        self, recipe: Recipe, corpus: Snapshot, origin: Origin | None = None, new: Snapshot | None = None
    ) -> Choice:
        origin = origin or origin_of(recipe, self.site)
        if origin and not new and not self._has_run(recipe, corpus):
            check_parent(origin, self.site)
        return Choice(self.start(recipe, self.plan(recipe, corpus, origin, new), corpus, origin))

    def start(self, recipe: Recipe, plan: Plan, corpus: Snapshot, origin: Origin | None, quiet: bool = False) -> Run:
        for warning in warnings_on(recipe, plan, self.site):
            log.log(logging.DEBUG if quiet else logging.WARNING, warning)
        parent, (tasks, sets) = origin[:4] if origin else (), self._excluded_texts(recipe, plan.tokenizer)
        data = plan.id, plan.snapshot, corpus.id
        run = Run.start(self.store, recipe, *data, *parent, decontaminated=tasks, validation=sets)
        keep_settings(run, self.site)
        return run

    def add_validation(self, run: Run) -> None:
        """The validation sets and task files are not part of the run's id, so they may have changed since it
        started."""
        sets = self.validation(run.recipe, tokenizer_of(self.store, run))
        if sets and sets.id not in (run.validation, run.excluded_validation):
            copies = self.validation_copies(run.recipe, Snapshot.load(self.store, run.snapshot))
            if copies and copies.documents:
                log.warning(
                    f"eval.validation has changed since {run.name} started, and its corpus has {copies.documents:,} "
                    "copies of those documents, which it may train on. --fresh trains without them."
                )
        snapshot, task_files = sets.id if sets else None, files_id(run.recipe.eval)
        if (snapshot, task_files) != (run.validation, run.task_files):
            run.stale_scores |= snapshot != run.validation
            run.validation, run.task_files = snapshot, task_files
            run.save(self.store)

    def _fetch_tasks(self, recipe: Recipe) -> None:
        if recipe.eval.tasks:
            self.stage("check tasks", lambda: check_tasks(recipe.eval, self.site))

    def _tasks_id(self, recipe: Recipe) -> str | None:
        return _id_of(tasks) if (tasks := decontamination_tasks(recipe, self.site)) else None

    def _excluded_texts(self, recipe: Recipe, tokenizer: TokenizerSpec) -> tuple[str | None, str | None]:
        """The ids of what a plan is kept free of: the tasks' examples, and the validation sets."""
        return self._tasks_id(recipe), sets.id if (sets := self.validation(recipe, tokenizer)) else None

    def _repaired(self, run: Run) -> Run:
        """Rebuilds the files that `verify` has quarantined, as far as today's corpus still has their data."""
        store, plan = self.store, Plan.find(self.store, run.plan)
        if plan and is_complete(store, plan):
            return run
        recipe = run.recipe if run.excluded_validation else override(run.recipe, {"eval.validation": {}})
        if run.snapshot != run.corpus:  # its shards were cut by when their text arrived
            self.tokenize(recipe, continuing=True, like=run)
        rebuilt, inputs = (
            self.plan(recipe, self.tokenize(recipe, like=run).snapshot),
            (run.decontaminated, run.excluded_validation),
        )
        same_inputs = (rebuilt.snapshot, self._excluded_texts(recipe, rebuilt.tokenizer)) == (run.snapshot, inputs)
        if rebuilt.id != run.plan and same_inputs and rebuilt.layout_kind.reproducible:
            # An earlier release gave the same plan and layout other ids, by which branches know them too.
            plan = plan or rebuilt.model_copy(update={"id": run.plan})
            plan.save(store)
            if plan.buckets == rebuilt.buckets:
                Layout.load(store, rebuilt.layout).model_copy(update={"id": plan.layout}).save(store)
        return run


@contextmanager
def pipeline(site: Site, progress: Progress = silent, stage: Stage = plainly, **dask: bool) -> Iterator[Pipeline]:
    """`gc` is held off until the end, by when a run or a pin keeps the data. `dask` is for `Cluster`."""
    migrate(site)
    with preparing(site), Cluster(site, **dask) as cluster:
        yield Pipeline(site, cluster, progress, stage)


def prepare(recipe: Recipe, site: Site, progress: Progress = silent, spawn: bool = True) -> Prepared:
    with pipeline(site, progress, spawn=spawn) as stages:
        tokenized = stages.tokenize(recipe := with_parents_defaults(recipe, site))
        snapshot = tokenized.snapshot
        found = stages.duplicates(snapshot), stages.contamination(recipe, snapshot), stages.filtering(recipe, snapshot)
        return Prepared(tokenized, stages.layout(recipe, snapshot), stages.histograms(snapshot), *found)


def plan_recipe(recipe: Recipe, site: Site, progress: Progress = silent, spawn: bool = True) -> Plan:
    """The plan for the corpus as it is today."""
    with pipeline(site, progress, spawn=spawn) as stages:
        origin_of(recipe := with_parents_defaults(recipe, site), site)  # before the costly work
        snapshot = stages.tokenize(recipe).snapshot
        return stages.plan(for_corpus(recipe, snapshot.tokens), snapshot)


def plan_or_outlook(recipe: Recipe, site: Site, progress: Progress = silent) -> Plan | Outlook:
    """Returns an `Outlook` if the corpus cannot fill the budget, so that a job's cost can be estimated from a
    sample."""
    with pipeline(site, progress) as stages:
        recipe = with_parents_defaults(recipe, site)
        origin, snapshot = origin_of(recipe, site), stages.tokenize(recipe).snapshot
        try:
            return stages.plan(for_corpus(recipe, snapshot.tokens), snapshot, origin)
        except BudgetError:
            layouts = [stages.layout(recipe, snapshot, used) for used in (origin.ancestors if origin else (), ())]
            left, whole = (supply_of(recipe.plan_settings, layout) for layout in layouts)
            filled = largest_budget(left, recipe.schedule)
            if (recipe.schedule.budget or 0) <= filled or (not filled and any(heavy_filters(layouts[0]))):
                raise
            steps = unbounded_steps(whole, recipe.schedule)
            return Outlook(snapshot.id, snapshot.tokenizer, steps, filled)


def choose_run(recipe: Recipe, site: Site, fresh: bool = False, progress: Progress = silent) -> Run:
    with pipeline(site, progress) as stages:
        return stages.choose_run(recipe, fresh).run


def traced_run(recipe: Recipe, store: Store, run_name: str | None) -> Run | None:
    """The run of that name, or else the latest, among those that have the recipe's batches."""
    runs = runs_of(store, recipe, decides_batches)
    if run_name:
        names = ", ".join(run.name for run in runs) or "none"
        if not (runs := [run for run in runs if run_name in (run.name, run.id)]):
            raise UserError(f"this recipe has no run {run_name!r}. Its runs are: {names}.")
    return runs[-1] if runs else None


def trained_plan(recipe: Recipe, site: Site, run_name: str | None, progress: Progress = silent) -> Plan:
    """The plan that the recipe was last trained on, which may be of an older corpus. Failing that, today's."""
    migrate(site)
    store = Store.of(site)
    if run := traced_run(recipe, store, run_name):
        log.info(f"Using the plan of the run {run.name}.")
    holder = run or last_served(store, recipe)
    return Plan.load(store, holder.plan) if holder else plan_recipe(recipe, site, progress)


def _id_of(tasks: Sequence[ReadyTask]) -> str:
    return make_id({ready.task.name: list(map(file_id, ready.paths)) for ready in tasks})
