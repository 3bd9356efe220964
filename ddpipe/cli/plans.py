"""`plan` and `trace`."""

import logging
from typing import TYPE_CHECKING, Annotated

import typer

from ddpipe.cli.app import DASK, TRAINER, Json, command

if TYPE_CHECKING:
    from ddpipe.recipe import Recipe, Site

log = logging.getLogger(__name__)


@command(*DASK, *TRAINER)
def plan(
    recipe: "Recipe",
    site: "Site",
    calibrate: Annotated[bool, typer.Option("--calibrate", help="Time steps here, to give hours.")] = False,
    as_json: Json = False,
) -> None:
    """Show what would be trained, and at what cost."""
    from ddpipe.cli.output import emit, progress, shown
    from ddpipe.pipeline import plan_recipe
    from ddpipe.report.plan import plan_report, plan_summary

    with progress() as update:
        planned, measured = plan_recipe(recipe, site, update), None
        if calibrate:
            from ddpipe.train.calibrate import calibrate as measure

            measured = measure(recipe, planned, site, update)
    report = plan_report(recipe, planned, site, measured)
    path = report.save(site.workspace / "reports" / f"{recipe.name}-plan.html")
    emit(as_json, plan_summary(recipe, planned, site, measured) | {"report": path}, *shown(report), f"Report: {path}")
    for warning in planned.warnings:
        log.warning(warning)


@command(*DASK, "cache_size")
def trace(
    recipe: "Recipe",
    site: "Site",
    step: Annotated[int, typer.Option(metavar="N", help="The step, from 0.")],
    run: Annotated[str | None, typer.Option(metavar="NAME", help="A run's folder name. Default: the latest.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Print whole texts, not just their starts.")] = False,
    as_json: Json = False,
) -> None:
    """Show the source file, record and text of each row of a step."""
    from ddpipe.cli.output import emit, progress
    from ddpipe.pipeline import trained_plan
    from ddpipe.schedule.trace import trace_step

    with progress() as update:
        planned = trained_plan(recipe, site, run, update)
    spans = trace_step(planned, site, step)
    length = int(planned.lengths[step])
    lines = (
        f"row {span.row}  {span.source}  {span.file!r} record {span.record}, "
        f"tokens {span.offset} to {span.offset + span.tokens}\n    {span.text if full else span.text[:200]!r}"
        for span in spans
    )
    result = {"plan": planned.id, "step": step, "length": length, "rows": [span._asdict() for span in spans]}
    emit(as_json, result, f"Step {step}: length {length}", *lines)
