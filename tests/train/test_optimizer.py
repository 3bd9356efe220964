"""Muon, and the learning rate schedule."""

import numpy as np
import pytest
import torch

from ddpipe.errors import UserError
from ddpipe.jobs.comparison import arm_recipes
from ddpipe.jobs.pipeline import plan_recipe
from ddpipe.model.parameter_groups import UNIFORM, scaled
from ddpipe.model.transformer import Transformer
from ddpipe.recipe import Site, load_recipe
from ddpipe.recipe.files import packaged_recipes
from ddpipe.recipe.training import ModelSettings
from ddpipe.report.plan import plan_summary
from ddpipe.runs.models import model_config
from ddpipe.runs.settings import resolved
from ddpipe.runs.weights import load_weights
from ddpipe.schedule.learning_rate import lr_schedule
from ddpipe.train.optimizer import Muon
from tests.helpers import recipe_for
from tests.train.batches import served
from tests.train.runs import (
    CPU,
    DEFAULTS,
    assert_identical,
    assert_near,
    lines,
    plain_loss,
    small_recipe,
    train,
    train_until,
    training,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_follows_torchs_on_each_matrix_and_adamw_on_the_rest(dtype):
    torch.manual_seed(0)
    model = Transformer(model_config(ModelSettings(preset="tiny", heads=4, kv_heads=2), 256, 64))
    ours, rows = dict(model.named_parameters()), {"qkv": [64, 32, 32], "gate_up": [256, 256]}
    theirs = {
        name: [
            part.detach().clone().requires_grad_() for part in fused.split(rows.get(name.split(".")[-2], len(fused)))
        ]
        for name, fused in ours.items()
    }
    first = {name: weight.detach().clone() for name, weight in ours.items()}
    blocks = [part for name, parts in theirs.items() for part in parts if "blocks" in name and part.ndim == 2]
    tables = [theirs[name][0] for name in ("embedding.weight", "head.weight")]
    gains = [part for parts in theirs.values() for part in parts if part.ndim == 1]
    references = [
        torch.optim.Muon(blocks, 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            [{"params": tables}, {"params": gains, "weight_decay": 0}], 0.01, (0.8, 0.9), weight_decay=0.5
        ),
    ]
    groups = {name: UNIFORM[role] for name, role in model.parameter_groups().roles.items()}
    optimizer = Muon(ours, groups, 0.5, (0.8, 0.9), model.parameter_groups().matrices, CPU.process_group(1), dtype)
    for divisor in (1.0, 9.0, 1.0):
        for name, weight in ours.items():
            weight.grad = torch.randn_like(weight)
            for part, gradient in zip(theirs[name], weight.grad.split(list(map(len, theirs[name]))), strict=True):
                part.grad = gradient / divisor
        optimizer.update(0.01, torch.tensor(divisor))
        for reference in references:
            reference.step()
    for name, weight in ours.items():
        expected = torch.cat(theirs[name])
        rounding = 0.03 if name in model.parameter_groups().matrices else 1e-4  # torch's iterates in bf16
        assert (weight - expected).norm() < rounding * (expected - first[name]).norm(), name


@pytest.fixture(scope="module")
def recipe(corpus):
    shape = {"model__heads": 4, "model__kv_heads": 2, "schedule__tokens_per_step": 768}
    return small_recipe(corpus, schedule__steps=6, **shape, **DEFAULTS)


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    return train(recipe, Site(workspace=tmp_path_factory.mktemp("unbroken")))


def test_the_defaults_train_as_torchs_optimizers_do_with_the_manuals_groups(corpus, site):
    recipe = small_recipe(corpus, schedule__steps=6, train__lr=0.01, **DEFAULTS)
    result = train(recipe, site)
    model = Transformer(model_config(recipe.model, 4096, 128))
    model.load_state_dict(dict(model.initial_weights(0, CPU.device, scaled(64))))
    first = {name: weight.clone() for name, weight in model.state_dict().items()}
    deviations = {name.removeprefix("blocks.1."): float(weight.std()) for name, weight in first.items()}
    expected = {"embedding": 0.8, "head": 0.001, "qkv": 1 / 8, "gate_up": 0.4 / 8, "out": 0, "down": 0}
    assert {name: deviations[f"{name}.weight"] for name in expected} == pytest.approx(expected, rel=0.04)

    def named(*words):
        return [weight for name, weight in model.named_parameters() if name.split(".")[-2] in words]

    multiples = {("embedding",): 8, ("head",): 0.8, ("query_norm", "key_norm"): 4}
    multiples[("norm", "attention_norm", "mlp_norm")] = 0.2
    groups = [{"params": named(*words), "multiple": multiple} for words, multiple in multiples.items()]
    adamw = torch.optim.AdamW(groups, betas=(0.8, 0.95), weight_decay=0)
    rows = {"qkv": 64, "gate_up": 256, "out": 64, "down": 64}
    matrices = {
        part: (weight, at)
        for kind, size in rows.items()
        for weight in named(kind)
        for at, part in enumerate(weight.detach().split(size))
    }
    muon = torch.optim.Muon(
        [{"params": list(matrices), "multiple": 1}], weight_decay=0.1, adjust_lr_fn="match_rms_adamw"
    )
    batches = served(plan_recipe(recipe, site), site)
    for batch, line in zip(batches, lines(result.run_dir), strict=True):
        plain_loss(model, batch)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for part, (weight, at) in matrices.items():
            part.grad = weight.grad.split(len(part))[at]
        for group in (*adamw.param_groups, *muon.param_groups):
            group["lr"] = line["lr"] * group["multiple"]
        adamw.step(), muon.step(), model.zero_grad()
    for name, weight in load_weights(result.checkpoint).items():  # torch's Muon iterates in bf16
        # AdamW magnifies that rounding where a gradient is almost zero, and one such gain would dominate its vector.
        size = torch.median if weight.ndim == 1 else torch.norm
        assert size((weight - model.state_dict()[name]).abs()) < 0.1 * size((weight - first[name]).abs()), name


def test_the_default_learning_rate_falls_with_the_width_and_rises_with_the_batch(corpus):
    def lr(**changes):
        return resolved(recipe_for(corpus, **{"schedule__tokens_per_step": 2048} | changes)).train.lr

    assert (lr(), lr(model__width=128), lr(schedule__tokens_per_step=2**15)) == (0.019, 0.0094, 0.029)
    assert lr(model__preset="160m", schedule__tokens_per_step=2**19) == 0.0036
    assert lr(model__width=128, train__lr=0.5) == 0.5


@pytest.mark.parametrize("size", [None, "cpu"])
def test_the_papers_recipes_keep_the_papers_choices(size):
    published = {"tiny": (0.01, 0.033), "160m": (5e-3, 0.033), "410m": (4e-3, 0.066), "1b": (3e-3, 0.1)}
    published |= {"3b": (2e-3, 0.1), "7b": (1e-3, 0.1)}
    for name in (name for name in packaged_recipes() if name.startswith("paper/")):
        for [recipe] in arm_recipes(load_recipe(name, [f"size={size}"] * bool(size))).values():
            model, train = (recipe := resolved(recipe)).model, recipe.train
            lr, weight_decay = published[model.preset]
            assert (train.lr, train.weight_decay) == (0.01 if "stability" in name else lr, weight_decay), name
            assert (model.architecture, train.optimizer, train.parameter_groups) == ("paper", "adamw", "uniform")
            assert (train.lr_schedule, train.betas, recipe.layout.remainder) == ("cosine", (0.9, 0.95), "drop")
            assert not (recipe.data.deduplicate or recipe.schedule.keep_source_shares)


def test_muon_resumes_bit_for_bit(recipe, unbroken, site):
    train_until(2, recipe, site)
    assert_identical(train(recipe, site), unbroken)


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_ranks_that_share_out_the_matrices_go_on_as_one_would(ranks, recipe, unbroken, site):
    """Three ranks hold unequal rows, and are more than there are layers."""
    folder = train_until(2, recipe, site)
    with training(recipe, site, "--nproc", str(ranks)) as process:
        assert process.wait() == 0, process.log.read_text()
    assert_near(load_weights(folder / "checkpoints/step-00000006"), load_weights(unbroken.checkpoint))
    assert (folder / "samples.json").read_text() == (unbroken.run_dir / "samples.json").read_text()


@pytest.mark.parametrize("cooldown, cycles, cooling", [(0.2, 8, 24), (0.1, 8, 12), (1, 8, 12), (40, 4, 48), (0, 8, 0)])
def test_a_cool_down_is_whole_cycles_and_so_has_the_runs_mixture(cooldown, cycles, cooling, corpus, site):
    changes = {"train__lr_schedule": "wsd", "train__cooldown": cooldown, "train__warmup": 4}
    recipe = small_recipe(corpus, schedule__steps=96, schedule__cycles=cycles, **changes)
    plan = plan_recipe(recipe, site)
    rates = np.array([lr_schedule(recipe.train, recipe.schedule, plan, 1).at(step) for step in range(96)])
    assert rates[: 96 - cooling].tolist() == [0.25, 0.5, 0.75] + [1] * (93 - cooling)
    assert np.diff(np.append(rates[95 - cooling :], 0)) == pytest.approx(-1 / (cooling + 1))
    assert sorted(plan.lengths[96 - cooling :]) == sorted([32, 64, 128] * (cooling // 3))
    summary = plan_summary(recipe, plan, site)
    assert summary["cooldown_steps"] == cooling
    assert any("whole cycles" in warning for warning in summary["warnings"]) == (cooldown == 1)


@pytest.mark.parametrize("short_stage", [None, {"length": 32, "share": 0.75}])
def test_a_baselines_cool_down_is_as_long_as_asked(short_stage, corpus, site):
    changes = {"layout__kind": "concat", "layout__short_stage": short_stage, "train__lr_schedule": "wsd"}
    recipe = small_recipe(corpus, schedule__steps=100, **changes)
    assert lr_schedule(recipe.train, recipe.schedule, plan_recipe(recipe, site), 1).cooldown == 50


@pytest.mark.parametrize(
    "shape, cause", [({"heads": 3}, "Use 1, 2, 4, 8, 16, 32"), ({"heads": 4, "kv_heads": 3}, "Use 1, 2, 4\\.")]
)
def test_heads_that_do_not_fit_are_refused_with_those_that_do(shape, cause):
    with pytest.raises(UserError, match=cause):
        model_config(ModelSettings(preset="tiny", **shape), 256, 64)
