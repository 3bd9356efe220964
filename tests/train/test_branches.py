"""Branches. Every id in the counted corpus is unique, so an input with its target names one token."""

import itertools
import logging
import random
import shutil

import numpy as np
import pytest
import torch

import ddpipe
from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, plan_recipe, trained_plan
from ddpipe.jobs.runs import list_runs, remove_run
from ddpipe.jobs.upkeep import collect_garbage, verify
from ddpipe.model.config import ModelConfig
from ddpipe.recipe import load_recipe, override
from ddpipe.report import experiment_report
from ddpipe.report.results import Results
from ddpipe.runs.manifest import read_manifest
from ddpipe.runs.run import Run
from ddpipe.runs.weights import load_model, load_weights
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from tests.helpers import counting_corpus, jsonl, write
from tests.train.batches import LAYOUTS, served
from tests.train.runs import (
    as_if_trained,
    assert_identical,
    assert_near,
    lines,
    plain_loss,
    saved_steps,
    small_recipe,
    train,
    train_until,
)


def tokens_of(batches):
    pairs = (zip(b.inputs.ravel().tolist(), b.targets.ravel().tolist(), strict=True) for b in batches)
    return [pair for pair in itertools.chain.from_iterable(pairs) if pair[1] != -100]


def regroup(tmp_path, documents, generation):
    """The corpus grows, and its old documents move to other files, in another order."""
    rng = np.random.default_rng(generation)
    documents += counting_corpus(
        tmp_path / "new", 2 + rng.lognormal(4, 1, 60).astype(int), 600_000 + 50_000 * generation
    )
    short = [documents[at] for at in rng.permutation(len(documents)) if not 500_000 <= documents[at][0] < 600_000]
    write(tmp_path / "short" / "ids.ds", np.concatenate(short).astype("<u4").tobytes())
    write(tmp_path / "short" / "ids.ds.index", np.cumsum(list(map(len, short))).astype("<u8").tobytes())


@pytest.mark.parametrize("seed", range(20))
def test_no_branch_trains_on_a_token_of_its_ancestors_whatever_changes(seed, counted, site, tmp_path):
    (documents, make), rng = counted(seed), random.Random(seed)
    used, branch, names = set(), None, [list(LAYOUTS)[seed % len(LAYOUTS)], *rng.choices(list(LAYOUTS), k=2)]
    for generation, name in enumerate(names):
        changes = {"seed": rng.randrange(2), "schedule__steps": 16, "data__holdout": 0.1, **LAYOUTS[name]}
        changes |= {"layout__min_length": rng.choice([4, 8]), "layout__max_length": rng.choice([64, 128, 256])}
        weights = {"data__sources__0__weight": 1, "data__sources__1__weight": rng.randint(1, 2)}
        changes |= rng.choice([{}, weights, {} if name == "join" else {"schedule__mixture": {16: 1, 32: 1}}])
        if generation and rng.random() < 0.5:
            regroup(tmp_path, documents, generation)
        step, skip = rng.randint(1, 16), rng.choice([0, 3])
        run, plan = as_if_trained(make(name=f"g{generation}", train__branch=branch, **changes), site, step)

        batches, ledger = served(plan, site), plan.ledger
        tokens = tokens_of(batches)
        assert len(tokens) == len(set(tokens)) == ledger.trained
        assert not used & set(tokens)
        assert set(tokens) <= {pair for ids in documents for pair in itertools.pairwise([999_999, *ids])}
        assert ledger.ancestors == len(used) <= ledger.unused
        assert ledger.read == ledger.trained + ledger.held_out + ledger.too_short + ledger.unused
        used |= set(tokens_of(batches[: step + skip]))
        branch = {"run": run.name, "step": step, "skip": skip}


def test_a_branch_with_no_budget_takes_all_that_its_parent_left(counted, site):
    make = counted()[1]
    _, whole = as_if_trained(make(name="trunk"), site, 40)
    rest = plan_recipe(make(train__branch={"run": "trunk"}), site)
    assert rest.steps == pytest.approx(whole.steps - 40, abs=3)  # each bucket may end in a part of a step
    assert rest.ledger.unused - rest.ledger.ancestors < 4 * 256 and rest.ledger.too_short == 0
    assert trained_plan(make(train__branch={"run": "trunk"}), site, None).id == rest.id
    served_there = ddpipe.batches(make(train__branch={"run": "trunk"}), site.workspace)
    assert tokens_of(served_there) == tokens_of(served(rest, site))


