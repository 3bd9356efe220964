"""A run: a plan, with the model and optimizer that train on it. Its records, and the runs that it continues."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel

from ddpipe.errors import UserError
from ddpipe.model.hub import need_file, pinned, weight_files
from ddpipe.recipe import Recipe, Site
from ddpipe.recipe.ids import make_id
from ddpipe.runs.checkpoints import MANIFEST, is_checkpoint
from ddpipe.store.files import Store, file_id


class Run(BaseModel):
    """The record `runs/NAME/run.json`, in the store. A run's working files lie in `folder`."""

    id: str
    plan: str
    snapshot: str
    recipe: Recipe
    created: datetime
    corpus: str
    """The whole corpus's snapshot. It differs from `snapshot` when only new documents are trained on."""
    continues: str | None = None
    """The name of the run whose checkpoint this one starts from: its parent."""
    parent_step: int | None = None
    """That checkpoint's step. None is the parent's last."""
    pretrained: str | None = None
    """`model.from_pretrained`, with the revision that a hub model had when the run started."""
    tokens_before: int = 0
    """Those that its ancestors trained on, repeats included."""
    validation: str | None = None
    """The snapshot of `eval.validation`."""
    sought: str | None = None
    """The id of the examples that `data.decontaminate` stood for when the run started."""
    compile_as: float | None = None
    """In a comparison, the workload by which all its runs decide whether to compile, so that their times compare."""
    finished: bool = False
    restarted: datetime | None = None
    """When it was last started again, which makes it its recipe's latest."""

    @classmethod
    def start(
        cls,
        store: Store,
        recipe: Recipe,
        plan: str,
        snapshot: str,
        corpus: str | None = None,
        continues: str | None = None,
        parent_step: int | None = None,
        tokens_before: int = 0,
        *,
        sought: str | None = None,
    ) -> Self:
        """Record the run, or take up its record. Settings outside its id follow the recipe given."""
        run = cls(
            id=run_id(recipe, plan, continues),
            plan=plan,
            snapshot=snapshot,
            recipe=recipe,
            created=datetime.now(UTC),
            corpus=corpus or snapshot,
            continues=continues,
            parent_step=parent_step,
            tokens_before=tokens_before,
            sought=sought,
        )
        if earlier := store.find(_record(run.name), cls):
            run.finished, run.created, run.restarted = earlier.finished, earlier.created, run.created
            run.pretrained, run.compile_as = earlier.pretrained, earlier.compile_as
        elif recipe.model.from_pretrained and not continues:
            run.pretrained = pinned(recipe.model.from_pretrained)
        run.save(store)
        return run

    @classmethod
    def load(cls, store: Store, name: str) -> Self:
        return store.load(_record(name), cls)

    @classmethod
    def named(cls, store: Store, name: str, hint: str = "", besides: Recipe | None = None) -> Self:
        """For a name that a user gave: the run's own, its id, or its recipe's if that has no other run."""
        if "/" not in name and len(name) < 200 and store.exists(_record(name)):
            return cls.load(store, name)
        runs = [run for run in all_runs(store) if not besides or run.recipe.key != besides.key]
        meant = [run.name for run in runs if name in (run.id, run.recipe.name)]
        if len(meant) > 1:
            raise UserError(f"{name!r} has several runs. Name one: {', '.join(meant[-20:])}.")
        if not meant:
            known = ", ".join(run.name for run in runs[-10:]) or "none"
            raise UserError(f"{store.address} has no run {name!r}. Its newest runs: {known}. {hint}".strip())
        return cls.load(store, meant[0])

    def lineage(self, store: Store) -> list[Self]:
        """This run, the one that it continues, and so on back, as far as their records are there."""
        runs = [self]
        while (name := runs[-1].continues) and (earlier := store.find(_record(name), type(self))):
            runs.append(earlier)
        return runs

    @property
    def source(self) -> str | None:
        """The pretrained model that it, or its first ancestor, started from."""
        return self.pretrained or self.recipe.model.from_pretrained

    @property
    def name(self) -> str:
        return f"{self.recipe.name}-{self.id}"

    @property
    def key(self) -> str:
        """The run's folder in the store."""
        return f"runs/{self.name}"

    def folder(self, site: Site) -> Path:
        """The run's folder on this machine: the store's own, unless that is remote."""
        store = Store.of(site)
        return site.workspace / self.key if store.remote else Path(store.path(self.key))

    def save(self, store: Store) -> None:
        store.save(_record(self.name), self)

    def finish(self, store: Store) -> None:
        self.finished = True
        self.save(store)


