"""Logs an exported model folder to MLflow and adds it to the model registry."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import mlflow
from mlflow.entities import LoggedModelOutput, Metric
from mlflow.entities.model_registry import ModelVersion

from ddpipe.tracking.runs import TrackedRun, registry_url

ALIAS = "newest"  # MLflow reserves "latest"


def model_name(recipe: str) -> str:
    """The registered model's name. Unity Catalog needs the prefix `CATALOG.SCHEMA.`."""
    return os.environ.get("DDPIPE_MLFLOW_MODEL_PREFIX", "") + recipe


def _versions(tracked: TrackedRun, name: str) -> list[ModelVersion]:
    """The model versions that this run registered, oldest first, without promoted copies."""
    versions, token = [], None
    while True:  # search by name, the only filter that every registry supports
        page = tracked.client.search_model_versions(f"name = '{name}'", page_token=token)
        versions += [version for version in page if version.run_id == tracked.id and not _is_copy(str(version.source))]
        if not (token := page.token):
            return sorted(versions, key=lambda version: int(version.version))


def _is_copy(source: str) -> bool:
    """A promoted copy keeps the run's id, but its source is another version, such as `models:/NAME/1`."""
    return source.startswith("models:/") and "/" in source.removeprefix("models:/")


def find_version(tracked: TrackedRun, name: str) -> ModelVersion | None:
    return next(iter(_versions(tracked, model_name(name))), None)


def register(
    tracked: TrackedRun, name: str, export: Callable[[], Path], step: int, params: Mapping[str, str]
) -> ModelVersion:
    """Register the run's model exactly once. Each step is idempotent, so this is safe to interrupt and call again."""
    client, name = tracked.client, model_name(name)
    if not _versions(tracked, name):
        folder = export()
        # `create_external_model` and `register_model` take no client, and use these global addresses.
        mlflow.set_tracking_uri(client.tracking_uri)
        mlflow.set_registry_uri(registry_url(client.tracking_uri))
        logged = client.search_logged_models([tracked.experiment], f"source_run_id = '{tracked.id}'")
        model = next((model for model in logged if model.status == "READY"), None) or mlflow.create_external_model(
            "model", tracked.id, params=dict(params), model_type="causal-lm", experiment_id=tracked.experiment
        )
        client.log_model_artifacts(model.model_id, str(folder))
        outputs = client.get_run(tracked.id).outputs
        if not (outputs and outputs.model_outputs):
            client.log_outputs(tracked.id, [LoggedModelOutput(model.model_id, step)])
        mlflow.register_model(model.model_uri, name, tags=dict(params))
    version, *duplicates = _versions(tracked, name)
    for duplicate in duplicates:  # MLflow's client resends a request whose response was lost
        client.delete_model_version(name, duplicate.version)
    registered_model = client.get_registered_model(name)
    if not registered_model.description:
        client.update_registered_model(name, "Hugging Face folders, trained by ddpipe.")
    if int(registered_model.aliases.get(ALIAS, 0)) < int(version.version):
        client.set_registered_model_alias(name, ALIAS, version.version)
    return version


def attach_scores(tracked: TrackedRun, version: ModelVersion, names: Iterable[str]) -> None:
    """Copy these metrics of the run to its logged model, and to its model version's tags."""
    client, latest = tracked.client, tracked.latest()
    model = version.model_id or str(version.source).removeprefix("models:/")
    known = {(metric.key, metric.timestamp) for metric in client.get_logged_model(model).metrics or []}
    scores = [latest[name] for name in names if name in latest]
    # Keep their timestamps, or MLflow would add each metric to the run a second time.
    new = [Metric(m.key, m.value, m.timestamp, m.step, model) for m in scores if (m.key, m.timestamp) not in known]
    client.log_batch(tracked.id, metrics=new, synchronous=True)
    for score in scores:
        client.set_model_version_tag(version.name, version.version, score.key, f"{score.value:.5g}")
