"""Which precision a run, a score and a sample get. A CPU without bf16 instructions emulates them here."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file

from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.eval import loading
from ddpipe.eval.evaluate import evaluate
from ddpipe.eval.tasks import Evaluation, check_tasks
from ddpipe.jobs.evaluation import text_source
from ddpipe.jobs.pipeline import choose_run
from ddpipe.model.config import ModelConfig
from ddpipe.ranks import device, world
from ddpipe.recipe import Site, override
from ddpipe.recipe.recipe import EvalSettings
from ddpipe.runs.manifest import MANIFEST, read_manifest
from ddpipe.runs.weights import write_part
from ddpipe.store.files import Store, file_id
from ddpipe.train import compiling, precision
from ddpipe.train.calibrate import calibrate
from ddpipe.train.setup import Work
from tests.eval.helpers import checkpoint_in
from tests.helpers import ddpipe, ddpipe_json
from tests.train.runs import CPU, assert_identical, course, lines, recipe_path, small_recipe, train, train_until

needs_bf16 = pytest.mark.skipif(not device.has_bf16(CPU.device), reason="this CPU has no bf16 instructions")


@pytest.fixture(autouse=True)
def bf16_cpu(monkeypatch):
    monkeypatch.setattr(world, "has_bf16", lambda device: True)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return checkpoint_in(tmp_path_factory.mktemp("sound"), 128)


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """Like Pythia's, its logits share a large offset, which a softmax ignores and bf16 cannot hold."""
    folder = checkpoint_in(tmp_path_factory.mktemp("fragile"), 128)
    path, manifest = folder / "weights-00000.safetensors", read_manifest(folder)
    weights = {name: weight.clone() for name, weight in load_file(path).items()}
    weights["head.weight"] += 60 * torch.randn(64, generator=torch.Generator().manual_seed(0))
    write_part(path, weights)
    manifest.files[path.name] = file_id(path)
    Store(str(folder)).save(MANIFEST, manifest)
    return folder


def recipe_from(model, corpus, wanted="auto", **changes):
    settings = {"model__preset": None, "model__from_pretrained": str(model), "schedule__steps": 4, "train__z_loss": 0}
    return small_recipe(corpus, train__precision=wanted, **settings | changes)


def precision_of(run_dir):
    return json.loads((run_dir / "trainer.json").read_text())["precision"]


def test_a_model_from_scratch_trains_in_bf16_to_fp32s_losses_and_resumes_bit_for_bit(corpus, site, tmp_path):
    recipe = small_recipe(corpus, train__precision="auto", train__optimizer="muon", data__holdout=0.05)
    fast, exact = train(recipe, site), train(override(recipe, {"train.precision": "fp32"}), site)
    assert (precision_of(fast.run_dir), precision_of(exact.run_dir)) == ("bfloat16", "float32")
    for name in ("metrics.jsonl", "held_out.jsonl"):
        ours, true = ([line["loss"] for line in lines(run.run_dir, name)] for run in (fast, exact))
        assert ours == pytest.approx(true, abs=0.01) and ours != true
    assert {weight.dtype for weight in load_file(fast.checkpoint / "weights-00000.safetensors").values()} == {
        torch.float32
    }
    elsewhere = Site(workspace=tmp_path / "elsewhere")
    train_until(5, recipe, elsewhere)
    assert_identical(train(recipe, elsewhere), fast)


@pytest.mark.parametrize("name", ["auto", "bf16"])
def test_a_cpu_without_bf16_instructions_trains_in_fp32(name, corpus, site, monkeypatch):
    monkeypatch.setattr(world, "has_bf16", lambda device: False)
    assert (
        precision_of(train(small_recipe(corpus, train__precision=name, schedule__steps=3), site).run_dir) == "float32"
    )


def test_a_sound_model_is_measured_once_and_then_trains_in_bf16(sound, corpus, site, monkeypatch):
    recipe = recipe_from(sound, corpus)
    assert precision_of(train_until(2, recipe, site)) == "bfloat16"
    monkeypatch.delattr(precision, "deviation")
    assert precision_of(train(recipe, site).run_dir) == "bfloat16"


@pytest.mark.parametrize("name", ["auto", "bf16"])
@pytest.mark.parametrize("changes", [{}, {"train__weights": "rotary"}, {"layout__kind": "best-fit"}], ids=str)
def test_a_model_that_bf16_ruins_trains_exactly_as_in_fp32(name, changes, fragile, corpus, site, caplog):
    ours, exact = (train(recipe_from(fragile, corpus, one, **changes), site).run_dir for one in (name, "fp32"))
    assert ours != exact and course(ours) == course(exact)
    assert ("This model trains in fp32" in caplog.text) == (name == "bf16")


def test_bf16_by_name_accepts_an_error_that_auto_does_not(sound, corpus, site, monkeypatch):
    monkeypatch.setattr(precision, "deviation", lambda *_, **__: precision.Deviation(0.01, 0.3))
    found = [train(recipe_from(sound, corpus, name, name=name), site).run_dir for name in ("auto", "bf16")]
    assert list(map(precision_of, found)) == ["float32", "bfloat16"]
    assert not precision.Deviation(0, math.nan).within(precision.RUINOUS)


def test_a_run_that_began_in_fp32_goes_on_in_it_under_the_old_default_or_the_new(corpus, site, tmp_path, monkeypatch):
    old = small_recipe(corpus, train__precision="bf16")
    with monkeypatch.context() as earlier:
        earlier.setattr(world, "has_bf16", lambda device: False)
        unbroken, folder = train(old, Site(workspace=tmp_path / "unbroken")), train_until(5, old, site)
    train_until(8, old, site)
    result = train(override(old, {"train.precision": "auto"}), site)
    assert result.run_dir == folder == choose_run(old, site).folder(site)
    assert_identical(result, unbroken)


