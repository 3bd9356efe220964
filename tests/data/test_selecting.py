"""Duplicates and contamination."""

import json
import random
import textwrap
from collections import Counter
from pydoc_data.topics import topics

import pytest
from distributed import LocalCluster

from ddpipe.data import duplicates, sorting
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, plan_recipe, prepare
from ddpipe.jobs.upkeep import collect_garbage
from ddpipe.recipe import override
from ddpipe.report import dataset_report
from ddpipe.schedule.plan import Plan
from ddpipe.schedule.rows import trace_step
from ddpipe.store.files import Store
from tests.helpers import ddpipe_json, encoded, jsonl, recipe_for, write
from tests.train.runs import train


def adds_up(ledger):
    parts = "trained", "held_out", "too_short", "unused", "duplicate", "contaminated"
    return ledger.read == sum(ledger.columns()[name] for name in parts) and ledger.unused >= 0


def trained_on(plan, site):
    return {
        (span.source, span.file, span.record) for step in range(plan.steps) for span in trace_step(plan, site, step)
    }


def every_token(*paths, **changes):
    return recipe_for(*paths, layout={"kind": "best-fit", "max_length": 256}, schedule__tokens_per_step=256, **changes)


@pytest.mark.parametrize("passes", ["one", "many"])
def test_the_first_copy_stays_and_nothing_is_tokenized_again(passes, tmp_path, site, monkeypatch):
    if passes == "many":
        for name, value in {"BLOCK_BYTES": 200, "SLICE_BYTES": 900, "FAN_IN": 2, "WHOLE_BYTES": 900}.items():
            monkeypatch.setattr(sorting, name, value)
        monkeypatch.setattr(duplicates, "SLICE_BYTES", 900)
    rng = random.Random(0)
    texts = {name: [f"Text {max(0, rng.randrange(-150, 150))}." for _ in range(120)] for name in "abcd"}
    texts["e"] = texts["a"]  # the same shard twice
    paths = [write(tmp_path / name / "x.jsonl", jsonl(held)).parent for name, held in texts.items()]
    first = {text: (name, "x.jsonl", at + 1) for name in "edcba" for at, text in reversed(list(enumerate(texts[name])))}
    extra = Counter(text for held in texts.values() for text in held) - Counter(list(first))

    found = prepare(every_token(*paths, data__deduplicate=False), site, spawn=False)
    assert found.duplicates.documents == extra.total()
    assert not plan_recipe(every_token(*paths, data__deduplicate=False), site).ledger.excluded["duplicate"]
    assert "leaves them out" in dataset_report(site, found.tokenized.snapshot, *found[1:]).html
    for order in (paths, paths[::-1]):
        recipe = every_token(*order)
        assert prepare(recipe, site).tokenized.built == 0
        assert trained_on(plan := plan_recipe(recipe, site), site) == set(first.values())
    assert plan.ledger.excluded["duplicate"] == found.duplicates.tokens == sum(map(len, encoded(extra.elements())))
    for kind in ("decompose", "concat"):
        changes = {"layout.kind": kind, "layout.min_length": 2, "layout.max_length": 8, "data.holdout": 0.2}
        assert adds_up(plan_recipe(override(recipe, changes), site).ledger)


def test_workers_change_nothing_and_prepare_reports_the_share(corpus, tmp_path, recipe_file):
    def prepared(*flags):
        sources = f"data.sources=[{corpus}, {{path: {corpus}, name: again}}]"
        return ddpipe_json("prepare", recipe_file, "--set", sources, "--set", "data.deduplicate=true", *flags)

    alone = prepared("--workspace", tmp_path / "a")
    assert 0.5 <= alone["duplicates"]["share"] < 0.55
    with LocalCluster(
        n_workers=2, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None
    ) as cluster:
        prepared("--workspace", tmp_path / "b", "--dask-address", cluster.scheduler_address)
    assert len({tuple(path.name for path in (tmp_path / name).glob("layouts/*")) for name in "ab"}) == 1


def test_a_continued_run_trains_on_no_copy_of_an_old_document(tmp_path, site):
    old, new = ([f"{word} number {n} " * 20 for n in range(6)] for word in ("old", "new"))
    paths = [write(tmp_path / name / "m.jsonl", jsonl(held)).parent for name, held in (("a", ["A."]), ("b", old))]
    recipe = every_token(*paths, data__deduplicate=True, operations__on_new_data="continue", model__layers=1)
    train(recipe, site)
    write(tmp_path / "a" / "first.jsonl", jsonl([*old, *new, *new]))  # its copies come before the originals
    run = choose_run(recipe, site)
    assert trained_on(Plan.load(Store.of(site), run.plan), site) == {("a", "first.jsonl", n) for n in range(7, 13)}