def run_id(recipe: Recipe, plan: str, continues: str | None = None) -> str:
    """A model in a folder counts by its content, so that another one in the same place starts another run."""
    source = recipe.model.from_pretrained
    if source and not continues and Path(source).is_dir():
        manifest = Path(source, MANIFEST)
        files = [manifest] if is_checkpoint(source) else [need_file(source, "config.json"), *weight_files(source)]
        source = make_id([file_id(file) for file in files])
    return make_id(plan, recipe.training_key, continues or source)[:12]


def _record(name: str) -> str:
    return f"runs/{name}/run.json"


def run_records(store: Store) -> list[str]:
    """The key of every run's record, whole or not."""
    return [key for key in store.sizes("runs") if key.endswith("/run.json") and key.count("/") == 2]


def all_runs(store: Store) -> list[Run]:
    """Every run whose record is whole, the last started last."""
    runs = filter(None, (store.find(key, Run) for key in run_records(store)))
    return sorted(runs, key=lambda run: run.restarted or run.created)


def waiting_branches(store: Store, run: Run) -> list[Run]:
    """The unfinished runs that start from one of its checkpoints."""
    return [own for own in all_runs(store) if own.continues == run.name and not own.finished]


def with_relatives(runs: list[Run], every: list[Run]) -> list[Run]:
    """With the ancestors and branches that they have among `every`, in its order."""
    names, links = {run.name for run in runs}, [{run.name, run.continues} for run in every if run.continues]
    while more := {name for link in links if link & names for name in link} - names:
        names |= more
    return [run for run in every if run.name in names]


def latest_run(store: Store, recipe: Recipe) -> Run | None:
    """Of this experiment, on any state of its corpus. Settings outside its id follow the recipe given."""
    run = next((run for run in reversed(all_runs(store)) if run.recipe.key == recipe.key), None)
    if run and run.recipe != recipe:
        run.recipe = recipe
        run.save(store)
    return run


class StoredRun(NamedTuple):
    store: Store
    run: Run


def find_run(model: str, name: str | None, site: Site) -> StoredRun | None:
    """The run named or, failing that, the one in whose folder the model lies."""
    store = Store.of(site)
    if name:
        return StoredRun(store, Run.named(store, name))
    for folder in Path(model).resolve().parents if Path(model).is_dir() else ():
        if folder.parent.name == "runs":
            for holder in (Store(str(folder.parents[1])), store):
                if run := holder.find(_record(folder.name), Run):
                    return StoredRun(holder, run)
    return None


REPORT = "report.html"
"""In the run's folder."""


class Outcome(BaseModel):
    """The record `runs/NAME/outcome.json`, written last. A finished run that lacks it is taken up again."""

    steps: int
    checkpoint: str
    """Relative to the run's folder."""
    mlflow_run_id: str
    mlflow_link: str | None
    held_out_loss: float | None
    scores: dict[str, float]
    evaluation: str
    """The id of the settings that gave the scores."""
    model_version: str | None
    """In MLflow's registry, under the recipe's name."""

    @classmethod
    def find(cls, store: Store, run: Run) -> Self | None:
        return store.find(_outcome_key(run), cls)

    def save(self, store: Store, run: Run) -> None:
        store.save(_outcome_key(run), self)


def evaluation_id(run: Run) -> str:
    return make_id(
        run.recipe.eval.model_dump(
            mode="json", include={"tasks", "shots", "limit", *["before"] * run.recipe.eval.before}
        )
    )


def is_done(store: Store, run: Run, export: bool = True) -> bool:
    """Whether the training deployment has nothing to add."""
    outcome = Outcome.find(store, run) if run.finished else None
    if not outcome or not store.exists(f"{run.key}/{outcome.checkpoint}/{MANIFEST}"):
        return False
    return outcome.evaluation == evaluation_id(run) and bool(outcome.model_version or not export)


def _outcome_key(run: Run) -> str:
    return f"{run.key}/outcome.json"


class Comparison(BaseModel):
    """The record `comparisons/ID.json`: runs that are held against each other."""

    name: str
    baseline: str
    arms: dict[str, list[str]]
    """Each arm's runs, by seed."""
    match: str = "tokens"

    @property
    def id(self) -> str:
        return make_id(self.model_dump(exclude_defaults=True))[:12]

    @classmethod
    def load(cls, store: Store, id: str) -> Self:
        return store.load(f"comparisons/{id}.json", cls)

    def save(self, store: Store) -> None:
        store.save(f"comparisons/{self.id}.json", self)

    def in_order(self) -> Iterator[tuple[str, str]]:
        """Arm and run. Seed by seed, so that a machine's drift in speed hits all arms alike."""
        for runs in zip(*self.arms.values(), strict=True):
            yield from zip(self.arms, runs, strict=True)
