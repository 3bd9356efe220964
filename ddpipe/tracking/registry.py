"""Logs an exported model folder to MLflow and adds it to the model registry."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, Metric
from mlflow.entities.model_registry import ModelVersion

from ddpipe.tracking.pyfunc import save_flavor, usage
from ddpipe.tracking.runs import TrackedRun, registry_url, unless_missing

ALIAS = "newest"  # MLflow reserves "latest"
_EXTERNAL_TAG = "mlflow.model.isExternal"
"""Marks the models that earlier releases logged, which MLflow cannot load."""
_EARLIER_DESCRIPTION = "Hugging Face folders, trained by ddpipe."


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


def has_version(url: str, name: str, number: str, run_id: str) -> bool:
    """Whether the registry still has this version of that MLflow run. A new model of the same name reuses numbers."""
    with unless_missing():
        return bool(MlflowClient(url, registry_url(url)).get_model_version(model_name(name), number).run_id == run_id)
    return False


def _logged_model(tracked: TrackedRun) -> LoggedModel | None:
    found = tracked.client.search_logged_models([tracked.experiment], f"source_run_id = '{tracked.id}'")
    loadable = [model for model in found if _EXTERNAL_TAG not in model.tags]
    return max(loadable, key=lambda model: model.status == "READY", default=None)


def is_uploaded(tracked: TrackedRun) -> bool:
    """Whether MLflow has the model's files. They outlast a deleted version."""
    return (model := _logged_model(tracked)) is not None and model.status == "READY"


def _upload(tracked: TrackedRun, export: Callable[[], Path], step: int, params: Mapping[str, str]) -> LoggedModel:
    client = tracked.client
    model = _logged_model(tracked) or client.create_logged_model(
        tracked.experiment, "model", tracked.id, params=dict(params), model_type="causal-lm"
    )
    if model.status != "READY":
        client.log_model_artifacts(model.model_id, str(folder := export()))
        with TemporaryDirectory() as scratch:
            save_flavor(Path(scratch), model, folder)
            client.log_model_artifacts(model.model_id, scratch)
        client.finalize_logged_model(model.model_id, "READY")
    outputs = client.get_run(tracked.id).outputs
    if not any(output.model_id == model.model_id for output in (outputs.model_outputs if outputs else ())):
        client.log_outputs(tracked.id, [LoggedModelOutput(model.model_id, step)])
    return model


def register(
    tracked: TrackedRun, name: str, export: Callable[[], Path], step: int, params: Mapping[str, str]
) -> ModelVersion:
    """Register the run's model exactly once. Each step is idempotent, so this is safe to interrupt and call again."""
    client, name = tracked.client, model_name(name)
    if not _versions(tracked, name):
        model = _upload(tracked, export, step, params)
        # `register_model` takes no client, and uses these global addresses.
        mlflow.set_tracking_uri(client.tracking_uri)
        mlflow.set_registry_uri(registry_url(client.tracking_uri))
        mlflow.register_model(model.model_uri, name, tags=dict(params))
    version, *duplicates = _versions(tracked, name)
    for duplicate in duplicates:  # MLflow's client resends a request whose response was lost
        client.delete_model_version(name, duplicate.version)
    if not version.description and is_uploaded(tracked):
        _show_usage(client, version)
    return version


def _show_usage(client: MlflowClient, version: ModelVersion) -> None:
    name = version.name
    if client.get_registered_model(name).description in (None, "", _EARLIER_DESCRIPTION):
        client.update_registered_model(name, usage(f"models:/{name}@{ALIAS}"))
    client.update_model_version(name, version.version, usage(f"models:/{name}/{version.version}"))


def mark_newest(tracked: TrackedRun, version: ModelVersion, even_if_older: bool = False) -> None:
    """Give this version the alias, unless the version that has it was registered or trained later."""
    client = tracked.client

    def trained_at(run_id: str) -> float:
        return client.get_run(run_id).info.end_time or math.inf

    if number := client.get_registered_model(version.name).aliases.get(ALIAS):
        if int(number) >= int(version.version):
            return
        with unless_missing():  # an old model that is registered again gets the highest number
            holder = client.get_model_version(version.name, number)
            if not even_if_older and holder.run_id and trained_at(holder.run_id) > trained_at(tracked.id):
                return
    client.set_registered_model_alias(version.name, ALIAS, version.version)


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
