"""Runs whose store is a real S3 server. Each workspace stands for a machine."""

import shutil
import threading

import pytest

from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run
from ddpipe.recipe import Site
from ddpipe.runs.checkpoints import damaged_files
from ddpipe.runs.divergence import Diverged
from ddpipe.runs.lease import RunLease
from ddpipe.store import locks
from ddpipe.store.files import Store
from ddpipe.train.launch import launch
from tests.train.runs import assert_identical, course, saved_steps, small_recipe, train, train_until

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(corpus):
    return small_recipe(corpus, train__checkpoint_every=2, data__holdout=0.1, eval__held_out_tokens=512)


@pytest.fixture
def machine(s3, tmp_path):
    return lambda name, **flags: Site(workspace=tmp_path / name, store=s3, **flags)


def stored(site, run_dir):
    prefix = f"runs/{run_dir.name}/"
    return {key.removeprefix(prefix) for key in Store.of(site).sizes(prefix[:-1])}


def test_other_machines_resume_from_the_store(recipe, machine, site):
    train_until(3, recipe, machine("a"))
    train_until(7, recipe, machine("b"))
    result = train(recipe, machine("a"))  # whose own copies are out of date
    unbroken = train(recipe, site)
    assert_identical(result, unbroken)

    model = ["model.json", "tokenizer.json", "weights-00000.safetensors"]
    assert stored(machine("a"), result.run_dir) == {
        *("run.json", "metrics.jsonl", "held_out.jsonl", "trainer.json", "samples.json"),
        *(f"checkpoints/step-00000010/{name}" for name in [*model, "optimizer-00000.safetensors", "health.json"]),
        *(f"checkpoints/step-00000012/{name}" for name in model),
    }
    assert saved_steps(result.run_dir) == [12]
    assert damaged_files(Store.of(machine("c")), choose_run(recipe, machine("c"))) == (8, [])
    assert_identical(launch(choose_run(recipe, machine("c")), machine("c")), unbroken)


def test_an_upload_that_was_cut_short_is_passed_over(recipe, machine, site, caplog):
    run_dir = train_until(7, recipe, machine("a"))
    Store.of(machine("a")).delete(f"runs/{run_dir.name}/checkpoints/step-00000007/model.json")
    assert_identical(train(recipe, machine("b")), train(recipe, site))
    assert "step 7 is not whole" in caplog.text


def test_two_ranks_fetch_one_ranks_checkpoint(recipe, machine, site):
    shutil.rmtree(train_until(5, recipe, machine("a")))
    result = launch(choose_run(recipe, machine("a")), machine("a", nproc=2))
    for ours, alone in zip(course(result.run_dir), course(train(recipe, site).run_dir), strict=True):
        assert ours == pytest.approx(alone, rel=1e-4)


def test_a_lease_keeps_other_machines_out_until_its_holder_is_dead(recipe, machine, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL", 0.5)
    first = RunLease(choose_run(recipe, machine("a")), machine("a"))
    first.take()
    try:
        with pytest.raises(UserError, match="another trainer is already running"):
            train(recipe, machine("b"))
        first._holder._stopped.set()  # renews no more, like a machine that has lost its network
        first._holder._renewer.join()
        second = RunLease(choose_run(recipe, machine("b")), machine("b"))
        second.take()
        with pytest.raises(UserError, match="another trainer"):
            first.check()
    finally:
        first.release()
    assert "lease.json" in stored(machine("b"), second.folder)
    second.release()
    assert "lease.json" not in stored(machine("b"), second.folder)


def test_a_trainer_waits_for_one_that_is_saving_to_stop(recipe, machine, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL", 0.5)
    first, second = (RunLease(choose_run(recipe, machine(name)), machine(name)) for name in "ab")
    first.take()
    first.announce_leaving()
    stopping = threading.Timer(10 * locks.RENEWAL, first.release)  # later than a dead lease would last
    stopping.start()
    try:
        second.take()
        assert not stopping.is_alive()
    finally:
        stopping.join()
        second.release()


def test_another_machine_knows_that_the_run_has_diverged(corpus, machine):
    recipe = small_recipe(corpus, train__lr=5, train__checkpoint_every=2)
    with pytest.raises(Diverged) as first:
        train(recipe, machine("a"))
    with pytest.raises(Diverged) as second:
        train(recipe, machine("b"))
    run_dir = choose_run(recipe, machine("b")).folder(machine("b"))
    assert second.value.divergence == first.value.divergence and not (run_dir / "metrics.jsonl").exists()
    keys = stored(machine("b"), run_dir)
    assert "metrics.jsonl" in keys and not any(key.startswith("checkpoints/") for key in keys)
