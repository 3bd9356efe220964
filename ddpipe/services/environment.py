"""Sets the environment variables that Prefect and MLflow read on import, and removes secrets from messages."""

import os
import re
from pathlib import Path

from ddpipe.errors import UserError
from ddpipe.recipe import Site

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def services_folder(site: Site) -> Path:
    """The folder for the servers' databases and logs. Only its owner can read it."""
    path = site.workspace / "services"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def configure(site: Site) -> None:
    """Set the environment of this process, which its children inherit. Call this before importing Prefect."""
    os.environ.update(_NO_TELEMETRY)
    os.environ.update(DDPIPE_CPU_POOL=site.cpu_pool, DDPIPE_GPU_POOL=site.gpu_pool)
    os.environ.setdefault("PREFECT_HOME", str(services_folder(site) / "prefect"))
    os.environ["PREFECT_SERVER_EPHEMERAL_ENABLED"] = "false"
    os.environ.setdefault("PREFECT_LOGGING_TO_API_BATCH_INTERVAL", "0.5")
    # A CPU trainer shares its cores with the servers, so its idle OpenMP threads must sleep, not spin.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if no_proxy != "*" and "127.0.0.1" not in no_proxy.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{no_proxy},127.0.0.1".lstrip(",")))


def site_variables(site: Site) -> dict[str, str]:
    """The site's explicitly set values as `DDPIPE_*` variables, for a child process."""
    values = site.model_dump(mode="json", exclude_unset=True, exclude_none=True) | {"workspace": site.workspace}
    return {f"DDPIPE_{name.upper()}": str(value) for name, value in values.items()}


def credentials(server: str) -> str | None:
    """A server's `user:password`. It comes from the variables that clients use, so one setting serves both sides."""
    if server == "prefect":
        return os.environ.get("PREFECT_API_AUTH_STRING") or os.environ.get("PREFECT_SERVER_API_AUTH_STRING")
    user, password = (os.environ.get(f"MLFLOW_TRACKING_{part}") for part in ("USERNAME", "PASSWORD"))
    return f"{user}:{password}" if user and password else None


def require_credentials(server: str, host: str) -> None:
    if not credentials(server):
        variables = {
            "prefect": "PREFECT_API_AUTH_STRING=user:password",
            "mlflow": "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD",
        }
        raise UserError(
            f"--host {host} accepts connections from other machines, so it needs credentials: set {variables[server]}"
        )


_SECRET_NAME = re.compile(r"SECRET|PASSWORD|AUTH_STRING|WEBHOOK|(_TOKEN|_KEY|_KEY_ID)$")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+@")
_MIN_SECRET_LENGTH = 6  # redacting a value such as `1` or `true` would garble every message


def without_login(text: str) -> str:
    """Remove `user:password@` from every URL in the text."""
    return _LOGIN_IN_URL.sub("", text)


def redact(text: str) -> str:
    """Remove logins in URLs, and the values of environment variables that are named like secrets."""
    secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    secrets |= {value.partition(":")[2] for name, value in os.environ.items() if "AUTH_STRING" in name}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return without_login(text)
