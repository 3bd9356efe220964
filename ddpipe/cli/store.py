"""`verify` and `gc`."""

from typing import TYPE_CHECKING, Annotated

import typer

from ddpipe.cli.app import Json, command

if TYPE_CHECKING:
    from ddpipe.recipe import Site


@command()
def verify(site: "Site", as_json: Json = False) -> None:
    """Check stored files against their hashes, and set damaged ones aside."""
    from ddpipe.cli.output import emit, fail, progress
    from ddpipe.upkeep import verify as check

    with progress() as update:
        found = check(site, update)
    lines = [f"damaged: {key}" for key in found.damaged] + [f"missing: {key}" for key in found.missing]
    emit(
        as_json, found._asdict(), *lines, f"Checked {found.checked:,} files: {len(lines) or 'none'} damaged or missing."
    )
    if lines:
        fail(
            "the store is not whole. Prepare again to rebuild its data, of which the damaged files now lie under "
            "damaged/. A damaged checkpoint stays where it is, and training passes over it.",
            1,
        )


@command()
def gc(
    site: "Site",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the files and remove nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Remove stored files that no run and no corpus's latest preparation needs."""
    from ddpipe.cli.output import emit
    from ddpipe.upkeep import collect_garbage

    files = collect_garbage(site, dry_run)
    size = sum(files.values())
    summary = f"{'Would remove' if dry_run else 'Removed'} {len(files):,} files, {size / 1e6:,.1f} MB."
    emit(as_json, {"dry_run": dry_run, "files": list(files), "bytes": size}, *(files if dry_run else ()), summary)
