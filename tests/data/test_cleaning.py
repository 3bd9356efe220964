"""Near-duplicates and repetitive documents."""

import inspect
import random
import textwrap
from pydoc_data.topics import topics

import numpy as np
import pytest
import yaml

from ddpipe.data import measures, minhash, near_duplicates, sorting
from ddpipe.data.exclusions import in_hash_fraction
from ddpipe.data.repetition import RepetitionMeasure
from ddpipe.data.shard import read_documents
from ddpipe.data.tokenizer import BUILTIN, Tokenizer
from ddpipe.errors import UserError
from ddpipe.jobs.init import suggest_recipe
from ddpipe.jobs.pipeline import choose_run, plan_recipe, prepare
from ddpipe.jobs.upkeep import collect_garbage
from ddpipe.recipe import parse_recipe
from ddpipe.report import dataset_report
from ddpipe.runs.pins import data_key
from ddpipe.schedule.plan import Plan
from ddpipe.schedule.rows import trace_step
from ddpipe.store.files import Store
from tests.helpers import encoded, jsonl, recipe_for, write

WORDS = sorted({word for word in topics["specialnames"].split() if word.isalpha()})
CYRILLIC = ["".join(random.Random(n).choices("абвгдеиклмнопрстуя", k=3 + n % 6)) for n in range(400)]


def prose(seed, count=120, words=WORDS):
    return " ".join(random.Random(seed).choices(words, k=count))


def log(seed, lines=60):
    rng = random.Random(seed)
    return "".join(
        f"12:{rng.randrange(60)}:{rng.random() * 60:.3f} {rng.choice(['INFO', 'WARN'])} worker-{rng.randrange(9)} "
        f"fetched /items/{rng.randrange(10**6)} in {rng.randrange(900)} ms\n"
        for _ in range(lines)
    )


def measured(measure, texts):
    documents = encoded(texts)
    return measure(np.concatenate(documents), np.array(list(map(len, documents))))


def every_token(*paths, **changes):
    layout = {"kind": "best-fit", "max_length": 512}
    return recipe_for(*paths, layout=layout, schedule__tokens_per_step=512, **{"data__deduplicate": "near"} | changes)


def trained_on(plan, site):
    return {(span.file, span.record) for step in range(plan.steps) for span in trace_step(plan, site, step)}


