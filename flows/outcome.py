"""What the flows leave in the store when they are done with a run."""

from typing import Self

from pydantic import BaseModel

from ddpipe.ids import make_id
from ddpipe.model.manifest import MANIFEST
from ddpipe.runs import Run
from ddpipe.storage import Store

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
        return store.find(_record(run), cls)

    def save(self, store: Store, run: Run) -> None:
        store.save(_record(run), self)


def evaluation_id(run: Run) -> str:
    return make_id(run.recipe.eval.model_dump(mode="json", include={"tasks", "shots", "limit"}))


def is_done(store: Store, run: Run, export: bool = True) -> bool:
    """Whether the training deployment has nothing to add."""
    outcome = Outcome.find(store, run) if run.finished else None
    if not outcome or not store.exists(f"{run.key}/{outcome.checkpoint}/{MANIFEST}"):
        return False
    return outcome.evaluation == evaluation_id(run) and bool(outcome.model_version or not export)


def _record(run: Run) -> str:
    return f"{run.key}/outcome.json"
