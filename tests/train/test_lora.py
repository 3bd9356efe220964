"""LoRA training, its checkpoints, and the base model that they need."""

import shutil

import pytest
import torch
from torch import nn
from torch.func import functional_call

from ddpipe.errors import UserError
from ddpipe.eval import loading
from ddpipe.jobs.pipeline import choose_run
from ddpipe.jobs.runs import remove_run
from ddpipe.model.config import ModelConfig
from ddpipe.model.lora import apply_lora, conv1d_layers, merged
from ddpipe.model.transformer import Transformer
from ddpipe.recipe import Site, override
from ddpipe.recipe.defaults import identity
from ddpipe.runs.manifest import read_manifest
from ddpipe.runs.settings import resolved
from ddpipe.runs.weights import export_adapter, load_model, load_weights, trained_weights
from ddpipe.train import precision
from ddpipe.train.gpus import CPU as CPU_KIND
from ddpipe.train.launch import launch
from ddpipe.train.memory_probe import fit, synthetic_batch
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep
from tests.eval.helpers import SENTENCES, checkpoint_in
from tests.helpers import jsonl, write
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

CONFIG = ModelConfig.preset("tiny", 256, 64)


@pytest.fixture
def base(tmp_path):
    return checkpoint_in(tmp_path / "base", 128)


def lora_recipe(corpus, base, **changes):
    settings = {"model__preset": None, "model__architecture": None, "model__from_pretrained": str(base)}
    settings |= {"train__weights": "lora", "train__lora_rank": 4, "train__lr": 0.003, "schedule__steps": 6}
    return small_recipe(corpus, **settings | changes)


def lora_step(dtype=torch.float32, extends=False, config=CONFIG, **site):
    work = Work(config, 256, {64: 1}, lora_rank=4, extends_context=extends)
    train_step = TrainStep(work, Site(**site), CPU, dtype=dtype, weight_decay=0, clip=None)
    train_step.initialize(0)
    return train_step


def held(checkpoint):
    """The kinds of weight in a checkpoint's own files."""
    return {
        "factor" if "lora" in name else "norm" if "norm" in name else name for name, _ in trained_weights(checkpoint)
    }


@pytest.mark.parametrize("extends", [False, True])
def test_steps_are_those_of_torchs_adamw_on_weights_with_a_low_rank_sum(extends):
    config = CONFIG.model_copy(update={"bias": "all"})
    train_step, plain = lora_step(extends=extends, config=config, micro_batch=128), Transformer(config)
    start = {name: weight.clone().requires_grad_() for name, weight in train_step.weights().items()}
    factors = [weight for name, weight in start.items() if "lora" in name]
    others = [weight for name, weight in start.items() if extends and ("norm" in name or "embedding" in name)]
    groups = [{"params": factors, "lr": 1e-2}, {"params": others, "lr": 1e-3}]
    optimizer, batch = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0), synthetic_batch(4, 64, 256)
    for _ in range(3):
        weights = {name: start[name] for name in plain.state_dict()}
        for layer in (name.removesuffix(".lora_A") for name in start if name.endswith("lora_A")):
            weights[f"{layer}.weight"] = (
                start[f"{layer}.weight"] + 8 * start[f"{layer}.lora_B"] @ start[f"{layer}.lora_A"]
            )
        objective, loss = plain_loss(lambda ids, weights=weights: functional_call(plain, weights, ids), batch)
        optimizer.zero_grad()
        objective.backward()
        optimizer.step()
        assert float(train_step.step(batch, 1e-2)[0]) == pytest.approx(loss.item(), rel=1e-5)
    assert len(factors) == 2 * 4 * config.layers
    for name, weight in train_step.weights().items():
        assert (weight - start[name]).norm() <= 3e-3 * start[name].norm(), name


def test_frozen_weights_exist_once_in_bf16_with_no_gradient_or_optimizer_state():
    train_step = lora_step(torch.bfloat16)
    train_step.accumulate(synthetic_batch(4, 64, 256))
    for name, used in train_step.model.named_parameters():
        kept = train_step.parameters[name]
        assert used.dtype == torch.bfloat16
        assert (kept.dtype == torch.float32 and kept.grad is not None) if "lora" in name else kept is used
        assert used.grad is None
    factors = sum(weight.numel() for name, weight in train_step.parameters.items() if "lora" in name)
    assert sum(state.numel() for state in train_step.optimizer.state().values()) == 2 * factors
    assert train_step.work.trained == (factors / CONFIG.layers, 0, 0)


