"""The commands that keep servers and workers running, and that schedule the main job on them."""

import signal
from contextlib import suppress
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ddpipe.cli.app import DASK, POOLS, TRAINER, Json, command
from ddpipe.cli.output import print_result, table
from ddpipe.errors import UserError

if TYPE_CHECKING:
    from ddpipe.recipe import Recipe, Site

Host = Annotated[
    str, typer.Option(metavar="ADDRESS", help="The address to listen on. Any but loopback needs credentials.")
]
Port = Annotated[
    int | None, typer.Option(metavar="N", help="Default: the port that this workspace last used, or a free one.")
]


@command(*DASK, *TRAINER, *POOLS)
def up(
    site: "Site", host: Host = "127.0.0.1", prefect_port: Port = None, mlflow_port: Port = None, as_json: Json = False
) -> None:
    """Run Prefect, MLflow and both workers in the foreground, until Ctrl-C."""
    from ddpipe.services.environment import without_login
    from ddpipe.services.session import services

    ports = {"prefect": prefect_port, "mlflow": mlflow_port}
    with suppress(KeyboardInterrupt), services(site, "up", host, ports) as running:
        from ddpipe.flows.deployments import register
        from ddpipe.services.flow_runs import ui_url
        from ddpipe.services.pools import wait_for_workers

        register()
        wait_for_workers()
        api, mlflow = (without_login(running.urls[server]) for server in ("prefect", "mlflow"))
        result = {"prefect_api_url": api, "prefect_url": ui_url(), "mlflow_url": mlflow}
        print_result(
            as_json, result, f"Prefect  {ui_url()}\nMLflow   {mlflow}\nCtrl-C stops both servers and both workers."
        )
        while True:
            signal.pause()


class Pool(StrEnum):
    cpu = "cpu"
    gpu = "gpu"


@command(*DASK, *TRAINER, *POOLS)
def worker(
    pool: Annotated[Pool, typer.Argument(metavar="POOL", help="cpu prepares data; gpu trains and evaluates.")],
    site: "Site",
    queue: Annotated[str | None, typer.Option(hidden=True)] = None,
    register: Annotated[bool, typer.Option(hidden=True)] = True,
    as_json: Json = False,
) -> None:
    """Run one worker for the servers at PREFECT_API_URL and MLFLOW_TRACKING_URI, until Ctrl-C."""
    import asyncio
    import os

    from ddpipe.services.environment import configure, site_variables
    from ddpipe.services.health import wait_for_server

    configure(site)
    os.environ.update(site_variables(site))
    if not (url := os.environ.get("PREFECT_API_URL")):
        raise UserError("a worker needs PREFECT_API_URL. `ddpipe up` starts servers and workers together.")
    from ddpipe.services.worker import work

    if register:
        from ddpipe.flows import deployments

        wait_for_server("prefect", url.rstrip("/"))
        deployments.register()
    name = getattr(site, f"{pool.value}_pool")
    print_result(as_json, {"pool": name}, f'Working for the "{name}" pool.')
    asyncio.run(work(pool.value, queue))


class Server(StrEnum):
    prefect = "prefect"
    mlflow = "mlflow"


@command()
def serve(
    server: Annotated[Server, typer.Argument(metavar="SERVER", help="prefect or mlflow.")],
    site: "Site",
    host: Host = "127.0.0.1",
    port: Annotated[int | None, typer.Option(metavar="N", help="Default: 4200 for Prefect, 5000 for MLflow.")] = None,
    descriptor: Annotated[int | None, typer.Option("--socket", hidden=True)] = None,
    as_json: Json = False,
) -> None:
    """Run one server, for a container or a service manager, until Ctrl-C."""
    import socket

    from ddpipe.services import servers

    name: Any = server.value
    if descriptor is None:
        listener = servers.listen(name, host, {"prefect": 4200, "mlflow": 5000}[name] if port is None else port)
    else:
        listener = socket.socket(fileno=descriptor)
    host, port = listener.getsockname()[:2]
    print_result(as_json, {"host": host, "port": port}, f"Starting {name} on {host}, port {port}.")
    with suppress(KeyboardInterrupt):
        servers.serve(name, site, listener)


@command(*DASK, *TRAINER, *POOLS)
def deploy(
    recipe: "Recipe",
    site: "Site",
    cron: Annotated[
        str | None,
        typer.Option(metavar="EXPR", help="The schedule, as a cron expression. Default: start only from the UI."),
    ] = None,
    timezone: Annotated[
        str, typer.Option(metavar="ZONE", help="The time zone of --cron, such as Europe/Paris.")
    ] = "UTC",
    name: Annotated[
        str | None, typer.Option(metavar="NAME", help="The deployment's name. Default: the recipe's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Create a Prefect deployment of the main job, with an optional schedule."""
    import os

    from ddpipe.services.session import services

    with services(site, "manage") as running:
        from ddpipe.flows import deployments
        from ddpipe.flows.site import SiteFlags

        url = os.environ.get("MLFLOW_TRACKING_URI", "")
        flags = SiteFlags.of(site, url if url and "@" not in url else None)
        deployment = deployments.deploy(name or recipe.name, recipe, flags, cron, timezone)
        when = (
            f"next at {deployment['next']}" if deployment["next"] else "paused" if cron else "to be started from the UI"
        )
        hint = " Runs start while `ddpipe up` is running." if running.temporary or running.queue else ""
        print_result(as_json, deployment, f"Deployed {deployment['name']}, {when}.{hint}")


@command()
def deployments(site: "Site", as_json: Json = False) -> None:
    """List the deployments that `deploy` has created."""
    from ddpipe.services.session import services

    with services(site, "manage"):
        from ddpipe.flows.deployments import deployed

        rows = deployed()
        keys = ["name", "cron", "timezone", "next", "paused"]
        listing = table(keys, ([str(row[key] or "") for key in keys] for row in rows))
        print_result(as_json, {"deployments": rows}, listing if rows else "Nothing is deployed.")


@command()
def undeploy(name: Annotated[str, typer.Argument(metavar="NAME")], site: "Site", as_json: Json = False) -> None:
    """Remove a deployment and its schedule. Its runs are kept."""
    from ddpipe.services.session import services

    with services(site, "manage"):
        from ddpipe.flows import deployments

        deployments.undeploy(name)
        print_result(as_json, {"removed": name}, f"Removed {name}.")
