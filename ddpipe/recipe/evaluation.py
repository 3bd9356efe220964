"""What to score."""

from pydantic import Field

from ddpipe.recipe.values import Count, Settings


class EvalSettings(Settings):
    """Scoring. None of it is part of the run's id."""

    tasks: list[str] = Field([])
    """Tasks to score after training, beyond held-out loss: names, groups or JSON lines files."""
    data: str | None = None
    """A folder to read task files from, instead of downloading them."""
    shots: int | None = Field(None, ge=0)
    """Solved examples before each question of a few-shot task. Default: the paper's count, or 0."""
    limit: Count | None = None
    """Score only this many examples of each task. Default: all."""
    every: Count | None = None
    """Steps between held-out scores. Default: a tenth of the run."""
    held_out_tokens: Count = 2**20
    """The most held-out tokens to score."""
