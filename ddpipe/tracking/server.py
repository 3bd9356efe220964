"""MLflow's server as one ASGI app, without the 16 processes that `mlflow server` starts."""

import os
from pathlib import Path
from typing import cast

from starlette.types import ASGIApp


def create_app(home: Path) -> ASGIApp:
    database = os.environ.get("MLFLOW_BACKEND_STORE_URI") or f"sqlite:///{home / 'mlflow.db'}"
    artifacts = os.environ.get("MLFLOW_ARTIFACTS_DESTINATION") or (home / "artifacts").as_uri()
    # What `mlflow server` hands to its own workers, which read it on import.
    os.environ |= {
        "_MLFLOW_SERVER_FILE_STORE": database,
        "_MLFLOW_SERVER_REGISTRY_STORE": database,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": artifacts,
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        "_MLFLOW_SGI_NAME": "uvicorn",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_ENABLE_AI_GATEWAY": "false",
        "MLFLOW_SERVER_ALLOWED_HOSTS": "*",  # ddpipe's guard checks hosts
    }
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores(database, database, "mlflow-artifacts:/")
    return cast(ASGIApp, app)
