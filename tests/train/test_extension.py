"""Skipped positions, distillation and LongRoPE."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ddpipe.errors import UserError
from ddpipe.eval import held_out, loading
from ddpipe.jobs.pipeline import choose_run
from ddpipe.jobs.runs import remove_run
from ddpipe.layout.holdout import HeldOut
from ddpipe.model.hub import hub_config
from ddpipe.model.loss import PADDING
from ddpipe.model.transformer import Transformer
from ddpipe.ranks.world import ALONE
from ddpipe.recipe import Site
from ddpipe.recipe.training import ModelSettings
from ddpipe.runs.manifest import read_manifest
from ddpipe.runs.models import with_positions
from ddpipe.runs.weights import load_weights, pretrained_weights
from ddpipe.train.extension import with_skips
from ddpipe.train.launch import launch
from ddpipe.train.memory_probe import synthetic_batch
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep
from tests.chats import chat_tokenizer, random_chats, save_chats
from tests.model.test_pretrained import llama_in
from tests.train.runs import assert_identical, assert_near, course, lines, saved_steps, small_recipe, train, train_until

LONGROPE = {"rope_type": "longrope", "factor": 4}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its context is 128."""
    torch.manual_seed(0)
    return str(llama_in(tmp_path_factory.mktemp("base")))


def extension(base, corpus, **changes):
    settings = {"model__from_pretrained": base, "model__rope_scaling": LONGROPE, "model__context_length": 512}
    settings |= {"train__distill": 4, "train__lr": 0.003, "schedule__steps": 6}
    settings |= {"data__holdout": 0.2, "eval__held_out_tokens": 4096, "eval__every": 6}
    return small_recipe(corpus, **settings | changes)


def test_skips_reach_every_distance_keep_the_order_and_do_not_depend_on_the_other_rows():
    batch = synthetic_batch(2000, 16, 4096)
    positions = with_skips(batch, 64).position_ids
    assert (positions[:, 0] == 0).all() and (positions.diff() >= 1).all() and ((positions.diff() > 1).sum(1) <= 1).all()
    assert set((positions[:, :, None] - positions[:, None]).abs().unique().tolist()) == set(range(64))
    half = type(batch)(0, batch.inputs[1000:], batch.targets[1000:], 1, 16)
    assert torch.equal(with_skips(half, 64).position_ids, positions[1000:])


def test_each_packed_sequence_skips_on_its_own_whatever_the_other_rows():
    batch = synthetic_batch(2000, 16, 4096, (np.arange(2000)[:, None] * 16 + [1, 10]).flatten())
    positions = with_skips(batch, 64).position_ids
    single, *sequences = positions.tensor_split([1, 10], 1)
    assert (single == 0).all()
    for part in sequences:
        assert (part[:, 0] == 0).all() and (part.diff() >= 1).all() and ((part.diff() > 1).sum(1) <= 1).all()
        assert set(part.unique().tolist()) == set(range(64))
    half = replace(batch, inputs=batch.inputs[1000:], cu_seqlens=batch.cu_seqlens[:3001])
    assert torch.equal(with_skips(half, 64).position_ids, positions[1000:])


@pytest.mark.parametrize("can_mask", [True, False])
def test_packed_rows_train_as_their_sequences_would_alone_at_the_skipped_positions(can_mask, base):
    config = with_positions(hub_config(base), ModelSettings(rope_base=1e5), 512)
    train_step = TrainStep(Work(config, 128, {64: 1}, context_length=512), Site(), ALONE, dtype=torch.float32, z_loss=0)
    train_step.load_pretrained(base, 0)
    train_step.model.can_mask = can_mask
    train_step.accumulate(batch := synthetic_batch(2, 64, 4096, np.array([20, 100])))
    model, positions = Transformer(config), with_skips(batch, 512).position_ids
    model.load_state_dict(train_step.weights())
    parts = (tensor.view(1, -1).tensor_split([20, 64, 100], 1) for tensor in (batch.inputs, batch.targets, positions))
    for inputs, targets, places in zip(*parts, strict=True):
        (F.cross_entropy(model(inputs, positions=places)[0], targets[0], reduction="sum") / 128).backward()
    for name, weight in model.named_parameters():
        assert (train_step.parameters[name].grad - weight.grad).norm() < 1e-4 * weight.grad.norm(), name


def test_conversations_in_the_longest_bucket_reach_the_new_context(base, corpus, site, tmp_path, monkeypatch):
    reached, loss = [], Transformer.loss

    def watched(model, inputs, targets, z_loss, segments, positions, execution):
        reached.append(int(positions.max()) * bool(segments))
        return loss(model, inputs, targets, z_loss, segments, positions, execution)

    monkeypatch.setattr(Transformer, "loss", watched)
    source = {"path": str(save_chats(tmp_path / "chats.jsonl", random_chats(150, 20))), "messages_field": "messages"}
    chats = {"data__tokenizer": chat_tokenizer(tmp_path / "tokenizer", "plain"), "data__sources": [source]}
    train(small_recipe(corpus, model__context_length=512, schedule__mixture="natural", **chats), site)
    assert 400 < max(reached) < 512


def test_a_teacher_is_neither_pruned_nor_removed(corpus, site):
    recipe = small_recipe(corpus, schedule__steps=6, train__checkpoint_every=2, train__keep_checkpoints=1)
    run_dir = train_until(2, recipe, site)
    teacher = str(run_dir / "checkpoints/step-00000002")
    student = small_recipe(corpus, model__from_pretrained=teacher, train__distill=1, schedule__steps=6)
    name = train_until(3, student, site).name
    assert saved_steps(train(recipe, site).run_dir) == [2, 6]
    with pytest.raises(UserError, match=name):
        remove_run(site, run_dir.name, lambda *_: None)
    assert train(student, site).steps == 6


