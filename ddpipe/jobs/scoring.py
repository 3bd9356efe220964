"""All that `ddpipe eval` does: scores a model, apart from any run's own scores."""

import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from ddpipe.data.progress import Progress, silent
from ddpipe.jobs.evaluation import score_model
from ddpipe.recipe import Site
from ddpipe.recipe.recipe import EvalSettings


class Scores(NamedTuple):
    """The fields of `ddpipe eval --json`, which leaves out the last three where they were not asked for."""

    format: int
    model: str
    dtype: str
    max_length: int
    rope_base: float | None
    rope_scaling: dict[str, Any] | None
    tasks: dict[str, dict[str, Any]]
    """Each task's `score`, from 0 to 1, its `stderr` and more."""
    means: dict[str, dict[str, Any]]
    """The same for each group of tasks that was scored whole."""
    out: Path
    """The folder with scores.json and each example's result."""
    held_out: dict[str, Any] | None = None
    context_gain: dict[str, Any] | None = None
    copy: dict[str, Any] | None = None


def evaluate_model(
    model: str,
    settings: EvalSettings,
    site: Site,
    out: Path | None = None,
    run: str | None = None,
    text: str | None = None,
    progress: Progress = silent,
    **options: Any,
) -> Scores | None:
    """`score_model` describes the arguments. Under torchrun or Slurm, only rank 0 gets the scores."""
    label = re.sub(r"[^\w.-]+", "_", Path(model).name)[:80]
    out = out or site.workspace / "evals" / f"{datetime.now():%Y%m%d-%H%M%S-%f}-{label}"
    scores = score_model(model, settings, site, out, run, progress, text, current_sets=True, **options)
    return Scores(**scores, out=out.resolve()) if scores else None
