"""Whole runs in this process."""

import json
import math
import shutil
import sys
import threading
import time

import pytest
import torch

from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run
from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import Transformer
from ddpipe.recipe import Site, override
from ddpipe.runs.checkpoints import damaged_files
from ddpipe.runs.run import Run
from ddpipe.runs.weights import load_model, load_weights
from ddpipe.schedule.learning_rate import LrSchedule
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train import checkpointing, loop
from ddpipe.train.calibrate import calibrate, mixture_edges
from ddpipe.train.launch import launch, ranks_for
from ddpipe.train.loader import Loader
from ddpipe.train.setup import Work
from tests.helpers import ddpipe_json
from tests.train.runs import (
    CPU,
    assert_identical,
    assert_near,
    lines,
    plain_loss,
    saved_steps,
    small_recipe,
    train,
    train_until,
)


@pytest.fixture(scope="module")
def recipe(corpus):
    scored = {"data__holdout": 0.1, "eval__every": 3, "eval__held_out_tokens": 512}
    return small_recipe(corpus, train__checkpoint_every=4, train__warmup=2, **scored)


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    return train(recipe, Site(workspace=tmp_path_factory.mktemp("unbroken")))


def plan_of(recipe, site):
    return Plan.load(Store.of(site), choose_run(recipe, site).plan)


def test_a_run_matches_a_plain_pytorch_loop(recipe, unbroken, site):
    model = Transformer(ModelConfig.preset("tiny", 4096, 128))
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.033), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    with Loader(plan_of(recipe, site), site) as loader:
        for batch, line in zip(loader.iterate(0), lines(unbroken.run_dir), strict=True):
            objective, loss = plain_loss(model, batch)
            objective.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            for group in optimizer.param_groups:
                group["lr"] = line["lr"]
            optimizer.step()
            optimizer.zero_grad()
            assert line["length"] == batch.inputs.size(1)
            assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    assert_near(load_weights(unbroken.checkpoint), model.state_dict())


def test_a_run_reports_its_costs_its_setup_and_a_falling_held_out_loss(unbroken):
    for line in lines(unbroken.run_dir):
        assert 0 < line["data_wait"] < line["seconds"]
        assert line["memory"] > 10**7 and line["mfu"] is None
    scores = lines(unbroken.run_dir, "held_out.jsonl")
    assert [score["step"] for score in scores] == [3, 6, 9, 12]
    assert scores[-1]["loss"] < scores[0]["loss"] < math.log(4096)
    setup = json.loads((unbroken.run_dir / "trainer.json").read_text())
    assert setup.items() >= {"device": "cpu", "ranks": 1, "attention": "sdpa", "micro_batch": 512}.items()
    assert saved_steps(unbroken.run_dir) == [8, 12]


def test_a_steps_time_and_speed_are_those_that_an_onlooker_sees(corpus, site):
    """The onlooker holds one step up, which must show in that step alone."""

    def watch(stage, done, total):
        time.sleep(2 * (done == 2))
        ends.append(time.perf_counter())

    ends = []
    steps = lines(loop.train(choose_run(small_recipe(corpus, schedule__steps=4), site), site, CPU, watch).run_dir)
    assert steps[2]["seconds"] > 2 and steps[2]["tokens_per_s"] < 256
    assert sum(512 / line["tokens_per_s"] for line in steps[1:]) == pytest.approx(ends[-1] - ends[0], rel=0.2)


def test_the_learning_rate_rises_and_then_follows_one_cosine():
    rates = [LrSchedule(1100, 3e-3, 100).at(step) for step in range(1100)]
    assert [rates[step] for step in (0, 49, 99, 600)] == pytest.approx([3e-5, 1.5e-3, 3e-3, 1.515e-3])
    assert rates[-1] == pytest.approx(3e-5, rel=1e-3)
    assert LrSchedule(1000, 1.0, 50).at(24) == 0.5
    assert LrSchedule(1, 1.0, 0).at(0) == 1.0
    assert LrSchedule(1000, 2e-5, 0).at(999) == pytest.approx(2e-6, rel=1e-3)


def test_resuming_twice_at_a_cycles_edge_gives_the_unbroken_run(recipe, unbroken, site):
    train_until(6, recipe, site)
    train_until(7, recipe, site)
    assert_identical(train(recipe, site), unbroken)


