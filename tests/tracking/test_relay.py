"""Tests against MLflow's real store. Those with a server, and with its outages, are in tests/flows."""

import json

import pytest

from ddpipe.tracking import metrics
from ddpipe.tracking.relay import Relay
from ddpipe.tracking.runs import FLOW_RUN_TAG, TrackedRun, close_abandoned


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


def write_steps(folder, count, speed):
    records = [
        {"step": step, "length": 64 << step % 2, "loss": 9 - step / 100, "tokens_per_s": speed, "mfu": None}
        for step in range(count)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def history(tracked, name):
    return sorted((metric.step, metric.value) for metric in tracked.client.get_metric_history(tracked.id, name))


def test_each_step_arrives_once_across_batches_and_resumes(url, tmp_path):
    def relay():
        return Relay(lambda: TrackedRun.open(url, "my recipe", "my recipe-1"), tmp_path)

    write_steps(tmp_path, 400, speed=1)
    first = relay().send()
    resumed = relay()  # another flow run, after a crash
    write_steps(tmp_path, 300, speed=2)
    resumed.send()
    write_steps(tmp_path, 450, speed=2)
    second = resumed.send()

    assert second.id == first.id
    assert history(second, "train/loss") == [(step, 9 - step / 100) for step in range(450)]
    assert history(second, "speed/tokens_per_s") == [(step, 1 + (step >= 400)) for step in range(450)]
    assert [step for step, _ in history(second, "loss_by_bucket/128")] == list(range(1, 450, 2))
    assert history(second, "speed/mfu") == []


def test_any_name_of_a_task_or_source_can_be_logged(url):
    tracked = TrackedRun.open(url, "names", "names-1")
    scores = metrics.of_scores({"tasks": {"../pass@1 ^ü": {"score": 0.5, "stderr": 0.1}}})
    sources = metrics.of_held_out({"loss": 2, "by_source": {"c++ v1.0": {"loss": 3}}})
    for _ in range(2):
        tracked.log_metrics(scores | sources, 7)
    assert history(tracked, "scores/___pass_1 _ü") == [(7, 0.5)]
    assert history(tracked, "held_out_by_source/c__ v1_0") == [(7, 3)]


def test_a_changed_parameter_does_not_stop_a_resumed_run(url):
    tracked = TrackedRun.open(url, "params", "params-1")
    tracked.describe({"seed": 0})
    tracked.describe({"seed": 1, "mixture": {64: 1}})
    assert tracked.client.get_run(tracked.id).data.params == {"seed": "0", "mixture": '{"64":1}'}


def test_a_child_lives_in_its_parents_experiment(url):
    parent = TrackedRun.open(url, "comparison", "parent")
    child = TrackedRun.open(url, "arm", "arm-1", parent.id)
    assert child.experiment == parent.experiment
    assert child.client.get_parent_run(child.id).info.run_id == parent.id


def test_only_the_dead_flows_run_is_closed(url):
    runs = {name: TrackedRun.open(url, "ends", name) for name in ("dead", "alive")}
    for name, tracked in runs.items():
        tracked.describe(tags={FLOW_RUN_TAG: name})
    close_abandoned(url, "dead", "KILLED")
    states = {name: tracked.client.get_run(tracked.id).info.status for name, tracked in runs.items()}
    assert states == {"dead": "KILLED", "alive": "RUNNING"}
