"""Wild steps are skipped, and a run that diverges stops."""

import math
import os
import sys

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from ddpipe.jobs.pipeline import choose_run
from ddpipe.ranks.launch import Job, on_ranks
from ddpipe.recipe import Site, override
from ddpipe.runs import metrics
from ddpipe.runs.divergence import Diverged, Divergence
from ddpipe.runs.manifest import read_manifest
from ddpipe.store.files import Store
from ddpipe.train.health import Health, Observation
from ddpipe.train.launch import launch
from ddpipe.train.train_step import TrainStep
from tests.conftest import ROOT
from tests.helpers import ddpipe
from tests.train.faulty import spoiling
from tests.train.runs import (
    DEFAULTS,
    assert_identical,
    lines,
    recipe_path,
    saved_steps,
    small_recipe,
    train,
    train_until,
)


def replay(steps, tokens_per_step=2**16, lag=0):
    """Each step is its length, loss, norm and, optionally, targets. Returns the steps that were skipped, the step at
    which the run was stopped, and its health. A GPU's results come with a `lag` of 1."""
    health, skipped, pending = Health.new(len(steps), tokens_per_step, 50_000), [], []
    for step, (length, loss, norm, *targets) in enumerate(steps):
        limits = health.limits(step, length, count := targets[0] if targets else tokens_per_step)
        skip = not (loss <= limits.loss and norm <= limits.norm)
        skipped += [step] * skip
        pending.append((length, Observation(step, loss, norm, count, skip)))
        while len(pending) > lag:
            health.observe(*pending.pop(0))
        if health.has_diverged(at_end=step == len(steps) - 1):
            return skipped, step, health
    return skipped, None, health


def steady(count, losses=None, seed=0):
    """Steps of these lengths in turn, about their losses."""
    rng, buckets = np.random.default_rng(seed), list((losses or {256: 3.5, 4096: 2.0}).items())
    turns = (buckets[step % len(buckets)] for step in range(count))
    return [(length, loss + rng.normal(0, 0.05), rng.lognormal(0, 0.1)) for length, loss in turns]


@pytest.mark.parametrize("lag", [0, 1])
def test_a_step_is_wild_by_the_measure_of_its_own_bucket(lag):
    steps = steady(600)
    steps[301], steps[350], steps[401] = (4096, 3.5, 1), (256, 3.5, 20), (4096, math.nan, math.nan)
    steps[500:502] = (256, 9, 1), (256, 9, 1)
    assert replay(steps, lag=lag)[:2] == ([301, 350, 401, 500, 501], None)


def test_heavy_tails_few_targets_and_a_bucket_that_returns_are_not_wild():
    rng = np.random.default_rng(0)
    rare_source = [(1024, 3 + 4 * (step % 50 == 7), rng.lognormal(0, 0.5)) for step in range(3000)]
    assert replay(rare_source, 1024)[:2] == ([], None)
    assert replay([*steady(300), (256, 6, 8, 100), *steady(9)])[:2] == ([], None)
    curriculum = [*steady(100, {4096: 2}), *steady(500, {256: 3.5}), (4096, 3, 6), *steady(99, {4096: 2})]
    assert replay(curriculum)[:2] == ([], None)


def test_a_high_start_and_a_spike_that_recovers_are_no_divergence():
    extension = [(256, 2.5, 1) if step % 2 else (8192, 2 + 12 * 0.99**step, 9) for step in range(400)]
    other_data = [(256, 3 + 22 * 0.99**step, 5) for step in range(400)]
    assert replay(extension)[:2] == replay(other_data)[:2] == ([], None)
    skipped, stopped, _ = replay([*steady(2000), *steady(100, {256: 7, 4096: 7}), *steady(2000)])
    assert len(skipped) <= 4 and stopped is None


def test_a_pretrained_model_that_collapses_at_once_has_no_healthy_step_in_any_bucket():
    collapsed = steady(3, {4096: 7.5}) + steady(200, {256: 7.5, 4096: 7.5})  # which is better than a uniform guess
    _, stopped, health = replay([(256, 2.5, 1), *collapsed])
    assert stopped < 30 and health.healthy_step == 0


def test_a_run_is_stopped_if_one_bucket_or_many_steps_are_not_finite_or_it_ends_high():
    rare = [(8192, math.nan, math.nan) if step % 40 == 39 else one for step, one in enumerate(steady(1000))]
    scattered = [(*one[:2], math.inf) if step % 5 == 4 else one for step, one in enumerate(steady(1000))]
    assert (replay(rare)[1], replay(scattered)[1]) == (399, 49)
    assert replay(steady(1000) + steady(6, {256: 7, 4096: 7}))[1] == 1005


def short_rows(corpus, **changes):
    """One bucket, so that it soon has its statistics."""
    settings = {"layout__max_length": 32, "schedule__tokens_per_step": 64, "schedule__steps": 74, "model__layers": 1}
    return small_recipe(corpus, **settings | changes)


def state_at(run_dir, step):
    files = sorted(run_dir.glob(f"checkpoints/step-{step:08d}/*.safetensors"))
    assert any("optimizer" in file.name for file in files)
    return [load_file(file) for file in files]


def skipped_in(run_dir):
    return [line["step"] for line in lines(run_dir) if line["skipped"]]


