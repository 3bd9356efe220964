"""Real ranks, real signals and real deaths."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run
from ddpipe.ranks.launch import Job, RankError, on_ranks
from ddpipe.recipe import Site, override
from ddpipe.runs.weights import load_weights, read_parts
from ddpipe.train.launch import TrainResult, launch
from tests.conftest import ROOT, free_ports
from tests.helpers import ddpipe, ddpipe_json, wait_for
from tests.train.runs import (
    assert_identical,
    assert_near,
    course,
    gone,
    lines,
    ranks_of,
    recipe_path,
    saved_steps,
    small_recipe,
    train,
    train_until,
    training,
)

STEPS = 60


@pytest.fixture(scope="module")
def recipe(corpus):
    scored = {"data__holdout": 0.1, "eval__every": 20, "eval__held_out_tokens": 512}
    return small_recipe(corpus, schedule__steps=STEPS, train__lr=1e-3, **scored)


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    site = Site(workspace=tmp_path_factory.mktemp("unbroken"))
    return launch(choose_run(recipe, site), site)


def finish(recipe, site, **flags):
    site = site.model_copy(update=flags)
    return launch(choose_run(recipe, site), site)


def under_way(process, recipe, site, steps=2):
    """The run's folder, once its trainer has done some steps."""

    def found():
        assert process.poll() is None, process.log.read_text()
        return [path for path in site.workspace.glob("runs/*") if len(lines(path)) >= steps]

    return wait_for(found, 300)[0]


def assert_close(result, unbroken):
    torch.testing.assert_close(course(result.run_dir), course(unbroken.run_dir), rtol=1e-4, atol=0)
    scores = ([line["loss"] for line in lines(run.run_dir, "held_out.jsonl")] for run in (result, unbroken))
    torch.testing.assert_close(*scores, rtol=1e-5, atol=0)
    assert_near(load_weights(result.checkpoint), load_weights(unbroken.checkpoint))


def test_a_trainer_killed_in_mid_save_resumes_from_the_last_whole_checkpoint(recipe, unbroken, site):
    def caught_saving():
        rank.suspend()
        wait_for(lambda: all(psutil.Process(t.id).status() == "stopped" for t in rank.threads()))
        newest = max(run_dir.glob("checkpoints/*"))
        if any(newest.iterdir()) and not (newest / "model.json").exists():
            return newest
        rank.resume()

    with training(recipe, site, "--set", "train.checkpoint_every=1") as process:
        run_dir = under_way(process, recipe, site, 4)
        [rank] = ranks_of(process)
        step = int(wait_for(caught_saving).name[5:])
        rank.kill()
        assert process.wait(120) == 1
        assert "rank 0 was killed" in process.log.read_text()

    done = ddpipe("train", recipe_path(recipe, site), "--workspace", site.workspace, "--json")
    assert f"checkpoint at step {step} is not whole" in done.stderr
    assert f"Resuming from the checkpoint at step {step - 1}" in done.stderr
    assert "on the CPU" in done.stderr and "attention: sdpa" in done.stderr
    result = json.loads(done.stdout)
    assert (result["run_dir"], result["steps"]) == (str(run_dir), STEPS)
    assert sum(bucket["steps"] for bucket in result["buckets"].values()) == STEPS
    assert_identical(TrainResult(run_dir, STEPS, run_dir / result["checkpoint"]), unbroken)


def test_sigterm_to_one_rank_saves_on_all_and_any_number_of_ranks_resumes(recipe, unbroken, site):
    train_until(5, recipe, site)
    with training(recipe, site, "--nproc", "2", "--micro-batch", "96") as process:
        run_dir = under_way(process, recipe, site, 22)
        ranks = ranks_of(process)
        ranks[1].terminate()
        assert process.wait(120) == 143
    assert all(map(gone, ranks))
    step = len(lines(run_dir))
    assert saved_steps(run_dir) == [5, step]
    assert len(list(run_dir.glob(f"checkpoints/step-{step:08d}/*.safetensors"))) == 4
    assert_close(train(recipe, site), unbroken)


