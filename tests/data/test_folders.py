"""Folders as other tools leave them, and files that can be read without an error but not as they are meant."""

import csv
import gzip
import json
import random
import shutil
import struct

import numpy as np
import pandas as pd
import pytest
import yaml

from ddpipe.data import units
from ddpipe.data.readers import streams
from ddpipe.errors import UserError
from ddpipe.jobs.init import suggest_recipe
from ddpipe.jobs.pipeline import prepare
from ddpipe.recipe import load_recipe
from ddpipe.report import dataset_report
from ddpipe.store.files import Store
from tests.helpers import ddpipe, encoded, jsonl, recipe_for, stored_documents, word_tokenizer, write

TEXTS = [f"The mill number {number} is old, and its wheel still turns." for number in range(12)]
SHARD = jsonl(TEXTS)
PAGE = "<!DOCTYPE html>\n<html><body>" + "<p>503 Service Unavailable</p>\n" * 99 + "</body></html>"


@pytest.fixture
def c(tmp_path):
    return tmp_path / "c"


@pytest.fixture
def init(c, site, tmp_path):
    """The recipe that `init` writes for the folder."""
    return lambda path=c, field=None: load_recipe(
        write(tmp_path / "init.yaml", suggest_recipe(str(path), site, "builtin-4k", field))
    )


def read_by(recipe, site):
    return stored_documents(site, prepare(recipe, site).tokenized.snapshot)


IGNORED = {
    "_temporary/0/attempt_1/part-0.jsonl": SHARD,
    "_committed_123": '{"added": ["part-0.jsonl"]}',
    "_spark_metadata/0": "v1",
    "part-1.jsonl._COPYING_": SHARD,
    "part-1.jsonl.crdownload": SHARD,
    "0.0.0.incomplete/part-0.jsonl": SHARD,
    "cache-0123456789abcdef_00000_of_00002.arrow": b"",
    "index.json": '{"shards": [{"raw_data": {"basename": "part-0.jsonl"}}], "version": 2}',
    "part-0.jsonl.meta": b"\x0c\0\0\0",
    "wget-log": "Saving to: part-0.jsonl\n" * 999,
    "wget-log.1": "Saving to: part-0.jsonl",
    "urls.txt": "https://example.com/part-0.jsonl\n" * 999,
    "logs/task_00000.log": "Started",
    "slurm-12.out": "Started",
    "index.html?C=N;O=D": PAGE,
    "part-1": PAGE,
    "todo.txt": "Fetch the rest. " * 999,
}


@pytest.mark.parametrize("name", IGNORED)
def test_what_other_tools_leave_among_shards_is_left_out_and_named(name, c, site):
    write(c / "part-0.jsonl", SHARD)
    write(c / name, IGNORED[name])
    tokenized = prepare(recipe_for(c), site).tokenized
    assert stored_documents(site, tokenized.snapshot) == encoded(TEXTS)
    [left_out] = tokenized.rejects.files
    assert f"c/{name}".startswith(left_out)
    assert bool(tokenized.rejects.warnings) == (name == "todo.txt")


def test_they_are_left_out_all_at_once_too_and_above_the_shards(c, documents):
    write(c / "data" / "part-0", SHARD)
    for name, data in IGNORED.items():
        write(c / name, data)
    assert documents(c) == encoded(TEXTS)


def test_text_stays_data_in_a_folder_of_its_own_or_where_it_prevails(c, documents):
    write(c / "web" / "a.jsonl", jsonl(TEXTS[2:]))
    write(c / "books" / "a.txt", TEXTS[0])
    write(c / "books" / "b.txt", TEXTS[1])
    assert documents(c) == encoded(TEXTS)
    shutil.rmtree(c / "web")
    write(c / "books" / "c.jsonl", jsonl(["A short one."]))
    write(c / "books" / "d.log", TEXTS[2])
    assert documents(c) == encoded([*TEXTS[:2], "A short one.", TEXTS[2]])


def test_a_hub_cache_is_read_once_at_its_main_revision(c, documents):
    cache = c / "datasets--me--set"
    for revision, data in (("aaa", jsonl(["outdated"])), ("bbb", SHARD)):
        (cache / "snapshots" / revision).mkdir(parents=True)
        (cache / "snapshots" / revision / "a.jsonl").symlink_to(write(cache / "blobs" / (20 * revision), data))
    with pytest.raises(UserError, match="several revisions"):
        documents(c)
    write(cache / "refs" / "main", "bbb")
    assert documents(c) == documents(cache) == encoded(TEXTS)
    assert documents(cache / "snapshots" / "aaa") == encoded(["outdated"])


