"""Servers that a team shares, behind proxies."""

import sys
import time

import pytest
from mlflow import MlflowClient

from ddpipe.errors import UserError
from ddpipe.tracking.preflight import check_server
from tests.flows.stack import Background, logged_steps, promptly, write_recipe
from tests.proxy import page, proxy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("request_part", "status", "message"),
    [
        (b"/logged-models/", 404, "need a server of MLflow 3"),
        (b"PUT /api/2.0/mlflow-artifacts", 413, "fails on an artifact"),
        (b"/registered-models/", 403, "fails on its registry"),
        (b"/runs/log-batch", 413, "fails on a metric"),
    ],
)
def test_what_mlflow_would_refuse_is_found_beforehand(request_part, status, message, up):
    with (
        proxy(up.mlflow_url, lambda request: request_part in request and page(status)) as front,
        pytest.raises(UserError, match=message),
    ):
        check_server(front.url, "tried", export=True)
    assert up.tracked("tried", trials=True) == []


def test_an_mlflow_outage_stops_nothing_and_artifacts_on_s3_need_the_extra(up, s3, monkeypatch):
    with proxy(up.mlflow_url, lambda request: page(503)) as front:
        assert "503" in check_server(front.url, "on-s3", export=True)
    MlflowClient(up.mlflow_url).create_experiment("on-s3", s3)
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"at s3://bucket.*the extra `s3`"):
        patch.setitem(sys.modules, "boto3", None)
        check_server(up.mlflow_url, "on-s3", export=True)
    assert check_server(up.mlflow_url, "on-s3", export=True) is None


def test_a_training_in_its_own_pools_outlasts_a_proxys_faults_and_uploads_with_its_gpus_free(
    up, tmp_path, corpus, site
):
    name, asked = "proxied", []

    def steps():
        return len(logged_steps(site.workspace, name))

    def limited(request):
        asked.append(time.monotonic())
        return page(429, "Retry-After: 1")

    with proxy(up.prefect_url) as prefect, proxy(up.mlflow_url) as mlflow:
        mlflow.rule = lambda request: b"/checkpoint/" in request and page(413)
        env = {"PREFECT_API_URL": f"{prefect.url}/api", "MLFLOW_TRACKING_URI": mlflow.url}
        flags = "--workspace", site.workspace, "--workers", 1, "--cpu-pool", "our-cpu", "--gpu-pool", "our-gpu"
        with Background("run", write_recipe(tmp_path, name, corpus, 400), *flags, env=env) as command:
            promptly(steps)
            [trainer] = command.living("ddpipe.train")
            trainer.suspend()  # so that it is still training, however fast this machine is
            for rule in (lambda request: page(404), limited):
                prefect.rule = rule
                time.sleep(12)
            prefect.rule = lambda request: None
            trainer.resume()
            assert command.wait() == 2
            assert "MLflow did not take the run: 413" in command.err.read_text()
            assert "Waiting up to" not in command.err.read_text()
    assert len(asked) > 6 and steps() == 400
    [prepare], [train] = (up.flow_runs(flow, name) for flow in ("prepare", "train"))
    assert (prepare["work_pool_name"], train["work_pool_name"]) == ("our-cpu", "our-gpu")
    assert (prepare["state_name"], train["state_name"]) == ("Failed", "Completed")
    assert up.prefect("deployments/name/train/any-run", "GET")["work_pool_name"] == "gpu"
    logs = [line["message"] for line in up.prefect("logs/filter", logs={"flow_run_id": {"any_": [prepare["id"]]}})]
    assert logs and not [line for line in logs if "Traceback" in line or "NoneType" in line]


def test_another_teams_run_is_left_alone_and_a_pod_with_no_image_is_given_up(up):
    flow = up.prefect("flows/", name="theirs")["id"]
    deployment = up.prefect("deployments/", flow_id=flow, name="theirs", work_pool_name="cpu")["id"]
    theirs = up.prefect(f"deployments/{deployment}/create_flow_run", tags=[])["id"]
    pod = up.prefect("flow_runs/", flow_id=flow, tags=["ddpipe"], state={"type": "PENDING"})["id"]
    up.prefect(f"flow_runs/{pod}", "PATCH", infrastructure_pid="default:job")
    script = (
        "import sys, datetime; from prefect import get_client; from ddpipe.services.watchdog import Watchdog\n"
        "watchdog, now = Watchdog(timeout_checks=1), datetime.datetime.now(datetime.UTC).isoformat()\n"
        "line = dict(name='k8s', level=40, message='Image pull failed', timestamp=now, flow_run_id=sys.argv[1])\n"
        "with get_client(sync_client=True) as client:\n"
        "    for round in range(5):\n"
        "        if round == 4: client.create_logs([line])\n"
        "        watchdog.mark_dead(client); print(client.read_flow_run(sys.argv[1]).state_name)\n"
    )
    assert up.python(script, pod) == ["Pending"] * 4 + ["Cancelling"]
    time.sleep(5)  # two of the worker's polls
    assert up.prefect(f"flow_runs/{theirs}", "GET")["state_type"] == "SCHEDULED"
    up.prefect(f"flow_runs/{pod}", "DELETE")
