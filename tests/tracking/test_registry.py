"""Registering against MLflow's real store, with the answer to one request lost."""

import shutil

import mlflow
import pytest
from mlflow import MlflowClient

from ddpipe.tracking import registry
from ddpipe.tracking.runs import TrackedRun
from tests.helpers import write


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def register(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # for the artifacts
    folder = write(tmp_path / "export/config.json", "{}").parent
    yield lambda name, run: registry.register(TrackedRun.open(url, name, run), name, lambda: folder, 7, {"run": run})
    mlflow.set_tracking_uri(None)
    mlflow.set_registry_uri(None)


def versions(url, name):
    client = MlflowClient(url, url)
    found = sorted(int(version.version) for version in client.search_model_versions(f"name = '{name}'"))
    return found, int(client.get_model_version_by_alias(name, "newest").version)


@pytest.mark.parametrize(
    "call", ["finalize_logged_model", "log_outputs", "create_registered_model", "set_logged_model_tags"]
)
def test_a_retry_registers_once_and_sets_the_alias(call, register, url, monkeypatch):
    real = getattr(MlflowClient, call)

    def answer_lost(*given, **named):
        real(*given, **named)
        raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(MlflowClient, call, answer_lost)
        register(call, "run-1")
    version = register(call, "run-1")
    assert versions(url, call) == ([1], 1)
    tracked = TrackedRun.open(url, call, "run-1")
    assert version.run_id == tracked.id and len(tracked.client.search_logged_models([tracked.experiment])) == 1


def test_a_request_that_arrived_twice_leaves_one_version(register, url, monkeypatch):
    real = mlflow.register_model
    monkeypatch.setattr(mlflow, "register_model", lambda *given, **named: [real(*given, **named) for _ in "12"])
    register("twice", "run-1")
    assert versions(url, "twice") == ([1], 1)


def test_an_older_run_does_not_take_the_alias_back_and_a_promoted_copy_is_left_alone(register, url):
    for run in ("run-1", "run-2"):
        register("both", run)
    MlflowClient(url, url).copy_model_version("models:/both/1", "production")
    assert register("both", "run-1").name == "both"
    assert versions(url, "both") == ([1, 2], 2)
    assert MlflowClient(url, url).get_model_version("production", "1")


def test_scores_still_attach_after_promotion_under_any_name(register, url):
    first = register("promoted", "run-1")
    for name in ("promoted", "elsewhere"):
        MlflowClient(url, url).copy_model_version("models:/promoted/1", name)
    (tracked := TrackedRun.open(url, "promoted", "run-1")).log_metrics({"scores/quiz": 0.5}, 7)
    registry.attach_scores(tracked, register("promoted", "run-1"), ["scores/quiz"])
    assert versions(url, "promoted") == ([1, 2], 1)
    assert tracked.client.get_model_version("promoted", first.version).tags["scores/quiz"] == "0.5"


def test_the_registry_and_the_experiments_may_lie_elsewhere(register, url, tmp_path, monkeypatch):
    shutil.copy(url.removeprefix("sqlite:///"), tmp_path / "registry.db")  # with its tables made
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", other := f"sqlite:///{tmp_path}/registry.db")
    monkeypatch.setenv("DDPIPE_MLFLOW_FOLDER", "/Users/team")
    monkeypatch.setenv("DDPIPE_MLFLOW_MODEL_PREFIX", "main.models.")
    register("apart", "run-1")
    assert versions(other, "main.models.apart") == ([1], 1)
    assert not MlflowClient(url, url).search_registered_models("name LIKE '%apart'")
    assert MlflowClient(url, url).get_experiment_by_name("/Users/team/apart")
