"""Scores, samples and exports a model for a command or a flow. Needs no torch.

Each job runs in its own processes, which release the GPUs' memory when they end and cannot crash their caller.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ddpipe.data.listing import list_source
from ddpipe.data.progress import Progress, silent
from ddpipe.errors import UserError
from ddpipe.eval.tasks import Evaluation, check_tasks
from ddpipe.jobs.pipeline import pipeline
from ddpipe.ranks.launch import Job, count_ranks, given_rank, gpu_memory, on_ranks
from ddpipe.recipe import Site
from ddpipe.recipe.data import Source
from ddpipe.recipe.recipe import EvalSettings
from ddpipe.recipe.values import absolute, explain
from ddpipe.report.context import verdict
from ddpipe.report.results import BEFORE, Results
from ddpipe.runs.manifest import read_manifest
from ddpipe.runs.models import model_folder, pretrained_config, starting_model
from ddpipe.runs.run import Run, StoredRun, find_run
from ddpipe.runs.settings import scores_before
from ddpipe.runs.tokenizers import tokenizer_of

log = logging.getLogger(__name__)


def on_all_ranks(job: Job, site: Site, tell: Callable[..., None]) -> Any:
    """Runs on the ranks of torchrun or Slurm, or else on ranks that it starts. Only rank 0 gets the result."""
    if not (rank := given_rank()):
        return on_ranks(job, count_ranks(site.nproc, len(gpu_memory())), tell)
    result = job.run_here(tell)
    return None if rank[0] else result


def score_model(
    model: str,
    settings: EvalSettings,
    site: Site,
    out: Path,
    run: str | None,
    progress: Progress,
    path: str | None = None,
    current_sets: bool = False,
    **options: Any,
) -> Any:
    """The text is that at `path`, or else the held-out text of `run`. With `current_sets`, its validation sets are
    read again. `options` are those of `Evaluation`."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; give --out a folder")
    model, tasks = model_folder(model, site), check_tasks(settings, site)
    reading = [ready.task.name for ready in tasks if not ready.task.files]
    found = find_run(model, run, site)
    if found and current_sets and "held_out" in reading and not path:
        found = _with_current_sets(found, site)
    text = (text_source(path) if path else found) if reading else None
    if found and found.run.recipe.train.precision == "fp32":
        options["dtype"] = options.get("dtype") or "float32"
    if not text and (needy := [name for name in reading if name not in ("passkey", "ruler")]):
        raise UserError(
            f"{model} lies in no run, so it has no held-out text for {needy[0]}. "
            "Give --tasks, --text PATH or --run NAME."
        )
    evaluation = Evaluation(model, tasks, out, text, batch_tokens=site.micro_batch, **options)
    return on_all_ranks(Job("ddpipe.eval.evaluate:evaluate", (evaluation,), ("ddpipe", "eval")), site, progress)


def _with_current_sets(found: StoredRun, site: Site) -> StoredRun:
    """The run's record is not changed."""
    if not found.run.validation:
        return found
    try:
        with pipeline(site.model_copy(update={"store": found.store.address})) as stages:
            sets = stages.validation(found.run.recipe, tokenizer_of(found.store, found.run))
    except (UserError, OSError) as error:
        log.warning(f"The validation sets are scored as {found.run.name} stored them. Reading them failed: {error}")
        return found
    return found._replace(run=found.run.model_copy(update={"validation": sets and sets.id}))


def text_source(path: str) -> Source:
    try:
        source = Source(path=path if "://" in path else str(absolute(path)))
    except ValidationError as error:
        raise UserError(explain(error)) from None
    list_source(source)
    return source


def score_run(run: Run, site: Site, checkpoint: Path, tasks: list[str], progress: Progress) -> Any:
    """Writes into the run's `eval/`. With `eval.before`, the starting model's scores go into subfolders of that."""
    out, before = run.folder(site) / "eval", scores_before(run.recipe)
    settings = run.recipe.eval.model_copy(
        update={"tasks": [*tasks, *["held_out"] * (before and bool(run.recipe.data.holdout or run.validation))]}
    )
    start = starting_model(run, site) if before else None
    if before and not start:
        log.warning(f"eval.before has no effect: {run.name} started from random weights, or from some that are gone.")
    if start:
        manifest = read_manifest(checkpoint)
        old, new, markers = pretrained_config(start), manifest.config, manifest.tokenizer
        ropes = {
            name: (config.rope_base or None, config.rope_scaling or {})
            for name, config in zip(BEFORE, (old, new), strict=True)
        }
        for name in BEFORE[: 1 + (ropes[BEFORE[0]] != ropes[BEFORE[1]])]:
            options: dict[str, Any] = dict(zip(("rope_base", "rope_scaling"), ropes[name], strict=True))
            length = min(new.max_length, new.window or new.max_length)
            score_model(
                start,
                settings,
                site,
                out / name,
                run.name,
                _as_stages_of(name, progress),
                max_length=length,
                markers=markers,
                **options,
            )
    return score_model(str(checkpoint), settings, site, out, run.name, progress)


def before_and_after(run: Run, site: Site, checkpoint: Path, progress: Progress) -> str | None:
    """For a command that scores no tasks: how the run changed the loss on its held-out and validation texts."""
    if not (scores_before(run.recipe) and (run.recipe.data.holdout or run.validation)):
        return None
    if not (results := Results.load(run, site)).scores:
        score_run(run, site, checkpoint, [], progress)
        results = Results.load(run, site)
    return verdict(results)


def _as_stages_of(name: str, progress: Progress) -> Progress:
    return lambda stage, done, total: progress(f"{stage} ({name})", done, total)


def sample_model(model: str, site: Site, prompt: str, tokens: int, temperature: float, seed: int) -> Any:
    arguments = model_folder(model, site), prompt, tokens, temperature, seed
    return on_ranks(Job("ddpipe.eval.loading:sample", arguments, ("ddpipe", "sample"), alone=True), 1, silent)
