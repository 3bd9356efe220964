"""Scoring, sampling and exporting a model, for a command or a flow. Each runs in processes of its own, which give
the GPUs' memory back and cannot take their caller down. Needs no torch."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddpipe.data.progress import Progress, silent
from ddpipe.errors import UserError
from ddpipe.eval.tasks import Evaluation, check_tasks
from ddpipe.ranks.launch import Job, count_ranks, given_rank, gpu_memory, on_ranks
from ddpipe.recipe import Site
from ddpipe.recipe.recipe import EvalSettings
from ddpipe.runs.models import model_folder
from ddpipe.runs.run import find_run


def on_all_ranks(job: Job, site: Site, tell: Callable[..., None]) -> Any:
    """On the ranks of torchrun or Slurm, or else on ranks started here. Only rank 0 gets the result."""
    if not (rank := given_rank()):
        return on_ranks(job, count_ranks(site.nproc, len(gpu_memory())), tell)
    result = job.run_here(tell)
    return None if rank[0] else result


def score_model(
    model: str, settings: EvalSettings, site: Site, out: Path, run: str | None, progress: Progress, **options: Any
) -> Any:
    """`run` names whose held-out text to use, and `options` are those of `Evaluation`."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; give --out a folder")
    model, tasks = model_folder(model, site), check_tasks(settings, site)
    kinds = {ready.task.kind for ready in tasks}
    text = find_run(model, run, site) if kinds & {"held-out", "passkey"} else None
    if not text and "held-out" in kinds:
        raise UserError(f"{model} lies in no run, so it has no held-out text. Give --tasks, or --run NAME.")
    evaluation = Evaluation(model, tasks, out, text, batch_tokens=site.micro_batch, **options)
    return on_all_ranks(Job("ddpipe.eval.evaluate:evaluate", (evaluation,), ("ddpipe", "eval")), site, progress)


def sample_model(model: str, site: Site, prompt: str, tokens: int, temperature: float, seed: int) -> Any:
    arguments = model_folder(model, site), prompt, tokens, temperature, seed
    return on_ranks(Job("ddpipe.eval.loading:sample", arguments, ("ddpipe", "sample"), alone=True), 1, silent)


def export_model(checkpoint: Path, folder: Path, dtype: str = "float32") -> Any:
    """Gives the folder's config.json."""
    job = Job("ddpipe.runs.weights:export_checkpoint", (checkpoint, folder, dtype), ("ddpipe", "export"), alone=True)
    return on_ranks(job, 1, silent)