@pytest.mark.parametrize("optimizer", [{}, DEFAULTS], ids=["adamw", "muon"])
def test_a_skipped_step_changes_nothing_and_resuming_around_it_is_exact(
    optimizer, corpus, site, tmp_path, monkeypatch, caplog
):
    factors = {3: math.nan, 5: math.inf, 68: 100, 71: 100}
    monkeypatch.setattr(TrainStep, "accumulate", spoiling(factors))
    recipe = short_rows(corpus, train__milestones=[3, 4, 5, 6, 68, 69], **optimizer)
    unbroken = train(recipe, Site(workspace=tmp_path / "unbroken"))
    assert skipped_in(unbroken.run_dir) == list(factors) and "Step 68 is skipped" in caplog.text
    for step in (3, 5, 68):
        before, after = (state_at(unbroken.run_dir, done) for done in (step, step + 1))
        torch.testing.assert_close(before, after, rtol=0, atol=0)
    assert read_manifest(unbroken.checkpoint).updates == 70
    train_until(70, recipe, site)
    assert_identical(train(recipe, site), unbroken)


def test_a_bucket_is_summarized_without_the_losses_that_were_not_finite():
    steps = [{"length": 8, "loss": loss, "tokens_per_s": 2} for loss in (None, 3, 2, None)]
    assert metrics.by_length(steps) == {8: {"steps": 4, "first_loss": 3, "last_loss": 2, "tokens_per_s": 2}}


def changed_by(divergence, recipe):
    sections = yaml.safe_load(divergence.recipe_lines).items()
    return override(recipe, {f"{name}.{key}": value for name, values in sections for key, value in values.items()})


def test_a_learning_rate_of_5_fails_early_and_then_at_once_and_the_remedy_trains(corpus, site, monkeypatch):
    recipe = short_rows(corpus, train__lr=5, **DEFAULTS)
    with pytest.raises(Diverged, match=r"train\.lr: 5 is .* times the default(.|\n)*no healthy checkpoint") as first:
        train(recipe, site)
    run, divergence = choose_run(recipe, site), first.value.divergence
    assert len(lines(run.folder(site))) == divergence.stopped_at < 20 and not run.finished
    assert Divergence.find(Store.of(site), run) == divergence
    with monkeypatch.context() as patch, pytest.raises(Diverged) as second:
        patch.delattr("ddpipe.train.launch.on_ranks")
        launch(run, site)
    assert str(second.value) == str(first.value)
    assert train(changed_by(divergence, recipe), site).steps == 74


def test_the_last_healthy_checkpoint_outlives_pruning_and_the_branch_from_it_trains(corpus, site, monkeypatch):
    recipe = short_rows(corpus, train__checkpoint_every=2, train__keep_checkpoints=1)
    with monkeypatch.context() as patch, pytest.raises(Diverged, match="diverged at step 42") as raised:
        patch.setattr("ddpipe.schedule.learning_rate.LrSchedule.at", lambda _, step: 0.01 if step < 41 else 5)
        train(recipe, site)
    run_dir = choose_run(recipe, site).folder(site)
    assert saved_steps(run_dir) == [raised.value.divergence.checkpoint] == [40]
    branch = train(changed_by(raised.value.divergence, recipe), site)
    assert branch.steps == 74 - 40 and lines(branch.run_dir)[0]["loss"] < lines(run_dir)[0]["loss"]


@pytest.mark.parametrize("passing", [True, False])
def test_sudden_nans_get_one_more_attempt(passing, corpus, site, tmp_path, monkeypatch):
    recipe = short_rows(corpus, schedule__steps=52, train__checkpoint_every=5)
    monkeypatch.setattr(TrainStep, "accumulate", spoiling(dict.fromkeys(range(38, 52), math.nan)))
    with pytest.raises(Diverged, match=r"step 38: its gradient was not finite(.|\n)*once more"):
        train(recipe, site)
    if passing:
        monkeypatch.undo()
        assert_identical(train(recipe, site), train(recipe, Site(workspace=tmp_path / "unbroken")))
        assert not Divergence.find(Store.of(site), choose_run(recipe, site))
    else:
        with pytest.raises(Diverged, match=r"second attempt failed(.|\n)*will not train again"):
            train(recipe, site)


@pytest.mark.slow
def test_two_ranks_skip_together_and_diverge_together(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), *sys.path]))
    site = Site(workspace=tmp_path / "workspace", nproc=2, shard_group=2)
    recipe = short_rows(corpus, schedule__steps=90, train__milestones=[3, 4, 68, 69], **DEFAULTS)
    run, factors = choose_run(recipe, site), {3: math.nan, 68: 100} | dict.fromkeys(range(72, 90), math.inf)
    with pytest.raises(Diverged) as raised:
        on_ranks(Job("tests.train.faulty:train_spoiled", (factors, run, site)), 2, lambda *_: None)
    assert (raised.value.divergence.step, raised.value.divergence.checkpoint) == (72, 69)
    run_dir = run.folder(site)
    assert skipped_in(run_dir)[:3] == [3, 68, 72]
    for step in (3, 68):
        torch.testing.assert_close(state_at(run_dir, step), state_at(run_dir, step + 1), rtol=0, atol=0)


@pytest.mark.slow
def test_the_command_fails_when_a_pretrained_model_blows_up(corpus, site):
    base = train(short_rows(corpus), site).checkpoint
    recipe = small_recipe(corpus, model__from_pretrained=str(base), train__lr=5, schedule__steps=50)
    done = ddpipe("train", recipe_path(recipe, site), "--workspace", site.workspace)
    assert done.returncode == 2 and "diverged at step 1" in done.stderr and "  lr: 0.00003\n" in done.stderr
