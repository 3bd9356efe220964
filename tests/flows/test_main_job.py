"""The one test that goes from text to a registered model, through servers that the command starts."""

import json
from pathlib import Path

import httpx
import psutil

from tests.flows.stack import Background, Servers, logged_steps, pairs, write_recipe
from tests.helpers import ddpipe, ddpipe_json, write


def test_run_trains_and_up_shows_it(tmp_path, corpus, site):
    task = write(tmp_path / "quiz.jsonl", json.dumps({"context": "The if", "continuation": " statement"}))
    recipe = write_recipe(tmp_path, "whole", corpus, eval={"tasks": [str(task)]})
    flags = "--workspace", site.workspace, "--workers", 1

    with Background("run", recipe, "--json", *flags) as command:
        result = command.result()
        assert command.living() == []
        assert "tokenize: " in command.err.read_text()
        assert "train: 12 of 12" in command.err.read_text()
    assert result["steps"] == 12
    assert list(Path(result["checkpoint"]).glob("*.safetensors"))
    assert "<html" in Path(result["report"]).read_text()

    with Background("up", "--json", *flags) as command:
        servers = Servers(**command.first_line())
        check_prefect(servers)
        check_mlflow(servers, result, logged_steps(site.workspace, "whole"))
        check_closed_to_others(servers, command)

        summary = ddpipe("run", recipe, *flags).stdout
        assert all(part in summary for part in ("Loss at step 0 ", "Loss at step 11 ", "Sample", result["report"]))
        again = ddpipe_json("run", recipe, *flags)
        assert again["nothing_to_do"]
        assert again["mlflow_run_id"] == result["mlflow_run_id"]
        assert servers.states("prepare", "whole") == ["Completed", "Nothing to do", "Nothing to do"]
        assert servers.states("train", "whole") == ["Completed"]

        deleted = {"name": "whole", "version": "1"}
        url = f"{servers.mlflow_url}/api/2.0/mlflow/model-versions/delete"
        httpx.request("DELETE", url, json=deleted).raise_for_status()
        assert ddpipe_json("run", recipe, *flags)["model_version"] == "2"
        assert servers.states("train", "whole") == ["Completed"]

        broken = ddpipe("run", recipe, "--set", "data.sources.0.text_field=body", *flags)
        assert broken.returncode == 2
        assert "body" in broken.stderr
        assert "Traceback" not in broken.stderr
        assert servers.states("prepare", "whole")[-1] == "Failed"

        assert command.interrupt() == 0
        assert command.living() == []


def check_prefect(servers):
    prepare, train, evaluate = (servers.flow_runs(flow, "whole")[0] for flow in ("prepare", "train", "evaluate"))
    assert (prepare["work_pool_name"], train["work_pool_name"]) == ("cpu", "gpu")
    for parent, child in ((prepare, train), (train, evaluate)):
        assert child["state_name"] == "Completed"
        assert servers.prefect(f"task_runs/{child['parent_task_run_id']}", "GET")["flow_run_id"] == parent["id"]
    shown = {item["key"] or item["description"]: item["data"] for item in servers.artifacts(prepare)}
    assert [row["length"] for row in json.loads(shown["buckets-whole"])] == [32, 64, 128, 256]
    assert "data:image/png" in shown["dataset-whole"]
    assert {"plan-whole", "run-whole"} <= set(shown)
    assert "Held-out loss: " in prepare["state"]["message"]
    shown = {item["key"] or item["description"]: item["data"] for item in servers.artifacts(train)}
    assert shown["train: 12 of 12"] == 100
    assert servers.mlflow_url in shown["mlflow-run"]


def check_mlflow(servers, result, steps):
    (run,) = servers.tracked("whole")
    run_id, tags = run["info"]["run_id"], pairs(run["data"]["tags"])
    record = json.loads(Path(result["run_dir"], "run.json").read_text())["record"]
    assert (run_id, run["info"]["status"]) == (result["mlflow_run_id"], "FINISHED")
    used = {"schedule.curriculum": "grow-p2", "train.lr": "0.015", "model.rope_base": "100000.0", "model.width": "64"}
    assert used.items() <= pairs(run["data"]["params"]).items()
    charts = sorted(name for name in pairs(run["data"]["metrics"]) if name.startswith("loss_by_bucket/"))
    assert [int(name.partition("/")[2]) for name in charts] == [32, 64, 128, 256]
    assert run["inputs"]["dataset_inputs"][0]["dataset"]["digest"] == record["snapshot"]
    assert tags["prefect.url"].startswith(servers.prefect_url)
    for metric in ("train/loss", "train/length", "speed/tokens_per_s"):
        assert servers.history(run_id, metric) == [(step["step"], step[metric.split("/")[1]]) for step in steps]
    assert servers.history(run_id, "held_out/loss")[-1] == (12, result["held_out_loss"])
    assert servers.history(run_id, "by_tokens/held_out_loss")[-1] == (12 * 512, result["held_out_loss"])
    assert pairs(run["data"]["metrics"])["scores/quiz"] == result["scores"]["quiz"]
    assert servers.history(run_id, "system/cpu_utilization_percentage")
    files = set(servers.files(run_id))
    assert {"recipe.yaml", "checkpoint/model.json", "reports/run.html", "reports/dataset.html"} <= files
    assert any(name.endswith(".png") for name in files)

    version = servers.mlflow("registered-models/alias", name="whole", alias="newest")["model_version"]
    assert version["run_id"] == run_id
    assert pairs(version["tags"])["dataset"] == record["snapshot"]
    assert {"scores/quiz", "score_errors/quiz", "held_out/loss"} <= set(pairs(version["tags"]))
    assert "mlflow.pyfunc.load_model('models:/whole/1')" in version["description"]
    model = version["source"].removeprefix("models:/")
    folder = f"{run['info']['experiment_id']}/models/{model}/artifacts"
    listed = httpx.get(f"{servers.mlflow_url}/api/2.0/mlflow-artifacts/artifacts?path={folder}").json()["files"]
    assert {"config.json", "model.safetensors", "tokenizer.json", "MLmodel"} <= {item["path"] for item in listed}


def check_closed_to_others(servers, command):
    sockets = [held for process in command.living() for held in process.net_connections()]
    assert {held.laddr.ip for held in sockets if held.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert {held.raddr.ip for held in sockets if held.raddr} <= {"127.0.0.1"}
    for url in (f"{servers.prefect_url}/api/flows/count", f"{servers.mlflow_url}/api/2.0/mlflow/runs/search"):
        assert httpx.post(url, json={}, headers={"origin": "http://other.example"}).status_code == 403
