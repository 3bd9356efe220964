"""Cancellations, crashes and outages, caused for real in one `ddpipe up`."""

import json
import os
import re
import signal
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from operator import itemgetter
from pathlib import Path

import httpx
import pytest

from tests.conftest import free_ports
from tests.flows.stack import Background, eventually, logged_steps, promptly, write_recipe
from tests.helpers import ddpipe, write
from tests.proxy import proxy

pytestmark = pytest.mark.slow

STEPS = 400


def train_past(up, name, step):
    promptly(lambda: len(logged_steps(up.workspace, name)) > step and up.statuses(name)[-1:] == ["RUNNING"])
    assert len(logged_steps(up.workspace, name)) < STEPS, "the run is too short for this machine"


def steps_done(up, name):
    return len(logged_steps(up.workspace, name))


@contextmanager
def held_until_told_to_stop(up):
    """A stop takes seconds to reach the trainer, in which a tiny run could end."""
    (trainer,) = up.command.living("ddpipe.train")

    def told():
        pending = re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{trainer.pid}/status").read_text())[1]
        return int(pending, 16) >> (signal.SIGTERM - 1) & 1

    trainer.suspend()
    try:
        yield
        promptly(told, 120)
    finally:
        trainer.resume()


def process_of(up, flow, name):
    pid = int(up.flow_runs(flow, name)[-1]["infrastructure_pid"])
    return next(process for process in up.command.living() if process.pid == pid)


def wait_until_only_services_are_left(up):
    eventually(lambda: len(up.command.living()) == 6, 120)  # `up`, two workers, Prefect, and MLflow's two


def check_every_step_arrived_once(up, name, result):
    steps = logged_steps(up.workspace, name)
    assert [step["step"] for step in steps] == list(range(STEPS))
    assert up.history(result["mlflow_run_id"], "train/loss") == [(step["step"], step["loss"]) for step in steps]
    assert [step for step, _ in up.history(result["mlflow_run_id"], "speed/tokens_per_s")] == list(range(STEPS))
    assert up.statuses(name) == ["FINISHED"]


def test_a_run_that_is_cancelled_interrupted_or_killed_shows_it_and_resumes(up, webhook, tmp_path, corpus):
    name = "stopped"
    recipe = write_recipe(tmp_path, name, corpus, STEPS)

    def cancel_in_the_ui(_):
        up.prefect(f"flow_runs/{up.flow_runs('prepare', name)[-1]['id']}/set_state", state={"type": "CANCELLING"})

    for attempt, (stop, status, state) in enumerate(
        [
            (cancel_in_the_ui, 1, "Cancelled"),
            (Background.press_ctrl_c, 130, "Cancelled"),
            (lambda _: process_of(up, "prepare", name).kill(), 1, "Crashed"),
        ]
    ):
        before = logged_steps(up.workspace, name)
        with up.run(recipe) as command:
            train_past(up, name, len(before) + 2)
            with held_until_told_to_stop(up):
                stop(command)
            assert command.wait() == status
        wait_until_only_services_are_left(up)
        eventually(lambda: up.statuses(name) == ["KILLED"] and up.states("train", name)[-1] == "Cancelled")
        assert up.states("prepare", name)[attempt:] == [state]
        # Speeds never repeat exactly, so equal lines were not trained again.
        assert logged_steps(up.workspace, name)[: len(before)] == before

    with up.run(recipe) as command:
        check_every_step_arrived_once(up, name, command.result())
    assert [message["state"] for message in webhook.messages if message["name"] == name] == ["Crashed"]