@pytest.mark.parametrize(
    "changes",
    [
        {"train__optimizer": "muon"},
        pytest.param({"layout__kind": "best-fit"}, marks=pytest.mark.slow),
        pytest.param({"layout__kind": "skyladder"}, marks=pytest.mark.slow),
    ],
    ids=["decomposed", "best-fit", "skyladder"],
)
def test_one_row_a_step_over_four_ranks_has_one_ranks_losses_and_resumes_on_two(changes, corpus, site, tmp_path):
    shape = {"model__width": 96, "model__heads": 6, "model__kv_heads": 3, "schedule__tokens_per_step": 128}
    scored = {"data__holdout": 0.1, "eval__held_out_tokens": 2048, "eval__every": 4}
    kept = {"train__checkpoint_every": 8, "train__warmup": 6}
    recipe = small_recipe(corpus, **shape | scored | kept | changes)
    alone = train(recipe, Site(workspace=tmp_path / "alone"))
    train_until(2, recipe, site)
    for flags in ({"nproc": 4, "shard_group": 2}, {"nproc": 2, "shard_group": 1}):
        result = finish(recipe, site, **flags)
        assert_close(result, alone)
        setup = json.loads((result.run_dir / "trainer.json").read_text())
        assert (setup["ranks_per_row"], setup["shard_group"]) == tuple(flags.values())
        assert len(list(result.checkpoint.glob("weights*"))) == flags["shard_group"]
        for ours, exact in zip(*(lines(run.run_dir, "held_out.jsonl") for run in (result, alone)), strict=True):
            assert ours["by_position"] == [pytest.approx(span, rel=1e-4) for span in exact["by_position"]]
            assert ours["bits_per_byte"] == pytest.approx(exact["bits_per_byte"], rel=1e-4)
        shutil.rmtree(result.checkpoint)
        record = result.run_dir / "run.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": False}))
    assert setup["resumed_from"] == 8


def test_a_closed_terminal_saves(recipe, site):
    with training(recipe, site, prefix=["env", "--default-signal=HUP"]) as process:
        run_dir = under_way(process, recipe, site)
        [rank] = ranks_of(process)
        rank.send_signal(signal.SIGHUP)
        assert process.wait(120) == 143
    assert saved_steps(run_dir)[-1] == len(lines(run_dir))


def test_a_second_trainer_is_refused_and_ranks_save_when_their_launcher_dies(recipe, unbroken, site):
    with training(recipe, site) as process:
        run_dir = under_way(process, recipe, site)
        [rank] = ranks_of(process)
        rank.suspend()
        with pytest.raises(UserError, match="another trainer is already running"):
            train(recipe, site)
        process.kill()
        process.wait()
        rank.resume()
        wait_for(lambda: gone(rank))
    assert saved_steps(run_dir) == [len(lines(run_dir))] != [STEPS]
    assert_identical(finish(recipe, site), unbroken)


