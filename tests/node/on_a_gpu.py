"""The commands on a real GPU, each against the same work on a CPU in fp32. They fail where there is no GPU.

Most of their time goes on compiling, so many can share one: `python -m pytest -n 8 tests/node/on_a_gpu.py`.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

from ddpipe.recipe import Site
from ddpipe.runs.weights import load_weights
from tests.conftest import free_ports
from tests.eval.helpers import SENTENCES, checkpoint_in, task_file
from tests.helpers import ddpipe_json
from tests.train.runs import lines, recipe_path, small_recipe, train, train_until

SHAPE = {"model__width": 128, "model__heads": 2}
QWEN = SHAPE | {"model__architecture": "qwen3", "model__kv_heads": 1, "model__tied": True}
NEOX = {"residual": "parallel", "bias": "all", "gated": False, "qk_norm": False, "rotary_share": 0.25}
SIZE = {"schedule__tokens_per_step": 8192, "schedule__steps": 8, "layout__max_length": 1024, "train__lr": 2e-3}
SIZE |= {"data__holdout": 0.1, "eval__held_out_tokens": 8192, "eval__every": 8}
SIZE |= {"train__precision": "auto"}
MASKED, MUON = {"layout__kind": "best-fit"}, {"train__optimizer": "muon"}


@pytest.fixture(autouse=True)
def exact_cpu(monkeypatch):
    monkeypatch.setattr("ddpipe.ranks.world.has_bf16", lambda device: False)


def start(recipe, site, flags, rank, ranks, port):
    """NCCL refuses two ranks on one GPU, unless it takes them for two hosts. They then talk over loopback."""
    env = {"RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "NCCL_HOSTID": rank}
    env |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    command = [sys.executable, "-m", "ddpipe", "train", recipe, "--workspace", site.workspace, *flags]
    return subprocess.Popen(command, env=os.environ | {name: str(value) for name, value in env.items()})


def assert_goes_on_as_a_cpu_would(recipe, site, *flags, ranks=1, slack=1):
    """A CPU takes the first step, so that both have the same initial weights, and the GPU resumes from there."""
    exact, folder = train(recipe, Site(workspace=site.workspace.with_name("exact"))), train_until(1, recipe, site)
    [first] = map(load_weights, folder.glob("checkpoints/*"))
    path, [port] = recipe_path(recipe, site), free_ports(1)
    processes = [start(path, site, flags, rank, ranks, port) for rank in range(ranks)]
    assert [process.wait() for process in processes] == [0] * ranks

    def off(name, key):
        ours, true = (torch.tensor([line[key] for line in lines(run, name)]) for run in (folder, exact.run_dir))
        return float((ours / true - 1).abs().max())

    ours, true = load_weights(folder / "checkpoints" / exact.checkpoint.name), load_weights(exact.checkpoint)
    errors = {
        "loss": off("metrics.jsonl", "loss"),
        "held out": off("held_out.jsonl", "loss"),
        "gradient": off("metrics.jsonl", "grad_norm"),
        "update": max(float((ours[n] - true[n]).norm() / ((true[n] - first[n]).norm() + 1e-9)) for n in true),
    }
    print(errors)
    bounds = {"loss": 1e-3, "held out": 1e-3, "gradient": 0.01, "update": 0.2}
    assert all(errors[name] < slack * bound for name, bound in bounds.items()), errors
    assert len(json.loads((folder / "samples.json").read_text())) == 3
    assert json.loads((folder / "trainer.json").read_text())["device"] != "cpu"


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        pytest.param(SHAPE, ["--micro-batch=4096"], id="the paper's"),
        pytest.param(QWEN | MUON | {"layout__min_length": 1}, [], id="qwen3 and muon"),
        pytest.param(QWEN | MASKED, ["--attention=flex"], id="flex"),
        pytest.param(QWEN | {"layout__kind": "skyladder"}, ["--no-compile"], id="eager skyladder"),
        pytest.param(SHAPE, ["--micro-batch=256", "--recompute"], id="tiled and recomputed"),
    ],
)
def test_one_rank(settings, flags, corpus, site):
    assert_goes_on_as_a_cpu_would(small_recipe(corpus, **SIZE | settings), site, *flags)


def test_fp8(corpus, site):
    assert_goes_on_as_a_cpu_would(small_recipe(corpus, **SIZE | SHAPE | {"train__precision": "fp8"}), site, slack=3)


@pytest.mark.parametrize("weights", ["rotary", "lora"])
def test_some_weights_of_a_pretrained_model(weights, corpus, site, tmp_path):
    model = {"model__preset": None, "model__from_pretrained": str(checkpoint_in(tmp_path / "base", 256, **NEOX))}
    model |= {"model__rope_scaling": {"rope_type": "yarn", "factor": 4}, "train__weights": weights}
    assert_goes_on_as_a_cpu_would(small_recipe(corpus, **SIZE | model), site)


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        pytest.param(SHAPE | MUON, ["--shard-group=2", "--ranks-per-row=2"], id="sharded"),
        pytest.param(QWEN | MASKED, ["--shard-group=1", "--ranks-per-row=2", "--micro-batch=2048"], id="replicated"),
    ],
)
def test_two_context_parallel_ranks_over_nccl(settings, flags, corpus, site):
    assert_goes_on_as_a_cpu_would(small_recipe(corpus, **SIZE | settings), site, *flags, ranks=2)


def test_scores(corpus, site, tmp_path):
    quiz = [{"query": SENTENCES[n], "choices": SENTENCES[n + 1 : n + 4], "gold": n % 3} for n in range(20)]
    tasks = f"{task_file(tmp_path / 'quiz.jsonl', quiz)},held_out,context_gain,copy,passkey"
    command = ["eval", checkpoint_in(tmp_path / "model", 1024, kv_heads=1), "--tasks", tasks, "--text", corpus]
    command += ["--limit=4", "--nproc=1", "--workspace", site.workspace]

    def losses(scores):
        choices = [
            loss for line in lines(site.workspace / scores["out"], "examples/quiz.jsonl") for loss in line["losses"]
        ]
        return [scores["held_out"]["loss"], *choices]

    exact, ours = ddpipe_json(*command, "--dtype=float32", env={"CUDA_VISIBLE_DEVICES": ""}), ddpipe_json(*command)
    assert losses(ours) == pytest.approx(losses(exact), rel=3e-3)
    assert losses(ddpipe_json(*command, "--dtype=float32")) == pytest.approx(losses(exact), rel=1e-5)
    assert ours["dtype"] == "bfloat16"
