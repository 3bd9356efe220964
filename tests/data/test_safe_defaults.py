"""A bare recipe trains on no copy, no test split and no validation document."""

import json

import pytest

import ddpipe
from ddpipe.data.progress import silent
from ddpipe.jobs.pipeline import choose_run, plan_recipe, prepare
from ddpipe.jobs.upkeep import verify
from ddpipe.recipe import parse_recipe
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from tests.helpers import ddpipe_json, encoded, jsonl, recipe_for, write

RECORDS = [" ".join(str(100_000 + 50 * number + at) for at in range(50)) for number in range(200)]


def test_exact_copies_are_left_out(tmp_path, site):
    plan = plan_recipe(recipe_for(write(tmp_path / "a.jsonl", jsonl(RECORDS + RECORDS[:60]))), site)
    assert plan.ledger.excluded["duplicate"] == sum(map(len, encoded(RECORDS[:60])))


@pytest.mark.parametrize(
    ("names", "path", "left_out"),
    [
        (["train.jsonl", "test.jsonl"], "", ["test.jsonl"]),
        (["train.jsonl", "test.jsonl"], "*.jsonl", ["test.jsonl"]),
        (["train/0.jsonl", "train/1.jsonl", "validation/0.jsonl"], "", ["validation/0.jsonl"]),
        (["a/wiki.train.txt", "a/wiki.valid.txt", "b/1.txt", "b/2.txt", "b/3.txt"], "", ["a/wiki.valid.txt"]),
        (["train.jsonl", "test.jsonl"], "test.jsonl", []),
        (["train.jsonl", "test-0.jsonl", "test-1.jsonl"], "test*", []),
        (["test.jsonl", "other.jsonl"], "", []),
        (["train.txt", "test.txt", "mill.txt", "pond.txt", "weir.txt"], "", []),
    ],
)
def test_a_test_split_beside_a_train_split_is_left_out_unless_the_path_asks_for_it(
    names, path, left_out, tmp_path, site
):
    for name, text in zip(names, RECORDS, strict=False):
        write(tmp_path / "c" / name, jsonl([text]) if name.endswith("jsonl") else text)
    tokenized = prepare(recipe_for(tmp_path / "c" / path, data__sources__0__name="c"), site).tokenized
    matched = [name for name in names if (tmp_path / name).match(path or "*")]
    assert tokenized.rejects.test_files == [f"c/{name}" for name in left_out]
    assert (tokenized.snapshot.documents, tokenized.rejects.warnings) == (len(matched) - len(left_out), [])


def test_prepare_names_the_test_split(tmp_path, site):
    write(tmp_path / "c/train.jsonl", jsonl(RECORDS[:8]))
    write(tmp_path / "c/test.jsonl", jsonl(RECORDS[8:12]))
    recipe = write(tmp_path / "r.yaml", json.dumps({"data": {"tokenizer": "builtin-4k", "sources": ["c"]}}))
    result = ddpipe_json("prepare", recipe, "--workspace", site.workspace)
    assert (result["documents"], result["left_out"]) == (8, ["c/test.jsonl"])


@pytest.fixture
def validated(tmp_path):
    corpus, sets = write(tmp_path / "a.jsonl", jsonl(RECORDS)), {"v": str(tmp_path / "val.jsonl")}
    write(tmp_path / "val.jsonl", jsonl([RECORDS[0], "Another text."]))
    return recipe_for(
        corpus, eval__validation=sets, layout__min_length=64, layout__max_length=64, schedule__tokens_per_step=64
    )


def test_a_copy_of_a_validation_document_is_not_served_and_the_ledger_counts_it(validated, site):
    dataset = ddpipe.Dataset(validated, site.workspace)
    numbers = {word for batch in dataset for row in batch.targets for word in dataset.tokenizer.decode(row).split()}
    assert not numbers & set(RECORDS[0].split()) and len(numbers & set(RECORDS[1].split())) > 40
    assert dataset.plan.ledger.columns()["validation"] == len(encoded(RECORDS[:1])[0])


def test_a_run_keeps_its_plan_when_the_validation_sets_change_and_says_what_it_may_train_on(
    validated, site, tmp_path, caplog
):
    run, store = choose_run(validated, site), Store.of(site)
    plan = Plan.load(store, run.plan)
    (site.workspace / Plan.key_for(run.plan)).unlink()
    assert Plan.load(store, choose_run(validated, site).plan) == plan and verify(site, silent)[1:] == ([], [], {})
    assert "eval.validation" not in caplog.text
    write(tmp_path / "val.jsonl", jsonl(RECORDS[5:8]))
    assert choose_run(validated, site).plan == plan.id and "has 3 copies of those documents" in caplog.text
    assert choose_run(validated, site, fresh=True).plan != plan.id


def test_the_default_step_shrinks_for_a_small_corpus_unless_there_is_a_budget(tmp_path, site):
    corpus = write(tmp_path / "a.jsonl", jsonl(RECORDS))
    bare = {"data": {"tokenizer": "builtin-4k", "sources": [{"path": str(corpus)}]}}
    bare |= {"layout": {"min_length": 16, "max_length": 64}}
    run = choose_run(parse_recipe(bare), site)
    assert 190 < Plan.load(Store.of(site), run.plan).steps <= 400 and "schedule.tokens_per_step" in run.defaults
    write(corpus, jsonl([*RECORDS, *(text[::-1] for text in RECORDS)]))
    assert choose_run(parse_recipe(bare), site).recipe.schedule == run.recipe.schedule
    with pytest.raises(ddpipe.UserError, match="one step of 524,288 tokens"):
        choose_run(parse_recipe(bare | {"schedule": {"steps": 3}}), site)