def test_pause_frees_the_gpus_and_resume_or_retry_goes_on(up, tmp_path, corpus):
    name = "paused"

    def ask(flow, action="set_state", **body):
        up.prefect(f"flow_runs/{up.flow_runs(flow, name)[-1]['id']}/{action}", **body)

    def stopped():
        eventually(lambda: not up.command.living("ddpipe.train") and up.statuses(name) == ["KILLED"])
        [*_, newest] = sorted(up.workspace.glob(f"runs/{name}-*/checkpoints/*"))
        assert newest.name == f"step-{steps_done(up, name):08d}"

    def pause(flow):
        """As the UI's dialog does, but with a shorter timeout."""
        timeout = datetime.now(UTC) + timedelta(seconds=15)
        details = {"pause_reschedule": True, "pause_timeout": timeout.isoformat()}
        ask(flow, state={"type": "PAUSED", "name": "Suspended", "state_details": details}, force=True)
        return timeout

    with up.run(write_recipe(tmp_path, name, corpus, STEPS, train={"checkpoint_every": 10_000})) as command:
        train_past(up, name, 2)
        for flow in ("train", "prepare"):
            with held_until_told_to_stop(up):
                timeout = pause(flow)
            stopped()
            eventually(lambda: datetime.now(UTC) > timeout)  # noqa: B023
            assert up.states(flow, name) == ["Suspended"]
            ask(flow, "resume")
            train_past(up, name, steps_done(up, name) + 2)
        with held_until_told_to_stop(up):
            ask("train", state={"type": "CANCELLING"})
        assert command.wait() == 1
    stopped()
    for run in up.flow_runs("prepare", name) + up.flow_runs("train", name):
        assert not [line for line in up.logs(run) if line["level"] >= 40 or "Traceback" in line["message"]]
        cards = [item["key"] or item["metadata_"]["stage"] for item in up.artifacts(run)]
        assert len(cards) == len(set(cards))

    retry = {"type": "SCHEDULED", "name": "AwaitingRetry"}
    ask("prepare", state=retry)
    train_past(up, name, steps_done(up, name) + 2)
    with held_until_told_to_stop(up):
        ask("prepare", state={"type": "CANCELLING"})
    stopped()
    eventually(lambda: up.states("prepare", name) == ["Cancelled"])
    ask("prepare", state=retry)
    eventually(lambda: up.states("prepare", name)[-1] in ("Completed", "Crashed", "Failed", "Cancelled"))
    assert up.states("prepare", name) == ["Completed"]
    assert up.states("train", name) == ["Cancelled", "Cancelled", "Cancelled", "Completed"]
    retried = up.flow_runs("prepare", name)[0]["id"]
    history = sorted(up.prefect(f"flow_run_states/?flow_run_id={retried}", "GET"), key=itemgetter("timestamp"))
    assert [state["name"] for state in history].count("Cancelled") == 2  # one per Cancel; another could undo a Retry
    when = {state["name"]: datetime.fromisoformat(state["timestamp"]) for state in history}
    assert when["Pending"] - when["Cancelling"] > timedelta(minutes=1)  # or Prefect may replay the Cancel
    check_every_step_arrived_once(up, name, {"mlflow_run_id": up.tracked(name)[0]["info"]["run_id"]})
    assert up.mlflow("registered-models/alias", name=name, alias="newest")


def test_a_killed_flow_worker_or_trainer_is_retried_from_its_checkpoint(up, tmp_path, corpus):
    name = "retried"
    victims = [
        lambda: process_of(up, "train", name),
        lambda: up.command.living("worker", "gpu")[0],
        lambda: process_of(up, "train", name).children()[0],
    ]
    with up.run(write_recipe(tmp_path, name, corpus, STEPS, operations={"retries": 3})) as command:
        for attempt, victim in enumerate(victims):
            promptly(lambda: up.states("train", name)[attempt:] == ["Running"])  # noqa: B023
            train_past(up, name, steps_done(up, name) + 12)
            flow = process_of(up, "train", name)
            assert "ddpipe.services.engine" in flow.cmdline() and os.getsid(flow.pid) == flow.pid
            victim().kill()
        check_every_step_arrived_once(up, name, command.result())
    assert up.states("train", name) == ["Crashed"] * 3 + ["Completed"]
    assert up.states("prepare", name) == ["Completed"]
    wait_until_only_services_are_left(up)


