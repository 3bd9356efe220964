"""Finding a text, and removing it."""

import json
import random
import shutil

import pytest

from ddpipe.data.tokenizer import BUILTIN, Tokenizer
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, pipeline
from ddpipe.jobs.tracing import trace_text
from ddpipe.jobs.upkeep import collect_garbage
from ddpipe.recipe import override
from ddpipe.runs.branches import origin_in
from ddpipe.schedule.rows import trace_step
from ddpipe.store.files import Store
from tests.chats import chat_tokenizer, save_chats, turns
from tests.data.test_cleaning import log, prose
from tests.helpers import ddpipe, ddpipe_json, jsonl, recipe_for, write

PHRASE = "ret key hunter2"


def with_phrase(seed, count=120):
    """Its tokens differ from the phrase's own, at both ends and in the middle."""
    return f"{prose(seed, count)} secret key\n  hunter23 {prose(-seed - 1000, 9)}"


@pytest.mark.parametrize(
    "changes",
    [
        {"schedule__steps": 12},
        {"schedule__steps": 50, "schedule__max_repeats": 2},
        {"layout__kind": "concat", "schedule__steps": 12},
        {"layout__kind": "concat", "layout__short_stage": {"length": 32, "share": 0.5}, "schedule__steps": 12},
        {
            "layout__remainder": "drop",
            "layout__transform": {"from_length": 128, "to_length": 64},
            "layout__min_length": 64,
        },
        {
            "layout__remainder": "drop",
            "layout__transform": {"from_length": 64, "to_length": 128},
            "layout__min_length": 64,
        },
    ],
)
def test_a_documents_steps_are_those_whose_rows_come_from_it(changes, tmp_path, site):
    rng = random.Random(0)
    texts = [(with_phrase if n % 3 else prose)(n, rng.randrange(40, 300)) for n in range(60)]
    paths = write(tmp_path / "a.jsonl", jsonl(texts[:30])), write(tmp_path / "b.jsonl", jsonl(texts[30:]))
    plan, found = trace_text(recipe_for(*paths, schedule__tokens_per_step=512, **changes), site, PHRASE)
    expected = {(name, n + 1): set() for name in "ab" for n in range(30) if n % 3}
    for step in range(plan.steps):
        for span in trace_step(plan, site, step):
            expected.get((span.source, span.record), set()).add(step)
    assert {(one.source, one.record): set(one.steps) for one in found} == expected
    assert all((one.fate == "trained") == bool(one.steps) for one in found)


def test_conversations_are_traced_through_their_packed_rows(tmp_path, site):
    chats = [turns(prose(n, 5), with_phrase(n, 3 * n)) for n in range(30)]
    source = {"path": str(save_chats(tmp_path / "c.jsonl", chats)), "messages_field": "messages"}
    changes = {"data__tokenizer": str(chat_tokenizer(tmp_path / "tokenizer", "plain")), "data__sources": [source]}
    plan, found = trace_text(recipe_for("c", schedule__tokens_per_step=512, **changes), site, PHRASE)
    expected = {(span.record, step) for step in range(plan.steps) for span in trace_step(plan, site, step)}
    assert len(found) == 30 and {(one.record, step) for one in found for step in one.steps} == expected


def test_each_fate_is_the_ledgers(tmp_path, site):
    texts = [with_phrase(1), with_phrase(1), with_phrase(1)[9:], f"{log(0)} {PHRASE}", PHRASE, with_phrase(2), prose(3)]
    changes = {"data__deduplicate": "near", "data__max_repetition": 0.5, "layout__remainder": "drop"}
    changes |= {"eval__validation": {"v": {"path": str(write(tmp_path / "v.jsonl", jsonl(texts[5:6])))}}}
    changes |= {"layout__max_length": 16, "schedule__tokens_per_step": 16}
    recipe = recipe_for(write(tmp_path / "a.jsonl", jsonl(texts)), **changes)
    fates = {one.record: one.fate for one in trace_text(recipe, site, PHRASE)[1]}
    assert fates == dict(
        enumerate(["trained", "duplicate", "near_duplicate", "repetitive", "too_short", "validation"], 1)
    )
    with pytest.raises(UserError, match="needs a phrase"):
        trace_text(recipe, site, " ")


def test_a_continued_model_is_traced_through_its_ancestors_and_a_group_to_its_record(tmp_path, site):
    def add(name, texts):
        write(tmp_path / "c" / name, "".join(json.dumps({"text": text, "thread": name}) + "\n" for text in texts))
        (run := choose_run(recipe, site)).finish(Store.of(site))
        return run.name

    sources = [{"path": str(tmp_path / "c"), "group_by": "thread"}]
    recipe = recipe_for("c", data__sources=sources, schedule__tokens_per_step=256, operations__on_new_data="continue")
    first, second = add("a.jsonl", [prose(0, 500), with_phrase(1)]), add("b.jsonl", [with_phrase(2), prose(3, 500)])
    found = [(one.run, one.file, one.record, one.fate) for one in trace_text(recipe, site, PHRASE)[1]]
    assert found == [(first, "a.jsonl", 2, "trained"), (second, "b.jsonl", 1, "trained")]


def test_a_text_leaves_the_store_with_the_runs_that_descend_from_it(tmp_path, site):
    records = [{"id": n, "text": (prose if n else with_phrase)(n, 400)} for n in range(9)]
    path = write(tmp_path / "a.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    recipe, store = recipe_for(path, schedule__tokens_per_step=256, schedule__steps=4), Store.of(site)
    secret = Tokenizer(BUILTIN.read_bytes()).encode([" hunter23"])[0].astype("<u2").tobytes()

    def is_stored():
        collect_garbage(site, dry_run=False)
        return any(secret in path.read_bytes() for path in site.workspace.rglob("*") if path.is_file())

    parent, clean = choose_run(recipe, site), override(recipe, {"data.sources.0.where": {"id": {"not": 0}}})
    with pipeline(site) as stages:
        corpus, origin = stages.tokenize(clean).snapshot, origin_in(store, parent, 1)
        branch = stages.start(clean, stages.plan(clean, corpus, origin), corpus, origin)
    for run in (parent, branch):
        assert is_stored()
        shutil.rmtree(run.folder(site))
    assert not is_stored() and not trace_text(clean, site, PHRASE)[1]


def test_the_command(tmp_path):
    write(tmp_path / "a.jsonl", jsonl([prose(0, 300), f"{with_phrase(1, 300)[:-40]} [red]\x1b[2J hunter2"]))
    recipe = write(
        tmp_path / "r.yaml", recipe_for(tmp_path / "a.jsonl", schedule__tokens_per_step=256).model_dump_json()
    )
    flags = "trace", recipe, "--workspace", tmp_path / "w"
    (found,) = ddpipe_json(*flags, "--text", "[red]")["documents"]
    assert (found["source"], found["file"], found["record"], found["fate"]) == ("a", "a.jsonl", 2, "trained")
    printed = ddpipe(*flags, "--text", "[red]").stdout
    assert "[red]\\x1b[2J" in printed and f"checkpoints up to {found['steps'][0]} are clean" in printed
    assert "either --step N or --text" in ddpipe(*flags).stderr