def test_a_bucket_that_does_not_fit_in_memory_is_known_before_step_0(corpus, site):
    tokens = 2**16
    recipe = small_recipe(corpus, layout__kind="concat", layout__max_length=tokens, model__preset="160m",
                          schedule__tokens_per_step=tokens, schedule__steps=1)  # fmt: skip
    run = choose_run(recipe, site)
    done = subprocess.run(
        [sys.executable, "-m", "ddpipe.train", run.name],
        env=os.environ | {"DDPIPE_WORKSPACE": str(site.workspace), "CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2300 * 2**20,) * 2),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2, done.stderr
    assert f"rows of {tokens} tokens does not fit in memory" in done.stderr and "Traceback" not in done.stderr
    assert not lines(run.folder(site)) and not saved_steps(run.folder(site))


def test_a_rank_count_that_divides_no_step_is_refused(recipe, site):
    done = ddpipe("train", recipe_path(recipe, site), "--workspace", site.workspace, "--nproc", 3)
    assert done.returncode == 2 and "1, 2" in done.stderr and "Traceback" not in done.stderr
    assert not (site.workspace / "shards").exists()


def test_starting_a_run_needs_no_torch_and_a_rank_needs_no_server():
    code = """if True:
        import sys, ddpipe.train.launch
        assert "torch" not in sys.modules
        import ddpipe.train.loop
        assert not {"prefect", "mlflow", "dask"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "flags"),
    [({}, {"micro_batch": 96}), ({"layout__kind": "best-fit"}, {"micro_batch": 128, "recompute": True})],
    ids=["unequal", "padded"],
)
def test_two_ranks_have_the_gradient_of_one(layout, flags, corpus, site, tmp_path):
    """After one step, AdamW's first moment is a tenth of the gradient."""
    recipe = small_recipe(corpus, schedule__steps=3, train__checkpoint_every=1, train__keep_checkpoints=3,
                          train__clip=None, **layout)  # fmt: skip
    results = train(recipe, Site(workspace=tmp_path / "one")), finish(recipe, site, nproc=2, **flags)
    one, two = (dict(read_parts(sorted(r.run_dir.glob("checkpoints/step-00000001/opt*")))) for r in results)
    assert len(one) == 38
    torch.testing.assert_close(one, two, atol=1e-8, rtol=1e-4)
    torch.testing.assert_close(*(course(result.run_dir) for result in results), atol=0, rtol=1e-5)


@pytest.mark.slow
def test_three_ranks_resume_bit_for_bit_after_one_is_killed(corpus, site, tmp_path):
    """Three divides none of the weights, so the ranks' parts are unequal."""
    recipe = small_recipe(corpus, schedule__tokens_per_step=384, schedule__steps=18, train__checkpoint_every=3)
    with training(recipe, site, "--nproc", "3") as process:
        run_dir = under_way(process, recipe, site, 7)
        ranks = ranks_of(process)
        ranks[2].kill()
        assert process.wait(120) == 1
        assert "rank 2 was killed" in process.log.read_text()
    assert all(map(gone, ranks)) and saved_steps(run_dir)
    assert_identical(finish(recipe, site, nproc=3), finish(recipe, Site(workspace=tmp_path / "whole"), nproc=3))


@pytest.mark.slow
def test_compiled_ranks_compile_nothing_after_the_warm_up(recipe, unbroken, site, monkeypatch, caplog):
    monkeypatch.setenv("TORCH_LOGS", "recompiles")
    caplog.set_level("INFO", "ddpipe")
    assert_close(finish(recipe, site, nproc=2, compile=True, micro_batch=128), unbroken)
    assert "float32, compiled" in caplog.text
    assert "Recompiling" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_to_the_command_saves_before_it_ends(number, status, recipe, site):
    with training(recipe, site, prefix=["env", "--default-signal=INT"]) as process:
        run_dir = under_way(process, recipe, site)
        [rank] = ranks_of(process)
        process.send_signal(number)
        assert process.wait(120) == status
        assert gone(rank) and "Traceback" not in process.log.read_text()
    assert saved_steps(run_dir) == [len(lines(run_dir))] != [STEPS]


@pytest.mark.slow
def test_under_nohup_training_outlives_its_shell(recipe, site):
    with training(recipe, site, prefix=["env", "--default-signal=HUP", "sh", "-c", 'nohup "$@" & wait', "sh"]) as shell:
        run_dir = under_way(shell, recipe, site)
        family = shell.children(recursive=True)
        for process in (shell, *family):
            process.send_signal(signal.SIGHUP)
        assert shell.wait(120) == -signal.SIGHUP
        wait_for(lambda: all(map(gone, family)), 300)
    assert saved_steps(run_dir) == [STEPS]


@pytest.mark.slow
@pytest.mark.parametrize("starter", ["torchrun", "slurm"])
def test_the_command_runs_as_a_rank_on_each_of_two_nodes(starter, recipe, unbroken, site):
    [port] = free_ports(1)
    command = ["-m", "ddpipe", "train", recipe_path(recipe, site), "--workspace", site.workspace, "--json"]

    def node(number):
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={number}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
        if starter == "slurm":
            torchrun = []
            env |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(number), "SLURM_LOCALID": "0"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, *torchrun, *command], env=env, **pipes)

    nodes = [node(0), node(1)]
    try:
        (out, err), (other_out, other_err) = (process.communicate(timeout=600) for process in nodes)
    finally:
        for process in nodes:
            process.terminate()
    assert [process.returncode for process in nodes] == [0, 0], err + other_err
    assert "tokenize" in err and "tokenize" not in other_err and not other_out
    assert json.loads(out) == ddpipe_json(*command[2:-1])
    assert_close(finish(recipe, site), unbroken)


@pytest.mark.slow
def test_a_scoring_failure_on_one_of_two_ranks_strands_neither(recipe, site, monkeypatch, caplog):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    recipe = override(recipe, {"schedule.steps": 6, "eval.every": 2, "train.checkpoint_every": 2})
    run = choose_run(recipe, site)
    with pytest.raises(RankError, match="no room on this rank"):
        on_ranks(Job("tests.train.faulty:train", ("model", run, site)), 2, silent)
    assert saved_steps(run.folder(site)) == [2]
    result = on_ranks(Job("tests.train.faulty:train", ("reading", run, site)), 2, silent)
    assert result.steps == 6 and not lines(result.run_dir, "held_out.jsonl")
    assert "scoring failed after step 6" in caplog.text and "no room on this rank" in caplog.text


def test_the_first_failure_is_named_when_a_busy_launcher_finds_all_ranks_dead(monkeypatch):
    def busy(pids):
        wait_for(lambda: all(gone(psutil.Process(pid)) for pid in pids if psutil.pid_exists(pid)))

    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    with pytest.raises(RankError, match="rank 1 failed with OutOfMemoryError"):
        on_ranks(Job("tests.train.faulty:fail_on_the_second", ()), 2, busy)
