"""Finds or creates the MLflow run that belongs to a training run.

The MLflow run is found by a tag, so a resumed training run continues in the same one.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time
from typing import Any

import orjson
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

RUN_TAG = "ddpipe.run"
FLOW_RUN_TAG = "prefect.flow_run_id"


@dataclass(frozen=True)
class TrackedRun:
    """An MLflow run, and the client that reaches it."""

    client: MlflowClient
    id: str
    experiment: str

    @classmethod
    def open(
        cls, url: str, experiment: str, name: str, parent: str | None = None, flow_run: object = ""
    ) -> "TrackedRun":
        """Find or create the run of this name. A run with a parent is placed in the parent's experiment."""
        client = MlflowClient(url, registry_url(url))
        experiment_id = client.get_run(parent).info.experiment_id if parent else _experiment_id(client, experiment)
        # The name needs no escaping, because recipes do not allow quotes in names.
        found = client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{name}'", max_results=1)
        tags = {RUN_TAG: name, FLOW_RUN_TAG: str(flow_run)}  # set at creation, so `close_abandoned` always finds it
        run = found[0] if found else client.create_run(experiment_id, tags=tags, run_name=name)
        if parent:
            client.set_tag(run.info.run_id, "mlflow.parentRunId", parent)
        return cls(client, run.info.run_id, experiment_id)

    def find(self, experiment: str, name: str) -> str | None:
        """The id of another run, if MLflow has it."""
        other = self.client.get_experiment_by_name(_experiment_path(self.client, experiment))
        found = self.client.search_runs([other.experiment_id], f"tags.`{RUN_TAG}` = '{name}'") if other else []
        return str(found[0].info.run_id) if found else None

    def ui_url(self) -> str | None:
        base = os.environ.get("DDPIPE_MLFLOW_UI_URL") or str(self.client.tracking_uri)
        path = f"#/experiments/{self.experiment}/runs/{self.id}?workflowType=machine_learning"
        return f"{base.rstrip('/')}/{path}" if base.startswith("http") else None

    def latest(self) -> dict[str, Metric]:
        """Each metric at its highest step."""
        metrics = self.client.get_run(self.id).data.to_proto().metrics
        return {metric.key: Metric.from_proto(metric) for metric in metrics}

    def describe(self, params: Mapping[str, Any] = {}, tags: Mapping[str, Any] = {}) -> None:
        """Log parameters and tags. MLflow never changes a logged parameter, so use tags for values that may change."""
        known = self.client.get_run(self.id).data.params
        new = [Param(key, _text(value)) for key, value in params.items() if key not in known]
        self.client.log_batch(self.id, params=new, tags=[RunTag(key, _text(value)) for key, value in tags.items()])

    def log_dataset(self, name: str, snapshot: str, address: str, profile: Mapping[str, Any]) -> None:
        dataset = Dataset(name, snapshot[:36], "external", _text({"uri": address}), profile=_text(profile))
        self.client.log_inputs(self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "train")])])

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        """Log one-off results. A value that MLflow already has is not logged again."""
        known, now = self.latest(), int(time() * 1000)
        new = [Metric(k, v, now, step) for k, v in values.items() if k not in known or known[k].value != v]
        self.client.log_batch(self.id, metrics=new, synchronous=True)

    def log_files(self, files: Mapping[str, bytes | Path]) -> None:
        """Upload bytes or local files. The keys are their paths among the run's artifacts."""
        with TemporaryDirectory() as scratch:
            for name, content in files.items():
                path = Path(scratch, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, Path):
                    path.symlink_to(content)
                else:
                    path.write_bytes(content)
            self.client.log_artifacts(self.id, scratch)

    def set_status(self, status: str) -> None:
        if status == "RUNNING":
            self.client.update_run(self.id, status)
        else:
            self.client.set_terminated(self.id, status)


def close_abandoned(url: str, flow_run: str, status: str) -> None:
    """End the MLflow runs that a flow run left running, unless another flow run has resumed them since."""
    client = MlflowClient(url, registry_url(url))
    page = client.search_experiments()
    while True:
        query = f"attributes.status = 'RUNNING' and tags.`{FLOW_RUN_TAG}` = '{flow_run}'"
        for run in client.search_runs([experiment.experiment_id for experiment in page], query):
            client.set_terminated(run.info.run_id, status)
        if not page.token:
            return
        page = client.search_experiments(page_token=page.token)


def http_status(error: BaseException) -> int | None:
    """The HTTP status behind an error. MLflow's client reports unknown ones as 500, with the real one in its text."""
    if (response := getattr(error, "response", None)) is not None and hasattr(response, "status_code"):
        return int(response.status_code)
    if match := re.search(r"failed with error code (\d+) !=|too many (\d+) error responses", str(error)):
        return int(match[1] or match[2])
    if isinstance(error, MlflowException) and not str(error).startswith("API request to"):
        return int(error.get_http_status_code())
    return None


def is_outage(error: BaseException) -> bool:
    """Whether the server is unavailable, so that a retry may help. False if it refused the request."""
    if (status := http_status(error)) is not None:
        return status >= 500 or status in (408, 429)
    kinds = [f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__]
    network = "requests.", "urllib3.", "botocore.exceptions.ConnectionError", "botocore.exceptions.HTTPClientError"
    return isinstance(error, MlflowException) or any(kind.startswith(network) for kind in kinds)


def registry_url(url: str) -> str:
    return os.environ.get("MLFLOW_REGISTRY_URI") or url


def _experiment_path(client: MlflowClient, experiment: str) -> str:
    """An experiment's full name. On Databricks it is a path in the workspace."""
    default = "/Shared" if str(client.tracking_uri).startswith("databricks") else ""
    folder = os.environ.get("DDPIPE_MLFLOW_FOLDER") or default
    return f"{folder.rstrip('/')}/{experiment}" if folder else experiment


def _experiment_id(client: MlflowClient, name: str) -> str:
    name = _experiment_path(client, name)
    if not (experiment := client.get_experiment_by_name(name)):
        try:  # the tag tells the UI that these are training runs
            return client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
        except MlflowException:
            if not (experiment := client.get_experiment_by_name(name)):  # another process may have just created it
                raise
    if experiment.lifecycle_stage == "deleted":  # a deleted experiment still holds its name
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS).decode()