def test_retries_are_bounded_and_the_failure_calls_the_webhook(up, webhook, tmp_path, corpus):
    name = "doomed"
    with up.run(
        write_recipe(tmp_path, name, corpus, 10_000, operations={"retries": 1}, schedule={"max_repeats": 999})
    ) as command:
        for attempt in range(2):
            eventually(lambda: up.states("train", name)[attempt:] == ["Running"] and up.statuses(name))  # noqa: B023
            process_of(up, "train", name).kill()
        assert command.wait() == 1
        assert "no retry left" in command.err.read_text()
    assert up.states("train", name) == ["Crashed", "Crashed"]
    (message,) = eventually(lambda: [message for message in webhook.messages if message["name"] == name])
    assert message["url"].endswith(up.flow_runs("prepare", name)[0]["id"])
    assert "no retry left" in message["text"]
    eventually(lambda: up.statuses(name) == ["FAILED"])
    wait_until_only_services_are_left(up)


def test_training_goes_on_while_mlflow_hangs_and_both_servers_restart(up, tmp_path, corpus):
    name = "outage"
    with up.run(write_recipe(tmp_path, name, corpus, STEPS)) as command:
        train_past(up, name, 5)
        (mlflow,), (prefect,) = up.command.living("serve", "mlflow"), up.command.living("serve", "prefect")
        (answering,) = mlflow.children()
        answering.suspend()
        prefect.kill()
        try:
            # To its very end, with nobody taking its metrics.
            eventually(lambda: steps_done(up, name) == STEPS)
            assert command.process.poll() is None
        finally:
            answering.kill()
        check_every_step_arrived_once(up, name, command.result())
    assert up.states("prepare", name) == up.states("train", name) == ["Completed"]
    wait_until_only_services_are_left(up)


def test_a_run_that_falls_silent_is_marked_crashed(up):
    """As when its machine loses power: nothing here knows of its process."""
    flow = up.prefect("flows/", name="elsewhere")["id"]
    silent, foreign = (
        up.prefect("flow_runs/", flow_id=flow, name="silent", tags=tags, state={"type": "RUNNING"})["id"]
        for tags in (["ddpipe"], [])
    )
    script = (
        "import sys; from prefect import get_client; from ddpipe.services.watchdog import Watchdog\n"
        "watchdog = Watchdog(timeout_checks=3)\n"
        "with get_client(sync_client=True) as client:\n"
        "    for beat in range(9):\n"
        "        if beat < 6: client.update_flow_run_labels(sys.argv[1], {'ddpipe.heartbeat': beat})\n"
        "        watchdog.mark_dead(client)\n"
        "        print(client.read_flow_run(sys.argv[1]).state_name)\n"
    )
    assert up.python(script, silent) == ["Running"] * 8 + ["Crashed"]
    assert up.prefect(f"flow_runs/{foreign}", "GET")["state_name"] == "Running"


def test_a_worker_sees_between_polls_whether_a_run_of_its_pool_is_due(up):
    flow, now = up.prefect("flows/", name="awaited")["id"], datetime.now(UTC)
    pools = {"due": ("SCHEDULED", now), "later": ("SCHEDULED", now + timedelta(days=1)), "over": ("COMPLETED", now)}
    for pool, (kind, when) in pools.items():
        up.prefect("work_pools/", name=pool, type="process")
        deployment = up.prefect("deployments/", name=pool, flow_id=flow, work_pool_name=pool)["id"]
        state = {"type": kind, "state_details": {"scheduled_time": when.isoformat()}}
        up.prefect(f"deployments/{deployment}/create_flow_run", state=state)
    script = (
        "import asyncio, sys; from prefect import get_client; from ddpipe.services.worker import any_due\n"
        "for pool in sys.argv[1:]: print(asyncio.run(any_due(get_client(), pool)))\n"
    )
    assert up.python(script, *pools) == ["True", "False", "False"]


