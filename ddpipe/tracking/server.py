"""MLflow's server as one ASGI app, without the 16 processes that `mlflow server` starts."""

import os
from importlib.resources import files
from pathlib import Path
from typing import cast

from starlette.responses import HTMLResponse
from starlette.routing import Route
from starlette.types import ASGIApp

# The UI keeps these choices in the browser, and starts on chat applications with an assistant open.
_FIRST_VISIT = """<script>
localStorage["mlflow.workflowType_v1"] ??= '"machine_learning"';
localStorage["mlflow.assistant.fab.autoOpenedOnFirstLoad_v1"] ??= "true";
</script>"""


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
    index = files("mlflow.server") / "js/build/index.html"
    if index.is_file():
        page = index.read_text().replace("<head>", f"<head>{_FIRST_VISIT}", 1)
        app.router.routes.insert(0, Route("/", lambda _: HTMLResponse(page)))
    return cast(ASGIApp, app)
