"""The commands that manage schedules."""

from typing import TYPE_CHECKING, Annotated

import typer

from ddpipe.cli.app import DASK, TRAINER, Json, command

if TYPE_CHECKING:
    from ddpipe.recipe import Recipe, Site


@command(*DASK, *TRAINER)
def deploy(
    recipe: "Recipe",
    site: "Site",
    cron: Annotated[str | None, typer.Option(metavar="EXPR", help="When to run. Default: only from the UI.")] = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="Of --cron, such as Europe/Paris.")] = "UTC",
    name: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the recipe's.")] = None,
    as_json: Json = False,
) -> None:
    """Schedule the main job."""
    import os

    from ddpipe.cli.output import emit
    from ddpipe.services.session import services

    with services(site, "manage") as found:
        from ddpipe.flows import schedules
        from ddpipe.flows.site import SiteFlags

        url = os.environ.get("MLFLOW_TRACKING_URI", "")
        flags = SiteFlags.of(site, url if url and "@" not in url else None)
        made = schedules.deploy(name or recipe.name, recipe, flags, cron, timezone)
        when = f"next at {made['next']}" if made["next"] else "paused" if cron else "to be started from the UI"
        hint = " Runs start while `ddpipe up` is running." if found.temporary or found.queue else ""
        emit(as_json, made, f"Deployed {made['name']}, {when}.{hint}")


@command()
def deployments(site: "Site", as_json: Json = False) -> None:
    """List what `deploy` has scheduled."""
    from ddpipe.cli.output import emit, table
    from ddpipe.services.session import services

    with services(site, "manage"):
        from ddpipe.flows.schedules import deployed

        rows = deployed()
        keys = ["name", "cron", "timezone", "next", "paused"]
        shown = table(keys, ([str(row[key] or "") for key in keys] for row in rows))
        emit(as_json, {"deployments": rows}, shown if rows else "Nothing is deployed.")


@command()
def undeploy(name: Annotated[str, typer.Argument(metavar="NAME")], site: "Site", as_json: Json = False) -> None:
    """Remove a deployment and its schedule. Its runs stay."""
    from ddpipe.cli.output import emit
    from ddpipe.services.session import services

    with services(site, "manage"):
        from ddpipe.flows import schedules

        schedules.undeploy(name)
        emit(as_json, {"removed": name}, f"Removed {name}.")
