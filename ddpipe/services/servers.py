"""Runs Prefect's or MLflow's server behind `AccessGuard`.

The guard matters because whoever can start a flow run can run code on a worker.
"""

import asyncio
import base64
import hmac
import ipaddress
import os
import random
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.services.environment import configure, credentials, require_credentials, services_folder
from ddpipe.services.exit_with_parent import exit_with_parent


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class AccessGuard:
    """ASGI middleware that refuses cross-origin requests and unknown host names, and can ask for a password."""

    app: ASGIApp
    any_host: bool
    """Accept any Host header. Without credentials, that would expose the server to DNS rebinding."""
    password: str | None = None
    """The `user:password` to require by HTTP Basic authentication, for a server that cannot do so itself."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
        elif not (refusal := self._refusal(Headers(scope=scope), scope["path"])):
            # Drop the Origin header: the servers accept only loopback origins, and would refuse their UI elsewhere.
            headers = [header for header in scope["headers"] if header[0] != b"origin"]
            await self.app({**scope, "headers": headers}, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await refusal(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> Response | None:
        host = headers.get("host", "")
        try:
            known_host = self.any_host or is_loopback(urlsplit(f"//{host}").hostname or "")
            same_origin = "origin" not in headers or urlsplit(headers["origin"]).netloc == host
        except ValueError:
            known_host = same_origin = False
        if not (known_host and same_origin):
            return PlainTextResponse("Requests from other origins are refused.", 403)
        if self.password and path != "/health":
            expected = b"Basic " + base64.b64encode(self.password.encode())
            if not hmac.compare_digest(headers.get("authorization", "").encode("latin-1"), expected):
                return PlainTextResponse("Unauthorized", 401, {"WWW-Authenticate": 'Basic realm="ddpipe"'})
        return None


MAX_ATTEMPTS = 20


@dataclass(frozen=True)
class RetryOnBusyDatabase:
    """ASGI middleware that retries a request which Prefect answered with 503.

    Prefect on SQLite answers 503 when two writes collide, and expects the client to retry. Its UI does not retry, so
    a button would sometimes do nothing. Its Python client does, but only after several seconds.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return
        for attempt in range(1, MAX_ATTEMPTS + 1):
            if await self._attempt(dict(scope), body, receive, send, last=attempt == MAX_ATTEMPTS):
                return
            await asyncio.sleep(random.uniform(0, 0.05 * attempt))

    async def _attempt(self, scope: Scope, body: bytes, receive: Receive, send: Send, last: bool) -> bool:
        """Return whether a response was sent. A 503 is held back, except on the last attempt."""
        unread, busy = [{"type": "http.request", "body": body}], False

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def forward(message: Message) -> None:
            nonlocal busy
            busy = busy or (message.get("status") == 503 and not last)
            if not busy:
                await send(message)

        try:
            await self.app(scope, replay, forward)
        except Exception:  # Starlette sends the error response, and then raises the exception
            if not busy:
                raise
        return not busy


Server = Literal["prefect", "mlflow"]

DATABASE_VARIABLES = (
    "PREFECT_SERVER_DATABASE_CONNECTION_URL",
    "PREFECT_API_DATABASE_CONNECTION_URL",
    "MLFLOW_BACKEND_STORE_URI",
    "MLFLOW_ARTIFACTS_DESTINATION",
)
"""These environment variables replace the workspace's SQLite files and artifact folder."""


def listen(server: Server, host: str, port: int) -> socket.socket:
    if not is_loopback(host):
        require_credentials(server, host)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UserError(f"{server} cannot listen on {host}:{port}: {error}. Choose another port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(server: Server, site: Site, listener: socket.socket) -> None:
    """Run a server on a listening socket until SIGTERM or Ctrl-C."""
    import uvicorn

    configure(site)
    home = services_folder(site) / server
    home.mkdir(exist_ok=True)
    if server == "mlflow":
        from ddpipe.tracking.server import run_server

        return run_server(home, listener)
    password = credentials(server)
    app = AccessGuard(_prefect_app(home, password), any_host=bool(password))
    config = uvicorn.Config(app, log_level="warning", timeout_keep_alive=60, timeout_graceful_shutdown=2, lifespan="on")
    uvicorn.Server(config).run([listener])


def mlflow_app() -> ASGIApp:
    """The app that `mlflow server` loads through the `mlflow.app` entry point, in a child of `ddpipe serve`."""
    from ddpipe.tracking.server import create_app

    exit_with_parent(os.getppid())
    password = credentials("mlflow")
    return AccessGuard(create_app(), any_host=bool(password), password=password)


def _prefect_app(home: Path, password: str | None) -> ASGIApp:
    os.environ |= {
        "PREFECT_HOME": str(home),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(home / "ui"),
        "PREFECT_SERVER_UI_API_URL": "/api",  # relative, so that it works under any host name
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
    }
    if password:
        os.environ["PREFECT_SERVER_API_AUTH_STRING"] = password
    from prefect.server.api.server import create_app

    return RetryOnBusyDatabase(create_app(final=True))
