"""Servers with passwords, a Dask cluster and workers that share only an S3 store, each in a separate process."""

import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.conftest import free_ports
from tests.flows.stack import Background, Servers, eventually, promptly, write_recipe
from tests.helpers import ddpipe

pytestmark = pytest.mark.slow

PASSWORD = "open-sesame-4711"


@pytest.fixture(scope="module")
def team(tmp_path_factory, s3_server):
    folder = tmp_path_factory.mktemp("team")
    prefect, mlflow = free_ports(2)
    env = s3_server | {
        "PREFECT_API_URL": f"http://127.0.0.1:{prefect}/api",
        "PREFECT_API_AUTH_STRING": f"ann:{PASSWORD}",
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{mlflow}",
        "MLFLOW_TRACKING_USERNAME": "ann",
        "MLFLOW_TRACKING_PASSWORD": PASSWORD,
    }
    with ExitStack() as stack:
        for server, port in (("prefect", prefect), ("mlflow", mlflow)):
            command = Background("serve", server, "--port", port, "--workspace", folder / server, "--json", env=env)
            stack.enter_context(command).first_line()
        for port, path in ((prefect, "api/health"), (mlflow, "health")):
            httpx.get(f"http://127.0.0.1:{port}/{path}", timeout=300).raise_for_status()
        servers = Servers(env["PREFECT_API_URL"], env["MLFLOW_TRACKING_URI"], ("ann", PASSWORD))
        yield SimpleNamespace(env=env, servers=servers, folder=folder)


def dask(*arguments, env):
    quiet = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
    return Background(*arguments, *quiet, env=env, program=(sys.executable, "-m", "dask"))


@pytest.mark.parametrize("variable", ["PREFECT_API_AUTH_STRING", "MLFLOW_TRACKING_PASSWORD"])
def test_wrong_credentials_are_named_but_not_shown(team, variable, recipe_file, site):
    done = ddpipe("run", recipe_file, "--workspace", site.workspace, env=team.env | {variable: "ann:not-this-one"})
    assert done.returncode == 2
    assert variable in done.stderr
    assert "not-this-one" not in done.stderr


def test_a_run_fails_soon_when_its_dask_cluster_is_gone(team, tmp_path, corpus, site):
    """With no workers in the pools, the command starts its own, for its own run only."""
    (port,) = free_ports(1)
    flags = "--workspace", site.workspace, "--dask-address", f"tcp://127.0.0.1:{port}"
    with (
        dask("scheduler", "--port", port, env=team.env) as scheduler,
        Background("run", write_recipe(tmp_path, "stranded", corpus), *flags, env=team.env) as command,
    ):
        promptly(lambda: "Receive client connection" in scheduler.err.read_text())
        assert len(command.living("worker")) == 2
        scheduler.process.kill()
        assert command.process.wait(120) == 2
        assert "Dask" in command.err.read_text()
        assert command.living() == []
    (flow_run,) = team.servers.flow_runs("prepare", "stranded")
    assert (flow_run["state_name"], flow_run["work_queue_name"][:9]) == ("Failed", "temporary")
    assert team.servers.prefect("work_pools/cpu/workers/filter", limit=10) == []


def test_workers_that_share_only_the_store_train_a_run(team, tmp_path, corpus, s3):
    (port,) = free_ports(1)
    address, servers = f"tcp://127.0.0.1:{port}", team.servers
    recipe = write_recipe(tmp_path, "apart", corpus)
    with (
        dask("scheduler", "--port", port, env=team.env),
        dask("worker", address, "--nthreads", 1, "--no-nanny", "--local-directory", tmp_path, env=team.env),
        Background("worker", "cpu", "--json", "--workspace", tmp_path / "cpu", env=team.env) as cpu,
        Background("worker", "gpu", "--json", "--workspace", tmp_path / "gpu", "--nproc", 2, env=team.env) as gpu,
    ):
        for pool, worker in (("cpu", cpu), ("gpu", gpu)):
            worker.first_line()
            eventually(lambda: servers.prefect(f"work_pools/{pool}/workers/filter", limit=10))  # noqa: B023
        flags = "--workspace", tmp_path / "laptop", "--store", s3, "--dask-address", address
        with Background("run", recipe, "--json", *flags, env=team.env) as command:
            result = command.result()
            assert not list((tmp_path / "laptop").glob("services/logs/*"))  # it started no server or worker
            shown = [command.err.read_text(), cpu.err.read_text(), gpu.err.read_text()]

    assert result["checkpoint"].startswith(s3)
    assert (tmp_path / "laptop/runs" / result["run"] / "report.html").exists()
    assert not (tmp_path / "gpu/runs" / result["run"] / "export").exists()
    assert json.loads((tmp_path / "gpu/runs" / result["run"] / "trainer.json").read_text())["ranks"] == 2
    assert len(servers.history(result["mlflow_run_id"], "train/loss")) == 12
    assert "reports/dataset.html" in servers.files(result["mlflow_run_id"])

    stored = [path.read_bytes() for root in (tmp_path, team.folder) for path in root.rglob("*") if path.is_file()]
    for secret in (PASSWORD, team.env["AWS_SECRET_ACCESS_KEY"]):
        assert not any(secret in text for text in shown)
        assert not any(secret.encode() in data for data in stored)
