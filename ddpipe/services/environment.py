"""The variables that Prefect and MLflow read once, on import, and keeping the secrets among them out of everything
that is logged or shown.
"""

import os
import re
from pathlib import Path

from ddpipe.errors import UserError
from ddpipe.recipe import Site

_NO_CALLS_HOME = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def folder(site: Site) -> Path:
    """Where the servers keep their databases and logs. Only its owner may look inside."""
    path = site.workspace / "services"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def configure(site: Site) -> None:
    """Set this process's variables, and so its children's. Call it before Prefect is imported."""
    os.environ.update(_NO_CALLS_HOME)
    os.environ.update(DDPIPE_CPU_POOL=site.cpu_pool, DDPIPE_GPU_POOL=site.gpu_pool)
    os.environ.setdefault("PREFECT_HOME", str(folder(site) / "prefect"))
    os.environ["PREFECT_SERVER_EPHEMERAL_ENABLED"] = "false"
    os.environ.setdefault("PREFECT_LOGGING_TO_API_BATCH_INTERVAL", "0.5")
    # A CPU trainer shares its cores with the servers, and threads that spin while they wait would fight them.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if direct != "*" and "127.0.0.1" not in direct.split(","):
        os.environ.update(dict.fromkeys(("no_proxy", "NO_PROXY"), f"{direct},127.0.0.1".lstrip(",")))


def site_variables(site: Site) -> dict[str, str]:
    """The settings that were chosen for a site, for a child process."""
    chosen = site.model_dump(mode="json", exclude_unset=True, exclude_none=True) | {"workspace": site.workspace}
    return {f"DDPIPE_{name.upper()}": str(value) for name, value in chosen.items()}


def credentials(server: str) -> str | None:
    """`user:password` for a server. The variables are its clients' own, so one setting serves both."""
    if server == "prefect":
        return os.environ.get("PREFECT_API_AUTH_STRING") or os.environ.get("PREFECT_SERVER_API_AUTH_STRING")
    user, password = (os.environ.get(f"MLFLOW_TRACKING_{part}") for part in ("USERNAME", "PASSWORD"))
    return f"{user}:{password}" if user and password else None


def need_credentials(server: str, host: str) -> None:
    if not credentials(server):
        wanted = {
            "prefect": "PREFECT_API_AUTH_STRING=user:password",
            "mlflow": "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD",
        }
        raise UserError(f"--host {host} lets other machines in, so it needs credentials: set {wanted[server]}")


_SECRET_NAME = re.compile(r"SECRET|PASSWORD|AUTH_STRING|WEBHOOK|(_TOKEN|_KEY|_KEY_ID)$")
_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]+@")
_SHORTEST = 6  # hiding `1` or `true` would garble every message


def without_login(text: str) -> str:
    """Addresses without their `user:password@`."""
    return _IN_ADDRESS.sub("", text)


def redact(text: str) -> str:
    secrets = {value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    secrets |= {value.partition(":")[2] for name, value in os.environ.items() if "AUTH_STRING" in name}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, "***")
    return without_login(text)
