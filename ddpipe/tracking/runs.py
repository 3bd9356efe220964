"""A run's twin in MLflow. It is found by a tag, so that a resumed run goes on in the same one."""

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
    client: MlflowClient
    id: str
    experiment: str

    @classmethod
    def open(
        cls, url: str, experiment: str, name: str, parent: str | None = None, flow_run: object = ""
    ) -> "TrackedRun":
        """The run of this name in the experiment, made if it is new. A parent brings its own experiment."""
        client = MlflowClient(url, registry_url(url))
        experiment_id = client.get_run(parent).info.experiment_id if parent else _experiment(client, experiment)
        # Names hold no quotes: the recipe refuses them.
        found = client.search_runs([experiment_id], f"tags.`{RUN_TAG}` = '{name}'", max_results=1)
        tags = {RUN_TAG: name, FLOW_RUN_TAG: str(flow_run)}  # from the start, so that it can always be closed
        run = found[0] if found else client.create_run(experiment_id, tags=tags, run_name=name)
        if parent:
            client.set_tag(run.info.run_id, "mlflow.parentRunId", parent)
        return cls(client, run.info.run_id, experiment_id)

    def find(self, experiment: str, name: str) -> str | None:
        """The id of another run, if MLflow has it."""
        there = self.client.get_experiment_by_name(_placed(self.client, experiment))
        found = self.client.search_runs([there.experiment_id], f"tags.`{RUN_TAG}` = '{name}'") if there else []
        return str(found[0].info.run_id) if found else None

    def link(self) -> str | None:
        base = os.environ.get("DDPIPE_MLFLOW_UI_URL") or str(self.client.tracking_uri)
        path = f"#/experiments/{self.experiment}/runs/{self.id}?workflowType=machine_learning"
        return f"{base.rstrip('/')}/{path}" if base.startswith("http") else None

    def latest(self) -> dict[str, Metric]:
        """Each metric at its highest step."""
        return {own.key: Metric.from_proto(own) for own in self.client.get_run(self.id).data.to_proto().metrics}

    def describe(self, params: Mapping[str, Any] = {}, tags: Mapping[str, Any] = {}) -> None:
        """Parameters keep their first value, as MLflow demands. What may change belongs in tags."""
        known = self.client.get_run(self.id).data.params
        new = [Param(key, _text(value)) for key, value in params.items() if key not in known]
        self.client.log_batch(self.id, params=new, tags=[RunTag(key, _text(value)) for key, value in tags.items()])

    def log_dataset(self, name: str, snapshot: str, address: str, profile: Mapping[str, Any]) -> None:
        dataset = Dataset(name, snapshot[:36], "external", _text({"uri": address}), profile=_text(profile))
        self.client.log_inputs(self.id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "train")])])

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        """For results that are known once. Those that MLflow has already are not repeated."""
        known, now = self.latest(), int(time() * 1000)
        new = [Metric(k, v, now, step) for k, v in values.items() if k not in known or known[k].value != v]
        self.client.log_batch(self.id, metrics=new, synchronous=True)

    def log_files(self, files: Mapping[str, bytes | Path]) -> None:
        """Upload contents or files, by their path among the run's artifacts."""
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
    """End the runs that a flow run left running, unless another has taken them up since."""
    client = MlflowClient(url, registry_url(url))
    page = client.search_experiments()
    while True:
        wanted = f"attributes.status = 'RUNNING' and tags.`{FLOW_RUN_TAG}` = '{flow_run}'"
        for run in client.search_runs([experiment.experiment_id for experiment in page], wanted):
            client.set_terminated(run.info.run_id, status)
        if not page.token:
            return
        page = client.search_experiments(page_token=page.token)


def status_of(error: BaseException) -> int | None:
    """MLflow's client calls every status that it does not know an internal error, and has the real one in its text."""
    if (response := getattr(error, "response", None)) is not None and hasattr(response, "status_code"):
        return int(response.status_code)
    if stated := re.search(r"failed with error code (\d+) !=|too many (\d+) error responses", str(error)):
        return int(stated[1] or stated[2])
    if isinstance(error, MlflowException) and not str(error).startswith("API request to"):
        return int(error.get_http_status_code())
    return None


def is_outage(error: BaseException) -> bool:
    """Whether waiting may help, as it will not when the server has refused something."""
    if (status := status_of(error)) is not None:
        return status >= 500 or status in (408, 429)
    kinds = [f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__]
    network = "requests.", "urllib3.", "botocore.exceptions.ConnectionError", "botocore.exceptions.HTTPClientError"
    return isinstance(error, MlflowException) or any(kind.startswith(network) for kind in kinds)


def registry_url(url: str) -> str:
    return os.environ.get("MLFLOW_REGISTRY_URI") or url


def _placed(client: MlflowClient, experiment: str) -> str:
    """On Databricks an experiment's name is a path in the workspace."""
    folder = os.environ.get("DDPIPE_MLFLOW_FOLDER") or "/Shared" * str(client.tracking_uri).startswith("databricks")
    return f"{folder.rstrip('/')}/{experiment}" if folder else experiment


def _experiment(client: MlflowClient, name: str) -> str:
    name = _placed(client, name)
    if not (experiment := client.get_experiment_by_name(name)):
        try:  # the tag tells the UI that these are training runs
            return client.create_experiment(name, tags={"mlflow.experimentKind": "custom_model_development"})
        except MlflowException:
            if not (experiment := client.get_experiment_by_name(name)):  # unless another run was faster
                raise
    if experiment.lifecycle_stage == "deleted":  # its name stays taken
        client.restore_experiment(experiment.experiment_id)
    return str(experiment.experiment_id)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS).decode()
