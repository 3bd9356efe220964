"""Which field and which files hold the text: instruction sets, source repositories and datasets with a card."""

import json

import pytest
import yaml

from ddpipe.errors import UserError
from ddpipe.jobs.init import suggest_recipe
from ddpipe.jobs.pipeline import prepare
from ddpipe.recipe import parse_recipe
from tests.data.test_fields import KINDS, saved
from tests.helpers import ddpipe, encoded, jsonl, recipe_for, stored_documents, write

TEXTS = [f"The mill number {number} is old, and its wheel still turns." for number in range(12)]


def init(path, site, field=None):
    return parse_recipe(yaml.safe_load(suggest_recipe(str(path), site, "builtin-4k", field)))


def folder_of(files, tmp_path):
    for name, data in files.items():
        write(tmp_path / "c" / name, data)
    return tmp_path / "c"


def assert_both_read(path, texts, site):
    """With `init`, and with a bare recipe."""
    for recipe in (init(path, site), recipe_for(path)):
        tokenized = prepare(recipe, site, spawn=False).tokenized
        assert sorted(stored_documents(site, tokenized.snapshot)) == sorted(encoded(texts))
    return tokenized.rejects


TURNS = [{"from": "human", "value": "How deep is the pond?"}, {"from": "gpt", "value": "Two metres."}]
MESSAGES = [{"role": "user", "content": "How deep is the pond?"}]


@pytest.mark.parametrize(
    ("kind", "record", "field"),
    [
        ("jsonl", {"conversations": TURNS, "tools": "[]"}, "conversations"),
        ("parquet", {"prompt": "How deep is the pond?", "chosen": MESSAGES}, "chosen"),
        ("arrow", {"messages": MESSAGES, "source": "a forum about ponds"}, "messages"),
        ("csv", {"id": "a", "chat": json.dumps(MESSAGES)}, "chat"),
        ("jsonl", {"instruction": "Name the colour.", "input": "A lemon", "output": "It is yellow."}, "instruction"),
        (
            "jsonl",
            {"instruction": "Name a colour.", "output": "Red.", "text": "### Name a colour. Red."},
            "instruction",
        ),
        ("jsonl", {"text": "User: How deep is the pond?", "messages": MESSAGES}, "messages"),
    ],
)
def test_init_recognizes_conversations(kind, record, field, tmp_path, site, caplog):
    path = saved(tmp_path, kind, [record] * 20)
    [source] = parse_recipe(yaml.safe_load(suggest_recipe(str(path), site, None, None))).data.sources
    assert source.messages_field == field and "Conversations need a chat template" in caplog.text
    with pytest.raises(UserError, match="builtin-4k has no chat template"):
        init(path, site)


@pytest.mark.parametrize(
    "record",
    [
        {"problem": "Name the colour.", "input": "A ripe lemon", "output": "A ripe lemon is bright yellow."},
        {"question": TEXTS[0], "answer": "42"},
        {"prompt": "Sort.", "code": TEXTS[0] * 9},
        {"q": "Why is that?", "a": TEXTS[0] * 99},
        {"问": "磨坊的水车为何停转", "答": "因为河水在冬天结冰了"},
    ],
)
def test_init_asks_where_several_fields_hold_text(record, tmp_path, site):
    with pytest.raises(UserError, match="no one field that clearly holds the text") as error:
        init(saved(tmp_path, "jsonl", [record] * 20), site)
    assert str(error.value).count("--text-field") == len(record)


def test_init_does_not_take_a_title_for_the_text_in_a_list(tmp_path, site):
    with pytest.raises(UserError, match=r"'title', 'paragraphs\[\]'"):
        init(saved(tmp_path, "jsonl", [{"title": "On old mills", "paragraphs": TEXTS}] * 20), site)


@pytest.mark.parametrize("kind", KINDS)
def test_init_finds_the_one_field_with_text_among_metadata(kind, tmp_path, site):
    records = [{"url": f"http://a/{'b' * 99}{n}", "day": f"May {n + 1}, 2020", "story": t} for n, t in enumerate(TEXTS)]
    assert init(saved(tmp_path, kind, records), site).data.sources[0].text_field == "story"


