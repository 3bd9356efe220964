"""Prefect's and MLflow's servers, one process each, behind the guard."""

import os
import socket
from pathlib import Path
from typing import Literal

from starlette.types import ASGIApp

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.services.environment import configure, credentials, folder, need_credentials
from ddpipe.services.guard import Guard, is_loopback
from ddpipe.services.retry import RetryBusy

Server = Literal["prefect", "mlflow"]

DATABASE_VARIABLES = (
    "PREFECT_SERVER_DATABASE_CONNECTION_URL",
    "PREFECT_API_DATABASE_CONNECTION_URL",
    "MLFLOW_BACKEND_STORE_URI",
    "MLFLOW_ARTIFACTS_DESTINATION",
)
"""They take the place of the workspace's SQLite files and artifact folder."""


def listen(server: Server, host: str, port: int) -> socket.socket:
    if not is_loopback(host):
        need_credentials(server, host)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(f"{server} cannot listen on {host}:{port}: {error}. Choose another port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(server: Server, site: Site, listener: socket.socket) -> None:
    """Answer on a listening socket until SIGTERM or Ctrl-C."""
    import uvicorn

    configure(site)
    home = folder(site) / server
    home.mkdir(exist_ok=True)
    password = credentials(server)
    if server == "prefect":
        app = Guard(_prefect_app(home, password), any_host=bool(password))
    else:
        from ddpipe.tracking.server import create_app

        app = Guard(create_app(home), any_host=bool(password), password=password)
    config = uvicorn.Config(
        app,
        log_level="warning",
        timeout_keep_alive=60,
        timeout_graceful_shutdown=2,
        # MLflow's start-up hook serves only its chat assistant, and calls Docker.
        lifespan="on" if server == "prefect" else "off",
    )
    uvicorn.Server(config).run([listener])


def _prefect_app(home: Path, password: str | None) -> ASGIApp:
    os.environ |= {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_UI_API_URL": "/api",  # whatever name the browser knows this machine by
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    if password:
        os.environ["PREFECT_SERVER_API_AUTH_STRING"] = password
    from prefect.server.api.server import create_app

    return RetryBusy(create_app(final=True))
