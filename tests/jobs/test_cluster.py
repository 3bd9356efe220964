"""An existing cluster, whose scheduler and workers are processes of their own."""

import subprocess
import sys
import time

import pytest

from ddpipe.errors import UserError
from ddpipe.jobs import cluster
from ddpipe.jobs.pipeline import prepare
from ddpipe.recipe import Site
from tests.conftest import ROOT, free_ports
from tests.flows.stack import Background
from tests.helpers import recipe_for, write

pytestmark = pytest.mark.slow


@pytest.fixture
def dask(tmp_path):
    address = f"tcp://127.0.0.1:{free_ports(1)[0]}"
    local = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [["scheduler", "--host", address], ["worker", address, "--host", "127.0.0.1", "--no-nanny"]]
    processes = [subprocess.Popen([sys.executable, "-m", "dask", *args, *local], cwd=tmp_path) for args in commands]
    yield Site(workspace=tmp_path / "w", dask_address=address), *processes
    for process in processes:
        process.kill()
        process.wait()


@pytest.mark.parametrize("victim, cause", [(1, "does not answer|went away"), (2, "has had no workers")])
def test_work_runs_there_and_fails_in_time_when_the_cluster_goes(victim, cause, dask, corpus, site, monkeypatch):
    recipe = recipe_for(corpus)
    assert prepare(recipe, dask[0]).layout == prepare(recipe, site).layout
    with cluster.Cluster(dask[0]) as remote:
        results = remote.map(time.sleep, [0, *[600] * 8], 0)
        assert next(results) == (0, None)
        monkeypatch.setattr(cluster, "TIMEOUT", 4)
        dask[victim].kill()
        with pytest.raises(UserError, match=cause):
            list(results)


def test_tiny_items_that_share_a_task_keep_their_numbers(dask):
    with cluster.Cluster(dask[0]) as remote:
        assert sorted(remote.map(str, range(101), 0.01)) == [(number, str(number)) for number in range(101)]


def time_out(_):
    raise TimeoutError("the work's own")


def test_a_cluster_from_zero_whose_scheduler_lacks_ddpipe_and_whose_workers_have_other_tokenizers(
    corpus, tmp_path, peers, monkeypatch, caplog
):
    address, local = f"tcp://127.0.0.1:{free_ports(1)[0]}", ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    site, recipe = Site(workspace=tmp_path / "w", dask_address=address), recipe_for(corpus)
    write(tmp_path / "bare/ddpipe.py", "raise ModuleNotFoundError(name='ddpipe')")
    program = [sys.executable, "-P", "-m", "dask"]
    late = ["sh", "-c", 'sleep 9; exec "$@"', "-", *program, "worker", address, "--host", "127.0.0.1", "--no-nanny"]
    with Background(
        "scheduler", "--host", address, *local, env={"PYTHONPATH": str(tmp_path / "bare")}, program=program
    ):
        with pytest.raises(UserError, match=r"no workers for 1 seconds \(--dask-wait\)"):
            prepare(recipe, site.model_copy(update={"dask_wait": 1}))
        monkeypatch.setattr(cluster, "TIMEOUT", 6)
        with Background(*local, env={"PYTHONPATH": f"{peers['PYTHONPATH']}:{ROOT}"}, program=late):
            assert prepare(recipe, site).tokenized.built
            assert "workers have tokenizers 0.23" in caplog.text
            with cluster.Cluster(site) as remote, pytest.raises(TimeoutError, match="the work's own"):
                list(remote.map(time_out, [0], 0))
    assert not prepare(recipe, site).tokenized.built  # with no cluster left to read the corpus