def test_steps_are_timed_in_the_precision_that_the_model_would_train_in(sound, fragile, corpus, site):
    work = Work(read_manifest(sound).config, 512, {128: 1}, 9.0)
    found = [calibrate(recipe_from(model, corpus), work, site, CPU, silent)["precision"] for model in (sound, fragile)]
    assert found == ["bfloat16", "float32"]


def test_scores_are_in_bf16_only_for_a_model_that_tolerates_it(sound, fragile, corpus, site):
    def scored(model, dtype=None):
        tasks, text = check_tasks(EvalSettings(tasks=["held_out"]), site), text_source(str(corpus / "topics.jsonl"))
        scores = evaluate(Evaluation(str(model), tasks, site.workspace, text, dtype=dtype), CPU)
        return scores["dtype"], scores["held_out"]["loss"]

    assert scored(sound) == ("bfloat16", pytest.approx(scored(sound, "float32")[1], abs=0.005))
    assert scored(fragile) == scored(fragile, "float32")
    assert scored(fragile, "bfloat16")[1] > scored(fragile)[1] + 0.1


def test_so_are_samples(fragile, monkeypatch):
    monkeypatch.setattr(loading, "local_device", lambda: CPU.device)
    ours = loading.sample(str(fragile), "The", 20, 0, 0)
    monkeypatch.setattr(world, "has_bf16", lambda device: False)
    assert ours == loading.sample(str(fragile), "The", 20, 0, 0)


def test_fp8_is_refused_for_a_model_that_even_bf16_ruins(fragile, corpus, site, monkeypatch):
    monkeypatch.setattr("ddpipe.train.loop.fastest_dtype", lambda *_: torch.bfloat16)  # as on a GPU
    with pytest.raises(UserError, match="even bf16 ruins this model"):
        train(recipe_from(fragile, corpus, "fp8"), site)


@needs_bf16
@pytest.mark.parametrize(("model", "expected"), [("sound", "bfloat16"), ("fragile", "float32")])
def test_two_ranks_measure_together(model, expected, corpus, site, request):
    path = recipe_path(recipe_from(request.getfixturevalue(model), corpus), site)
    result = ddpipe_json("train", path, "--nproc=2", "--workspace", site.workspace)
    assert precision_of(site.workspace / result["run_dir"]) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "expected"), [("EleutherAI/pythia-14m", "float32"), ("HuggingFaceTB/SmolLM2-135M-Instruct", "bfloat16")]
)
def test_published_models(model, expected, corpus, site):
    if expected == "bfloat16" and not device.has_bf16(CPU.device):
        pytest.skip("emulating bf16 would take minutes at this size")
    settings = {"data__tokenizer": model, "schedule__steps": 3, "schedule__tokens_per_step": 256}
    assert precision_of(train(recipe_from(model, corpus, **settings), site).run_dir) == expected
    found = loading.load_in_best_dtype(lambda *where: loading.load(model, *where), CPU)[1]
    assert found == getattr(torch, expected)


def test_a_cpu_compiles_only_what_repays_it(monkeypatch):
    monkeypatch.setattr(compiling, "_compiler_fault", lambda: None)

    def compiled(steps, dtype=torch.bfloat16):
        work = Work(ModelConfig.preset("tiny", 4096, 2048), 4096, {256: steps})
        return compiling.by_default(work, dtype, CPU)

    # The demo's tokens, and those of the recipe that `init` writes.
    assert (compiled(120), compiled(512)) == (False, True)
    assert (compiled(300, torch.float32), compiled(10_000, torch.float32)) == (False, True)


def long_enough(corpus, site):
    """A short run that counts as a long one, as a comparison's pilot does."""
    run = choose_run(small_recipe(corpus, train__precision="auto", data__holdout=0.05), site)
    run.compile_as = 1e15
    run.save(Store.of(site))
    return run


def test_without_a_compiler_a_long_run_trains_eagerly_and_says_why(corpus, site, tmp_path):
    run, env = long_enough(corpus, site), {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)}
    done = ddpipe("train", recipe_path(run.recipe, site), "--workspace", site.workspace, env=env)
    assert done.returncode == 0 and "Training is not compiled" in done.stderr, done.stderr
    assert not json.loads((run.folder(site) / "trainer.json").read_text())["compile"]


@pytest.mark.slow
def test_a_long_run_is_compiled_unasked_and_its_kernels_are_kept(corpus, site, tmp_path, monkeypatch):
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def trained(site):
        run = long_enough(corpus, site)
        ddpipe_json("train", recipe_path(run.recipe, site), "--workspace", site.workspace)
        return run.folder(site), {path: path.stat().st_mtime_ns for path in (tmp_path / "cache").rglob("*.so")}

    (first, built), (second, kept) = trained(site), trained(Site(workspace=tmp_path / "other"))
    assert built and kept == built and course(first) == course(second)
    trainer = json.loads((first / "trainer.json").read_text())
    assert trainer["compile"] and trainer["attention"] == ("tiled" if device.has_bf16(CPU.device) else "sdpa")
    exact = train(small_recipe(corpus, data__holdout=0.05), site).run_dir
    ours, true = ([line["loss"] for line in lines(folder)] for folder in (first, exact))
    assert ours == pytest.approx(true, abs=0.01)
