"""Whether a server answers, and lets us in."""

import os
import time

import httpx

from ddpipe.errors import UserError
from ddpipe.services.environment import credentials, redact, without_login
from ddpipe.services.supervisor import Child

START_SECONDS = 600
"""A first start compiles bytecode and creates the database, perhaps on a slow network disk."""


def wait_for(server: str, url: str, child: Child | None = None) -> None:
    """Wait for a server that `child` is starting, or check one that should be up already."""
    if server == "mlflow" and not url.startswith("http"):
        return  # a database or a hosted service, which MLflow's client opens itself
    deadline = time.monotonic() + (START_SECONDS if child else 10)
    while problem := _starting(url) if child else _problem(server, url):
        if child and child.process.poll() is not None:
            raise UserError(f"{server} did not start: {child.last_words()}. See {child.log}")
        if time.monotonic() > deadline:
            variable = "PREFECT_API_URL" if server == "prefect" else "MLFLOW_TRACKING_URI"
            remedy = f"See {child.log}" if child else f"Start it, or unset {variable} to use an embedded one."
            raise UserError(f"{server} does not answer at {without_login(url)}: {redact(problem)}. {remedy}")
        time.sleep(0.5)


def _starting(url: str) -> str | None:
    try:
        httpx.get(f"{url}/health", timeout=2).raise_for_status()
    except httpx.HTTPError as error:
        return repr(error)
    return None


def _problem(server: str, url: str) -> str | None:
    token = os.environ.get("PREFECT_API_KEY" if server == "prefect" else "MLFLOW_TRACKING_TOKEN")
    user, _, password = (credentials(server) or "").partition(":")
    # Health pages are open to all, so ask for something that needs the credentials.
    path = "flows/count" if server == "prefect" else "api/2.0/mlflow/experiments/search"
    try:
        response = httpx.post(
            f"{url}/{path}",
            json={} if server == "prefect" else {"max_results": 1},
            auth=(user, password) if user else None,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=30,
        )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        # A private certificate is for the server's own client to judge, with its own settings.
        return None if "CERTIFICATE" in str(error) else str(error) or type(error).__name__
    # Only the server's own client can use these ways to sign in.
    other = os.environ.get("PREFECT_CLIENT_CUSTOM_HEADERS" if server == "prefect" else "MLFLOW_TRACKING_AUTH")
    if response.status_code == 401 and not other:
        names = {
            "prefect": "PREFECT_API_AUTH_STRING or PREFECT_API_KEY",
            "mlflow": "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN",
        }
        raise UserError(f"{server} at {without_login(url)} refused the credentials. Set {names[server]}.")
    if response.status_code in (404, 405) or response.is_server_error:
        hint = "; the address usually ends in /api" if server == "prefect" else ""
        return f"status {response.status_code}{hint}"
    return None
