"""Finds or creates the MLflow run that belongs to a training run.

The MLflow run is found by a tag, so a resumed training run continues in the same one. A branch is placed in its
parent's experiment, since MLflow charts and nests runs within one experiment.
"""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time
from typing import Any, NamedTuple

import orjson
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, Experiment, InputTag, Metric, Param, RunTag
from mlflow.exceptions import MlflowException

RUN_TAG = "ddpipe.run"
FLOW_RUN_TAG = "prefect.flow_run_id"
_NOISE = 1e-3
"""Losses that differ by less are taken as equal, since a GPU may round differently each time."""


class TokenAxis(NamedTuple):
    """Where a run's steps lie among all the tokens that its model has been trained on."""

    before: int
    per_step: int

    def at(self, step: int) -> int:
        return self.before + step * self.per_step


@dataclass(frozen=True)
class TrackedRun:
    """An MLflow run, and the client that reaches it."""

    client: MlflowClient
    id: str
    experiment: str
    tokens: TokenAxis | None = None

    @classmethod
    def open(
        cls,
        url: str,
        experiment: str,
        name: str,
        parent: str | None = None,
        flow_run: object = "",
        continues: str | None = None,
    ) -> "TrackedRun":
        """Find or create the run of this name.

        A new run is placed in the experiment of `parent`, an MLflow run that it is nested under. Failing that, it is
        placed beside the training run that it `continues`, if MLflow has that, and otherwise in `experiment`.
        """
        if not (tracked := cls.find(url, name) if parent or continues else None):
            client = MlflowClient(url, registry_url(url))
            if parent:
                experiment_id = client.get_run(parent).info.experiment_id
            elif continues and (earlier := cls.find(url, continues)):
                experiment_id = earlier.experiment
            else:
                experiment_id = _experiment_id(client, experiment)
            found = client.search_runs([experiment_id], _named(name), max_results=1)
            tags = {RUN_TAG: name, FLOW_RUN_TAG: str(flow_run)}  # set at creation, so `close_abandoned` always finds it
            run = found[0] if found else client.create_run(experiment_id, tags=tags, run_name=name)
            tracked = cls(client, run.info.run_id, experiment_id)
        if parent:
            tracked.client.set_tag(tracked.id, "mlflow.parentRunId", parent)
        return tracked

    @classmethod
    def find(cls, url: str, name: str) -> "TrackedRun | None":
        """The run of this name, in any experiment. A branch's may be named after an ancestor that is long gone."""
        client = MlflowClient(url, registry_url(url))
        folder = _experiment_path(client, "")
        for page in _experiments(client):
            ids = [one.experiment_id for one in page if one.name.rpartition("/")[0] == folder.rstrip("/")]
            if ids and (found := client.search_runs(ids, _named(name), max_results=1)):
                return cls(client, found[0].info.run_id, found[0].info.experiment_id)
        return None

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

    def log_curves(self, group: str, curves: Mapping[str, Mapping[int, float]]) -> None:
        """Log each curve's values by step as the metric `group/name`, except for the points that MLflow already has.

        MLflow cannot delete a point, and draws a zigzag through two values at each step. So curves that have
        changed go to `group_2`, and so on.
        """
        known, now = self.latest(), int(time() * 1000)
        for prefix in itertools.chain([group], (f"{group}_{number}" for number in itertools.count(2))):
            named = {f"{prefix}/{name}": curve for name, curve in curves.items()}
            points = {(name, step): value for name, curve in named.items() for step, value in curve.items()}
            histories = (self.client.get_metric_history(self.id, name) for name in named if name in known)
            logged = {(point.key, point.step): point.value for history in histories for point in history}
            if all(abs(logged.get(at, value) - value) <= _NOISE for at, value in points.items()):
                break
        new = [Metric(name, value, now, step) for (name, step), value in points.items() if (name, step) not in logged]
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

    def tags(self) -> dict[str, str]:
        return dict(self.client.get_run(self.id).data.tags)

    def status(self) -> str:
        return str(self.client.get_run(self.id).info.status)

    def set_status(self, status: str) -> None:
        """A run that has ended keeps its end time, so that later scoring does not add to its duration."""
        info = self.client.get_run(self.id).info
        if status == "RUNNING" or info.status != "RUNNING":
            self.client.update_run(self.id, status)
        else:
            self.client.set_terminated(self.id, status)


def _named(name: str) -> str:
    return f"tags.`{RUN_TAG}` = '{name}'"  # recipes do not allow quotes in names


def _experiments(client: MlflowClient) -> Iterator[list[Experiment]]:
    """All experiments, in pages that are small enough for one search of runs."""
    token = None
    while True:
        page = client.search_experiments(max_results=100, page_token=token)
        yield page
        if not (token := page.token):
            return


def close_abandoned(url: str, flow_run: str, status: str) -> None:
    """End the MLflow runs that a flow run left running, unless another flow run has resumed them since."""
    client = MlflowClient(url, registry_url(url))
    query = f"attributes.status = 'RUNNING' and tags.`{FLOW_RUN_TAG}` = '{flow_run}'"
    for page in _experiments(client):
        for run in client.search_runs([experiment.experiment_id for experiment in page], query):
            client.set_terminated(run.info.run_id, status)


@contextmanager
def unless_missing() -> Iterator[None]:
    """Leaves the block if what it asks for has been deleted."""
    try:
        yield
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise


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