def test_the_option_is_repeated_to_join_fields(tmp_path):
    path = saved(tmp_path, "jsonl", [{"answer": text, "question": "Is it old?"} for text in TEXTS])
    done = ddpipe("init", path, "--text-field", "question", "--text-field", "answer")
    assert yaml.safe_load(done.stdout)["data"]["sources"][0]["text_field"] == ["question", "answer"], done.stderr


PROGRAMS = {f"m{n}.py": f"def grind{n}(grain):\n    return grain * {n}\n" for n in range(8)}
NOT_CODE = {
    "package.json": '{"name": "mill", "version": "1.0.0"}',
    "package-lock.json": json.dumps({"packages": {f"p{n}": {"version": "1.0"} for n in range(9999)}}, indent=2),
    "tsconfig.json": '{\n  // with a comment\n  "strict": true,\n}',
    "Cargo.lock": "version = 3",
    "pnpm-lock.yaml": "lockfileVersion: 9",
    "data/prices.csv": "year,price\n" + "1900,3\n" * 999,
    "data/reviews.csv": "id,review\n" + "1,It grinds very well\n" * 999,
    "tests/fixture.jsonl": jsonl(TEXTS[:2]),
    "tests/broken.json": "[{",
    "notes.ipynb": '{\n "cells": []\n}',
    "lib/mill.so": b"\x7fELF" + bytes(999),
    "docs/manual.pdf": "%PDF-1.4",
    "firmware.bin": bytes(range(256)),
    "node_modules/a/index.js": "module.exports = 1",
}


@pytest.mark.parametrize("names", [*([name] for name in NOT_CODE), list(NOT_CODE)], ids=[*NOT_CODE, "all"])
def test_a_repositorys_programs_are_its_documents(names, tmp_path, site):
    path = folder_of(PROGRAMS | {name: NOT_CODE[name] for name in names}, tmp_path)
    rejects = assert_both_read(path, PROGRAMS.values(), site)
    assert (rejects.files, rejects.warnings) == (sorted(f"c/{name}" for name in names), [])


def test_a_repository_keeps_its_tests_and_texts_and_is_one_source(tmp_path, site):
    files = {"src/train.py": "fit()", "tests/test.py": "check()", "src/a.js": '{\n "a": 1\n}', "docs/README.md": "Use"}
    old = {"src/old.c": "/* café */".encode("latin-1"), "src/__init__.py": "", "docs/nav.json": '{"a": "b"}'}
    rejects = assert_both_read(path := folder_of(files | old, tmp_path), files.values(), site)
    assert (rejects.counts, len(init(path, site).data.sources)) == ({"invalid_utf8": 1, "empty": 1}, 1)


def test_a_few_scripts_do_not_make_a_dataset_a_repository_and_many_do_not_hide_its_records(tmp_path, site):
    path = folder_of({"a.jsonl": jsonl(TEXTS), "fetch.py": "fetch()", "scripts/clean.sh": "rm a"}, tmp_path)
    assert_both_read(path, TEXTS, site)
    assert_both_read(folder_of(PROGRAMS, tmp_path), [*TEXTS, *PROGRAMS.values(), "fetch()", "rm a"], site)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("all.zip", b"PK\x03\x04", "Unpack it"),
        ("all.json", json.dumps({"data": [{"body": TEXTS[0]}] * 9}), "Unwrap it"),
    ],
)
def test_a_script_is_not_trained_on_in_place_of_data_that_cannot_be_read(name, data, message, tmp_path, site):
    with pytest.raises(UserError, match=message):
        prepare(recipe_for(folder_of({name: data, "load.py": "load()"}, tmp_path)), site)


def test_a_project_with_no_code_is_read_without_its_settings(tmp_path, site):
    pages = {f"docs/{number}.md": text for number, text in enumerate(TEXTS)}
    assert_both_read(folder_of(pages | {"package.json": NOT_CODE["package.json"]}, tmp_path), TEXTS, site)


