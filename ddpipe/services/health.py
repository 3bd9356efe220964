"""Checks that a Prefect or MLflow server is reachable and accepts this process's credentials."""

import os
import time

import httpx

from ddpipe.errors import UserError
from ddpipe.services.environment import credentials, redact, without_login
from ddpipe.services.supervisor import Child

START_SECONDS = 600
"""The time a server gets to start. Its first start compiles bytecode and creates the database, perhaps on a slow
network disk."""


def wait_for_server(server: str, url: str, child: Child | None = None) -> None:
    """Wait for a server that `child` is starting, or check one that should already be running."""
    if server == "mlflow" and not url.startswith("http"):
        return  # a database or a hosted service, which MLflow's client opens itself
    deadline = time.monotonic() + (START_SECONDS if child else 10)
    while problem := _health_error(url) if child else _api_error(server, url):
        if child and child.process.poll() is not None:
            raise UserError(f"{server} did not start: {child.last_log_line()}. See {child.log}")
        if time.monotonic() > deadline:
            variable = "PREFECT_API_URL" if server == "prefect" else "MLFLOW_TRACKING_URI"
            remedy = f"See {child.log}" if child else f"Start it, or unset {variable} to use an embedded one."
            raise UserError(f"{server} does not answer at {without_login(url)}: {redact(problem)}. {remedy}")
        time.sleep(0.5)


def _health_error(url: str) -> str | None:
    """Why the health endpoint does not answer, or None if it does."""
    try:
        httpx.get(f"{url}/health", timeout=2).raise_for_status()
    except httpx.HTTPError as error:
        return repr(error)
    return None


def _api_error(server: str, url: str) -> str | None:
    """Why the API does not answer, or None if it does. Raises if the credentials are refused."""
    token = os.environ.get("PREFECT_API_KEY" if server == "prefect" else "MLFLOW_TRACKING_TOKEN")
    user, _, password = (credentials(server) or "").partition(":")
    # The health endpoints need no credentials, so call an endpoint that does.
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
        # Prefect's and MLflow's clients have their own TLS settings, and may trust a certificate that httpx does not.
        return None if "CERTIFICATE" in str(error) else str(error) or type(error).__name__
    # Only Prefect's and MLflow's clients can sign in by these methods.
    custom_auth = os.environ.get("PREFECT_CLIENT_CUSTOM_HEADERS" if server == "prefect" else "MLFLOW_TRACKING_AUTH")
    if response.status_code == 401 and not custom_auth:
        names = {
            "prefect": "PREFECT_API_AUTH_STRING or PREFECT_API_KEY",
            "mlflow": "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN",
        }
        raise UserError(f"{server} at {without_login(url)} refused the credentials. Set {names[server]}.")
    if response.status_code in (404, 405) or response.is_server_error:
        hint = "; the address usually ends in /api" if server == "prefect" else ""
        return f"status {response.status_code}{hint}"
    return None