@pytest.mark.parametrize("count", [6, 60, 3000])
def test_signatures_estimate_the_jaccard_similarity(count, monkeypatch):
    monkeypatch.setattr(measures, "LONGEST", 2000)
    words = prose(0, 2 * count).split()
    texts = [" ".join(words[start : start + count]) for start in range(0, count + 1, count // 6)]
    sets = [set(zip(*(ids[at:] for at in range(5)), strict=False)) for ids in encoded(texts)]
    signatures = measured(minhash.signatures, texts)
    exact = [len(sets[0] & other) / len(sets[0] | other) for other in sets]
    assert minhash.similarity(signatures[0], signatures) == pytest.approx(exact, abs=0.08)
    assert (measured(minhash.signatures, texts[3:4]) == signatures[3]).all()  # whatever its neighbours are


@pytest.mark.parametrize("passes", ["one", "many"])
def test_the_longest_near_copy_stays_and_a_shared_licence_drops_nothing(passes, tmp_path, site, monkeypatch):
    if passes == "many":  # and bands that are cut between slices
        for name, value in {"BLOCK_BYTES": 2000, "SLICE_BYTES": 4000, "WHOLE_BYTES": -(10**6)}.items():
            monkeypatch.setattr(sorting, name, value)
        monkeypatch.setattr(near_duplicates, "SLICE_BYTES", 60_000)
        monkeypatch.setattr(near_duplicates, "_PASS_ROWS", 1500)
    kept = [f"{prose(0)} Mirrored at <b>the other site</b>.", f"{prose(1, 60, CYRILLIC)} конец", "Hi", "Ho"]
    kept += [f"{prose(2, 70)} {prose(seed, 30)}" for seed in range(10, 20)]
    dropped = [prose(1, 60, CYRILLIC), *(f"{prose(0)} {word}" for word in WORDS[:60])]
    for order, (first, second) in enumerate(("ab", "ba")):
        write(tmp_path / str(order) / first / "kept.jsonl", jsonl([*kept, kept[0]]))
        write(tmp_path / str(order) / second / "dropped.jsonl", jsonl(dropped))
        plan = plan_recipe(recipe := every_token(*(tmp_path / str(order)).iterdir()), site)
        assert trained_on(plan, site) == {("kept.jsonl", n + 1) for n in range(len(kept))}
        assert plan.ledger.columns()["near_duplicate"] == sum(map(len, encoded(dropped)))
    found = prepare(recipe, site)
    page = dataset_report(site, found.tokenized.snapshot, *found[1:]).html
    assert "a/dropped.jsonl:" in page and "Mirrored at &lt;b&gt;" in page
    assert not list(site.workspace.glob("scratch/*"))


def test_no_near_copy_of_a_scored_document_is_trained_on(tmp_path, site):
    texts = [prose(n) + end for n in range(20) for end in ("", " and so on")]
    validation = {"news": {"path": str(write(tmp_path / "v.jsonl", jsonl([prose(n)[9:] for n in range(5)])))}}
    recipe = every_token(write(tmp_path / "a.jsonl", jsonl(texts)), data__holdout=0.2, eval__validation=validation)
    (shard,) = prepare(recipe, site).tokenized.snapshot.shards
    held_out = in_hash_fraction(read_documents(Store.of(site), shard).hashes, 0.2).reshape(-1, 2)
    assert (held_out[5:] == [True, False]).all(1).any()
    expected = {("a.jsonl", 2 * n + 2) for n in range(5, 20) if not held_out[n].any()}
    assert trained_on(plan_recipe(recipe, site), site) == expected


def test_a_trained_document_wins_over_its_new_copy_and_only_new_shards_are_hashed(tmp_path, site):
    write(tmp_path / "c" / "old.jsonl", jsonl(map(prose, range(4))))
    recipe, store = every_token(tmp_path / "c", operations__on_new_data="continue"), Store.of(site)
    choose_run(recipe, site).finish(store)
    hashed = {path: path.stat().st_mtime_ns for path in site.workspace.glob("measures/*")}
    collect_garbage(site, dry_run=False)
    write(tmp_path / "c" / "new.jsonl", jsonl(f"{prose(n)} and so on" for n in range(8)))
    assert trained_on(Plan.load(store, choose_run(recipe, site).plan), site) == {("new.jsonl", n) for n in range(5, 9)}
    assert [path.stat().st_mtime_ns for path in hashed] == list(hashed.values())
    assert len(list(site.workspace.glob("measures/*"))) == len(hashed) + 1


def test_logs_and_tables_repeat_and_long_prose_and_code_do_not():
    measure, rng = RepetitionMeasure(Tokenizer(BUILTIN.read_bytes()), 4096), random.Random(0)
    table = "".join(f"{n},{rng.random():.4f},{rng.randrange(10**5)}\n" for n in range(200))
    assert measured(measure, [log(0), table]).min() > 0.7
    assert measured(measure, [prose(0, 3000) * 4, prose(1), prose(1)]) == pytest.approx([0.75, 0, 0], abs=0.01)
    passing = [topics["specialnames"], inspect.getsource(textwrap), prose(0, 2000, CYRILLIC), "7", " "]
    assert measured(measure, passing).max() < 0.3
    # Stock phrases recur in a long text, but seldom close together.
    phrases = [prose(n, 8) for n in range(3000)]
    short, long = measured(measure, [prose(0, count, phrases) for count in (500, 10_000)])
    assert long < short + 0.05


def test_repetitive_documents_are_reported_and_dropped_without_tokenizing_again(tmp_path, site):
    texts = [*map(prose, range(5)), f"{log(0)} <script>", log(1)]
    path = write(tmp_path / "a.jsonl", jsonl(texts))
    found = prepare(every_token(path), site)
    sections = {
        section.title: section for section in dataset_report(site, found.tokenized.snapshot, *found[1:]).sections
    }
    logs, total = (sum(map(len, encoded(some))) for some in (texts[5:], texts))
    assert sections["Repetition"].rows[0][3] == f"{logs / total:.1%}"
    assert all("worker-" in row[1] for row in sections["The most repetitive documents"].rows[:2])

    assert not prepare(recipe := every_token(path, data__max_repetition=0.5), site).tokenized.built
    assert trained_on(plan := plan_recipe(recipe, site), site) == {("a.jsonl", n + 1) for n in range(5)}
    assert plan.ledger.columns()["repetitive"] == logs


def test_the_settings_are_checked():
    with pytest.raises(UserError, match="give true, false or near"):
        recipe_for("a", data__deduplicate="fuzzy")
    with pytest.raises(UserError, match="max_repetition"):
        recipe_for("a", data__max_repetition=50)
    assert data_key(recipe_for("/a")) != data_key(recipe_for("/a", data__max_repetition=0.5))


@pytest.mark.parametrize(("copies", "logs"), [(False, False), (False, True), (True, False), (True, True)])
def test_init_turns_on_the_filters_that_its_sample_calls_for(copies, logs, tmp_path, site):
    texts = [prose(n, 40 + 8 * n) for n in range(100)]
    texts += [f"{text} and so on" for text in texts] * copies + [log(n, 200) for n in range(10)] * logs
    text = suggest_recipe(str(write(tmp_path / "a.jsonl", jsonl(texts))), site, None, None)
    recipe = parse_recipe(yaml.safe_load(text))
    assert (recipe.data.deduplicate == "near", recipe.data.max_repetition == 0.5) == (copies, logs)
    assert plan_recipe(recipe, site).steps