def test_a_conv1d_layer_is_adapted_and_merged_in_its_own_orientation():
    class Conv1D(nn.Module):
        def __init__(self, nf, nx):
            super().__init__()
            self.nf, self.nx, self.weight = nf, nx, nn.Parameter(torch.empty(nx, nf))

        def forward(self, x):
            return x @ self.weight

    with torch.device("meta"):
        model = Transformer(CONFIG)
        model.blocks[0].out, model.blocks[0].down = Conv1D(64, 64), Conv1D(64, CONFIG.hidden)
    apply_lora(model, 2, False, torch.float32)
    for weight in model.to_empty(device="cpu").parameters():
        weight.data.normal_(0, 0.1)
    state, layers = model.state_dict(), conv1d_layers(model)
    weights = dict(merged(state.items(), state, 32, layers))
    assert layers == ["blocks.0.out", "blocks.0.down"]
    for name in layers:
        x = torch.randn(3, model.get_submodule(name).nx)
        torch.testing.assert_close(model.get_submodule(name)(x), x @ weights[f"{name}.weight"])


@pytest.mark.slow
def test_compiled_steps_follow_eager_ones_and_the_blocks_share_their_graphs():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    config = CONFIG.model_copy(update={"layers": 4})
    compiled, eager = lora_step(config=config, compile=True, recompute=True), lora_step(config=config)
    fit(compiled)
    batch = synthetic_batch(4, 64, 256)
    for _ in range(3):
        with torch.compiler.set_stance("fail_on_recompile"):
            result = compiled.step(batch, 1e-2)
        torch.testing.assert_close(result, eager.step(batch, 1e-2), rtol=1e-4, atol=0)
    # The two halves of the first block, whose input needs no gradient, and of the others; the norm; the loss.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 6


def test_the_check_of_bf16_counts_only_factors_with_a_gradient_and_needs_room_for_fp32(monkeypatch):
    work = Work(CONFIG, 256, {64: 1}, lora_rank=4)
    arguments = work, Site(), CPU, synthetic_batch(4, 64, 256), lambda train_step: train_step.initialize(0)
    assert 1e-3 < precision.deviation(*arguments).gradient < 0.2
    monkeypatch.setattr(precision, "this_machine", lambda *_: CPU_KIND.in_fp32())
    assert precision.deviation(*arguments) is None


@pytest.mark.parametrize("changes", [{"train__precision": "auto"}, {"model__rope_base": 5e5}], ids=["auto", "extends"])
def test_a_run_resumes_exactly_from_checkpoints_with_only_what_was_trained(changes, corpus, base, site, tmp_path):
    recipe = lora_recipe(corpus, base, data__holdout=0.05, eval__every=6, **changes)
    unbroken = train(recipe, Site(workspace=tmp_path / "unbroken"))
    train_until(3, recipe, site)
    assert_identical(result := train(recipe, site), unbroken)
    extends = "model__rope_base" in changes
    assert held(result.checkpoint) == ({"factor", "norm", "embedding.weight"} if extends else {"factor"})
    before, after = load_weights(base), load_weights(result.checkpoint)
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {
        name
        for name in before
        if name == "head.weight" or not (extends or (before[name].ndim == 2 and "blocks" in name))
    }
    assert loading.sample(str(result.checkpoint), "The", 3, 0, 0)


@pytest.mark.slow
def test_a_checkpoint_of_two_ranks_resumes_on_one(corpus, base, site, tmp_path):
    recipe = lora_recipe(corpus, base, train__lora_rank=1, train__milestones=[3])
    result = launch(choose_run(recipe, site), site.model_copy(update={"nproc": 2}))
    on_two = load_weights(result.checkpoint)
    shutil.rmtree(result.checkpoint)
    assert_near(load_weights(train(recipe, site).checkpoint), on_two)


