"""`dashboard`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddpipe.cli.app import Json, command
from ddpipe.errors import UserError

if TYPE_CHECKING:
    from ddpipe.recipe import Site


@command()
def dashboard(
    site: "Site",
    experiment: Annotated[str | None, typer.Argument(help="A recipe, or its name. Default: the latest run's.")] = None,
    as_json: Json = False,
) -> None:
    """Write an HTML report across an experiment's runs, and one for each run."""
    from ddpipe.cli.output import emit, shown
    from ddpipe.recipe import load_recipe
    from ddpipe.recipe.files import packaged_recipes
    from ddpipe.report import experiment_report, run_report
    from ddpipe.runs import all_runs
    from ddpipe.storage import Store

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
