"""`init` and `prepare`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ddpipe.cli.app import DASK, Json, command

if TYPE_CHECKING:
    from ddpipe.recipe import Recipe, Site


@command()
def init(
    site: "Site",
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, folder, glob or s3:// address.")],
    tokenizer: Annotated[str | None, typer.Option(help="A hub name, a tokenizer.json or builtin-4k.")] = None,
    text_field: Annotated[str | None, typer.Option(help="The field with the text. Default: guessed.")] = None,
    as_json: Json = False,
) -> None:
    """Print a commented recipe that suits the corpus at PATH and this machine."""
    import yaml

    from ddpipe.cli.output import emit
    from ddpipe.recipes.suggest import suggest_recipe

    text = suggest_recipe(path, site, tokenizer, text_field)
    emit(True, yaml.safe_load(text)) if as_json else print(text, end="")


@command(*DASK)
def prepare(recipe: "Recipe", site: "Site", as_json: Json = False) -> None:
    """Tokenize, decompose and count the corpus, with no server."""
    from ddpipe import pipeline
    from ddpipe.cli.output import emit, progress, shown
    from ddpipe.report import dataset_report

    with progress() as update:
        prepared = pipeline.prepare(recipe, site, update)
    tokenized, snapshot = prepared.tokenized, prepared.tokenized.snapshot
    report = dataset_report(site, snapshot, prepared.layout, prepared.histogram)
    path = report.save(site.workspace / "reports" / f"{recipe.name}-dataset.html")
    result = {
        "snapshot": snapshot.id,
        "documents": snapshot.documents,
        "tokens": snapshot.tokens,
        "rejected": tokenized.rejects.counts,
        "rejected_list": tokenized.rejects_file,
        "left_out": tokenized.rejects.files,
        "units": {"built": tokenized.built, "reused": tokenized.reused},
        "buckets": prepared.layout.buckets(),
        "report": path,
    }
    summary = shown(report, "Buckets", "Sources", "Files left out")
    emit(
        as_json, result, *summary, f"Work units: {tokenized.built} built, {tokenized.reused} reused", f"Report: {path}"
    )