def test_a_folder_of_code_and_one_of_records_are_two_sources(tmp_path, site):
    files = {f"code/{name}": text for name, text in PROGRAMS.items()} | {"web/a.jsonl": jsonl(TEXTS, "body")}
    sources = init(folder_of(files, tmp_path), site).data.sources
    assert [(source.name, source.text_field) for source in sources] == [("code", "text"), ("web", "body")]


def card(*configs):
    return f"---\n{yaml.safe_dump({'license': 'mit', 'configs': list(configs)})}---\n# About\n"


def config(name, path, **more):
    return {"config_name": name, "data_files": [{"split": "train", "path": path}], **more}


SHARDS = {
    "data/2024/0.jsonl": jsonl(TEXTS[:4]),
    "data/2025/0.jsonl": jsonl(TEXTS[4:8]),
    "sample/10BT/0.jsonl": jsonl(TEXTS[8:]),
}
SAMPLE = config("sample-10BT", "sample/10BT/*")
SPLIT = [{"split": "train", "path": ["data/2024/*"]}, {"split": "holdout", "path": "data/2025/*"}]
CARDS = {
    "named default": (card(SAMPLE, config("default", "data/*/*")), TEXTS[:8]),
    "marked default": (card(config("all", "data/**"), SAMPLE | {"default": True}), TEXTS[8:]),
    "the only one": (card({"config_name": "a", "data_files": "./data/202[5-9]/*.jsonl"}), TEXTS[4:8]),
    "a folder": (card({"config_name": "default", "data_dir": "data"}, SAMPLE), TEXTS[:8]),
    "splits": (card({"config_name": "default", "data_files": SPLIT}), TEXTS[:4]),
    "a partial download": (card(config("default", "full/*"), SAMPLE), TEXTS[8:]),
    "no configurations": ("---\nlicense: mit\n---\nconfigs: none\n---", TEXTS),
}


@pytest.mark.parametrize("name", CARDS)
def test_a_card_says_which_files_are_read_and_the_others_are_named(name, tmp_path, site):
    readme, texts = CARDS[name]
    rejects = assert_both_read(folder_of(SHARDS | {"README.md": readme}, tmp_path), texts, site)
    assert len(rejects.test_files + rejects.unlisted_files) == 3 - len(texts) // 4


def test_a_path_may_ask_for_a_part_of_a_dataset_or_hold_several(tmp_path, site):
    readme = card({"config_name": "default", "data_files": SPLIT}, SAMPLE)
    path = folder_of(SHARDS | {"README.md": readme}, tmp_path)
    for part, texts in {
        "data": TEXTS[:4],
        "data/2025": TEXTS[4:8],
        "sample": TEXTS[8:],
        "**/*.jsonl": TEXTS[:4],
    }.items():
        assert_both_read(path / part, texts, site)
    path.rename(write(tmp_path / "both" / "other" / "a.jsonl", jsonl(["Other."])).parent.with_name("first"))
    assert_both_read(tmp_path / "both", [*TEXTS[:4], "Other."], site)


def test_a_card_overrules_a_files_name(tmp_path, site):
    files = {"train.jsonl": jsonl(TEXTS[:4]), "test.jsonl": jsonl(TEXTS[4:]), "README.md": card(config("a", "*.jsonl"))}
    assert_both_read(folder_of(files, tmp_path), TEXTS, site)


def test_a_card_with_no_default_or_a_broken_one_is_refused(tmp_path, site):
    path = folder_of(SHARDS | {"README.md": card(config("all", "data/*/*"), SAMPLE)}, tmp_path)
    with pytest.raises(UserError, match=r"no default: all \(data/\*/\*\), sample-10BT .*c/\*\* for all"):
        init(path, site)
    assert_both_read(path / "**", TEXTS, site)
    write(path / "README.md", "---\nconfigs: [\n---\n")
    with pytest.raises(UserError, match=r"README\.md is a dataset card whose `configs` cannot be read"):
        prepare(recipe_for(path), site)
