"""Commands on a workspace's runs: `runs`, `accept`, `remove` and `dashboard`."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ddpipe.cli.app import Json, command
from ddpipe.cli.output import print_result, render_report, table
from ddpipe.console import progress
from ddpipe.errors import UserError

if TYPE_CHECKING:
    from ddpipe.recipe import Site


@command()
def runs(site: "Site", as_json: Json = False) -> None:
    """List the workspace's runs."""
    from ddpipe.jobs.runs import list_runs

    found = list_runs(site)
    rows = [
        [
            run["name"],
            run["state"],
            f"{run['step']} of {run['steps']}",
            " ".join(f"{step}{'*' * (step in run['with_optimizer'])}" for step in run["checkpoints"]),
            (run["parent"] or "") + (f" at {run['parent_step']}" if run["parent_step"] else ""),
            f"{run['bytes'] / 1e6:,.1f}",
        ]
        for run in found
    ]
    listing = table(["Run", "State", "Step", "Checkpoints", "Parent", "MB"], rows)
    notes = ["* has optimizer state, so a branch can start there."] * any(run["with_optimizer"] for run in found)
    notes += [run["reason"] for run in found if run["reason"]]
    print_result(
        as_json, {"runs": found}, *([listing, *notes] if found else [f"{site.store or site.workspace} has no runs."])
    )


@command()
def accept(
    site: "Site",
    run: Annotated[str, typer.Argument(metavar="RUN", help="A name from `ddpipe runs`.")],
    as_json: Json = False,
) -> None:
    """Accept a rejected model anyway."""
    from ddpipe.jobs.runs import accept_run

    name = accept_run(site, run).name
    done = f"Accepted {name}. Its recipe's next run goes on from it, or registers it in MLflow if no data is new."
    print_result(as_json, {"accepted": name}, done)


@command()
def remove(
    site: "Site",
    run: Annotated[str, typer.Argument(metavar="RUN", help="A name from `ddpipe runs`.")],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    as_json: Json = False,
) -> None:
    """Delete a run, with its checkpoints and metrics."""
    from ddpipe.jobs.runs import remove_run

    def confirm(name: str, size: int) -> None:
        with suppress(typer.Abort):
            if yes or typer.confirm(f"Delete {name} and its checkpoints, {size / 1e6:,.1f} MB?", err=True):
                return
        raise UserError(f"{name} was kept. --yes deletes it without asking.")

    name, size = remove_run(site, run, confirm)
    done = f"Removed {name}, {size / 1e6:,.1f} MB. `ddpipe gc` frees the tokens that only it needed."
    print_result(as_json, {"removed": name, "bytes": size}, done)


@command()
def dashboard(
    site: "Site",
    experiment: Annotated[str | None, typer.Argument(help="A recipe, or its name. Default: the latest run's.")] = None,
    as_json: Json = False,
) -> None:
    """Write an HTML report across an experiment's runs, and one for each run."""
    from ddpipe.jobs.pages import save_run_pages
    from ddpipe.recipe.files import load_recipe, packaged_recipes
    from ddpipe.report import experiment_report
    from ddpipe.runs.run import all_runs, with_relatives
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
    runs = with_relatives(runs, every)
    report = experiment_report(name, runs, site)
    path = report.save(site.workspace / "reports" / f"{name}-dashboard.html")
    with progress() as update:
        pages = save_run_pages(runs, site, update)
    print_result(
        as_json,
        {"report": path, "runs": pages, "warnings": report.warnings},
        *render_report(report, "Runs", "Rejected and diverged runs"),
        f"Report: {path}",
        "Each run has a report.html in its folder.",
    )
    for warning in report.warnings:
        logging.getLogger(__name__).warning(warning)
