import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys

import pyarrow as pa
import pytest
from pyarrow import parquet

from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import prepare
from tests.helpers import encoded, jsonl, recipe_for, write

TEXTS = ["Plain words.", 'Two lines,\nwith "quotes"; and\ta tab.', "Ünï 中文 😀 \u2028 end", "  padded  ", "007"]
CLEAN = jsonl(TEXTS)
RAW = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
COMPRESS = {
    "gzip": gzip.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


def table_bytes(writer, table=None, **options):
    table, sink = pa.Table.from_pylist(RECORDS) if table is None else table, io.BytesIO()
    with writer(sink, table.schema, **options) as out:
        out.write_table(table)
    return sink.getvalue()


def as_csv(**options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([("id", "text"), *enumerate(TEXTS)])
    return text.getvalue()


def as_wet():
    records = [(b"warcinfo", b"about: this file")] + [(b"conversion", text.encode()) for text in TEXTS]
    layout = b"WARC/1.0\r\nWARC-Type: %s\r\nContent-Length: %d\r\n\r\n%s\r\n\r\n"
    return b"".join(layout % (kind, len(body), body) for kind, body in records)


SAVED = {
    "clean.jsonl": CLEAN,
    "unescaped.jsonl": RAW,
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "crlf.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank-lines.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \n"),
    "no-last-newline.jsonl": CLEAN[:-1],
    "joined-by-cat.jsonl": jsonl(TEXTS[:2])[:-1] + b"\xef\xbb\xbf" + jsonl(TEXTS[2:]),
    "nan.jsonl": CLEAN.replace(b"{", b'{"score": NaN, "junk": "\\ud800", '),
    "utf-16.jsonl": RAW.encode("utf-16"),
    "utf-32.jsonl": RAW.encode("utf-32"),
    "lines.txt": CLEAN,
    "no-suffix": CLEAN,
    "not-compressed.jsonl.zst": CLEAN,
    "twice.jsonl.gz": gzip.compress(gzip.compress(CLEAN)),
    "array.json": json.dumps(RECORDS),
    "indented-array.jsonl": json.dumps(RECORDS, indent=2),
    "indented-objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "strings.json": json.dumps(TEXTS),
    "table.parquet": table_bytes(parquet.ParquetWriter),
    "parquet.data": table_bytes(parquet.ParquetWriter),
    "internal.parquet.gz": table_bytes(parquet.ParquetWriter, compression="gzip"),
    "dictionary.parquet": table_bytes(parquet.ParquetWriter, pa.table({"text": pa.array(TEXTS).dictionary_encode()})),
    "file.arrow": table_bytes(pa.ipc.new_file),
    "stream.arrow": table_bytes(pa.ipc.new_stream),
    "views.arrow": table_bytes(pa.ipc.new_stream, pa.table({"text": pa.array(TEXTS, pa.string_view())})),
    "table.csv": as_csv(),
    "table.tsv": as_csv(delimiter="\t"),
    "excel.csv": "\ufeffsep=;\r\n" + as_csv(delimiter=";").replace("text", "Text") + ";\r\n  \r\n",
    "title.csv": "My corpus\n\n" + as_csv(),
    "crlf-in-cells.csv": as_csv(lineterminator="\n").replace("\n", "\r\n"),
    "unicode-text.txt": as_csv(delimiter="\t").encode("utf-16"),
    "padded.xz": lzma.compress(jsonl(TEXTS[:2])) + bytes(4) + lzma.compress(jsonl(TEXTS[2:])) + bytes(4),
    "joined.arrow": b"".join(
        table_bytes(pa.ipc.new_stream, pa.table({"text": texts})) for texts in (TEXTS[:2], TEXTS[2:])
    ),
    "crawl.wet": as_wet(),
    **{f"{name}.jsonl": compress(CLEAN) for name, compress in COMPRESS.items()},
    **{f"cat-{name}": compress(jsonl(TEXTS[:2])) + compress(jsonl(TEXTS[2:])) for name, compress in COMPRESS.items()},
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_tokens_however_it_was_saved(name, tmp_path, documents):
    assert documents(write(tmp_path / name, SAVED[name])) == encoded(TEXTS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.md", "a.txt"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_wide_encoding_with_no_mark_is_named_and_not_guessed(name, encoding, tmp_path, documents):
    with pytest.raises(UserError, match="UTF-16 or UTF-32 with no byte-order mark"):
        documents(write(tmp_path / name, RAW.encode(encoding)))


def test_a_long_array_is_read_across_buffer_edges(tmp_path, documents):
    texts = [f"é{number} " * (number % 97 + 1) for number in range(4000)] + ["long " * 200_000]
    path = write(tmp_path / "a.json", json.dumps([{"text": text, "n": 1.5} for text in texts], ensure_ascii=False))
    assert documents(path) == encoded(texts)


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "arrow"])
def test_the_text_field_may_be_nested(kind, tmp_path, documents):
    records = [{"meta": {"title": "no", "body": text}} for text in TEXTS]
    writer = {"parquet": parquet.ParquetWriter, "arrow": pa.ipc.new_file}.get(kind)
    data = table_bytes(writer, pa.Table.from_pylist(records)) if writer else "\n".join(map(json.dumps, records))
    path = write(tmp_path / f"a.{kind}", data)
    assert documents(path, data__sources__0__text_field="meta.body") == encoded(TEXTS)
    with pytest.raises(UserError, match=r"has no field 'text'. Its fields are: 'meta.title', 'meta.body'"):
        documents(path)


def test_each_text_or_markdown_file_is_a_document(tmp_path, documents):
    texts = {"README.md": "# Title\n\nWords", "a.txt": "[1] cites\nthings", "b/c.md": '{"text": "an example"}'}
    texts["e.txt"] = 256 * "." + "mustard"
    texts["d.txt"] = "Text, images\nThis is prose.\nIt has, at times, commas."
    for name, text in texts.items():
        write(tmp_path / "notes" / name, b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    write(tmp_path / "notes" / "picture.png", b"\x89PNG\0\0")
    assert documents(tmp_path / "notes") == encoded(texts[name] for name in sorted(texts))


@pytest.mark.parametrize(
    "texts, format",
    [
        (['"Hello" she said', "and left"], "auto"),
        (['"Never closed', "between", 'a screen of 27"'], "auto"),
        (["words " * 50_000, '"Late" quote'], "tsv"),
    ],
)
def test_an_unquoted_tsv_keeps_its_quotes(texts, format, tmp_path, documents):
    path = write(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert documents(path, data__sources__0__format=format) == encoded(texts)


def test_a_file_that_is_reached_twice_is_warned_of_if_copies_are_kept(tmp_path, documents, caplog):
    (tmp_path / "c").mkdir()
    (tmp_path / "c" / "latest").symlink_to(write(tmp_path / "c" / "v2" / "a.jsonl", CLEAN).parent)
    assert documents(tmp_path / "c", data__deduplicate=False) == 2 * encoded(TEXTS)
    assert "1 files are read more than once" in caplog.text


def test_readmes_and_hidden_files_among_shards_are_left_out_and_named(tmp_path, site):
    write(tmp_path / "c" / "a.jsonl", CLEAN)
    for name in ("README_zh.md", ".DS_Store", "_SUCCESS", ".git/config", "recipe.yaml"):
        write(tmp_path / "c" / name, "not data")
    tokenized = prepare(recipe_for(tmp_path / "c"), site).tokenized
    assert tokenized.snapshot.documents == len(TEXTS)
    assert tokenized.rejects.files == ["c/.DS_Store", "c/.git/", "c/README_zh.md", "c/_SUCCESS", "c/recipe.yaml"]


def test_a_saved_dataset_is_read_without_its_cached_copies(tmp_path, documents):
    for name in ("data-00000-of-00001.arrow", "cache-1234.arrow"):
        write(tmp_path / "d" / name, table_bytes(pa.ipc.new_stream))
    write(tmp_path / "d" / "state.json", json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    write(tmp_path / "d" / "dataset_info.json", "{}")
    assert documents(tmp_path / "d") == encoded(TEXTS)
    (tmp_path / "d" / "data-00000-of-00001.arrow").unlink()
    with pytest.raises(UserError, match="which is not there"):
        documents(tmp_path / "d")


def test_a_glob_picks_files_and_a_workspace_inside_the_corpus_is_not_read(tmp_path, documents):
    write(tmp_path / "x" / "a.jsonl", CLEAN)
    assert documents(tmp_path) == documents(tmp_path) == encoded(TEXTS)
    write(tmp_path / "x" / "b.other", jsonl(["other"]))
    assert documents(tmp_path / "**" / "*.jsonl") == encoded(TEXTS)


BAD_LINES = [
    (b'{"text": "broken', "invalid_json"),
    (b'{"text": "\xff\xfe"}', "invalid_utf8"),
    (b'{"text": "\\ud800 alone"}', "lone_surrogate"),
    (b'{"text": ""}', "empty"),
    (b'{"text": " \\n\\t"}', "empty"),
    (b'{"text": null}', "null"),
    (b'{"other": "x"}', "missing"),
    (b'["text"]', "missing"),
    (b'{"text": 12}', "not_text"),
]


def test_bad_records_are_counted_and_listed_by_line_and_later_ones_are_read(tmp_path, site):
    path = write(tmp_path / "a.jsonl", b"".join(line + b'\n{"text": "good"}\n' for line, _ in BAD_LINES))
    tokenized = prepare(recipe_for(path, data__max_bad_fraction=0.5), site).tokenized
    assert tokenized.snapshot.documents == len(BAD_LINES)
    assert tokenized.rejects.counts == {"empty": 2, "missing": 2} | {
        why: 1 for _, why in BAD_LINES if why not in ("empty", "missing")
    }
    listed = {(int(row["line"]), row["reason"]) for row in csv.DictReader(tokenized.rejects_file.open())}
    assert listed == {(2 * number + 1, why) for number, (_, why) in enumerate(BAD_LINES)}


def test_too_many_bad_records_commit_nothing_but_empty_ones_are_not_bad(tmp_path, site, documents):
    path = write(tmp_path / "a.jsonl", CLEAN + b"{oops\n")
    with pytest.raises(UserError, match=r"(?s)1 of 6 records are unreadable.*a\.jsonl:6 invalid_json"):
        documents(path)
    assert not list(site.workspace.glob("snapshots/*"))
    assert documents(write(path, CLEAN + jsonl([""] * 50))) == encoded(TEXTS)


def test_bad_rows_of_tables_cost_only_themselves(tmp_path, site):
    write(tmp_path / "t" / "a.csv", b"id,text,tag\n1,good,\n2,caf\xe9,\n3,one,too,many\n4,few\n5,good,\n")
    write(
        tmp_path / "t" / "b.parquet", table_bytes(parquet.ParquetWriter, pa.table({"text": [b"\xff", None, b"good"]}))
    )
    tokenized = prepare(recipe_for(tmp_path / "t", data__max_bad_fraction=1), site).tokenized
    assert tokenized.snapshot.documents == 3
    assert {(reject.file, reject.reason): reject.record_numbers for reject in tokenized.rejects.records} == {
        ("a.csv", "invalid_utf8"): [3],
        ("a.csv", "wrong_columns"): [4, 5],
        ("b.parquet", "invalid_utf8"): [1],
        ("b.parquet", "null"): [2],
    }


MANY = jsonl(f"text {number} {number**7}" for number in range(50_000))
REFUSED = {
    **{
        f"cut.{name}": (lambda compress=compress: compress(MANY)[:-9], "cut short")
        for name, compress in COMPRESS.items()
    },
    "nothing.jsonl.zst": (lambda: b"", "cut short"),
    "cut.parquet": (lambda: SAVED["table.parquet"][:-20], "cut short"),
    "table.parquet.gz": (lambda: gzip.compress(SAVED["table.parquet"]), "Decompress it"),
    "file.arrow.xz": (lambda: lzma.compress(SAVED["file.arrow"]), "Decompress it"),
    "cut.arrow": (lambda: SAVED["stream.arrow"][:-30], "cut short"),
    "cut.json": (lambda: SAVED["array.json"][:-1], "never closes"),
    "cut.wet": (lambda: as_wet()[:-6], "cut short"),
    "broken.json": (lambda: SAVED["array.json"].replace('"id": 1', '"id" 1'), "record 2, is not valid JSON"),
    "quote.csv": (lambda: 'id,text\n1,"never closed\n2,swallowed\n', "line 2: a quoted cell"),
    "field.jsonl": (lambda: jsonl(TEXTS, "body"), "fields are: 'body'"),
    "value.csv": (lambda: "id,type,body\n1,video,one\n2,text,two\n", "fields are: 'id', 'type', 'body'"),
    "second.xz": (lambda: lzma.compress(CLEAN) + b"?" + lzma.compress(CLEAN)[1:], "damaged"),
    "field.csv": (lambda: "id;body\n1;words\n", "fields are: 'id', 'body'"),
    "numbers.parquet": (lambda: table_bytes(parquet.ParquetWriter, pa.table({"text": [1]})), "holds int64"),
    "program": (lambda: bytes(range(256)) * 9, "no format that ddpipe reads"),
    "pointer.parquet": (lambda: "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_unreadable_file_is_named_with_its_cause_and_leaves_no_snapshot(name, tmp_path, site, documents):
    data, cause = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        documents(write(tmp_path / name, data()))
    assert not list(site.workspace.glob("snapshots/*"))


@pytest.mark.parametrize("name, start", [("a.jsonl", b'{"text": "'), ("a.txt", b"")])
def test_a_record_past_the_limit_is_refused_in_bounded_memory(name, start, tmp_path, site):
    member = COMPRESS["zstd"](b"words " * 2**22)
    path = write(tmp_path / name, COMPRESS["zstd"](start) + member * 400)  # 10 GB on one line
    script = f"""
import resource
from ddpipe.jobs.pipeline import prepare
from ddpipe.recipe import Site
from tests.helpers import recipe_for
try:
    prepare(recipe_for({str(path)!r}), Site(workspace={str(site.workspace)!r}))
except Exception as error:
    print(error, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    *message, kilobytes = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "record 1, is over the limit of 256 MiB" in " ".join(message)
    assert int(kilobytes) < 500_000
