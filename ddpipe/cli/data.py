"""Commands on a corpus and its store: `init`, `prepare`, `plan`, `trace`, `verify` and `gc`."""

import logging
from typing import TYPE_CHECKING, Annotated

import typer

from ddpipe.cli.app import DASK, TRAINER, Json, command
from ddpipe.cli.output import fail, json_of, print_result, render_report
from ddpipe.console import progress

if TYPE_CHECKING:
    from ddpipe.recipe import Recipe, Site

log = logging.getLogger(__name__)

_SHOWN_DOCUMENTS, _SHOWN_STEPS = 100, 20


@command()
def init(
    site: "Site",
    path: Annotated[
        str, typer.Argument(metavar="PATH", help="A file, folder or glob, also at s3://, gs:// or hf://datasets/.")
    ],
    tokenizer: Annotated[str | None, typer.Option(help="A hub name, a tokenizer.json or builtin-4k.")] = None,
    text_field: Annotated[
        list[str] | None, typer.Option(help="The field with the text. Repeat it to join several. Default: detected.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="Start from this pretrained model.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(help="A training time, such as 90s, 30m or 12h, or tokens, such as 50M or 10B.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=2**16, help="Size the recipe for N GPUs that are not here.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="Their model, such as a100. Default: h100.")] = None,
    length: Annotated[
        str | None,
        typer.Option(metavar="N", help="The longest rows. With --from, a length within its context only adapts it."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print a commented recipe that suits the corpus at PATH and this machine."""
    import yaml

    from ddpipe.jobs.init import Wishes, suggest_recipe

    with progress() as update:
        text = suggest_recipe(path, site, tokenizer, text_field, model, Wishes(budget, gpus, gpu, length), update)
    print_result(True, yaml.safe_load(text)) if as_json else print(text, end="")


@command(*DASK)
def prepare(recipe: "Recipe", site: "Site", as_json: Json = False) -> None:
    """Tokenize, decompose and count the corpus, with no server."""
    from ddpipe.jobs.preparation import prepare_and_report

    with progress() as update:
        result, report = prepare_and_report(recipe, site, update)
    shown = "Buckets", "Sources", "Grouping", "Duplicates", "Contamination", "Filters", "Repetition", "Files left out"
    units = f"Work units: {result.units['built']} built, {result.units['reused']} reused"
    print_result(as_json, result._asdict(), *render_report(report, *shown), units, f"Report: {result.report}")


@command(*DASK, *TRAINER)
def plan(
    recipe: "Recipe",
    site: "Site",
    gpus: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=2**16, help="Estimate the cost on N GPUs.")
    ] = None,
    gpu: Annotated[str | None, typer.Option(metavar="NAME", help="The GPU model, such as a100. Default: h100.")] = None,
    calibrate: Annotated[bool, typer.Option("--calibrate", help="Time some steps on this machine.")] = False,
    as_json: Json = False,
) -> None:
    """Show what would be trained, and at what cost."""
    from ddpipe.jobs.planning import plan_and_report

    with progress() as update:
        result, report = plan_and_report(recipe, site, gpus, gpu, calibrate, update)
    print_result(as_json, json_of(result), *render_report(report), f"Report: {result.report}")
    for warning in report.warnings:
        log.warning(warning)


@command(*DASK, "cache_size")
def trace(
    recipe: "Recipe",
    site: "Site",
    step: Annotated[int | None, typer.Option(metavar="N", help="Show this step's rows. Steps count from 0.")] = None,
    text: Annotated[str | None, typer.Option(metavar="PHRASE", help="Find the documents that hold this.")] = None,
    run: Annotated[str | None, typer.Option(metavar="NAME", help="A run's folder name. Default: the latest.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Print whole texts and lists, not just their starts.")] = False,
    as_json: Json = False,
) -> None:
    """Show where a step's rows come from, or which documents and steps hold a text."""
    if text is not None and step is None:
        _trace_text(recipe, site, text, run, full, as_json)
    elif step is not None and text is None:
        _trace_step(recipe, site, step, run, full, as_json)
    else:
        fail("give either --step N or --text PHRASE")


def _trace_text(recipe: "Recipe", site: "Site", text: str, run: str | None, full: bool, as_json: bool) -> None:
    from ddpipe.jobs.tracing import trace_text

    with progress() as update:
        planned, found = trace_text(recipe, site, text, run, update)
    lines, first_steps = [], dict[str, int]()
    for document in found:
        steps, shown = document.steps, document.steps if full else document.steps[:_SHOWN_STEPS]
        owner = document.run or f"the plan {document.plan[:12]}"
        listed = ", ".join(map(str, shown)) + f" and {len(steps) - len(shown):,} more" * (shown != steps)
        where = f" in step{'s' * (len(steps) > 1)} {listed} of {owner}" if steps else ""
        lines.append(f"{document.source}  {_named(document.records)}: {document.fate}{where}\n    {document.text!r}")
        if steps:
            first_steps[owner] = min(steps[0], first_steps.get(owner, steps[0]))
    if not full and len(lines) > _SHOWN_DOCUMENTS:
        lines[_SHOWN_DOCUMENTS:] = [f"--full lists the other {len(lines) - _SHOWN_DOCUMENTS:,}."]
    lines.append(f"Documents that hold the phrase: {len({document[:3] for document in found}):,}.")
    for owner, first in list(first_steps.items())[:1]:
        lines.append(
            f"Step {first} of {owner} is the first to train on one, so its checkpoints up to {first} are clean."
        )
    print_result(as_json, {"plan": planned.id, "documents": [document._asdict() for document in found]}, *lines)


def _trace_step(recipe: "Recipe", site: "Site", step: int, run: str | None, full: bool, as_json: bool) -> None:
    from ddpipe.jobs.pipeline import trained_plan
    from ddpipe.schedule.rows import trace_step

    with progress() as update:
        planned = trained_plan(recipe, site, run, update)
    spans = trace_step(planned, site, step)
    length = int(planned.lengths[step])
    lines = (
        f"row {span.row}  {span.source}  {_named(span.records)}, "
        f"tokens {span.offset} to {span.offset + span.tokens}\n    {span.text if full else span.text[:200]!r}"
        + "".join(f"\n    target: {text if full else text[:200]!r}" for text in span.target_texts or ())
        for span in spans
    )
    result = {"plan": planned.id, "step": step, "length": length, "rows": [span._asdict() for span in spans]}
    print_result(as_json, result, f"Step {step}: length {length}", *lines)


def _named(records: list[tuple[str, int]]) -> str:
    return ", ".join(f"{file!r} record {number}" for file, number in records)


@command()
def verify(site: "Site", as_json: Json = False) -> None:
    """Check stored files against their hashes, and quarantine damaged ones."""
    from ddpipe.jobs.upkeep import verify as check

    with progress() as update:
        found = check(site, update)
    lines = [
        f"{problem}: {key}" + (f", used by {', '.join(found.runs[key])}" if key in found.runs else "")
        for problem, keys in (("damaged", found.damaged), ("missing", found.missing))
        for key in keys
    ]
    print_result(
        as_json, found._asdict(), *lines, f"Checked {found.checked:,} files: {len(lines) or 'none'} damaged or missing."
    )
    if lines:
        fail(
            "the store has damaged or missing files. Prepare again to rebuild them; the damaged ones are now under "
            "damaged/. A damaged checkpoint stays where it is, and training skips it."
            + " The runs named stop before a step that reads the damage. One that was trained before steps were "
            "checked may have learned it: delete its folder to train it again." * bool(found.runs),
            1,
        )


@command()
def gc(
    site: "Site",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files and remove nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Remove stored files that no run and no corpus's latest preparation needs."""
    from ddpipe.jobs.upkeep import collect_garbage

    files = collect_garbage(site, dry_run)
    size = sum(files.values())
    summary = f"{'Would remove' if dry_run else 'Removed'} {len(files):,} files, {size / 1e6:,.1f} MB."
    print_result(
        as_json, {"dry_run": dry_run, "files": list(files), "bytes": size}, *(files if dry_run else ()), summary
    )
