import json
from datetime import UTC, datetime, timedelta
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from tests.flows.stack import Background, Servers, eventually, pairs, write_recipe
from tests.helpers import ddpipe, ddpipe_json, jsonl, junk, write

pytestmark = pytest.mark.slow

TEXTS = list(dict.fromkeys(topics[name] for name in sorted(topics)))


def start(servers, name, **options):
    deployment = servers.prefect(f"deployments/name/prepare/{name}", "GET")
    return servers.prefect(f"deployments/{deployment['id']}/create_flow_run", **{"tags": []} | options)


def finish(servers, flow_run):
    eventually(lambda: servers.prefect(f"flow_runs/{flow_run['id']}", "GET")["state_type"] in FINAL)
    return servers.prefect(f"flow_runs/{flow_run['id']}", "GET")


FINAL = {"COMPLETED", "FAILED", "CRASHED", "CANCELLED"}


def record(workspace, flow_run):
    return json.loads((workspace / "runs" / flow_run["labels"]["ddpipe.run"] / "run.json").read_text())["record"]


def test_a_schedule_outlives_its_servers_and_missed_runs_do_not_pile_up(tmp_path, corpus, site):
    where = "--workspace", site.workspace
    recipe = write_recipe(tmp_path, "nightly", corpus)
    with Background("up", "--json", *where) as command:
        servers = Servers(**command.first_line())
        servers.prefect("work_pools/cpu", "PATCH", is_paused=True)
        made = ddpipe_json("deploy", recipe, "--cron", "* * * * * */10", "--timezone", "Asia/Tokyo", *where)
        assert made["next"].endswith("+09:00")
        eventually(lambda: len(servers.flow_runs("prepare", "")) > 5)
        first = servers.prefect_url
        servers.prefect("work_pools/cpu", "PATCH", is_paused=False)
        assert command.interrupt() == 0
    stopped = datetime.now(UTC)

    (listed,) = ddpipe_json("deployments", *where)["deployments"]  # starts and stops a server of its own
    assert (listed["name"], listed["cron"], listed["timezone"]) == ("nightly", "* * * * * */10", "Asia/Tokyo")
    eventually(lambda: datetime.now(UTC) - stopped > timedelta(seconds=25))

    with Background("up", "--json", "--workers", 1, *where) as command:
        servers = Servers(**command.first_line())
        assert servers.prefect_url == first
        eventually(lambda: "Nothing to do" in servers.states("prepare", "nightly"), 600)
        runs = servers.flow_runs("prepare", "")
        assert ddpipe_json("undeploy", "nightly", *where) == {"removed": "nightly"}
        assert ddpipe_json("deployments", *where) == {"deployments": []}
        assert servers.states("train", "nightly").count("Completed") == 1
    skipped = {run["state"]["message"] for run in runs if run["state_name"] == "Skipped"}
    assert skipped == {"A later run is due too.", "An earlier run of this recipe is still going."}