STOCK = "We hold these truths to be self-evident, that all men are created equal, that they are endowed"
EXAMPLES = [
    {"context": "The zoologist Émile Straße kept eleven lame geese in his", "continuation": "father’s disused brewery"},
    {"query": "Question: Why did the violet kettle whistle twice?", "choices": ["rust", "cold marmalade"], "gold": 1},
    {"context": "Медведь купил в лавке одиннадцать зелёных фонарей и пошёл", "continuation": "домой через болото"},
    {"context": "张三昨天在集市上买了十一只绿色的灯笼然后穿过沼泽地慢慢走回了自己的", "continuation": "小木屋里面"},
    {
        "context": f"The parrot at the inn squawked '{STOCK}' whenever the cook fetched the onions from the",
        "continuation": "cellar",
    },
    {"context": "Who mends the purple zeppelins?", "continuation": "Ottilie Brandreth"},
    {"context": "The capital of Peru is", "continuation": "Lima"},
]
HELD = [
    "The zoologist Émile Straße kept eleven lame geese in his father’s disused brewery",
    "THE ZOOLOGIST, EMILE STRASSE, KEPT ELEVEN  LAME-GEESE\nIN HIS FATHER'S DIS-\nUSED BREWERY!",
    "Q: Why did the violet kettle whistle twice?\nA. rust\nB. cold marmalade",
    "МЕДВЕДЬ купил в лавке, одиннадцать зелёных фонарей — и пошёл домой через болото",
    "张三昨天在集市上，买了十一只绿色的灯笼，然后穿过沼泽地，慢慢走回了自己的小木屋里面。",
    "Question: Who mends the purple zeppelins?\nAnswer: Ottilie Brandreth",
]
INNOCENT = [STOCK, "The capital of Peru is Lima", "Why did the violet kettle whistle twice? Nobody knows.", ""]


def test_documents_that_hold_an_example_are_left_out_and_a_stock_phrase_drops_nothing(tmp_path, site):
    task = write(tmp_path / "quiz.jsonl", "".join(json.dumps(example) + "\n" for example in EXAMPLES))
    filler = topics["types"]
    texts = [f"{filler[: 300 + shift]} {text} {filler[900:1100]}" for text in HELD + INNOCENT for shift in range(12)]
    texts += [HELD[0], HELD[0][:40], HELD[0][40:]]  # a whole document, and one cut over two
    plain = every_token(write(tmp_path / "a.jsonl", jsonl(texts)))
    prepare(plain, site)
    found = prepare(recipe := override(plain, {"data.decontaminate": [str(task)]}), site)
    dirty = [*range(12 * len(HELD)), len(texts) - 3]
    plan = plan_recipe(recipe, site)
    assert found.tokenized.built == 0
    assert {record - 1 for *_, record in trained_on(plan, site)} == set(range(len(texts))) - set(dirty)
    assert plan.ledger.excluded["contaminated"] == sum(map(len, encoded(texts[at] for at in dirty)))
    assert adds_up(plan.ledger)
    assert (found.contamination.tasks, found.contamination.examples) == ({"quiz": len(dirty)}, {"quiz": (6, 7)})
    assert "quiz, example 1, in a/a.jsonl:1: " in dataset_report(site, found.tokenized.snapshot, *found[1:]).html
    assert not [key for key in collect_garbage(site, True) if key.startswith("excluded/") and key.endswith(".arrow")]

    write(task, json.dumps(EXAMPLES[-1]))
    assert not plan_recipe(recipe, site).ledger.excluded["contaminated"]


@pytest.mark.parametrize(("name", "message"), [("piqaa", "did you mean 'piqa'"), ("passkey", "no fixed examples")])
def test_a_wrong_task_is_refused_before_tokenizing(name, message, corpus, site):
    with pytest.raises(UserError, match=message):
        prepare(recipe_for(corpus, data__decontaminate=[name]), site)
    assert not (site.workspace / "shards").exists()


