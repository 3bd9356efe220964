"""Runs real ddpipe commands in the background, and queries their servers over plain HTTP."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import yaml

from ddpipe.services.supervisor import is_alive
from tests.helpers import wait_for, write

# One client, because each new one loads every certificate. It keeps no idle connections, because tests kill servers.
HTTP = httpx.Client(timeout=120, limits=httpx.Limits(max_keepalive_connections=0))

MARKER_VARIABLE = "BACKGROUND_COMMAND"
"""A variable that all of a command's processes inherit."""


def eventually(condition, seconds=300):
    return wait_for(condition, seconds, pause=2)  # most conditions are requests to a server


def promptly(condition, seconds=300):
    """For a test that must act before a short training is over."""
    return wait_for(condition, seconds, pause=0.25)


def write_recipe(folder, name, corpus, steps=12, **sections):
    recipe = {
        "name": name,
        "data": {"tokenizer": "builtin-4k", "holdout": 0.1, "sources": [{"path": str(corpus)}]},
        "layout": {"min_length": 32, "max_length": 256},
        "schedule": {"tokens_per_step": 512, "steps": steps, "mixture": "equal", "max_repeats": 50},
        "model": {"preset": "tiny"},
        "train": {"checkpoint_every": 10},
        "eval": {"held_out_tokens": 2048},
    }
    for section, values in sections.items():
        recipe[section] = recipe.get(section, {}) | values
    return write(folder / f"{name}.yaml", yaml.safe_dump(recipe))


class Background:
    """A background command and all the processes that it starts."""

    def __init__(self, *arguments, env=None, program=(sys.executable, "-m", "ddpipe")):
        self._folder = tempfile.TemporaryDirectory()
        self.out, self.err = Path(self._folder.name, "out"), Path(self._folder.name, "err")
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = subprocess.Popen(
                [*program, *map(str, arguments)],
                stdout=out,
                stderr=err,
                env=os.environ | (env or {}) | {MARKER_VARIABLE: self._folder.name},
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(90)
        for process in self.living():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        print(self.err.read_text())  # pytest shows it if the test failed
        self._folder.cleanup()

    def living(self, *words):
        """Its live processes, including orphans, that have all these words among their arguments."""
        found, mark = [], self._folder.name
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if (
                    process.environ().get(MARKER_VARIABLE) == mark
                    and is_alive(process)
                    and set(words) <= set(process.cmdline())
                ):
                    found.append(process)
        return found

    def first_line(self):
        def printed():
            assert self.process.poll() is None, self.err.read_text()
            return self.out.read_text().endswith("\n")

        promptly(printed)
        return json.loads(self.out.read_text())

    def wait(self):
        return self.process.wait(900)

    def result(self):
        assert self.wait() == 0, self.err.read_text()
        return json.loads(self.out.read_text())

    def press_ctrl_c(self):
        """A terminal sends Ctrl-C to the whole process group."""
        os.killpg(self.process.pid, signal.SIGINT)

    def interrupt(self):
        self.press_ctrl_c()
        return self.wait()


class Servers:
    def __init__(self, prefect_api_url, mlflow_url, auth=None, **_):
        self.prefect_url, self.mlflow_url = prefect_api_url.removesuffix("/api"), mlflow_url
        self.auth = auth

    def prefect(self, path, method="POST", **body):
        url = f"{self.prefect_url}/api/{path}"
        response = HTTP.request(method, url, json=body or None, auth=self.auth)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def mlflow(self, path, /, **query):
        url = f"{self.mlflow_url}/api/2.0/mlflow/{path}"
        return HTTP.get(url, params=query, auth=self.auth).raise_for_status().json()

    def flow_runs(self, flow, name):
        """Oldest first."""
        wanted = {"flows": {"name": {"any_": [flow]}}, "flow_runs": {"name": {"like_": name}}}
        return sorted(self.prefect("flow_runs/filter", **wanted), key=lambda run: run["created"])

    def states(self, flow, name):
        return [run["state_name"] for run in self.flow_runs(flow, name)]

    def artifacts(self, flow_run):
        return self.prefect("artifacts/filter", artifacts={"flow_run_id": {"any_": [flow_run["id"]]}})

    def logs(self, flow_run):
        return self.prefect("logs/filter", logs={"flow_run_id": {"any_": [flow_run["id"]]}})

    def tracked(self, name, trials=False):
        """The runs in a recipe's experiment, oldest first. `trials` includes the preflight check's temporary runs."""
        experiments = self.mlflow("experiments/search", max_results=100)["experiments"]
        wanted = {"experiment_ids": [item["experiment_id"] for item in experiments if item["name"] == name]}
        response = HTTP.post(f"{self.mlflow_url}/api/2.0/mlflow/runs/search", json=wanted, auth=self.auth)
        runs = response.raise_for_status().json().get("runs", [])[::-1]
        return [run for run in runs if trials or not run["info"]["run_name"].startswith("trial-")]

    def statuses(self, name):
        return [run["info"]["status"] for run in self.tracked(name)]

    def history(self, run_id, metric):
        found = self.mlflow("metrics/get-history", run_id=run_id, metric_key=metric, max_results=25000)
        return sorted((point["step"], point["value"]) for point in found.get("metrics", []))

    def files(self, run_id, folder=""):
        for entry in self.mlflow("artifacts/list", run_id=run_id, path=folder).get("files", []):
            yield from self.files(run_id, entry["path"]) if entry["is_dir"] else [entry["path"]]


def pairs(entries):
    """MLflow's list of keys and values, as a dict."""
    return {entry["key"]: entry["value"] for entry in entries}


def logged_steps(workspace, name):
    """The trainer's own record of a recipe's only run."""
    texts = [path.read_text() for path in workspace.glob(f"runs/{name}-*/metrics.jsonl")]
    return [json.loads(line) for text in texts for line in text.split("\n")[:-1]]
