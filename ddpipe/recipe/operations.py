"""What a scheduled run does."""

from typing import Literal

from pydantic import Field

from ddpipe.recipe.values import Count, Settings


class Operations(Settings):
    """What the main job does when it runs again. None of it is part of the run's id."""

    on_new_data: Literal["retrain", "continue"] = "retrain"
    """Train a new model on the whole corpus, or continue the last one on just the new documents."""
    min_new_tokens: Count | None = None
    """With fewer new tokens than this since the last model, there is nothing to do. Default: any change."""
    retries: int = Field(2, ge=0, le=100)
    """How often a crashed training is started again from its checkpoint, within one flow run."""
