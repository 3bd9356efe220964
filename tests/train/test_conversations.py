"""Conversations from the plan to the loss. `encode` is compared with transformers in tests/data."""

import itertools
from collections import Counter
from dataclasses import replace

import pytest
import torch

import ddpipe
from ddpipe.data.snapshot import new_documents
from ddpipe.eval import loading
from ddpipe.eval.held_out import held_out_loss
from ddpipe.jobs.pipeline import choose_run, pipeline
from ddpipe.layout.holdout import validation_documents
from ddpipe.recipe import Site, override
from ddpipe.runs.weights import load_model
from ddpipe.schedule.rows import trace_step
from ddpipe.store.files import Store
from tests.chats import END, START, chat_tokenizer, random_chats, save_chats, turns
from tests.data.test_conversations import encode
from tests.helpers import ddpipe_json, recipe_for
from tests.train.runs import as_if_trained, lines, small_recipe, train, training


@pytest.fixture
def mixed(tmp_path, corpus):
    """Returns each conversation's targets by its ids, and the settings that mix them with text."""

    def make(count=150, most_words=60, weights=(None, None)):
        folder, chats = chat_tokenizer(tmp_path / "tokenizer", "plain"), random_chats(count, most_words)
        sources = [
            {"path": str(save_chats(tmp_path / "chats.jsonl", chats)), "messages_field": "messages"},
            {"path": str(corpus / "paragraphs.jsonl")},
        ]
        sources = [source | {"weight": weight} for source, weight in zip(sources, weights, strict=True)]
        return dict(expected(folder, messages) for messages in chats), {
            "data__tokenizer": folder,
            "data__sources": sources,
        }

    return make


def expected(folder, messages):
    ids, mask, _ = encode(folder, messages)
    return tuple(ids), [id if is_target else -100 for id, is_target in zip(ids[1:], mask[1:], strict=True)] + [-100]


def segments(batch):
    edges = batch.cu_seqlens.tolist() if batch.cu_seqlens is not None else range(0, 1025, batch.inputs.size(1))
    inputs, targets = batch.inputs.flatten().tolist(), batch.targets.flatten().tolist()
    return [(tuple(inputs[start:end]), targets[start:end]) for start, end in itertools.pairwise(edges)]


def conversations_in(batches, known):
    start = next(iter(known))[0]
    return [segment for batch in batches for segment in segments(batch) if segment[0][:1] == (start,)]


def assert_ledger_counts(batches, plan):
    ledger, targets = plan.ledger.columns(), sum(int((batch.targets >= 0).sum()) for batch in batches)
    assert ledger["trained"] == targets == sum(batch.step_targets for batch in batches)
    assert ledger["trained"] + ledger["context_only"] + ledger["padding"] == plan.steps * plan.tokens_per_step
    beside = ("read", "repeated", "padding", "ancestors")
    assert sum(count for name, count in ledger.items() if name not in beside) == ledger["read"]
    assert min(ledger.values()) >= 0


@pytest.mark.parametrize(
    "layout",
    [
        {"layout__min_length": 64},
        {"layout__min_length": 64, "layout__remainder": "drop", "layout__lead": "start"},
        {"layout__kind": "concat"},
        {"layout__kind": "skyladder"},
    ],
)
def test_conversations_are_whole_segments_whose_answers_are_targets_on_any_number_of_ranks(layout, mixed, site):
    known, settings = mixed()
    dataset = ddpipe.Dataset(recipe := recipe_for("-", **settings | layout), site.workspace)
    batches = list(dataset)
    found = conversations_in(batches, known)
    assert all(known[ids] == targets for ids, targets in found) and len(dict(found)) == len(found) > 120
    assert max(map(len, known)) > 128, "some do not fit the shorter rows"
    assert_ledger_counts(batches, dataset.plan)
    ledger = dataset.plan.sources["chats"]
    assert ledger.context_only == sum(targets.count(-100) for _, targets in found) and not ledger.too_short

    ranks = [ddpipe.batches(recipe, site.workspace, rank, 2) for rank in (0, 1)]
    for whole, *halves in zip(batches, *ranks, strict=True):
        assert torch.equal(torch.cat([half.targets for half in halves]), whole.targets)
        assert {half.step_targets for half in halves} == {whole.step_targets}

    traced = [span for step in range(len(batches)) for span in trace_step(dataset.plan, site, step)]
    assert sum(span.targets for span in traced) == dataset.plan.ledger.trained
    span = next(span for span in traced if span.source == "chats")
    assert span.text.startswith(f"{START}user\n{span.record - 1} ")
    assert span.target_texts == [turn["content"] + END for turn in random_chats(150, 60)[span.record - 1][1::2]]


def test_a_weight_is_the_share_of_the_rows(mixed, site):
    recipe = recipe_for("-", **mixed(weights=(1, 3))[1], layout__min_length=256, schedule__steps=16)
    assert Counter(name for batch in ddpipe.batches(recipe, site.workspace) for name in batch.sources) == {
        "chats": 16,
        "paragraphs": 48,
    }


