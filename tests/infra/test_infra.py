"""Tests of infra/ that need no container engine, cluster or Slurm."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import pytest
import yaml

from tests.conftest import ROOT, free_ports
from tests.flows.stack import Background, Servers, eventually, write_recipe
from tests.helpers import write

INFRA = ROOT / "infra"
DEBIANS = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
COMPOSE = (INFRA / "compose.yaml").read_text()


@pytest.mark.parametrize("image", ["cpu", "cuda"])
def test_an_image_copies_what_exists_and_all_that_the_package_links_to(image):
    text = (INFRA / f"docker/{image}.Dockerfile").read_text()
    copied = {path for line in re.findall(r"^COPY (.+) \S+$", text, re.M) for path in line.split()}
    assert all((ROOT / path).exists() for path in copied)
    assert {f"!{path}" for path in copied} <= set(
        (INFRA / f"docker/{image}.Dockerfile.dockerignore").read_text().split()
    )
    assert {str(path.resolve().relative_to(ROOT)) for path in ROOT.glob("ddpipe/**/*") if path.is_symlink()} <= copied


def test_compose_publishes_only_the_two_uis_on_loopback():
    ports = [port for service in yaml.safe_load(COMPOSE)["services"].values() for port in service.get("ports", [])]
    assert ports == ["127.0.0.1:4200:4200", "127.0.0.1:5000:5000"]


def test_each_image_is_built_once_and_keeps_no_constraints():
    built = [service["image"] for service in yaml.safe_load(COMPOSE)["services"].values() if "build" in service]
    assert sorted(built) == ["ddpipe:cpu", "ddpipe:cuda"]
    assert not [path for path in INFRA.glob("docker/*Dockerfile") if re.search("ENV.*CONSTRAINT", path.read_text())]


def test_the_kubernetes_template_declares_the_variables_that_it_uses():
    template = json.loads((INFRA / "kubernetes/gpu-work-pool.json").read_text())
    used = set(re.findall(r"{{ (\w+) }}", json.dumps(template["job_configuration"])))
    assert used == set(template["variables"]["properties"])


@pytest.mark.slow
def test_the_slurm_script_trains_on_the_tasks_that_srun_starts(tmp_path, corpus, site):
    """With stand-ins that set Slurm's variables for two tasks on this machine."""
    write(tmp_path / "bin/scontrol", "#!/bin/sh\necho 127.0.0.1; echo second\n").chmod(0o755)
    task = 'SLURM_STEP_NUM_TASKS=2 SLURM_PROCID={0} SLURM_LOCALID={0} "$@"'
    write(
        tmp_path / "bin/srun",
        f"#!/bin/sh\n[ $SRUN_CPUS_PER_TASK = 8 ] || exit 9\nshift\n{task.format(1)} &\n{task.format(0)} && wait $!\n",
    ).chmod(0o755)
    env = os.environ | {
        "PATH": os.pathsep.join([str(tmp_path / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "SLURM_JOB_NODELIST": "nodes",
        "SLURM_JOB_ID": "1",
        "SLURM_CPUS_PER_TASK": "8",
        "MASTER_PORT": str(*free_ports(1)),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    arguments = write_recipe(tmp_path, "slurm", corpus), "--workspace", site.workspace, "--json"
    done = subprocess.run(["bash", INFRA / "slurm/train.sbatch", *arguments], env=env, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(Path(json.loads(done.stdout)["run_dir"], "trainer.json").read_text())["ranks"] == 2


@contextmanager
def postgres(port):
    """A server with the compose file's databases. It refuses to run as root."""
    user = "nobody" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(program, *arguments):
            command = [
                shutil.which(program, path=os.pathsep.join([*map(str, DEBIANS), os.environ["PATH"]])),
                *arguments,
            ]
            assert command[0], "this test needs PostgreSQL; .ci/run shows how to install it"
            return subprocess.run(command, user=user, cwd=folder, check=True, capture_output=True, text=True).stdout

        def query(database, text):
            return run("psql", "-h127.0.0.1", f"-p{port}", "-Upostgres", "-At", f"-d{database}", f"-c{text}").strip()

        run("initdb", "-Ddata", "-Upostgres", "-Atrust", "-EUTF8", "--no-sync")
        run("pg_ctl", "-Ddata", "-llog", f"-o-h127.0.0.1 -p{port} -k{folder}", "start")
        try:
            for statement in (INFRA / "docker/databases.sql").read_text().splitlines():
                query("postgres", statement)
            yield query
        finally:
            run("pg_ctl", "-Ddata", "-mimmediate", "stop")


@pytest.mark.slow
def test_the_compose_files_commands_run_the_main_job_on_postgresql(tmp_path, corpus, site):
    """Each service's own command and variables, as a process, with loopback for every host name."""
    ports = dict(zip(["4200", "5000", "8786", "5432"], free_ports(4), strict=True))
    text = re.sub(r"\$\{\w+:\?\}", "sesame", COMPOSE).replace("0.0.0.0", "127.0.0.1")
    text = re.sub(r"(?<=[/@])(prefect|mlflow|postgres|dask-scheduler):(?=\d)", "127.0.0.1:", text)
    text = re.sub("|".join(ports), lambda port: str(ports[port[0]]), text)
    services = yaml.safe_load(text.replace("--host, dask-scheduler", "--host, 127.0.0.1"))["services"]

    def start(name, *command):
        env = {key: value for key, value in services[name]["environment"].items() if value}
        env["DDPIPE_WORKSPACE"] = str(site.workspace)
        return stack.enter_context(
            Background(*command or services[name]["command"], env=env, program=[sys.executable, "-m"])
        )

    def healthy(name):
        with suppress(httpx.HTTPError):
            return httpx.get(re.search(r"http://[^']+", services[name]["healthcheck"]["test"][-1])[0]).is_success

    with postgres(ports["5432"]) as query, ExitStack() as stack:
        for name in ("prefect", "mlflow", "dask-scheduler", "dask-worker"):
            start(name)
        eventually(lambda: healthy("prefect") and healthy("mlflow"))
        servers = Servers(*(f"http://127.0.0.1:{ports[port]}" for port in ("4200", "5000")), ("ddpipe", "sesame"))
        start("cpu-worker"), start("gpu-worker")
        eventually(lambda: query("prefect", "select count(*) from worker") == "2")
        result = start("cpu-worker", "ddpipe", "run", write_recipe(tmp_path, "composed", corpus), "--json").result()
        assert servers.states("train", "composed") == ["Completed"]
        assert query("prefect", "select count(*) from flow_run where state_type = 'COMPLETED'") == "3"
        assert query("mlflow", "select count(*) from metrics where key = 'train/loss'") == str(result["steps"])
        assert query("mlflow", "select name, version from model_versions") == "composed|1"