def test_the_terminal_and_a_flow_outlast_a_long_outage_of_prefect(up):
    """Nothing listens at their address until the terminal has warned twice."""
    flow = up.prefect("flows/", name="absent")["id"]
    done = up.prefect("flow_runs/", flow_id=flow, state={"type": "COMPLETED"})["id"]
    waiting = (
        "import sys, threading; from prefect import get_client; from ddpipe.flows import follow, supervision\n"
        "follow.OUTAGE_WARNING_SECONDS, client = 0.5, get_client(sync_client=True)\n"
        "flow = threading.Thread(target=lambda: print(supervision.retry_prefect(client.hello).status_code))\n"
        "flow.start(); print(follow.follow(client, sys.argv[1], print).state_name); flow.join()\n"
    )

    [port] = free_ports(1)
    env = {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api", "PREFECT_HOME": str(up.workspace / "services/prefect")}
    with Background(
        "-c", waiting, done, env=env | {"PREFECT_CLIENT_MAX_RETRIES": "0"}, program=[sys.executable]
    ) as command:
        eventually(lambda: command.err.read_text().count("Still waiting") >= 2 or command.process.poll() is not None)
        with proxy(up.prefect_url, port=port):
            status = command.wait()
        assert (status, sorted(command.out.read_text().split())) == (0, ["200", "Completed"])


def test_a_failed_evaluation_keeps_the_checkpoint_and_is_taken_up_again(up, tmp_path, corpus):
    name = "scored"
    record = '{"context": "The if", "continuation": " statement"}'
    task = write(tmp_path / "quiz.jsonl", record)
    recipe = write_recipe(tmp_path, name, corpus, 60, eval={"tasks": [str(task)]})
    with up.run(recipe) as command:
        promptly(lambda: up.statuses(name) == ["RUNNING"])
        task.unlink()
        assert command.wait() == 2
        assert "its checkpoint is kept" in command.err.read_text()
    assert up.states("evaluate", name) == ["Failed"]
    assert up.statuses(name) == ["FINISHED"]
    trained = logged_steps(up.workspace, name)

    write(task, record)
    with up.run(recipe) as command:
        result = command.result()
    assert logged_steps(up.workspace, name) == trained
    assert up.prefect(f"flow_runs/{result['flow_run_id']}", "GET")["labels"]["ddpipe.already_trained"]
    assert (list(result["scores"]), result["model_version"]) == (["quiz"], "1")

    deployment = up.prefect("deployments/name/evaluate/any-run", "GET")
    more = {"run": result["run"], "more_tasks": [str(write(tmp_path / "extra.jsonl", record))]}
    started = up.prefect(f"deployments/{deployment['id']}/create_flow_run", name=result["run"], parameters=more)
    eventually(lambda: up.prefect(f"flow_runs/{started['id']}", "GET")["end_time"])
    assert up.states("evaluate", name) == ["Failed", "Completed", "Completed"]
    assert [len(up.history(result["mlflow_run_id"], f"scores/{task}")) for task in ("quiz", "extra")] == [1, 1]
    assert len(up.mlflow("model-versions/search", filter=f"name = '{name}'")["model_versions"]) == 1
    assert list(json.loads(Path(result["run_dir"], "eval/scores.json").read_text())["tasks"]) == ["quiz", "extra"]


def test_a_second_up_is_refused(up):
    done = ddpipe("up", "--workspace", up.workspace)
    assert done.returncode == 2
    assert up.mlflow_url in done.stderr
    assert httpx.get(f"{up.mlflow_url}/health").is_success


def test_pools_that_this_workspace_does_not_serve_are_refused(up, tmp_path, corpus):
    done = ddpipe("run", write_recipe(tmp_path, "lost", corpus), "--workspace", up.workspace, "--gpu-pool", "other")
    assert (done.returncode, "serve the pools 'cpu' and 'gpu'" in done.stderr) == (2, True)
