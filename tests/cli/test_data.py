import importlib.metadata
import json
import subprocess
import sys

from tests.helpers import ddpipe, ddpipe_json, write


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ddpipe", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip().split(".")[0] for line in done.stderr.splitlines()}
    assert "prepare" in done.stdout
    assert "typer" in imported
    assert not imported & {"numpy", "pyarrow", "pydantic", "torch", "prefect", "mlflow", "distributed", "matplotlib"}


def test_the_version_is_the_installed_one():
    assert importlib.metadata.version("ddpipe") in ddpipe("--version").stdout


def test_init_prepare_plan_and_trace_work_with_no_server(corpus, tmp_path):
    env = {"DDPIPE_WORKSPACE": str(tmp_path / "w")}
    recipe = write(tmp_path / "r.yaml", ddpipe("init", corpus, "--tokenizer", "builtin-4k").stdout)
    prepared = ddpipe_json("prepare", recipe, env=env)
    planned = ddpipe_json("plan", recipe, env=env)
    ledger = planned["ledger"]
    assert prepared["units"] == {"built": 1, "reused": 0}
    assert prepared["tokens"] == ledger["read"]
    assert sum(bucket["tokens"] for bucket in prepared["buckets"].values()) == ledger["trained"] + ledger["unused"]
    assert planned["steps"] == sum(bucket["steps"] for bucket in planned["buckets"].values())
    assert planned["cost"]["plan"]["flops"] < planned["cost"]["concat"]["flops"]

    assert "Order of lengths" in ddpipe("plan", recipe, env=env | {"PYTHONIOENCODING": "ascii"}).stdout

    row = ddpipe_json("trace", recipe, "--step", 3, env=env)["rows"][0]
    line = (corpus / row["file"]).read_text().splitlines()[row["record"] - 1]
    assert row["text"].removesuffix("<|endoftext|>").strip("\ufffd") in json.loads(line)["text"]


def test_a_mistake_gets_one_message_and_status_2(tmp_path):
    done = ddpipe("prepare", write(tmp_path / "r.yaml", "data: {sources: ['[red]nowhere']}"), "--workspace", tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert f"there are no files at {tmp_path}/[red]nowhere" in done.stderr