@pytest.mark.parametrize("name", ["weights-00000.safetensors", "optimizer-00000.safetensors", "model.json"])
def test_a_damaged_checkpoint_is_passed_over_aloud(name, recipe, unbroken, site, caplog):
    run_dir = train_until(7, recipe, site)
    path = run_dir / "checkpoints/step-00000007" / name
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    _, damaged = damaged_files(Store.of(site), choose_run(recipe, site))
    assert damaged == [str(path.relative_to(site.workspace))]
    with (run_dir / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "len')
    caplog.set_level("INFO", "ddpipe")
    assert_identical(train(recipe, site), unbroken)
    assert f"step 7 is not whole ({name}" in caplog.text
    assert "Resuming from the checkpoint at step 4" in caplog.text
    assert (run_dir / "damaged/step-00000007" / name).read_bytes() == data
    assert (run_dir / "damaged/step-00000007/weights-00000.safetensors").is_file()


def test_a_finished_run_that_lost_its_checkpoints_is_not_trained_again_unasked(recipe, unbroken, site):
    shutil.copytree(unbroken.run_dir.parent.parent, site.workspace, ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UserError, match="none of its checkpoints is left"):
        train(recipe, site)
    assert len(lines(site.workspace / "runs" / unbroken.run_dir.name)) == 12


def test_a_pretrained_folder_counts_by_content_and_is_not_needed_to_resume(corpus, unbroken, site, tmp_path):
    source = shutil.copytree(unbroken.checkpoint, tmp_path / "model")
    recipe = small_recipe(corpus, model__from_pretrained=str(source))
    run_dir = train_until(3, recipe, site)
    shutil.rmtree(source)
    assert train(recipe, site).run_dir == run_dir
    shutil.copytree(unbroken.checkpoint.with_name("step-00000008"), source)
    assert choose_run(recipe, site).name != run_dir.name


def test_a_damaged_checkpoint_is_not_loaded_as_a_model(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.checkpoint, tmp_path / "copy")
    assert load_model(folder)[1].vocab_size == 4096
    with (folder / "weights-00000.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"rot!")
    with pytest.raises(UserError, match="damaged"):
        load_model(folder)


def test_training_goes_on_while_a_checkpoint_is_written(recipe, unbroken, site, monkeypatch):
    release, write, seen = threading.Event(), checkpointing.write_part, []

    def slow_disk(*arguments):
        assert release.wait(120)
        write(*arguments)

    def watch(stage, done, total):
        if done == 7:
            seen.append(saved_steps(run.folder(site)))
            release.set()

    monkeypatch.setattr(checkpointing, "write_part", slow_disk)
    run = choose_run(recipe.model_copy(update={"train": recipe.train.model_copy(update={"keep_checkpoints": 3})}), site)
    result = loop.train(run, site, CPU, watch)
    assert seen == [[]]
    shutil.rmtree(result.checkpoint)
    shutil.rmtree(result.checkpoint.with_name("step-00000008"))
    assert saved_steps(result.run_dir) == [4]
    assert_identical(loop.train(run, site, CPU), unbroken)  # so the late write held step 4's weights


def test_a_checkpoint_that_cannot_be_written_stops_the_run_and_keeps_the_last(recipe, site):
    def block(stage, done, total):
        if done == 7:
            (run.folder(site) / "checkpoints/step-00000008").touch()

    run = choose_run(recipe, site)
    with pytest.raises(UserError, match="cannot write"):
        loop.train(run, site, CPU, block)
    assert saved_steps(run.folder(site)) == [4]


def test_a_loss_that_is_not_finite_stops_the_run_and_leaves_no_checkpoint_of_ruined_weights(corpus, site):
    recipe = small_recipe(corpus, train__lr=1e6, train__checkpoint_every=1, train__keep_checkpoints=1)
    with pytest.raises(UserError, match="diverged at step") as raised:
        train(recipe, site)
    run_dir = choose_run(recipe, site).folder(site)
    assert "no healthy checkpoint" in str(raised.value) and saved_steps(run_dir) == []


def test_a_failed_scoring_costs_nothing(recipe, unbroken, site, monkeypatch, caplog):
    def out_of_memory(token_losses, *_, **__):
        token_losses(*torch.zeros(2, 1, 16, dtype=torch.int64))
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr("ddpipe.train.evaluator.score_held_out", out_of_memory)
    result = train(recipe, site)
    assert "scoring failed after step 12" in caplog.text
    torch.testing.assert_close(load_weights(result.checkpoint), load_weights(unbroken.checkpoint))


def test_a_finished_run_is_not_trained_again(recipe, unbroken):
    site = Site(workspace=unbroken.run_dir.parent.parent)
    before = (unbroken.run_dir / "metrics.jsonl").read_bytes()
    assert launch(choose_run(recipe, site), site) == train(recipe, site) == unbroken
    assert (unbroken.run_dir / "metrics.jsonl").read_bytes() == before


@pytest.mark.parametrize("kind", ["concat", "best-fit", "skyladder"])
def test_baselines_train_and_resume_through_the_same_loop(kind, corpus, site, tmp_path):
    recipe = small_recipe(corpus, layout__kind=kind, schedule__steps=6)
    train_until(2, recipe, site)
    result = train(recipe, site)
    assert_identical(result, train(recipe, Site(workspace=tmp_path / "unbroken")))
    assert lines(result.run_dir)[-1]["loss"] < lines(result.run_dir)[0]["loss"] - 0.5


def test_fp8_is_another_run_with_nearly_the_same_losses_and_is_scored_without_it(recipe, unbroken, site):
    fp8 = override(recipe, {"train.precision": "fp8"})
    train_until(5, fp8, site)
    result = train(fp8, site)
    assert result.run_dir.name != unbroken.run_dir.name
    assert json.loads((result.run_dir / "trainer.json").read_text())["precision"] == "fp8"
    ours, exact = ([line["loss"] for line in lines(run.run_dir)] for run in (result, unbroken))
    assert ours == pytest.approx(exact, abs=0.1) and ours != pytest.approx(exact, abs=1e-3)
    scores = ddpipe_json("eval", result.checkpoint, "--dtype=float32", "--workspace", site.workspace)
    assert scores["held_out"]["loss"] == pytest.approx(lines(result.run_dir, "held_out.jsonl")[-1]["loss"], abs=1e-5)


def test_fp8_without_torchao_names_the_remedy(recipe, site, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    with pytest.raises(UserError, match="pip install torchao"):
        train(override(recipe, {"train.precision": "fp8"}), site)


def test_a_run_continues_the_last_weights_of_another(recipe, site):
    first, store = train(recipe, site), Store.of(site)
    earlier = Run.load(store, first.run_dir.name)
    run = Run.start(store, recipe, earlier.plan, earlier.snapshot, continues=earlier.name)
    second = loop.train(run, site, CPU)
    assert lines(second.run_dir)[0]["loss"] < lines(first.run_dir)[0]["loss"] - 1


def test_a_pretrained_model_is_continued_gently(corpus, unbroken, site):
    start = {"model__preset": None, "model__from_pretrained": str(unbroken.checkpoint)}
    result = train(small_recipe(corpus, layout__max_length=256, schedule__steps=4, **start), site)
    assert max(line["lr"] for line in lines(result.run_dir)) == pytest.approx(3e-5)
    assert load_model(result.checkpoint)[0].config.max_length == 256
    weights = load_weights(result.checkpoint), load_weights(unbroken.checkpoint)
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


def test_a_tokenizer_that_is_not_the_pretrained_models_is_refused(corpus, unbroken, site, tmp_path):
    tokenizer = json.loads((unbroken.checkpoint / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    start = {"model__preset": None, "model__from_pretrained": str(unbroken.checkpoint)}
    with pytest.raises(UserError, match="another vocabulary"):
        train(small_recipe(corpus, data__tokenizer=str(tmp_path / "tokenizer.json"), **start), site)


def test_as_many_gpus_as_divide_a_step_are_used(recipe, site):
    assert [ranks_for(recipe, site, gpus) for gpus in (0, 1, 2, 3, 4, 7, 8)] == [1, 1, 2, 2, 4, 4, 8]
    with pytest.raises(UserError, match="needs 4 GPUs"):
        ranks_for(recipe, Site(nproc=4), 2)
    with pytest.raises(UserError, match=r"1, 2.* 4"):
        ranks_for(recipe, Site(nproc=3), 0)


def test_calibration_times_every_length_and_masked_rows(corpus, site):
    recipe = small_recipe(corpus, schedule__mixture={32: 1, 64: 1})
    times = calibrate(recipe, Work(ModelConfig.preset("tiny", 256, 128), 512, {32: 1, 64: 1}, 9.0), site, CPU, silent)
    assert times["device"] == "cpu"
    assert list(times["seconds"]) == [32, 64]
    assert min(*times["seconds"].values(), times["masked"]) > 0


def test_calibrations_segments_follow_the_mixture():
    sizes = torch.tensor(mixture_edges({16: 1, 64: 2, 256: 5}, 4096)).diff()
    assert {length: int(sizes[sizes == length].sum()) for length in (16, 64, 256)} == {
        16: 512,
        64: 1024,
        256: 2560,
    }
