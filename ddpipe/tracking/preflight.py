"""Checks that MLflow accepts everything a training run will send, using a temporary MLflow run."""

import os
from collections.abc import Callable
from contextlib import suppress

from mlflow.exceptions import MlflowException

from ddpipe.errors import UserError
from ddpipe.tracking.registry import model_name
from ddpipe.tracking.runs import TrackedRun, http_status, is_outage


def check_server(url: str, name: str, export: bool, experiment: str | None = None) -> str | None:
    """Raise UserError for a request that would fail later. If the server is unavailable, return the cause.

    `name` is the registered model's, and by default the experiment's.
    """
    experiment = experiment or name
    try:
        tracked = TrackedRun.open(url, experiment, f"trial-{os.urandom(4).hex()}")
    except Exception as error:
        if is_outage(error):
            return str(error)
        raise UserError(f"MLflow refuses a new run in the experiment {experiment!r}: {error}") from None
    client = tracked.client
    checks: dict[str, Callable[[], object]] = {
        "a metric": lambda: tracked.log_metrics({"trial": 1}, 0),
        "an artifact": lambda: tracked.log_files({"trial.txt": b"ddpipe tried this server."}),
        "logged models, which need a server of MLflow 3": lambda: (
            export and client.search_logged_models([tracked.experiment], max_results=1)
        ),
        "its registry (MLFLOW_REGISTRY_URI)": lambda: _create_model(tracked, model_name(name)) if export else None,
    }
    try:
        for what, check in checks.items():
            try:
                check()
            except ImportError as error:
                remedy = "ddpipe with the extra `s3`" if error.name in ("boto3", "botocore") else error.name
                raise UserError(
                    f"MLflow keeps its artifacts at {client.get_run(tracked.id).info.artifact_uri}, which its clients "
                    f"write themselves. The workers need {remedy}."
                ) from None
            except Exception as error:
                if is_outage(error) and http_status(error) != 500:  # the server just answered, so a 500 is no outage
                    return str(error)
                raise UserError(f"MLflow fails on {what}, so nothing was trained: {str(error)[:500]}") from None
    finally:
        with suppress(Exception):
            client.set_terminated(tracked.id)
            client.delete_run(tracked.id)
    return None


def _create_model(tracked: TrackedRun, name: str) -> None:
    try:
        tracked.client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
