"""Runs: a plan, with the model and optimizer that train on it."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ddpipe.ids import make_id
from ddpipe.model.hub import pretrained_id
from ddpipe.recipe import Recipe, Site
from ddpipe.storage import Store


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
    """The name of the run whose last weights this one starts from."""
    finished: bool = False

    @classmethod
    def start(
        cls,
        store: Store,
        recipe: Recipe,
        plan: str,
        snapshot: str,
        corpus: str | None = None,
        continues: str | None = None,
    ) -> Self:
        """Record the run, or take up its record. Settings outside its id follow the recipe given."""
        source = recipe.model.from_pretrained
        run = cls(
            id=make_id(plan, recipe.training_key, continues or (source and pretrained_id(source)))[:12],
            plan=plan,
            snapshot=snapshot,
            recipe=recipe,
            created=datetime.now(UTC),
            corpus=corpus or snapshot,
            continues=continues,
        )
        if earlier := store.find(_record(run.name), cls):
            run.finished = earlier.finished
        run.save(store)
        return run

    @classmethod
    def load(cls, store: Store, name: str) -> Self:
        return store.load(_record(name), cls)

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


def _record(name: str) -> str:
    return f"runs/{name}/run.json"


def run_records(store: Store) -> list[str]:
    """The key of every run's record, whole or not."""
    return [key for key in store.sizes("runs") if key.endswith("/run.json") and key.count("/") == 2]


def all_runs(store: Store) -> list[Run]:
    """Every run whose record is whole, the last started last."""
    return sorted(filter(None, (store.find(key, Run) for key in run_records(store))), key=lambda run: run.created)


def runs_of(store: Store, recipe: Recipe) -> list[Run]:
    """The runs of this experiment, on any state of its corpus."""
    return [run for run in all_runs(store) if run.recipe.key == recipe.key]


def unfinished_run(store: Store, recipe: Recipe) -> Run | None:
    """The recipe's latest run, if that has steps left. New data must not orphan it."""
    runs = runs_of(store, recipe)
    if not runs or runs[-1].finished:
        return None
    run = runs[-1]
    if run.recipe != recipe:
        run.recipe = recipe
        run.save(store)
    return run
