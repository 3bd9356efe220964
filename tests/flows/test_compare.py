import json
from pathlib import Path

import pytest

from tests.flows.stack import pairs
from tests.helpers import ddpipe_json

pytestmark = pytest.mark.slow


def test_arms_are_children_of_one_run_and_finished_ones_are_not_trained_again(up, recipe_file):
    from mlflow import MlflowClient

    def compare(arms):
        flags = "--arms", arms, "--seeds", 1, "--set", "name=compared", "--workspace", up.workspace
        return ddpipe_json("compare", recipe_file, *flags)

    first = compare("decompose,concat")
    assert {arm["tokens"] for arm in first["arms"].values()} == {12 * 1024}
    assert "one seed cannot tell from noise" in first["verdict"][0]
    assert "What each arm trained on" in Path(first["report"]).read_text()
    for arm in first["arms"].values():
        last = (up.workspace / "runs" / arm["runs"][0] / "held_out.jsonl").read_text().splitlines()[-1]
        assert arm["held_out_loss"] == pytest.approx(json.loads(last)["loss"])

    second = compare("decompose,concat,skyladder")
    assert {name: second["arms"][name] for name in first["arms"]} == first["arms"]
    client = MlflowClient(up.mlflow_url)
    runs = client.search_runs([client.get_experiment_by_name("compared").experiment_id])
    [parent] = [run for run in runs if "held_out_loss/skyladder" in run.data.metrics]
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert sorted(run.info.run_name for run in children) == ["concat, seed 0", "decompose, seed 0", "skyladder, seed 0"]
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert len(runs) == 5
    assert "reports/comparison.html" in [file.path for file in client.list_artifacts(parent.info.run_id, "reports")]


def test_a_sweep_outlasts_a_candidate_that_diverges(up, recipe_file):
    flags = "--arms", "decompose", "--seeds", 1, "--set", "name=swept", "--workspace", up.workspace
    result = ddpipe_json("compare", recipe_file, *flags, "--set", "compare.tune={train.lr: [0.01, 1.0e+20]}")
    assert result["tuned"] == {"decompose": "train.lr 0.01"}
    assert [loss is None for loss in result["tuning"]["decompose"].values()] == [False, True]
    (failed,) = (run for run in up.tracked("swept") if run["info"]["status"] == "FAILED")
    tags = pairs(failed["data"]["tags"])
    assert tags["ddpipe.state"] == "diverged" and "The likely cause is train.lr" in tags["mlflow.note.content"]
    assert up.history(failed["info"]["run_id"], "train/skipped")
    dashboard = ddpipe_json("dashboard", "swept", "--workspace", up.workspace)["report"]
    assert failed["info"]["run_id"] in Path(dashboard).read_text()