def test_new_data_continues_the_last_accepted_model_once_there_is_enough(up, webhook, tmp_path):
    corpus = write(tmp_path / "corpus/first.jsonl", jsonl(TEXTS[:30])).parent
    operations = {"on_new_data": "continue", "min_new_tokens": 5000}
    recipe = write_recipe(tmp_path, "growing", corpus, 20, operations=operations, schedule={"mixture": "natural"})
    ddpipe_json("deploy", recipe, "--workspace", up.workspace)
    first = finish(up, start(up, "growing"))
    assert first["state_name"] == "Completed"

    write(corpus / "second.jsonl", jsonl([*TEXTS[:30], "Only this sentence is new."]))
    idle = finish(up, start(up, "growing"))
    assert idle["state_name"] == "Nothing to do"
    assert "5,000 are needed" in idle["state"]["message"]
    assert up.states("train", "growing") == ["Completed"]

    write(corpus / "third.jsonl", jsonl(TEXTS[30:]))
    second = finish(up, start(up, "growing"))
    assert second["state_name"] == "Completed"
    run = record(up.workspace, second)
    assert run["continues"] == first["labels"]["ddpipe.run"]

    # Just the new documents, as counted in a corpus that holds nothing else.
    new = write(tmp_path / "new/all.jsonl", jsonl(["Only this sentence is new.", *TEXTS[30:]]))
    expected = ddpipe_json("prepare", write_recipe(tmp_path, "new", new), "--workspace", tmp_path / "other")
    profile = json.loads(up.tracked("growing")[1]["inputs"]["dataset_inputs"][0]["dataset"]["profile"])
    assert profile == {"documents": expected["documents"], "tokens": expected["tokens"]}
    losses = [up.history(run["info"]["run_id"], "train/loss")[0][1] for run in up.tracked("growing")]
    assert losses[1] < losses[0] - 0.05

    def newest():
        return up.mlflow("registered-models/alias", name="growing", alias="newest")["model_version"]["version"]

    assert newest() == "2"

    write(corpus / "junk_*.jsonl", jsonl(junk()))
    done = ddpipe("run", recipe, "--json", "--workspace", up.workspace)
    bad = json.loads(done.stdout)
    assert (done.returncode, bad["model_version"], newest()) == (3, None, "2") and "junk_*.jsonl" in bad["rejected"]
    (message,) = eventually(lambda: [message for message in webhook.messages if message["id"] == bad["flow_run_id"]])
    assert (message["state"], message["message"]) == ("Rejected", bad["rejected"])
    assert up.prefect(f"flow_runs/{bad['flow_run_id']}", "GET")["state_type"] == "FAILED"
    tags = pairs(up.tracked("growing")[2]["data"]["tags"])
    assert (tags["ddpipe.state"], tags["ddpipe.cause"]) == ("rejected", bad["rejected"])
    assert up.history(bad["mlflow_run_id"], "gate/held_out_change")[0][1] > 0.1
    idle = finish(up, start(up, "growing"))
    assert idle["state_name"] == "Nothing to do" and bad["run"] in idle["state"]["message"]

    ddpipe_json("accept", bad["run"], "--workspace", up.workspace)
    assert (finish(up, start(up, "growing"))["state_name"], newest()) == ("Completed", "3")
    assert "rejected" not in pairs(up.tracked("growing")[2]["data"]["tags"])["mlflow.note.content"]


def test_runs_never_overlap_and_a_gpu_worker_trains_one_at_a_time(up, tmp_path):
    corpus = write(tmp_path / "corpus/first.jsonl", jsonl(TEXTS[:30])).parent
    ungated = {"max_regression": None}  # two models of 12 steps may differ by any amount
    recipes = [write_recipe(tmp_path, name, corpus, operations=ungated) for name in ("rival-a", "rival-a", "rival-b")]
    with up.run(recipes[0]) as one, up.run(recipes[1]) as same, up.run(recipes[2]) as other:
        results = [command.result() for command in (one, same, other)]
    assert results[0]["checkpoint"] == results[1]["checkpoint"]
    assert sorted(result["nothing_to_do"] for result in results) == [False, False, True]
    earlier, later = sorted(up.flow_runs("train", "rival-"), key=lambda run: run["start_time"])
    assert earlier["end_time"] < later["start_time"]

    write(corpus / "second.jsonl", jsonl(TEXTS[30:]))
    with up.run(recipes[0]) as command:
        retrained = json.loads(Path(command.result()["run_dir"], "run.json").read_text())["record"]
    assert retrained["continues"] is None
    assert retrained["snapshot"] == ddpipe_json("prepare", recipes[0], "--workspace", up.workspace)["snapshot"]


