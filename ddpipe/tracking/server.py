"""Runs `mlflow server` with one worker. Its default settings would start 16 processes."""

import os
import runpy
import socket
import sys
from pathlib import Path
from typing import cast

from starlette.types import ASGIApp


def run_server(home: Path, listener: socket.socket) -> None:
    """MLflow's command starts uvicorn on the app that pyproject.toml registers under `mlflow.app`."""
    os.environ |= {
        "MLFLOW_BACKEND_STORE_URI": os.environ.get("MLFLOW_BACKEND_STORE_URI") or f"sqlite:///{home / 'mlflow.db'}",
        "MLFLOW_ARTIFACTS_DESTINATION": os.environ.get("MLFLOW_ARTIFACTS_DESTINATION") or (home / "artifacts").as_uri(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_SERVER_ALLOWED_HOSTS": "*",  # ddpipe's `AccessGuard` checks the host
    }
    os.environ.pop("MLFLOW_REGISTRY_STORE_URI", None)  # it may be meant for another server
    os.chdir(home)  # uvicorn imports from its working folder
    os.dup2(listener.fileno(), 0)  # uvicorn inherits only the standard descriptors
    # Lifespan is off because its hook only serves MLflow's chat assistant, and calls Docker.
    uvicorn = "--fd 0 --lifespan off --log-level warning --timeout-keep-alive 60 --timeout-graceful-shutdown 2"
    sys.argv = ["mlflow", "server", "--app-name", "ddpipe", "--workers", "1", "--uvicorn-opts", uvicorn]
    runpy.run_module("mlflow", run_name="__main__")


def create_app() -> ASGIApp:
    from mlflow.server.fastapi_app import app

    return cast(ASGIApp, app)
