"""An exported folder as a logged and registered MLflow model."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import mlflow
from mlflow.entities import LoggedModelOutput, Metric
from mlflow.entities.model_registry import ModelVersion

from ddpipe.tracking.runs import TrackedRun, registry_url

ALIAS = "newest"  # MLflow keeps "latest" for itself


def model_name(recipe: str) -> str:
    """Unity Catalog wants `CATALOG.SCHEMA.` before it."""
    return os.environ.get("DDPIPE_MLFLOW_MODEL_PREFIX", "") + recipe


def _versions(tracked: TrackedRun, name: str) -> list[ModelVersion]:
    """Oldest first. A promoted copy has the run's id too, but a version for its source: `models:/NAME/1`."""
    found, token = [], None
    while True:  # by name, the only filter that every registry has
        page = tracked.client.search_model_versions(f"name = '{name}'", page_token=token)
        found += [own for own in page if own.run_id == tracked.id and not _is_copy(str(own.source))]
        if not (token := page.token):
            return sorted(found, key=lambda version: int(version.version))


def _is_copy(source: str) -> bool:
    return source.startswith("models:/") and "/" in source.removeprefix("models:/")


def registered(tracked: TrackedRun, name: str) -> ModelVersion | None:
    return next(iter(_versions(tracked, model_name(name))), None)


def register(
    tracked: TrackedRun, name: str, export: Callable[[], Path], step: int, params: Mapping[str, str]
) -> ModelVersion:
    """The run's one version. Each step looks for what is there, so this can be cut off anywhere and called again."""
    client, name = tracked.client, model_name(name)
    if not _versions(tracked, name):
        folder = export()
        # These two functions take no client.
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
    version, *repeats = _versions(tracked, name)
    for repeat in repeats:  # MLflow's client sends a request again when its answer is lost
        client.delete_model_version(name, repeat.version)
    known = client.get_registered_model(name)
    if not known.description:
        client.update_registered_model(name, "Hugging Face folders, trained by ddpipe.")
    if int(known.aliases.get(ALIAS, 0)) < int(version.version):
        client.set_registered_model_alias(name, ALIAS, version.version)
    return version


def attach_scores(tracked: TrackedRun, version: ModelVersion, names: Iterable[str]) -> None:
    """Show these metrics of the run on its model too."""
    client, latest = tracked.client, tracked.latest()
    model = version.model_id or str(version.source).removeprefix("models:/")
    known = {(metric.key, metric.timestamp) for metric in client.get_logged_model(model).metrics or []}
    scores = [latest[name] for name in names if name in latest]
    # With the time that they have already, or the run would get each a second time.
    new = [Metric(m.key, m.value, m.timestamp, m.step, model) for m in scores if (m.key, m.timestamp) not in known]
    client.log_batch(tracked.id, metrics=new, synchronous=True)
    for score in scores:
        client.set_model_version_tag(version.name, version.version, score.key, f"{score.value:.5g}")
