"""Commands on trained models: `eval`, `export` and `dashboard`."""

import os.path
import re
from collections.abc import Iterator
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType
from typer import Argument, Option

from ddpipe.cli import output
from ddpipe.cli.app import Json, command
from ddpipe.cli.output import emit, shown
from ddpipe.errors import UserError

if TYPE_CHECKING:
    from ddpipe.recipe import Site


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


@command("nproc", "micro_batch", name="eval")
def evaluate(
    site: "Site",
    model: Annotated[str, Argument(metavar="MODEL", help="A run, a checkpoint, a model's folder or a hub name.")],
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
    from ddpipe.jobs.evaluation import score_model
    from ddpipe.recipe.recipe import EvalSettings

    names = [name.strip() for item in tasks or ["held_out"] for name in _split(item) if name.strip()]
    if not names:
        raise UserError("--tasks is empty; give tasks, such as --tasks copa,piqa")
    label = re.sub(r"[^\w.-]+", "_", Path(model).name)[:80]
    out = out or site.workspace / "evals" / f"{datetime.now():%Y%m%d-%H%M%S-%f}-{label}"
    settings = EvalSettings(tasks=names, data=data, shots=shots, limit=limit)
    options = {"dtype": dtype and dtype.value, "max_length": max_length, "rope_base": rope_base}
    with output.progress() as progress:
        scores = score_model(model, settings, site, out, run, progress, **options)
    if scores:
        output.emit(as_json, scores | {"out": out.resolve()}, *tables(scores), f"Saved in {out}")


def _split(item: str) -> list[str]:
    """A file's name may hold a comma."""
    return [item] if os.path.isfile(item) else item.split(",")  # noqa: PTH113 (never raises for a long list)


@command()
def export(
    site: "Site",
    checkpoint: Annotated[str, Argument(metavar="CHECKPOINT", help="A run, or a folder under its checkpoints/.")],
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder, or an earlier export.")],
    dtype: Annotated[Precision, Option(help="The precision of the weights.")] = Precision.float32,
    as_json: Json = False,
) -> None:
    """Write a Hugging Face model folder."""
    from ddpipe.jobs.evaluation import export_model
    from ddpipe.runs.models import model_folder

    path = folder.resolve()
    architecture = export_model(Path(model_folder(checkpoint, site)), path, dtype.value)["architectures"][0]
    output.emit(as_json, {"path": path, "architecture": architecture}, f"Wrote {path} ({architecture})")


def tables(scores: dict[str, Any]) -> Iterator[RenderableType]:
    def figures(result: dict[str, Any]) -> list[Any]:
        counts = [result.get(key, "") for key in ("examples", "shots", "truncated")]
        return [f"{100 * result['score']:.1f}", f"{100 * result['stderr']:.1f}", *counts]

    rows = []
    for name, result in scores["tasks"].items():
        rows.append([name, *figures(result)])
        for part in result.get("parts", []):
            if "gold_position" in part:
                rows.append([f"  gold at {part['gold_position']}", *figures(part)])
    rows += [[f"{name} (mean)", *figures(result)] for name, result in scores["means"].items()]
    if rows:
        yield output.table(["Task", "Score %", "Error", "Examples", "Shots", "Truncated"], rows)

    if probes := scores["tasks"].get("passkey", {}).get("parts"):
        grid: dict[int, dict[str, str]] = {}
        for part in probes:
            grid.setdefault(part["length"], {})[f"{part['depth']:.0%}"] = f"{100 * part['score']:.0f}"
        rows = [[length, *cells.values()] for length, cells in grid.items()]
        yield output.table(["Length", *grid[probes[0]["length"]]], rows, "Passkey % by depth")

    if held_out := scores.get("held_out"):
        rows = [
            [name, f"{sums['loss']:.4f}", f"{sums['bits_per_byte']:.4f}", sums["tokens"]]
            for name, sums in [*held_out["by_source"].items(), ("(all)", held_out)]
        ]
        yield output.table(["Source", "Loss", "Bits per byte", "Tokens"], rows, "Held-out documents")
        rows = [
            [f"{span['start']} to {span['end']}", f"{span['loss']:.4f}", span["tokens"]]
            for span in held_out["by_position"]
        ]
        yield output.table(["Position", "Loss", "Tokens"], rows)


@command()
def dashboard(
    site: "Site",
    experiment: Annotated[str | None, typer.Argument(help="A recipe, or its name. Default: the latest run's.")] = None,
    as_json: Json = False,
) -> None:
    """Write an HTML report across an experiment's runs, and one for each run."""
    from ddpipe.recipe.files import load_recipe, packaged_recipes
    from ddpipe.report import experiment_report, run_report
    from ddpipe.runs.run import all_runs
    from ddpipe.store.files import Store

    every = all_runs(Store.of(site))
    if not every:
        raise UserError(f"{Store.of(site).address} has no runs. Give the --workspace that you trained in.")
    name = experiment or every[-1].recipe.name
    if experiment and (Path(experiment).is_file() or experiment in packaged_recipes()):
        name = load_recipe(experiment).name
    runs = [run for run in every if run.recipe.name == name]
    if not runs:
        raise UserError(
            f"no run is named {name!r}. There are: {', '.join(sorted({run.recipe.name for run in every}))}."
        )
    report = experiment_report(name, runs, site)
    path = report.save(site.workspace / "reports" / f"{name}-dashboard.html")
    pages = {run.name: run_report(run, site).save(run.folder(site) / "report.html") for run in runs}
    emit(
        as_json,
        {"report": path, "runs": pages},
        *shown(report, "Runs"),
        f"Report: {path}",
        "Each run's own is report.html in its folder.",
    )
