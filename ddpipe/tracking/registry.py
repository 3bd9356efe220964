"""An exported folder as a logged and registered MLflow model."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow.entities import LoggedModelOutput, Metric
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.models import Model

from ddpipe.tracking.runs import TrackedRun

ALIAS = "newest"  # MLflow keeps "latest" for itself


def registered(tracked: TrackedRun) -> ModelVersion | None:
    """The version that this run became. A run has one, however often it is evaluated."""
    return next(iter(tracked.client.search_model_versions(f"run_id = '{tracked.id}'")), None)


def register(tracked: TrackedRun, name: str, folder: Path, step: int, params: Mapping[str, str]) -> ModelVersion:
    client = tracked.client
    model = client.create_logged_model(
        tracked.experiment, "model", tracked.id, {"mlflow.model.isExternal": "true"}, dict(params), "causal-lm"
    )
    client.log_model_artifacts(model.model_id, str(folder))
    with TemporaryDirectory() as scratch:  # a model with no flavor: transformers loads it, not MLflow
        described = Model(model.artifact_location, tracked.id, model_id=model.model_id)
        described.save(str(Path(scratch, "MLmodel")))
        client.log_model_artifacts(model.model_id, scratch)
    client.finalize_logged_model(model.model_id, "READY")
    client.log_outputs(tracked.id, [LoggedModelOutput(model.model_id, step)])
    try:
        client.create_registered_model(name, description="Hugging Face folders, trained by ddpipe.")
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    source = f"models:/{model.model_id}"
    version = client.create_model_version(name, source, tracked.id, dict(params), model_id=model.model_id)
    client.set_registered_model_alias(name, ALIAS, version.version)
    listed = f'[{{"name": "{name}", "version": "{version.version}"}}]'
    client.set_logged_model_tags(model.model_id, {"mlflow.modelVersions": listed})
    return version


def attach_scores(tracked: TrackedRun, version: ModelVersion, names: Iterable[str]) -> None:
    """Show these metrics of the run on its model too."""
    client, model, latest = tracked.client, str(version.source).removeprefix("models:/"), tracked.latest()
    known = {(metric.key, metric.timestamp) for metric in client.get_logged_model(model).metrics or []}
    scores = [latest[name] for name in names if name in latest]
    # With the time that they have already, or the run would get each a second time.
    new = [Metric(m.key, m.value, m.timestamp, m.step, model) for m in scores if (m.key, m.timestamp) not in known]
    client.log_batch(tracked.id, metrics=new, synchronous=True)
    for score in scores:
        client.set_model_version_tag(version.name, version.version, score.key, f"{score.value:.5g}")