def test_deploying_again_replaces_the_schedule_and_keeps_a_pause(up, tmp_path, corpus):
    recipe, where = write_recipe(tmp_path, "yearly", corpus), ("--workspace", up.workspace)
    made = ddpipe_json("deploy", recipe, "--cron", "0 2 29 2 *", *where)
    (schedule,) = up.prefect(f"deployments/{made['id']}/schedules", "GET")
    up.prefect(f"deployments/{made['id']}/schedules/{schedule['id']}", "PATCH", active=False)
    again = ddpipe_json("deploy", recipe, "--cron", "0 3 29 2 *", "--set", "seed=7", *where)
    assert (again["id"], again["cron"], again["paused"]) == (made["id"], "0 3 29 2 *", True)
    deployment = up.prefect(f"deployments/{made['id']}", "GET")
    assert (len(deployment["schedules"]), deployment["parameters"]["recipe"]["seed"]) == (1, 7)

    for arguments, cause in [
        (("deploy", recipe, "--cron", "at night"), "names no time"),
        (("deploy", recipe, "--cron", "0 2 30 2 *"), "names no time"),
        (("deploy", recipe, "--cron", "0 2 * * *", "--timezone", "Mars/Olympus"), "Mars/Olympus"),
        (("undeploy", "yearlie"), "yearly"),
    ]:
        done = ddpipe(*arguments, *where)
        assert (done.returncode, cause in done.stderr, "Traceback" in done.stderr) == (2, True, False)
    assert up.prefect(f"deployments/{made['id']}", "GET")["schedules"] == deployment["schedules"]


def test_an_earlier_form_is_updated_and_schedules_from_the_ui_are_kept(up, tmp_path, corpus):
    made = ddpipe_json("deploy", write_recipe(tmp_path, "old", corpus), "--workspace", up.workspace)
    paths = f"deployments/{made['id']}", "deployments/name/prepare/any-recipe"
    current = [up.prefect(path, "GET") for path in paths]
    earlier = {"parameter_openapi_schema": {"type": "object"}, "schedules": [{"schedule": {"cron": "0 2 29 2 *"}}]}
    for deployment in current:
        up.prefect(f"deployments/{deployment['id']}", "PATCH", **earlier)
    up.python("from ddpipe.flows.deployments import register; register()")
    for path, before in zip(paths, current, strict=True):
        after = up.prefect(path, "GET")
        assert [item["schedule"]["cron"] for item in after["schedules"]] == ["0 2 29 2 *"]
        assert all(after[key] == before[key] for key in ("parameter_openapi_schema", "parameters"))


def test_a_branch_is_linked_to_its_parent_and_scored_beside_it(up, tmp_path, corpus):
    train = {"optimizer": "muon", "lr_schedule": "wsd", "cooldown": 0}
    with up.run(write_recipe(tmp_path, "trunk", corpus, 8, train=train)) as command:
        trunk = command.result()
    sets = {"validation": {"legal": str(write(tmp_path / "legal.txt", "So ordered."))}, "every": 4}
    sets |= {"before": True, "tasks": ["copy"], "limit": 2}
    train |= {"cooldown": 8, "branch": {"run": trunk["run"]}}
    with up.run(write_recipe(tmp_path, "twig", corpus, 8, train=train, eval=sets)) as command:
        twig = command.result()
    tags = pairs(up.tracked("trunk")[1]["data"]["tags"])
    assert up.history(twig["mlflow_run_id"], "by_tokens/held_out_loss")[-1] == (16 * 512, twig["held_out_loss"])
    assert (tags["mlflow.parentRunId"], tags["ddpipe.parent_step"]) == (trunk["mlflow_run_id"], "8")
    assert [step for step, _ in up.history(twig["mlflow_run_id"], "validation/legal")] == [4, 8]
    assert twig["held_out_loss"] < trunk["held_out_loss"]
    before = json.loads(Path(twig["run_dir"], "eval/before/scores.json").read_text())
    assert before["held_out"]["loss"] == pytest.approx(trunk["held_out_loss"])
    assert "Loss on held-out text fell (-0." in tags["context"]
    assert up.history(twig["mlflow_run_id"], "copy_by_length/before") == [
        (int(length), pytest.approx(result["loss"])) for length, result in before["copy"]["by_length"].items()
    ]
    assert "<h2>Before and after</h2>" in Path(twig["run_dir"], "report.html").read_text()
    assert list(ddpipe_json("dashboard", "twig", "--workspace", up.workspace)["runs"]) == [trunk["run"], twig["run"]]
