"""Tests against MLflow's real store. Those with a server, and with its outages, are in tests/flows."""

import json
from dataclasses import replace
from uuid import uuid4

import pytest

from ddpipe.flows.tracking import mark_running
from ddpipe.tracking import metrics
from ddpipe.tracking.relay import Relay
from ddpipe.tracking.runs import FLOW_RUN_TAG, TokenAxis, TrackedRun, close_abandoned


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


def test_descendants_join_their_parents_experiment_and_are_found_when_their_ancestors_are_forgotten(url):
    trunk = TrackedRun.open(url, "trunk", "trunk-1")
    twig = TrackedRun.open(url, "twig", "twig-1", continues="trunk-1")
    night = TrackedRun.open(url, "twig", "twig-2", continues="twig-1")
    assert trunk.experiment == twig.experiment == night.experiment
    assert TrackedRun.open(url, "twig", "twig-2", continues="removed-1").id == night.id
    assert not trunk.client.get_experiment_by_name("twig")


def test_a_branch_that_was_logged_in_its_own_experiment_continues_there(url, monkeypatch):
    TrackedRun.open(url, "oak", "oak-1")
    earlier = TrackedRun.open(url, "acorn", "acorn-1")
    assert TrackedRun.open(url, "oak", "acorn-1", continues="oak-1").id == earlier.id
    monkeypatch.setenv("DDPIPE_MLFLOW_FOLDER", "/Users/others")
    assert TrackedRun.open(url, "oak", "acorn-1", continues="oak-1").id != earlier.id


def test_losses_reach_the_token_axis_once_even_if_earlier_steps_were_logged_without_it(url, tmp_path):
    tracked, before = TrackedRun.open(url, "tokens", "tokens-1"), 10**12
    write_steps(tmp_path, 2, speed=1)
    Relay(lambda: tracked, tmp_path).send()
    write_steps(tmp_path, 3, speed=1)
    scored = {"step": 3, "loss": 4, "validation": {"legal": {"loss": 5, "bits_per_byte": 1}}}
    (tmp_path / "held_out.jsonl").write_text(json.dumps(scored) + "\n")
    for _ in range(2):
        Relay(lambda: replace(tracked, tokens=TokenAxis(before, 500)), tmp_path).send()
    assert history(tracked, "by_tokens/train_loss") == [(before, 9), (before + 500, 8.99), (before + 1000, 8.98)]
    assert history(tracked, "by_tokens/held_out_loss") == [(before + 1500, 4)]
    assert history(tracked, "by_tokens/validation_legal") == [(before + 1500, 5)]
    assert history(tracked, "train/tokens") == [(2, before + 1000)]
    assert history(tracked, "train/loss") == [(0, 9), (1, 8.99), (2, 8.98)]


def test_a_curve_has_one_value_at_each_length_however_often_it_is_scored(url):
    tracked = TrackedRun.open(url, "curves", "curves-1")
    for loss in (3, 3, 3.0001, 4, 4):
        points = {str(length): {"loss": loss, "stderr": 0.1, "gain": 6 - loss} for length in (128, 256)}
        curves = metrics.by_length({"after": {"copy": {"unseen": 6, "by_length": points}}}, "copy")
        tracked.log_curves("copy_by_length", curves)
    for name, value in {"after": 3, "after_baseline": 6, "after_stderr": 0.1, "after_gain": 3}.items():
        assert history(tracked, f"copy_by_length/{name}") == [(128, value), (256, value)]
    assert history(tracked, "copy_by_length_2/after") == [(128, 4), (256, 4)]
    assert "copy_by_length_3/after" not in tracked.latest()


def test_the_description_outlasts_a_resume_and_a_finished_run_keeps_its_duration(url, monkeypatch):
    monkeypatch.setattr("ddpipe.services.flow_runs.ui_url", lambda id: f"http://prefect/{id}")
    tracked, flow_runs = TrackedRun.open(url, "notes", "notes-1"), [uuid4() for _ in range(3)]
    mark_running(tracked, flow_runs[0])
    tracked.describe(tags={"mlflow.note.content": "Our best. " + tracked.tags()["mlflow.note.content"]})
    tracked.client.set_terminated(tracked.id, "KILLED", end_time=1000)
    mark_running(tracked, flow_runs[1])
    tracked.set_status("FINISHED")
    finished = tracked.client.get_run(tracked.id)
    assert finished.info.end_time > 1000
    assert (
        tracked.tags()["mlflow.note.content"] == f"Our best. [Open this run in Prefect](http://prefect/{flow_runs[1]})"
    )

    mark_running(tracked, flow_runs[2])
    tracked.set_status("FINISHED")
    assert tracked.client.get_run(tracked.id).to_dictionary() == finished.to_dictionary()