def test_a_conversation_that_is_too_long_is_cut_and_loses_no_target(tmp_path, site):
    folder, messages = chat_tokenizer(tmp_path / "tokenizer", "plain"), turns("the " * 150, "of a name " * 50)
    source = {"path": str(save_chats(tmp_path / "c.jsonl", [messages])), "messages_field": "messages"}
    sizes = {"layout__min_length": 64, "layout__max_length": 64, "schedule__tokens_per_step": 64}
    dataset = ddpipe.Dataset(recipe_for("-", data__tokenizer=folder, data__sources=[source], **sizes), site.workspace)

    def pairs(inputs, targets):
        return Counter(pair for pair in zip(inputs, targets, strict=True) if pair[1] >= 0)

    served = [pairs(batch.inputs[0].tolist(), batch.targets[0].tolist()) for batch in dataset]
    assert all(served) and sum(served, Counter()) == pairs(*expected(folder, messages))
    assert_ledger_counts(list(dataset), dataset.plan)
    assert any("1 of the conversations are longer" in warning for warning in dataset.plan.warnings)


def test_a_branch_gets_the_conversations_that_its_parent_left(mixed, site):
    known, settings = mixed()
    recipe = recipe_for("-", **settings, layout__min_length=64, schedule__curriculum="uniform")
    run, _ = as_if_trained(recipe, site, 16)
    before = dict(conversations_in(itertools.islice(ddpipe.batches(recipe, site.workspace), 16), known))
    branch = override(recipe, {"train.branch": {"run": run.name, "step": 16}, "name": "branch"})
    after = dict(conversations_in(ddpipe.batches(branch, site.workspace), known))
    assert before and after and not before.keys() & after.keys() and all(known[ids] == after[ids] for ids in after)


def test_new_conversations_in_a_file_that_grew_keep_their_masks(mixed, site):
    with pipeline(site, spawn=False) as stages:
        old = stages.tokenize(recipe_for("-", **mixed(count=5)[1])).snapshot
        known, settings = mixed(count=7)
        new = new_documents(stages.executor, stages.tokenize(recipe_for("-", **settings)).snapshot, old.id)
        found = validation_documents(stages.store, new.id, 10**6, 10**6)
    assert {tuple(tokens): [*map(bool, mask[1:]), False] for _, tokens, mask in found} == {
        ids: [target >= 0 for target in known[ids]] for ids in list(known)[5:]
    }


def test_training_and_all_scores_count_only_the_answers_and_the_model_learns_to_stop(tmp_path, site):
    folder = chat_tokenizer(tmp_path / "tokenizer", "plain")
    chats = [turns(f"{number} " + "the " * (number % 9), "a name") for number in range(200)]
    source, others = ({"path": str(tmp_path / name), "messages_field": "messages"} for name in ("a.jsonl", "b.jsonl"))
    save_chats(tmp_path / "a.jsonl", chats), save_chats(tmp_path / "b.jsonl", validation := random_chats(5, 9))
    settings = {"data__tokenizer": folder, "data__sources": [source], "data__holdout": 0.1, "schedule__steps": 30}
    recipe = small_recipe("-", **settings, layout__max_length=64, layout__min_length=64, eval__validation={"b": others})
    result, run_dir = train(recipe, site), choose_run(recipe, site).folder(site)
    model, scores = load_model(result.checkpoint)[0], lines(run_dir, "held_out.jsonl")[-1]

    def loss_of(pairs):
        logits = torch.cat([model(torch.tensor([ids]))[0] for ids, _ in pairs])
        targets = torch.tensor([target for _, targets in pairs for target in targets])
        return pytest.approx(torch.nn.functional.cross_entropy(logits, targets).item(), abs=1e-4)

    assert scores["validation"]["b"]["loss"] == loss_of([expected(folder, messages) for messages in validation])
    held_out = list(ddpipe.Dataset(recipe, site.workspace).held_out())
    rows = [pair for batch in held_out for pair in zip(batch.inputs.tolist(), batch.targets.tolist(), strict=True)]
    assert scores["loss"] == loss_of(rows) and scores["tokens"] == 3 * len(rows)
    assert sum(span["tokens"] for span in scores["by_position"]) == scores["tokens"]

    # As a model of transformers is scored: through its logits.
    ours = loading.load(str(result.checkpoint), torch.device("cpu"))
    documents = validation_documents(Store.of(site), choose_run(recipe, site).validation, 10**6, 64)
    through_logits = held_out_loss(replace(ours, network=None), documents)
    assert through_logits["loss"] == pytest.approx(scores["validation"]["b"]["loss"], abs=1e-4)

    flags = "--chat", "--prompt", "7 the", "--temperature", 0, "--workspace", site.workspace
    assert ddpipe_json("sample", result.checkpoint, *flags) == {"prompt": "7 the", "text": "a name", "stopped": True}


@pytest.mark.slow
def test_two_ranks_have_the_losses_of_one_though_their_targets_differ_in_number(mixed, site, tmp_path):
    settings = {"layout__max_length": 256, "layout__min_length": 64, "schedule__steps": 6, "data__holdout": 0.05}
    recipe = small_recipe("-", **mixed(weights=(1, 1))[1], **settings, eval__every=6, eval__held_out_tokens=2048)
    alone = train(recipe, Site(workspace=tmp_path / "alone")).run_dir
    with training(recipe, site, "--nproc", "2") as process:
        assert process.wait(300) == 0, process.log.read_text()
    for name in ("metrics.jsonl", "held_out.jsonl"):
        ours, exact = (
            [line["loss"] for line in lines(run, name)] for run in (choose_run(recipe, site).folder(site), alone)
        )
        assert ours and ours == pytest.approx(exact, rel=1e-4)