def test_a_branch_goes_on_from_its_parent_and_may_extend_the_context(corpus, base, site):
    recipe = lora_recipe(corpus, base, train__lr_schedule="wsd", train__cooldown=0)
    parent = train(recipe, site)
    branch = override(recipe, {"train.branch": {"run": parent.run_dir.name}, "train.lr": 1e-9})
    for changes in ({}, {"layout.max_length": 256}):
        checkpoint = train(override(branch, changes), site).checkpoint
        assert ("norm" in held(checkpoint)) == bool(changes)
        torch.testing.assert_close(load_weights(checkpoint), load_weights(parent.checkpoint))
    with pytest.raises(UserError, match="lora_rank: 4"):
        train(override(branch, {"train.lora_rank": 8}), site)


def test_new_data_continues_the_same_adapter_on_the_same_base(base, site, tmp_path):
    folder = write(tmp_path / "nightly" / "a.jsonl", jsonl(SENTENCES[:200])).parent
    changes = {"schedule__steps": None, "schedule__mixture": "natural", "schedule__cycles": None}
    recipe = lora_recipe(folder, base, operations__on_new_data="continue", schedule__max_repeats=0, **changes)
    first = train(recipe, site)
    write(folder / "b.jsonl", jsonl(SENTENCES[200:400]))
    second = train(recipe, site)
    assert read_manifest(second.checkpoint).lora == read_manifest(first.checkpoint).lora
    assert lines(second.run_dir)[0]["loss"] < lines(first.run_dir)[0]["loss"] - 0.2


@pytest.mark.parametrize("weights", ["lora", "all"])
def test_a_lora_checkpoint_is_a_pretrained_model_like_any_other(weights, corpus, base, site):
    first = train(lora_recipe(corpus, base), site).checkpoint
    second = train(lora_recipe(corpus, first, train__weights=weights, train__lora_rank=16, train__lr=1e-9), site)
    torch.testing.assert_close(load_weights(second.checkpoint), load_weights(first))


def test_a_changed_or_missing_base_is_refused(corpus, base, site):
    run = choose_run(recipe := lora_recipe(corpus, base), site)
    checkpoint = train_until(2, recipe, site) / "checkpoints/step-00000002"
    checkpoint_in(base, 128, norm_eps=1e-3)
    for problem in ("have changed", "is missing"):
        for use in (lambda: load_model(checkpoint), lambda: launch(run, site)):
            with pytest.raises(UserError, match=f"{base}, .*{problem}"):
                use()
        shutil.rmtree(base, ignore_errors=True)


def test_a_checkpoint_that_is_an_adapters_base_is_neither_pruned_nor_removed(corpus, site):
    recipe = small_recipe(corpus, schedule__steps=6, train__checkpoint_every=2, train__keep_checkpoints=1)
    run_dir = train_until(2, recipe, site)
    adapted = train(lora_recipe(corpus, run_dir / "checkpoints/step-00000002"), site)
    assert saved_steps(train(recipe, site).run_dir) == [2, 6]
    with pytest.raises(UserError, match=f"base model of LoRA runs.*{adapted.run_dir.name}"):
        remove_run(site, run_dir.name, lambda *_: None)
    assert load_model(adapted.checkpoint)


def test_what_has_no_adapter_for_peft_is_refused(corpus, base, site, tmp_path):
    with pytest.raises(UserError, match="no adapter"):
        export_adapter(base, tmp_path / "adapter")
    checkpoint = train(lora_recipe(corpus, base), site).checkpoint
    with pytest.raises(UserError, match="paper's architecture"):
        export_adapter(checkpoint, tmp_path / "adapter")
    with pytest.raises(UserError, match="new or empty folder"):
        export_adapter(checkpoint, base)


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"model__from_pretrained": None}, "needs model.from_pretrained"),
        ({"train__optimizer": "muon"}, "freezes"),
        ({"train__weights": "all"}, "lora_rank has no effect"),
    ],
)
def test_settings_that_do_not_go_with_lora_are_refused(changes, told, corpus):
    with pytest.raises(UserError, match=told):
        lora_recipe(corpus, "some/model", **changes)


def test_lora_has_its_own_defaults_and_its_rank_is_no_part_of_other_runs(corpus):
    recipe = resolved(lora_recipe(corpus, "some/model", train__lr=None))
    assert (recipe.train.lr, recipe.train.weight_decay, identity(recipe)["train.lora_rank"]) == (3e-4, 0, 4)
    assert "train.lora_rank" not in identity(small_recipe(corpus))
