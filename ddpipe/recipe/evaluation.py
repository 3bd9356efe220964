"""What to score."""

from ddpipe.recipe.values import Count, Settings


class EvalSettings(Settings):
    """Scoring. None of it is part of the run's id."""

    tasks: list[str] = []
    """Tasks to score after training, beyond held-out loss."""
    data: str | None = None
    """A folder to read task files from, instead of downloading them."""
    every: Count | None = None
    """Steps between held-out scores. Default: a tenth of the run."""
    held_out_tokens: Count = 2**20
    """The most held-out tokens to score."""
