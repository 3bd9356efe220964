"""Commands on a trained model: `eval` and `export`."""

import os.path
import re
from datetime import datetime
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ddpipe.cli.app import Json, command
from ddpipe.errors import UserError

if TYPE_CHECKING:
    import torch

    from ddpipe.eval.evaluate import Evaluation
    from ddpipe.recipe import Site


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


@command("nproc", "micro_batch", name="eval")
def evaluate(
    site: "Site",
    model: Annotated[str, Argument(metavar="MODEL", help="A checkpoint, a model's folder or a hub name.")],
    tasks: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Tasks, groups such as `regular`, or JSON lines files. Default: held_out."),
    ] = None,
    data: Annotated[str | None, Option(metavar="DIR", help="Read task files here, offline.")] = None,
    shots: Annotated[int | None, Option(metavar="N", min=0, help="Default: each task's own.")] = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Only each task's first examples.")] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: evals/ in the workspace.")] = None,
    run: Annotated[
        str | None, Option(metavar="NAME", help="Whose held-out text to use. Default: the checkpoint's run.")
    ] = None,
    max_length: Annotated[int | None, Option(metavar="N", min=8, help="Default: the model's own.")] = None,
    rope_base: Annotated[float | None, Option(metavar="B", min=2, help="Default: the model's own.")] = None,
    dtype: Annotated[Precision | None, Option(help="Default: bfloat16 on a GPU, else float32.")] = None,
    as_json: Json = False,
) -> None:
    """Score a checkpoint or a Hugging Face model."""
    from ddpipe.cli import output
    from ddpipe.cli.scores import tables
    from ddpipe.eval.tasks import check_tasks
    from ddpipe.recipe.evaluation import EvalSettings

    names = [name.strip() for item in tasks or ["held_out"] for name in _split(item) if name.strip()]
    if not names:
        raise UserError("--tasks is empty; give tasks, such as --tasks copa,piqa")
    ready = check_tasks(EvalSettings(tasks=names, data=data, shots=shots, limit=limit), site)

    from ddpipe.eval.evaluate import Evaluation
    from ddpipe.eval.ranks import on_ranks
    from ddpipe.eval.run_text import RunText

    needs_text = any(one.task.kind in ("held-out", "passkey") for one in ready)
    text = RunText.find(model, run, site) if needs_text else None
    if not text and any(one.task.kind == "held-out" for one in ready):
        raise UserError(f"{model} lies in no run, so it has no held-out text. Give --tasks, or --run NAME.")
    label = re.sub(r"[^\w.-]+", "_", Path(model).name)[:80]
    out = out or site.workspace / "evals" / f"{datetime.now():%Y%m%d-%H%M%S-%f}-{label}"
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file; give --out a folder")
    precision = dtype.value if dtype else None
    evaluation = Evaluation(model, ready, out, text, precision, max_length, rope_base, site.micro_batch)
    if scores := on_ranks(partial(_evaluate, evaluation), site.nproc):
        output.emit(as_json, scores | {"out": out.resolve()}, *tables(scores), f"Saved in {out}")


def _split(item: str) -> list[str]:
    """A file's name may hold a comma."""
    return [item] if os.path.isfile(item) else item.split(",")  # noqa: PTH113 (never raises for a long list)


def _evaluate(evaluation: "Evaluation", device: "torch.device") -> dict[str, Any]:
    from ddpipe.cli import output
    from ddpipe.eval.evaluate import evaluate

    output.start_logging()  # a rank may be a new process
    with output.progress() as progress:
        return evaluate(evaluation, device, progress)


@command()
def export(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="A folder under a run's checkpoints/.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder, or an earlier export.")],
    dtype: Annotated[Precision, Option(help="The precision of the weights.")] = Precision.float32,
    as_json: Json = False,
) -> None:
    """Write a Hugging Face model folder."""
    from ddpipe.cli import output
    from ddpipe.model.export import export

    path = folder.resolve()
    architecture = export(checkpoint, path, dtype.value)["architectures"][0]
    output.emit(as_json, {"path": path, "architecture": architecture}, f"Wrote {path} ({architecture})")