def chunk(samples):
    """As litdata and Mosaic streaming lay out a file: a count, offsets, and the samples."""
    ends = 4 * (len(samples) + 2) + np.cumsum([0, *map(len, samples)])
    return struct.pack("<I", len(samples)) + ends.astype("<u4").tobytes() + b"".join(samples)


REFUSED = {
    "_delta_log/00000.json": ("{}", "Delta or Hudi table"),
    "chunk-0-0.bin": (chunk([np.array([5, 6, 0], "<u2").tobytes()] * 9), "litdata's or Mosaic"),
    "shard.00000.mds": (chunk([" ".join(TEXTS).encode()] * 3), "litdata's or Mosaic"),
    "packed.bin": (b"LITPKDS" + bytes(99), "lit-gpt"),
    "b.jsonl.gz": (PAGE, "b.jsonl.gz is a web page"),
    "b.zst": ('<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "b.zst is a web page"),
    "b.warc.wet.gz": (PAGE, "is a web page"),
    "c.jsonl.gz": ("Entry not found", "c.jsonl.gz has no readable record.*Entry not found"),
    "d.jsonl": ('{"text": "café"}\n'.encode("latin-1") * 3, "no readable record .invalid_utf8"),
    "nested.json": (json.dumps({"data": [{"text": "a"}, {"text": "b"}]}), r"in the list 'data'.*jq -c"),
    "indented.json": (json.dumps({"version": 1, "rows": [{"body": "a"}]}, indent=2), "in the list 'rows'"),
    "lists.json": (json.dumps({"text": TEXTS}), 'orient="records", lines=True'),
    **{
        f"{orient}.json": (pd.DataFrame({"id": range(12), "text": TEXTS}).to_json(orient=orient), remedy)
        for orient, remedy in (
            ("columns", "lines=True"),
            ("index", "lines=True"),
            ("split", "lines=True"),
            ("table", "jq"),
        )
    },
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_shard_that_would_be_lost_or_misread_is_an_error_however_many_bad_records_are_allowed(name, c, documents):
    write(c / "a.jsonl", SHARD)
    write(c / name, REFUSED[name][0])
    with pytest.raises(UserError, match=REFUSED[name][1]):
        documents(c, data__max_bad_fraction=1)


def test_init_does_not_take_one_row_of_a_pandas_table_for_its_field(c, init):
    write(c / "a.json", pd.DataFrame({"body": TEXTS}).to_json())
    with pytest.raises(UserError, match="lines=True"):
        init()


@pytest.mark.parametrize("empty", [pd.DataFrame([]), pd.DataFrame({"text": []})], ids=["no-columns", "no-rows"])
@pytest.mark.parametrize("kind", ["parquet", "feather", "csv", "json"])
def test_an_empty_frame_has_no_documents(empty, kind, c, documents):
    write(c / "0.jsonl", SHARD)
    getattr(empty, f"to_{kind}")(c / f"1.{kind}")
    assert documents(c) == encoded(TEXTS)


@pytest.fixture
def like_gpt2(tmp_path):
    return word_tokenizer(tmp_path / "t.json", {"!": 0, "?": 1, "<|endoftext|>": 50256})


@pytest.mark.parametrize("dtype", ["<u2", "<i4", "<i8"])
def test_bare_ids_of_any_width_give_the_same_documents(dtype, c, documents, like_gpt2):
    write(c / "train.bin", np.array([11, 12, 13, 50256] * 50, dtype).tobytes())
    assert documents(c, data__tokenizer=like_gpt2) == [[11, 12, 13, 50256]] * 50


@pytest.mark.parametrize(
    "ids", [[7, *[11, 0, 12, 0, 50256, 0] * 50], [11, 12, 50256, *[0] * 29] * 9 + [50256]], ids=["header", "padding"]
)
def test_bare_ids_that_do_not_look_like_text_need_a_format(ids, c, documents, like_gpt2):
    write(c / "train.bin", np.array(ids, "<u2").tobytes())
    with pytest.raises(UserError, match="set the source's `format: nanogpt`"):
        documents(c, data__tokenizer=like_gpt2)
    assert documents(c, data__tokenizer=like_gpt2, data__sources__0__format="nanogpt")[0][:2] == ids[:2]


SPLITS = {
    "hub": ["data/train-00000-of-00002", "data/train-00001-of-00002", "data/test-00000", "data/validation-00000"],
    "flat": ["c4-train.00000", "c4-train.00001", "c4-validation.00000"],
    "saved": ["train/data-0", "train/data-1", "test/data-0"],
    "configs": ["en/Train", "fr/Train", "en/Test", "fr/Dev"],
    "deep": ["en/v1/train/0", "en/v2/train/0", "en/v1/eval/0", "en/v2/eval/0"],
}


@pytest.mark.parametrize("layout", SPLITS)
def test_init_and_a_bare_recipe_take_only_the_train_split(layout, c, init, site, caplog):
    caplog.set_level("INFO")
    for name, text in zip(SPLITS[layout], TEXTS, strict=False):
        write(c / f"{name}.jsonl", jsonl([text]))
    written = init()
    assert "Left out, as test or validation data" in caplog.text
    for recipe in (written, recipe_for(c), recipe_for(c / "*")):
        tokenized = prepare(recipe, site).tokenized
        assert (stored_documents(site, tokenized.snapshot), tokenized.rejects.warnings) == (encoded(TEXTS[:2]), [])
    if layout == "saved":
        [warning] = prepare(recipe_for(*c.iterdir()), site).tokenized.rejects.warnings
        assert "named as test or validation data" in warning


def test_articles_on_trains_and_tests_are_no_splits(c, init, site):
    for name, text in zip(["a-train", "b-test", "c", "d", "e"], TEXTS, strict=False):
        write(c / f"{name}.txt", text)
    tokenized = prepare(init(), site).tokenized
    assert (tokenized.snapshot.documents, tokenized.rejects.warnings) == (5, [])


@pytest.mark.parametrize("name", ["a.jsonl.1", "a (1).jsonl", "a copy.jsonl", "a.jsonl.bak", "a.jsonl.gz"])
def test_a_file_that_is_named_like_a_copy_is_warned_of(name, c, site):
    write(c / "a.jsonl", SHARD)
    write(c / name, SHARD)
    [warning] = prepare(recipe_for(c), site).tokenized.rejects.warnings
    assert f"{name} is named like a copy" in warning


MANY = [f"Article {number}. " + " ".join(TEXTS[: number % 5 + 1]) for number in range(300)]
JOINED = {
    "marker.txt": "<|endoftext|>".join(MANY),
    "lines.txt": "\n".join(MANY) + "\n",
    "wiki_00": "".join(f'<doc id="1" title="A">\n{text}\n</doc>\n' for text in MANY),
    "dump.xml": '<?xml version="1.0"?>' + "".join(f"<page>\n<text>{text}</text>\n</page>\n" for text in MANY),
}


@pytest.mark.parametrize("name", JOINED)
def test_many_documents_in_one_text_are_warned_of_with_a_remedy_that_works(name, c, init, site, caplog):
    write(c / name, JOINED[name])
    recipe = init()
    for _rerun in range(2):
        [warning] = prepare(recipe, site).tokenized.rejects.warnings
    assert caplog.text.count("read as one document") == 3
    remedy = {f"data__sources__0__{key}": value for key, value in yaml.safe_load(warning.split("`")[1]).items()}
    tokenized = prepare(recipe_for(c, **remedy), site).tokenized
    assert (tokenized.snapshot.documents, tokenized.rejects.warnings, tokenized.rejects.counts) == (300, [], {})
    assert not prepare(recipe_for(c, data__sources__0__format="text"), site).tokenized.rejects.warnings


def test_ordinary_prose_is_not_warned_of(c, corpus, site):
    for number, line in enumerate((corpus / "topics.jsonl").read_text().splitlines()):
        write(c / f"{number}.txt", json.loads(line)["text"])
    write(c / "paragraphs.txt", "\n\n".join(MANY))
    assert prepare(recipe_for(c), site).tokenized.rejects.warnings == []


@pytest.mark.parametrize("separator", ["<|endoftext|>", "\n\n", "\r\n---\r\n", "。"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_separator_is_found_across_any_edge_of_a_buffer(separator, newline, c, documents, monkeypatch):
    rng, texts = random.Random(0), [f"Ünï {text}\nA second line" for text in TEXTS * 9]
    monkeypatch.setattr("ddpipe.data.readers.text.chunks", lambda file: iter(lambda: file.read(rng.randint(1, 9)), b""))
    text = separator.join(["", *texts, " "]).replace("\r\n", "\n").replace("\n", newline)
    write(c / "a.txt.gz", gzip.compress(text.encode("utf-8-sig")))
    write(c / "README.md", "About")
    assert documents(c, data__sources__0__separator=separator) == encoded(texts)


def test_a_large_file_of_lines_is_shared_out_and_traced_by_line(c, site, monkeypatch):
    monkeypatch.setattr(units, "TINY_BYTES", 0)
    monkeypatch.setattr(units, "UNIT_BYTES", 100)
    write(c / "a.txt", "\r\n\r\n".join(TEXTS).encode("utf-8-sig") + b"\ncaf\xe9")
    tokenized = prepare(recipe_for(c, data__sources__0__format="lines", data__max_bad_fraction=0.1), site).tokenized
    assert (tokenized.built > 3, stored_documents(site, tokenized.snapshot)) == (True, encoded(TEXTS))
    assert tokenized.rejects.examples(9) == ["c/a.txt:24 invalid_utf8"]


def test_a_separator_beside_another_format_is_refused(c, documents):
    with pytest.raises(UserError, match="looks like jsonl, and its source has a separator"):
        documents(write(c / "a.jsonl", SHARD), data__sources__0__separator="---")


@pytest.mark.parametrize("first", [lambda n: n + 1, lambda n: "news"], ids=["number", "label"])
@pytest.mark.parametrize("delimiter", ",\t;")
def test_init_names_the_column_of_a_csv_with_no_header_and_reads_it_by_that_number(first, delimiter, c, init, site):
    c.mkdir()
    with (c / "a.csv").open("w") as file:
        csv.writer(file, delimiter=delimiter).writerows((first(number), text) for number, text in enumerate(TEXTS))
    with pytest.raises(UserError, match=r"may have no header.*--text-field 2"):
        init()
    assert read_by(init(field="2"), site) == encoded(TEXTS)


@pytest.mark.parametrize("delimiter", ",\t;")
def test_a_first_cell_that_equals_the_text_columns_number_is_not_taken_for_a_header(delimiter, c, init, site):
    write(c / "a.csv", "".join(f'{number}{delimiter}"{text}"\n' for number, text in enumerate(TEXTS, 2)))
    with pytest.raises(UserError, match=r"may have no header.*--text-field 2"):
        init()
    assert read_by(init(field="2"), site) == encoded(TEXTS)


def test_a_first_row_that_may_be_either_is_asked_about(c, init, site):
    write(c / "a.csv", "".join(f'"{text}"\n' for text in TEXTS))
    with pytest.raises(UserError, match=r"may have no header.*--text-field 1"):
        init()
    assert read_by(init(field="1"), site) == encoded(TEXTS)
    assert read_by(init(field=TEXTS[0]), site) == encoded(TEXTS[1:])


def test_a_header_of_numbers_is_still_a_header(c, init, site):
    c.mkdir()
    pd.DataFrame([["a", text] for text in TEXTS]).to_csv(c / "a.csv")
    assert read_by(init(), site) == encoded(TEXTS)


@pytest.mark.parametrize("window", [28, 31])
def test_zstd_with_a_long_window(window, c, documents):
    """A frame that is streamed, as from a pipe, asks for its whole window."""
    packer = streams.zstd.ZstdCompressor(options={streams.zstd.CompressionParameter.window_log: window})
    frame = packer.compress(SHARD) + packer.flush()
    assert frame[5] >> 3 == window - 10
    assert documents(write(c / "a.jsonl.zst", frame)) == encoded(TEXTS)


@pytest.mark.parametrize("folder", ["[v2]", "what?", "*"])
@pytest.mark.parametrize("path", ["c/*.jsonl", "c/s[0-1].jsonl", "c"])
def test_a_recipes_own_folder_is_no_pattern(folder, path, tmp_path, site):
    write(tmp_path / folder / "c" / "s0.jsonl", SHARD)
    write(tmp_path / "v" / "c" / "s0.jsonl", jsonl(["another corpus"]))
    recipe = write(tmp_path / folder / "r.yaml", f"data: {{tokenizer: builtin-4k, sources: ['{path}']}}")
    assert read_by(load_recipe(recipe), site) == encoded(TEXTS)


@pytest.mark.slow
def test_patterns_match_on_s3_as_on_a_disk(s3, c, documents):
    for name, text in zip(["s0.jsonl", "s1.jsonl", "s2.jsonl", "[v2]/s0.jsonl"], TEXTS, strict=False):
        write(c / name, jsonl([text]))
        Store(s3).write(name, jsonl([text]))
    patterns = {"s[0-1].jsonl": [0, 1], "s[!0].json?": [1, 2], "[[]v2]": [3], "[v2]/*.jsonl": [3], "[v2]/s[01].*": [3]}
    for pattern, numbers in patterns.items():
        assert documents(f"{s3}/{pattern}") == documents(c / pattern) == encoded(TEXTS[n] for n in numbers), pattern


def test_a_files_name_steers_no_terminal_and_is_no_formula(c, site, tmp_path):
    write(c / "=1+1.jsonl", SHARD + jsonl([""]))
    write(c / "a\x1b[2J\x9b.jsonl", SHARD + jsonl([""]))
    write(c / "\x1b]0;title\x07\nError: forged.png", "")
    recipe = write(tmp_path / "r.yaml", "name: r\ndata: {tokenizer: builtin-4k, sources: [c]}")
    good = ddpipe("prepare", recipe, "--workspace", site.workspace)
    listed = (site.workspace / "reports" / "r-rejected.csv").read_text()
    assert [row["file"] for row in csv.DictReader(listed.splitlines())] == ["'=1+1.jsonl", r"a\x1b[2J\x9b.jsonl"]
    assert r"\x1b]0;title\x07\nError: forged.png" in good.stderr
    write(c / "b\x1b[31m.parquet", "damaged")
    bad = ddpipe("prepare", recipe, "--workspace", site.workspace)
    assert (good.returncode, bad.returncode, r"b\x1b[31m.parquet" in bad.stderr) == (0, 2, True)
    assert not set("\x1b\x07\x9b") & set(good.stdout + good.stderr + bad.stderr)


def test_a_files_name_steers_no_report(c, site):
    write(c / "a\x1b[31m\u202eb.jsonl", SHARD + jsonl([""]))
    write(c / "c\x1b\u200f.png", "")
    found = prepare(recipe_for(c), site)
    report = dataset_report(site, found.tokenized.snapshot, *found[1:])
    assert r"a\x1b[31m\u202eb.jsonl" in report.html and r"c\x1b\u200f.png" in report.html
    assert not set("\x1b\u202e\u200f") & set(report.html + report.markdown)


KEPT = {
    "a large text": ({"a.jsonl": SHARD, "b.txt": "Words, words. " * 9000}, {}, 13),
    "a crawl": ({"a.jsonl": SHARD} | {f"{number}.html": PAGE for number in range(20)}, {}, 32),
    "shards named like logs": ({"a.jsonl": SHARD, "chat.log": SHARD, "gen.out": SHARD, "README.md": "About"}, {}, 36),
    "the same, by format": ({"chat.log": SHARD, "b.out": SHARD, "wget-log": "Saved"}, {"format": "jsonl"}, 24),
    "lines": ({"notice-board.txt": "a\nb", "irc.log": "c", "LICENSE": "d"}, {"format": "lines"}, 3),
    "articles": ({"a.jsonl": SHARD, "docs/curl.md": "a", "docs/urls.md": "b"}, {}, 14),
    "no cache": ({"a.jsonl": SHARD, "datasets--me--set/data/a.jsonl": SHARD}, {}, 24),
    "a cache whose main has no data": (
        {
            "datasets--a/refs/main": "b",
            "datasets--a/snapshots/b/README.md": "x",
            "datasets--a/snapshots/a/0.jsonl": SHARD,
        },
        {},
        12,
    ),
    "one null": ({"a.json": '{"text": "a"}', "b.json": '{"text": null, "authors": [{"n": "a"}]}'}, {}, 1),
    "a label like the number": ({"a.csv": "2,Great!\n1,Deep.\n2,Blue."}, {"text_field": 2}, 3),
    "a header with the number": ({"a.csv": "doc id,1,2\n7,a title,a body"}, {"text_field": 2}, 1),
}


@pytest.mark.parametrize("name", KEPT)
def test_data_that_only_looks_like_something_else_is_read(name, c, documents):
    files, settings, count = KEPT[name]
    for path, data in files.items():
        write(c / path, data)
    settings = {f"data__sources__0__{key}": value for key, value in settings.items()}
    assert len(documents(c, data__max_bad_fraction=0.5, **settings)) == count


def test_a_test_split_among_many_other_shards_is_noticed(c, init, site):
    for name, text in zip(["a/train", "a/test", "b/test", *(f"web/{n}" for n in range(5))], TEXTS, strict=False):
        write(c / f"{name}.jsonl", jsonl([text]))
    assert read_by(init(), site) == encoded([TEXTS[0], *TEXTS[3:8]])
