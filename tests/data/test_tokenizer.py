import json
import random
import subprocess
import sys
from pydoc_data.topics import topics

import pytest

from ddpipe.data import tokenizer as adapter
from ddpipe.data.tokenizer import BUILTIN
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import prepare
from ddpipe.recipe.ids import content_id
from tests.helpers import ddpipe, ddpipe_json, encoded, jsonl, recipe_for, stored_documents, word_tokenizer, write

PROSE = "\n".join(topics.values())
WORDS = {"?": 0, "<s>": 1, "</s>": 2, "a": 3, "b": 4}


def special(content, id, is_special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": id, "content": content, "special": is_special, **flags}


def template(*pieces):
    single = [
        {"Sequence": {"id": "A", "type_id": 0}} if p == "A" else {"SpecialToken": {"id": p, "type_id": 0}}
        for p in pieces
    ]
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    markers = {name: {"id": name, "ids": [WORDS[name]], "tokens": [name]} for name in ("<s>", "</s>")}
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": markers}


def test_the_builtin_tokenizer_has_4096_ids_and_never_changes():
    tokenizer = adapter.Tokenizer(BUILTIN.read_bytes())
    assert tokenizer.vocab_size == 4096
    assert tokenizer.decode(tokenizer.encode(["Ünï 中文 😀"])[0]) == "Ünï 中文 😀"
    assert content_id(BUILTIN.read_bytes()) == "437479df261da63801f7b40f4fd9f129"


@pytest.mark.parametrize("pieces, bos", [(["A"], None), (["<s>", "A"], 1), (["<s>", "A", "</s>"], 1)])
def test_markers_stand_exactly_once(pieces, bos, tmp_path, site):
    tokenizer = word_tokenizer(tmp_path / "t.json", WORDS, post_processor=template(*pieces))
    recipe = recipe_for(write(tmp_path / "a.jsonl", jsonl(["a b"])), data__tokenizer=tokenizer)
    snapshot = prepare(recipe, site).tokenized.snapshot
    assert stored_documents(site, snapshot) == [[3, 4, 2]]
    assert (snapshot.tokenizer.bos, snapshot.tokenizer.eos) == (bos, 2)


def test_the_end_marker_comes_from_the_config_or_the_recipe_or_is_asked_for(tmp_path, documents):
    word_tokenizer(tmp_path / "t" / "tokenizer.json", {"?": 0, "a": 1, "STOP": 2, "END": 3})
    path, folder = write(tmp_path / "a.jsonl", jsonl(["a"])), str(tmp_path / "t")
    with pytest.raises(UserError, match=r"Set data\.eos"):
        documents(path, data__tokenizer=folder)
    write(tmp_path / "t" / "tokenizer_config.json", json.dumps({"eos_token": {"content": "STOP"}}))
    assert documents(path, data__tokenizer=folder) == [[1, 2]]
    assert documents(path, data__tokenizer=folder, data__eos="END") == [[1, 3]]
    with pytest.raises(UserError, match="has no token 'NONE'"):
        documents(path, data__tokenizer=folder, data__eos="NONE")


def test_ids_beyond_16_bits_survive(tmp_path, documents):
    tokenizer = word_tokenizer(tmp_path / "t.json", {"?": 0, "a": 65_536, "b": 200_000, "</s>": 65_537})
    assert documents(write(tmp_path / "a.jsonl", jsonl(["a b"])), data__tokenizer=tokenizer) == [
        [65_536, 200_000, 65_537]
    ]


def test_truncation_and_padding_saved_in_the_file_do_not_apply(tmp_path, documents):
    config = json.loads(BUILTIN.read_text())
    config["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    config["padding"] = {
        "strategy": {"Fixed": 999},
        "direction": "Right",
        "pad_id": 1,
        "pad_type_id": 0,
        "pad_token": "!",
    }
    tokenizer = str(write(tmp_path / "t.json", json.dumps(config)))
    assert documents(write(tmp_path / "a.jsonl", jsonl([PROSE[:500]])), data__tokenizer=tokenizer) == encoded(
        [PROSE[:500]]
    )


@pytest.mark.parametrize("is_special", [True, False])
def test_text_that_spells_a_marker_which_is_also_a_piece_stays_text(is_special, tmp_path, documents):
    pieces = [["?", 0.0], ["</s>", 0.0], *([letter, -5.0] for letter in "</s>ab")]
    config = {
        "added_tokens": [special("</s>", 1, is_special)],
        "model": {"type": "Unigram", "unk_id": 0, "vocab": pieces},
    }
    tokenizer = str(write(tmp_path / "t.json", json.dumps({"version": "1.0"} | config)))
    assert documents(write(tmp_path / "a.jsonl", jsonl(["a</s>b"])), data__tokenizer=tokenizer) == [
        [6, 2, 3, 4, 5, 7, 1]
    ]


def test_a_documents_ids_do_not_depend_on_a_neighbour_that_spells_the_marker(tmp_path, documents):
    tokenizer = word_tokenizer(tmp_path / "t.json", {"?": 0, "</s>": 1, "a</s>": 2})
    both = documents(write(tmp_path / "a.jsonl", jsonl(["a</s>", "</s>"])), data__tokenizer=tokenizer)
    assert both == [[2, 1], [0, 0, 1]]


def test_huge_documents_get_the_ids_of_encoding_them_whole(tmp_path, documents):
    texts = [PROSE * (20_000_000 // len(PROSE)), "".join(random.Random(0).choices("abcdefgh", k=2_000_000))]
    assert documents(write(tmp_path / "a.jsonl", jsonl(texts))) == encoded(texts)


def test_parts_of_a_long_text_are_not_each_marked_as_a_start(tmp_path, monkeypatch):
    config = json.loads(BUILTIN.read_text()) | {"normalizer": {"type": "Prepend", "prepend": "START"}}
    path = write(tmp_path / "t.json", json.dumps(config))
    monkeypatch.setattr(adapter, "PART", 1000)
    assert adapter.Tokenizer(path.read_bytes()).encode([PROSE])[0].tolist() == encoded([PROSE], path)[0][:-1]


def test_tokenizers_023_gives_the_same_snapshot_and_says_that_it_is_slow(recipe_file, tmp_path, peers):
    write(tmp_path / "more.jsonl", jsonl(["before <|endoftext|> after", "Ünï 中文 😀", PROSE * 2]))
    recipe_file.write_text(recipe_file.read_text().replace("  sources:\n", "  sources:\n  - path: more.jsonl\n"))
    old = ddpipe("prepare", recipe_file, "--workspace", tmp_path / "old", "--json", env=peers)
    new = ddpipe_json("prepare", recipe_file, "--workspace", tmp_path / "new")
    assert old.stderr.count("is slow") == 1
    assert json.loads(old.stdout)["snapshot"] == new["snapshot"]


def test_preparing_loads_neither_torch_nor_dask_for_a_small_corpus(recipe_file, site):
    script = f"""
import sys
from ddpipe import recipe
from ddpipe.jobs import pipeline
pipeline.plan_recipe(recipe.load_recipe({str(recipe_file)!r}), recipe.Site(workspace={str(site.workspace)!r}))
print(sorted({{"torch", "distributed", "pandas"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