def test_a_run_that_may_have_trained_on_a_tasks_new_examples_is_warned_of(tmp_path, site, caplog):
    task = write(tmp_path / "quiz.jsonl", json.dumps(EXAMPLES[0]))
    corpus = write(tmp_path / "a.jsonl", jsonl([HELD[0], HELD[5], STOCK]))
    recipe = every_token(corpus, data__decontaminate=[str(task)], model__layers=1)
    first = train(recipe, site).run_dir.name
    assert choose_run(recipe, site).name == first and "have changed" not in caplog.text
    write(task, f"{json.dumps(EXAMPLES[0])}\n{json.dumps(EXAMPLES[5])}")
    assert choose_run(recipe, site).name == first and f"have changed since {first}" in caplog.text
    fresh = choose_run(recipe, site, fresh=True)
    assert trained_on(Plan.load(Store.of(site), fresh.plan), site) == {("a", "a.jsonl", 3)}


def dropped(examples, texts, tmp_path, site):
    """The texts that decontamination leaves out."""
    task = write(tmp_path / "task.jsonl", "".join(json.dumps(example) + "\n" for example in examples))
    recipe = every_token(write(tmp_path / "a.jsonl", jsonl([*texts, STOCK[::-1]])), data__decontaminate=[str(task)])
    kept = {record - 1 for *_, record in trained_on(plan_recipe(recipe, site), site)}
    return [text for at, text in enumerate(texts) if at not in kept]


NOTICE = (
    "Anyone may use, copy and change this file, provided that this notice stays with it. It comes with no warranty of "
    "any kind, and its makers are not liable for any loss."
)
OTHERS = [{"context": random.Random(n).randbytes(40).hex(), "continuation": "x"} for n in range(100)]


@pytest.mark.parametrize(("sharing", "others"), [(8, 0), (2, 0), (3, 100)])
@pytest.mark.parametrize("notice", [NOTICE, textwrap.fill(3 * NOTICE, 30)], ids=["one line", "wrapped"])
def test_a_notice_that_examples_share_is_no_evidence(notice, sharing, others, tmp_path, site):
    examples = [{"context": f"# {notice}\ndef add{n}(x):", "continuation": f"return x + {n}"} for n in range(sharing)]
    innocent = [f"# {notice}\nimport os", f"# {notice}\ndef add9(x):\n    return x + 9"]
    copy = f"# {notice}\ndef add1(x):\n    return x + 1"
    assert dropped(examples + OTHERS[:others], [*innocent, copy], tmp_path, site) == [copy]


@pytest.mark.parametrize("prompt", [f"{NOTICE} %s", f"%s {NOTICE}", f"{NOTICE}\n%s\n{NOTICE[::-1]}"])
def test_a_question_is_found_with_or_without_the_instruction_that_all_have(prompt, tmp_path, site):
    names = [random.Random(n).randbytes(12).hex() for n in range(30)]
    examples = [{"context": prompt % f"Who is {name}?", "continuation": name[::-1][:12]} for name in names]
    copies = [f"{examples[3]['context']} {examples[3]['continuation']}", f"Who is {names[4]}? {names[4][::-1]}"]
    assert dropped(examples, [prompt % "", prompt % "Who is Tom?", *copies], tmp_path, site) == copies


@pytest.mark.parametrize(
    ("query", "choices"),
    [
        ("磨坊的水车在冬天停转的主要原因是什么\uff1f", ["河水结冰", "木轴折断", "粮食不足", "工人放假"]),
        ("水车为何停转\uff1f", ["河水结冰", "木轴折断", "粮食不足", "工人放假"]),
        ("물레방아가 멈춘 이유는?", ["얼음", "고장", "흉년", "휴가"]),
        ("Why do mills stop?", ["ice", "a broken axle", "no grain", "holidays"]),
    ],
)
def test_a_short_question_is_found_with_its_options(query, choices, tmp_path, site):
    def quiz(labels, options):
        return "\n".join([query, *map("{} {}".format, labels, options), "答案\uff1aA"])

    copies = [quiz(["A.", "B.", "C.", "D."], choices), quiz(["(i)", "(ii)", "(iii)", "(iv)"], choices[::-1])]
    innocent = [query, " ".join(choices), f"{query} {topics['types'][:900]} {' '.join(choices)}"]
    assert dropped([{"query": query, "choices": choices, "gold": 0}], innocent + copies, tmp_path, site) == copies