def test_a_short_step_has_the_gradient_of_the_divergence_from_the_pretrained_model(base):
    old = hub_config(base)
    new = with_positions(old, ModelSettings(rope_base=1e5), 256)
    work = Work(new, 256, {64: 1, 256: 1}, distill=4)
    train_step = TrainStep(work, Site(micro_batch=128), ALONE, dtype=torch.float32)
    train_step.load_pretrained(base, 0)
    train_step.keep_as_teacher(old)
    train_step.step(synthetic_batch(1, 256, 4096), 0.01)
    teacher, student = Transformer(old), Transformer(new)
    teacher.load_state_dict(pretrained_weights(base))
    student.load_state_dict(train_step.weights())

    batch = synthetic_batch(4, 64, 4096)
    batch.targets[0, 40:] = PADDING
    real = batch.targets != PADDING
    ours, theirs = (model(batch.inputs)[real].log_softmax(1) for model in (student, teacher))
    (4 * F.kl_div(ours, theirs.detach(), log_target=True, reduction="sum") / 256).backward()
    loss = train_step.accumulate(batch)
    assert loss.item() == pytest.approx(F.nll_loss(ours, batch.targets[real], reduction="sum").item() / 256)
    for name, weight in student.named_parameters():
        assert (train_step.parameters[name].grad - weight.grad).norm() < 1e-3 * weight.grad.norm(), name
    torch.testing.assert_close(train_step.weights(), student.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("weights", ["rotary", "lora"])
def test_an_extension_resumes_exactly_and_is_scored_on_its_whole_context(weights, base, corpus, site, tmp_path):
    recipe = extension(base, corpus, train__weights=weights)
    train_until(3, recipe, site)
    assert_identical(result := train(recipe, site), train(recipe, Site(workspace=tmp_path / "unbroken")))
    assert read_manifest(result.checkpoint).config.max_length == 512
    assert lines(result.run_dir, "held_out.jsonl")[-1]["by_position"][-1]["end"] == 512


@pytest.mark.slow
def test_two_ranks_that_split_its_rows_extend_as_one_does(base, corpus, site, tmp_path):
    recipe = extension(base, corpus, schedule__tokens_per_step=128, train__lr=0.001)
    two = Site(workspace=tmp_path / "two", nproc=2, shard_group=2)
    found, alone = launch(choose_run(recipe, two), two), train(recipe, site)
    torch.testing.assert_close(course(found.run_dir), course(alone.run_dir), rtol=1e-3, atol=0)
    assert_near(load_weights(found.checkpoint), load_weights(alone.checkpoint))
    losses = (lines(run.run_dir, "held_out.jsonl")[-1]["loss"] for run in (found, alone))
    assert np.ptp(list(losses)) < 1e-5


@torch.no_grad()
def test_short_texts_and_the_starts_of_long_ones_are_scored_at_longropes_short_frequencies(base, monkeypatch):
    monkeypatch.setattr(held_out, "SHORT", 64)
    model = replace(loading.load(base, torch.device("cpu"), rope_scaling=LONGROPE), max_length=512)
    for weight in model.network.parameters():
        weight *= 3  # or positions would hardly matter
    texts = [np.random.default_rng(length).integers(4096, size=length) for length in (400, 100)]
    found = held_out.held_out_loss(model, [HeldOut(str(len(text)), text) for text in texts])["by_source"]

    def alone(text):
        row = torch.tensor([[(model.bos_ids or model.ends)[0], *text]])
        return model.network.token_losses(row[:, :-1], row[:, 1:])[0].double()

    assert abs(alone(texts[0])[:64].mean() - alone(texts[0][:64]).mean()) > 1e-4
    for text in texts:
        assert found[str(len(text))]["loss"] == pytest.approx(alone(text).mean().item(), abs=1e-5)
        assert found[str(len(text))]["short_loss"] == pytest.approx(alone(text[:64]).mean().item(), abs=1e-5)


@torch.no_grad()
def test_a_cache_that_crosses_longropes_switch_gives_the_logits_of_the_whole_sequence(base):
    model = loading.load(base, torch.device("cpu"), rope_scaling=LONGROPE)
    tokens = torch.randint(4096, (2, 140), generator=torch.Generator().manual_seed(0))
    cache = model.new_cache(tokens[:, :120], 20)
    for start, end in [(0, 120), (120, 128), (128, 129), (129, 140)]:
        every = torch.ones(2, end, dtype=torch.bool)
        whole = model.logits_at(tokens[:, :end], every, None).unflatten(0, (2, end))[:, start:].flatten(0, 1)
        assert (model.logits_at(tokens[:, start:end], every[:, start:], cache) - whole).abs().max() < 1e-5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model__context_length": 128}, "must be above layout.max_length"),
        ({"layout__kind": "concat"}, "needs `layout.kind: decompose`"),
        ({"model__rope_scaling": LONGROPE | {"long_factor": [1, 2]}}, "one for each frequency"),
        ({"model__rope_scaling": LONGROPE | {"long_factor": 2}}, "a list of positive numbers"),
    ],
)
def test_settings_that_would_do_nothing_or_do_not_fit_are_refused(changes, cause, base, corpus, site):
    with pytest.raises(UserError, match=cause):
        choose_run(extension(base, corpus, **changes), site)
