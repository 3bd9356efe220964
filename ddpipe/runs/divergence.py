"""The record of a run that has diverged, and the error that tells its user what to do. Needs no torch."""

from typing import Literal, Self

from pydantic import BaseModel

from ddpipe.errors import UserError
from ddpipe.runs.run import Run
from ddpipe.store.files import Store

Symptom = Literal["loss", "not_finite", "gradient"]
"""The loss rose and stayed high, the loss was not finite, or only the gradient was not."""


class Divergence(BaseModel):
    """The record `runs/NAME/divergence.json`. While it is there and not `transient`, the run does not train."""

    run: str
    step: int
    """The first step that went wrong."""
    stopped_at: int
    """The number of steps done when training stopped."""
    symptom: Symptom
    healthy_loss: float | None
    """The loss of the last healthy step."""
    high_loss: float | None
    """The last finite loss that was too high."""
    cause: str
    """The likely cause, as a sentence."""
    checkpoint: int | None
    """The step of the last healthy checkpoint, if there is one."""
    recipe_lines: str
    """The settings to change, as YAML. They branch from that checkpoint."""
    transient: bool
    """Whether a passing fault may be the cause, so that the run may try once more."""
    path: str
    """Where this record was stored."""
    mlflow_link: str | None = None
    """Set once the run has been logged."""

    @classmethod
    def find(cls, store: Store, run: Run) -> Self | None:
        return store.find(divergence_key(run), cls)

    def save(self, store: Store, run: Run) -> None:
        store.save(divergence_key(run), self)

    @property
    def summary(self) -> str:
        """One line, with the step and what happened."""
        if self.symptom != "loss":
            what = "gradient" if self.symptom == "gradient" else "loss"
            happened = f"its {what} was not finite, and skipping such steps did not help"
        elif self.healthy_loss is None:
            happened = f"its loss was {self.high_loss:.4g} and did not recover"
        else:
            happened = f"its loss rose from {self.healthy_loss:.3g} to {self.high_loss:.4g} and did not recover"
        return f"{self.run} diverged at step {self.step}: {happened}."

    @property
    def message(self) -> str:
        if self.checkpoint:
            remedy = f"The last healthy checkpoint is at step {self.checkpoint}. To branch from it, set in the recipe:"
        else:
            remedy = "The run has no healthy checkpoint. To start again, set in the recipe:"
        start = "that checkpoint" if self.checkpoint else "the start"
        if self.transient:
            again = f"Or run the unchanged recipe, which tries once more from {start}."
        else:
            again = f"The unchanged recipe will not train again. To let it try from {start}, delete {self.path}."
        stopped = f"Training stopped after {self.stopped_at} steps."
        return f"{self.summary} {stopped} {self.cause}\n{remedy}\n\n{self.recipe_lines}\n\n{again}"


class Diverged(UserError):
    def __init__(self, divergence: Divergence) -> None:
        super().__init__(divergence.message)
        self.divergence = divergence

    def __reduce__(self) -> tuple[type[Self], tuple[Divergence]]:
        return type(self), (self.divergence,)


def divergence_key(run: Run) -> str:
    return f"{run.key}/divergence.json"


def refuse_if_diverged(store: Store, run: Run) -> None:
    """Training is deterministic, or nearly so on GPUs, so the same run would only pay to diverge again."""
    if (divergence := Divergence.find(store, run)) and not divergence.transient:
        raise Diverged(divergence)