def test_max_repeats_counts_the_passes_of_the_whole_chain(counted, site, caplog):
    make = counted()[1]
    steps = plan_recipe(make(), site).steps
    _, first = as_if_trained(make(name="first"), site, steps)
    second = make(name="second", schedule__steps=steps, train__branch={"run": "first"})
    with pytest.raises(
        UserError, match=f"leaves out the {first.ledger.trained:,} tokens that its ancestors trained on"
    ):
        plan_recipe(second, site)
    _, again = as_if_trained(override(second, {"schedule.max_repeats": 1}), site, steps)
    assert again.ledger.ancestors == first.ledger.trained
    assert "may train again on its ancestors' tokens" in caplog.text
    assert tokens_of(served(again, site))[:256] != tokens_of(served(first, site))[:256]
    third = make(schedule__steps=steps, train__branch={"run": "second"}, schedule__max_repeats=1)
    with pytest.raises(UserError, match="ancestors trained on"):
        plan_recipe(third, site)
    assert plan_recipe(override(third, {"schedule.max_repeats": 2}), site).passes_by(steps) == 3


def test_a_trunk_of_several_passes_is_rolled_back_within_its_own_max_repeats(counted, site):
    make = counted()[1]
    once = plan_recipe(make(), site).steps
    as_if_trained(make(name="trunk", schedule__max_repeats=3), site, once * 3 // 2)
    assert plan_recipe(make(schedule__max_repeats=3, train__branch={"run": "trunk"}), site).passes_by(10**6) == 4


def test_a_new_source_that_copies_used_documents_repeats_none_of_their_used_tokens(counted, site, tmp_path, caplog):
    documents, make = counted()
    used = set(tokens_of(served(as_if_trained(make(name="trunk", schedule__steps=40), site, 40)[1], site)))
    write(tmp_path / "best" / "ids.ds", np.concatenate(documents[::2]).astype("<u4").tobytes())
    write(tmp_path / "best" / "ids.ds.index", np.cumsum(list(map(len, documents[::2]))).astype("<u8").tobytes())
    sources = [{"path": str(tmp_path / name)} for name in ("short", "long", "best")]
    _, plan = as_if_trained(make(data__sources=sources, train__branch={"run": "trunk"}), site, 1)
    assert plan.sources["best"].trained and not used & set(tokens_of(served(plan, site)))
    assert "edited" not in caplog.text
    counting_corpus(tmp_path / "long", [len(ids) + 1 for ids in documents[300:]], start=600_000)
    choose_run(make(train__branch={"run": "trunk"}), site)
    assert "have since been removed, edited" in caplog.text


def test_a_branch_repeats_no_token_through_a_copy_that_its_parent_dropped(tmp_path, site):
    texts = [" ".join(f"w{at}x{word}" for word in range(40)) for at in range(12)]
    first, second = (write(tmp_path / name / "m.jsonl", jsonl(texts)).parent for name in "ab")
    sources = [{"path": str(first)}, {"path": str(second)}]
    recipe = override(small_recipe(first), {"data.sources": sources, "data.deduplicate": True, "data.holdout": 0})
    run, plan = as_if_trained(override(recipe, {"schedule.steps": 2, "schedule.max_repeats": 0}), site, 2)
    changes = {"name": "child", "train.branch": {"run": run.name, "step": 2}, "data.sources": sources[1:]}
    child = plan_recipe(override(run.recipe, changes | {"schedule.steps": 1}), site)
    assert child.ledger.ancestors == plan.ledger.trained > 0


def test_a_checkpoint_that_the_parent_saves_during_planning_changes_nothing(counted, site):
    make = counted()[1]
    as_if_trained(make(name="trunk"), site, 10)

    def meanwhile(stage, *_):
        if stage == "ancestors":
            as_if_trained(make(name="trunk"), site, 30)

    run = choose_run(make(train__branch={"run": "trunk"}), site, progress=meanwhile)
    assert run.parent_step == Plan.load(Store.of(site), run.plan).ancestors[0].steps == 10


def test_the_promise_outlasts_a_removed_ancestor_and_gc(counted, site, tmp_path):
    (documents, make), store = counted(), Store.of(site)
    first, plan = as_if_trained(make(name="first", schedule__steps=30), site, 30)
    used = set(tokens_of(served(plan, site)))
    regroup(tmp_path, documents, 1)
    second, plan = as_if_trained(make(name="second", schedule__steps=30, train__branch={"run": "first"}), site, 30)
    used |= set(tokens_of(served(plan, site)))
    with pytest.raises(UserError, match=f"needed by unfinished runs that branch from it: {second.name}"):
        remove_run(site, first.name, print)
    second.finish(store)
    remove_run(site, first.name, print)
    collect_garbage(site, dry_run=False)
    third = plan_recipe(make(train__branch={"run": "second"}), site)
    assert third.ledger.ancestors == len(used)
    assert not used & set(tokens_of(served(third, site)))
    assert verify(site, silent).missing == []


@pytest.fixture(scope="module")
def trunk_recipe(corpus):
    held = {"train__lr_schedule": "wsd", "train__cooldown": 0, "train__milestones": [4], "train__keep_checkpoints": 1}
    scored = {"data__holdout": 0.1, "eval__every": 4, "eval__held_out_tokens": 512, "schedule__max_repeats": 0}
    return small_recipe(corpus, name="trunk", train__checkpoint_every=3, **held, **scored)


@pytest.fixture(scope="module")
def trained(trunk_recipe, tmp_path_factory):
    return train(trunk_recipe, ddpipe.recipe.Site(workspace=tmp_path_factory.mktemp("trunk")))


@pytest.fixture
def trunk(trained, site):
    """The name of a finished run in this test's own workspace."""
    return (shutil.copytree(trained.run_dir.parents[1], site.workspace) / "runs" / trained.run_dir.name).name


def branch_of(recipe, branch, **changes):
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return override(recipe, {"name": "branch", "train.branch": branch, "train.milestones": []} | changes)


def test_a_branch_goes_on_as_one_optimizer_would_through_both_runs(trunk_recipe, trunk, site):
    result = train(branch_of(trunk_recipe, {"run": trunk, "step": 4}, schedule__steps=6, train__cooldown=3), site)
    run, store = Run.load(Store.of(site), result.run_dir.name), Store.of(site)
    steps = lines(site.workspace / "runs" / trunk)[:4] + lines(result.run_dir)
    batches = served(Plan.load(store, Run.load(store, trunk).plan), site)[:4] + served(Plan.load(store, run.plan), site)
    assert [line["step"] for line in steps[4:]] == list(range(6))
    assert [line["lr"] for line in steps[4:]] == pytest.approx([0.01, 0.01, 0.01, 0.0075, 0.005, 0.0025])

    model = type(load_model(result.checkpoint)[0])(ModelConfig.preset("tiny", 4096, 128))
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim == axes], "weight_decay": decay}
        for axes, decay in ((2, 0.033), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    for batch, line in zip(batches, steps, strict=True):
        plain_loss(model, batch)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for group in optimizer.param_groups:
            group["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    assert_near(load_weights(result.checkpoint), model.state_dict())

    assert Results.load(run, site).curve()[0].tolist() == [512 * (4 + 4), 512 * (4 + 6)]
    assert (
        f"{Run.load(store, trunk).recipe.name} #1 at 4"
        in experiment_report("branch", [Run.load(store, trunk), run], site).html
    )
    listed = [(run["state"], run["checkpoints"], run["with_optimizer"], run["parent"]) for run in list_runs(site)]
    assert listed == [("finished", [4, 12], [4, 12], None), ("finished", [6], [], trunk)]


def test_a_branch_resumes_exactly_even_once_its_parent_is_gone(trunk_recipe, trunk, site, tmp_path):
    recipe = branch_of(trunk_recipe, {"run": "trunk"}, layout__max_length=256, model__rope_base=5e5)
    other = ddpipe.recipe.Site(workspace=shutil.copytree(site.workspace, tmp_path / "other"))
    train_until(5, recipe, site)
    shutil.rmtree(site.workspace / "runs" / trunk)
    result = train(recipe, site)
    assert_identical(result, train(recipe, other))
    config = read_manifest(result.checkpoint).config
    assert (config.max_length, config.rope_base) == (256, 5e5)


def test_a_parent_keeps_the_checkpoint_that_a_branch_waits_for(trunk_recipe, site):
    folder = train_until(7, trunk_recipe, site)
    branch = choose_run(recipe := branch_of(trunk_recipe, {"run": "trunk"}), site)
    train(trunk_recipe, site)
    assert (saved_steps(folder), branch.parent_step) == ([4, 7, 12], 7)
    assert choose_run(recipe, site, fresh=True).name == branch.name


@pytest.mark.parametrize("cooldown", [0, 12])
def test_a_branch_inside_a_cool_down_goes_on_from_its_parents_rate(cooldown, corpus, site):
    settings = {"train__lr_schedule": "wsd", "train__lr": 0.001, "train__warmup": 0, "layout__kind": "concat"}
    trunk = small_recipe(corpus, name="trunk", train__cooldown=10, train__milestones=[10], **settings)
    last = lines(train(trunk, site).run_dir)[9]["lr"]
    result = train(branch_of(trunk, {"run": "trunk", "step": 10}, train__cooldown=cooldown), site)
    rates = [line["lr"] for line in lines(result.run_dir)]
    if cooldown:
        assert 0.9 * last < rates[0] <= last and rates == sorted(rates, reverse=True)
    else:
        assert rates == pytest.approx([*np.linspace(last, 0.001, 11), 0.001])


def test_only_a_branch_that_asks_for_it_warms_up(tmp_path):
    parent = write(tmp_path / "parent.yaml", "data: {sources: [c]}\ntrain: {warmup: 0.05}")
    child = write(tmp_path / "child.yaml", "extends: parent.yaml\ntrain: {branch: {run: parent}}")
    assert [load_recipe(path).train.warmup for path in (parent, child)] == [0.05, 0]
    assert load_recipe(parent, ["train.branch.run=parent"]).train.warmup == 0
    assert override(load_recipe(child, ["train.warmup=0.05"]), {"seed": 1}).train.warmup == 0.05


@pytest.mark.parametrize(
    "branch, changes, cause",
    [
        ({"run": "trunc"}, {}, "has no run 'trunc'. Its newest runs: trunk-"),
        ({"run": "trunk", "step": 5}, {}, "no checkpoint with optimizer state at step 5. These steps have: 4, 12"),
        ({"run": "trunk"}, {"model__layers": 3}, "another shape: layers 2, not 3"),
        ({"run": "trunk"}, {"data__eos": 5}, "another tokenizer, or other EOS"),
        ({"run": "trunk"}, {"train__optimizer": "muon"}, "has the optimizer adamw"),
        ({"run": "trunk"}, {"train__cooldown": 13}, "cooldown is 13 steps, and the run has 12"),
    ],
)
def test_a_branch_that_cannot_be_is_refused_with_the_choices(branch, changes, cause, trunk_recipe, trunk, site):
    with pytest.raises(UserError, match=cause):
        choose_run(branch_of(trunk_recipe, branch, **changes), site)
    assert len(list_runs(site)) == 1


def test_the_ways_round_a_branch_are_warned_of(trunk_recipe, trunk, site, caplog, tmp_path):
    def said(changes):
        caplog.clear()
        choose_run(override(trunk_recipe, changes), site)
        return "\n".join(record.message for record in caplog.records if record.levelno == logging.WARNING)

    checkpoint, remedy = str(site.workspace / "runs" / trunk / "checkpoints/step-00000012"), f"branch: {{run: {trunk}}}"
    assert remedy in said({"schedule.steps": 24})
    assert remedy not in said({"schedule.steps": 24, "seed": 1})
    replaying = said({"model.from_pretrained": checkpoint})
    assert remedy in replaying
    assert "takes the place of model.preset (tiny), which is ignored" in replaying
    other = write(tmp_path / "other.jsonl", jsonl(f"Other words {number} " * 99 for number in range(99)))
    elsewhere = {"model.preset": None, "model.from_pretrained": checkpoint, "data.sources": [{"path": str(other)}]}
    assert "model." not in said(elsewhere | {"schedule.steps": 4})


def test_milestones_and_validation_sets_are_no_part_of_a_runs_id(trunk_recipe, trunk, site, corpus):
    changes = {"train.milestones": [9], "eval.validation": {"own": str(corpus / "paragraphs.jsonl")}}
    assert choose_run(override(trunk_recipe, changes), site).name == trunk
