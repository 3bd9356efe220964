"""`where`, `group_by` and `order_by`."""

import csv
import io
import json
import random

import pyarrow as pa
import pytest
from pyarrow import parquet

from ddpipe.data import grouping, sorting, units
from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import plan_recipe, prepare
from ddpipe.jobs.upkeep import collect_garbage, verify
from ddpipe.report.plan import plan_report, plan_summary
from ddpipe.schedule.rows import trace_step
from tests.helpers import encoded, recipe_for, stored_documents, write

RECORDS = [
    {"text": "Zero.", "lang": "en", "score": 1, "day": "2024-01-31T09:00", "id": 2**60},
    {"text": "One.", "lang": "no", "score": 10, "day": "2024-02-01T09:00", "id": 2**60 + 1},
    {"text": "Two.", "lang": "en", "score": 3, "day": "2023-12-01T09:00", "id": 2**60},
    {"text": "Three.", "lang": None, "score": None, "day": None, "id": None},
    {"text": "Four.", "lang": "sv", "score": 2.5, "day": "2024-01-02T09:00", "id": 2**60 + 1},
]


def saved(folder, kind, records=RECORDS, name="a"):
    path = write(folder / f"{name}.{kind}", "")
    if kind == "csv":
        writer = csv.DictWriter(text := io.StringIO(), list(records[0]))
        writer.writeheader()
        writer.writerows(records)
        return write(path, text.getvalue())
    if kind in ("json", "jsonl"):
        return write(path, json.dumps(records) if kind == "json" else "".join(f"{json.dumps(r)}\n" for r in records))
    table = pa.Table.from_pylist(records)
    if kind == "parquet":
        parquet.write_table(table, path, row_group_size=2)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    return path


def reading(path, **settings):
    return recipe_for(path, data__sources=[{"path": str(path), **settings}])


def documents(site, path, **settings):
    return stored_documents(site, prepare(reading(path, **settings), site, spawn=False).tokenized.snapshot)


KINDS = ["jsonl", "json", "csv", "parquet", "arrow"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_format_filters_and_joins_alike(kind, tmp_path, site):
    path = saved(tmp_path, kind)
    for where, kept in [
        ({"lang": "en"}, [0, 2]),
        ({"lang": [False, "sv"]}, [1, 4]),  # as YAML reads [no, sv]
        ({"score": {"min": 3}}, [1, 2]),
        ({"lang": "en", "score": {"min": 1, "max": 2.5}}, [0]),
        ({"score": 10}, [1]),
        ({"lang": None}, [3]),
        ({"lang": {"not": "en"}}, [1, 3, 4]),
        ({"lang": {"not": ["en", None]}, "score": {"min": 2, "not": 10}}, [4]),
        ({"day": {"min": "2024", "max": "2024-01-31"}}, [0, 4]),
    ]:
        tokenized = prepare(reading(path, where=where), site, spawn=False).tokenized
        assert stored_documents(site, tokenized.snapshot) == encoded(RECORDS[at]["text"] for at in kept), where
        assert tokenized.rejects.counts == {"filtered": 5 - len(kept)}
    joined = documents(site, path, group_by="id", order_by="score")
    assert sorted(joined) == sorted(encoded(["Zero.\n\nTwo.", "Four.\n\nOne.", "Three."]))


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_nested_fields_and_lists_match(kind, tmp_path, site):
    records = [{"text": f"Text {n}.", "meta": {"kind": "ab"[n % 2], "tags": ["x", str(n)]}} for n in range(4)]
    where = {"meta.kind": ["b", "c"], "meta.tags": ["0", "3"]}
    assert documents(site, path := saved(tmp_path, kind, records), where=where) == encoded(["Text 3."])
    assert documents(site, path, where={"meta.tags": {"not": ["0", "3"]}}) == encoded(["Text 1.", "Text 2."])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{"where": {"language": "en"}}, {"group_by": "language"}])
def test_a_field_that_no_record_has_is_an_error_that_lists_the_others(kind, settings, tmp_path, site):
    for _ in range(2):
        with pytest.raises(UserError, match=r"the field 'language'\. The fields found are: 'text', 'lang', 'score'"):
            documents(site, saved(tmp_path, kind), **settings)


def test_a_field_may_be_in_only_some_files_and_a_filter_that_leaves_nothing_says_so(tmp_path, site):
    saved(tmp_path / "c", "jsonl")
    saved(tmp_path / "c", "parquet", [{"text": "Other."}], "b")
    assert len(documents(site, tmp_path / "c", where={"lang": "en"})) == 2
    assert len(documents(site, tmp_path / "c", group_by="lang")) == 5
    found = r"`where`\. No record has lang: 'eng'\. The values found are: 'en', 'no', null, 'sv'\. Change"
    for _rerun in range(2):
        with pytest.raises(UserError, match=found):
            documents(site, tmp_path / "c", where={"score": 3, "lang": "eng"})
    with pytest.raises(UserError, match=r"No record with text meets all of \{'score': 3, 'lang': 'sv'\}"):
        documents(site, tmp_path / "c", where={"score": 3, "lang": "sv"})


@pytest.mark.parametrize(
    "wanted", [{"least": 3}, {}, [], {"min": 5, "max": 1}, {"min": "a", "max": 1}, [[1]], {"not": []}]
)
def test_a_wrong_condition_is_refused(wanted):
    with pytest.raises(UserError, match="is not a condition"):
        reading("corpus", where={"score": wanted})


def test_two_filters_on_the_same_files_weight_by_a_column_with_no_warning(tmp_path, site):
    path = str(saved(tmp_path, "jsonl", [{"text": f"{n} word" * 40, "lang": "ab"[n % 2]} for n in range(400)]))
    sources = [{"path": path, "name": n, "where": {"lang": n}, "weight": w} for n, w in (("a", 1), ("b", 3))]
    recipe = recipe_for(path, data__sources=sources, schedule__steps=16)
    assert not prepare(recipe, site).tokenized.rejects.warnings
    trained = [ledger.trained for ledger in plan_recipe(recipe, site).sources.values()]
    assert trained[1] / trained[0] == pytest.approx(3, 0.1)


def test_parquet_reads_only_the_columns_needed(tmp_path, site):
    path = saved(tmp_path, "parquet")
    column, data = parquet.read_metadata(path).row_group(0).column(3), bytearray(path.read_bytes())
    start = column.dictionary_page_offset
    data[start : start + column.total_compressed_size] = bytes(column.total_compressed_size)
    assert len(documents(site, write(path, bytes(data)), where={"lang": "en"})) == 2
    with pytest.raises(UserError, match="cannot read"):
        documents(site, path, group_by="day")


def test_a_folder_becomes_one_document_with_its_chapters_in_order(tmp_path, site):
    for name in ("b/ch10.txt", "b/ch2.txt", "a/z.txt", "a/in/x.txt", "loose.txt"):
        write(tmp_path / "books" / name, name)
    wanted = ["b/ch2.txt\n\nb/ch10.txt", "a/in/x.txt\n\na/z.txt", "loose.txt"]
    assert sorted(documents(site, tmp_path / "books", group_by="folder", order_by="path")) == sorted(encoded(wanted))
    assert documents(site, tmp_path / "books", where={"folder": "a"}) == encoded(["a/in/x.txt", "a/z.txt"])


@pytest.fixture
def small_slices(monkeypatch):
    """So that a small corpus takes several passes, and large files are shared among units."""
    for name, value in {"BLOCK_BYTES": 500, "SLICE_BYTES": 4000, "FAN_IN": 3, "WHOLE_BYTES": 20_000}.items():
        monkeypatch.setattr(sorting, name, value)
    monkeypatch.setattr(grouping, "SLICE_BYTES", 4000)
    monkeypatch.setattr(units, "UNIT_BYTES", 9000)
    monkeypatch.setattr(units, "TINY_BYTES", 1000)


def threads(folder, count, groups):
    rng = random.Random(count)
    posts = [
        {"text": f"Post <{n}>\nof mine.", "thread": rng.randrange(groups), "at": rng.gauss()} for n in range(count)
    ]
    for file in range(3):
        saved(folder, "jsonl", posts[file::3], f"part-{file}")
    return posts


def test_groups_that_are_spread_over_files_are_joined_traced_and_reported(small_slices, tmp_path, site):
    posts, settings = threads(tmp_path / "c", 900, 40), {"group_by": "thread", "order_by": "at"}
    ordered = sorted(posts, key=lambda post: post["at"])
    wanted = ["\n\n".join(post["text"] for post in ordered if post["thread"] == n) for n in range(40)]
    assert sorted(documents(site, tmp_path / "c", **settings)) == sorted(encoded(wanted))
    assert not list(site.workspace.glob("scratch/*"))

    plan = plan_recipe(recipe := reading(tmp_path / "c", **settings), site)
    for span in (span for step in range(plan.steps) for span in trace_step(plan, site, step)):
        named = [
            json.loads((tmp_path / "c" / file).read_text().splitlines()[n - 1])["text"] for file, n in span.records
        ]
        text = span.text.removesuffix("<|endoftext|>").strip()
        assert text in "\n\n".join(named)
        assert len(named) == text.count("\n\n") + 1
    before, after = plan_summary(recipe, plan, site)["grouping"]["c"].values()
    assert (before["count"], after["count"], before["share_reaching_max_length"]) == (900, 40, 0)
    assert after["mean_length"] > 15 * before["mean_length"]
    assert "grouping" in plan_report(recipe, plan, site).figures


def test_a_huge_group_is_cut_between_records_and_keeps_its_order(small_slices, tmp_path, site):
    posts = sorted(threads(tmp_path / "c", 900, 1), key=lambda post: post["at"])
    found = documents(site, tmp_path / "c", group_by="thread", order_by="at")
    assert len(found) > 2
    for ids in found:
        prefixes = encoded("\n\n".join(post["text"] for post in posts[:n]) for n in range(1, min(400, len(posts)) + 1))
        posts = posts[prefixes.index(ids) + 1 :]
    assert not posts


def test_sorted_texts_are_needed_again_only_when_the_source_changes_and_damage_is_found(tmp_path, site):
    threads(tmp_path / "c", 30, 4)
    recipe, first = reading(tmp_path / "c", group_by="thread"), documents(site, tmp_path / "c", group_by="thread")
    assert [key for key in collect_garbage(site, False) if key.startswith("texts/")]
    assert prepare(recipe, site).tokenized.built == 0
    assert not list(site.workspace.glob("texts/*"))
    for file in site.workspace.glob("shards/*"):
        file.unlink()
    assert documents(site, tmp_path / "c", group_by="thread") == first

    text = next(site.workspace.glob("texts/*"))
    next(site.workspace.glob("shards/*")).unlink()
    write(text, text.read_bytes().replace(b"Post", b"Past"))
    with pytest.raises(UserError, match="is damaged"):
        prepare(recipe, site)
    verify(site, silent)
    assert documents(site, tmp_path / "c", group_by="thread") == first


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"size": {"min": "1e3"}}, ["B."]),
        ({"size": {"min": 100, "max": "1k"}}, ["A."]),
        ({"size": {"max": "1_000"}}, ["A."]),
        ({"score": {"min": 0.7}}, ["A."]),
        ({"score": 0.7}, ["A."]),
        ({"time": {"min": "2024-01-01 10:00"}}, ["B."]),
        ({"spaced": {"min": "2024-01-01T10:00"}}, ["B."]),
    ],
)
def test_numbers_and_times_match_however_they_are_spelt(where, kept, tmp_path, site):
    times = ["2024-01-01 09:00:00", "2024-01-01 11:00:00"]
    columns = {"text": ["A.", "B."], "size": [200, 10_000], "score": pa.array([0.7, 0.1], pa.float32())}
    columns |= {"time": pa.array(times).cast(pa.timestamp("s")), "spaced": times}
    parquet.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    assert documents(site, path, where=where) == documents(site, saved(tmp_path, "jsonl", [{"text": kept[0]}], "b"))


def test_an_empty_value_joins_nothing(tmp_path, site):
    records = [{"text": f"Text {at}.", "id": value} for at, value in enumerate([[], [], " ", " ", 1e300, 1e300])]
    assert len(documents(site, saved(tmp_path, "jsonl", records), group_by="id")) == 5


@pytest.mark.parametrize("spelt", ["1,250", "1 250", "1.250,5"])
def test_a_number_in_a_local_spelling_is_refused_and_not_passed_over(spelt, tmp_path, site):
    path = saved(tmp_path, "csv", [{"text": "One.", "score": 5}, {"text": "Two.", "score": spelt}])
    with pytest.raises(UserError, match=f"cannot compare 'score': it is not clear which number '{spelt}' is"):
        documents(site, path, where={"score": {"min": 3}})


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_in_which_a_field_has_another_name_is_warned_of(kind, tmp_path, site):
    def warnings(**settings):
        return prepare(reading(tmp_path / "in", **settings), site, spawn=False).tokenized.rejects.warnings

    saved(tmp_path / "in", kind)
    saved(tmp_path / "in", kind, [{"text": "Five.", "language": "en", "score": 1}], name="renamed")
    for settings in ({"where": {"lang": "en"}}, {"where": {"lang": "en"}}, {"group_by": "lang"}):
        [warning] = warnings(**settings)
        assert warning.startswith(f"in/renamed.{kind} is without the field 'lang' in any record")
    assert warnings(where={"lang": ["en", None]}) == warnings(where={"score": 1}) == []


def test_a_field_in_only_one_part_of_a_large_file_is_not_lacking(tmp_path, site, monkeypatch):
    monkeypatch.setattr(units, "TINY_BYTES", 0)
    monkeypatch.setattr(units, "UNIT_BYTES", 1000)
    path = saved(tmp_path, "jsonl", [{"text": "Some words."}] * 300 + RECORDS)
    tokenized = prepare(reading(path, where={"lang": "en"}), site, spawn=False).tokenized
    assert tokenized.built > 2 and tokenized.rejects.warnings == []


@pytest.mark.parametrize("kind", KINDS)
def test_several_text_fields_are_joined_and_a_misspelt_one_is_refused(kind, tmp_path, site):
    records = [{"out": "Yellow.", "in": given, "task": "Name the colour."} for given in ("A lemon", "", None)]
    path, both = saved(tmp_path, kind, records), "Name the colour.\n\nYellow."
    wanted = encoded(["Name the colour.\n\nA lemon\n\nYellow.", both, both])
    assert documents(site, path, text_field=["task", "in", "out"]) == wanted
    with pytest.raises(UserError, match=r"field 'output'\. .*fields.* 'out', 'in', 'task'"):
        documents(site, path, text_field=["task", "output"])
    documents(site, path, text_field="out")
    assert prepare(reading(path, text_field=["out"]), site).tokenized.built == 0


def timed(folder, times):
    """One group, whose records have these values. They are JSON, so that a number keeps its digits."""
    lines = (f'{{"text": "Text {at}.", "group": 1, "time": {time}}}\n' for at, time in enumerate(times))
    return write(folder / "a.jsonl", "".join(lines))


ASCENDING = [
    ['"2024-03-01T10:00:00Z"', '"2024-03-01T10:00:00.5Z"', '"2024-03-01 10:00:00.500000001"'],
    ['"2024-03-01T12:00:00+05:00"', '"2024-03-01T08:00:00Z"', '"Fri, 1 Mar 2024 03:30:00 EST"', "1709290000"],
    ['"Wed Oct 11 06:55:44 +0000 2017"', '"Fri Oct 13 06:55:44 +0000 2017"', '"14/Oct/2017:01:00:00 -0700"'],
    ['"Fri Mar 01 2024 12:00:00 GMT+0500 (Pakistan Standard Time)"', '"2024-03-01 09:00:00 +0100 CET"'],
    ['"1850-02"', '"December 31, 2023"', '"13/01/2024"', '"2/14/2024 9:00 AM"', '"2/14/2024 1:00 PM"', '"April 2024"'],
    ["-1e400", "-10", "-9.5", "-9", "0", "0.001", "1", f'"{"9" * 399}8"', "9" * 400],
    [str(2**64 + 1), str(2**64 + 2), str(10**39), str(10**39 + 1)],
    ["1700000000.000000001", "1700000000.000000002"],
    ['"1.2.9"', '"1.2.10"', '"1.10.1"'],
]


@pytest.mark.parametrize("times", ASCENDING)
def test_dates_are_ordered_as_instants_and_numbers_by_all_their_digits(times, tmp_path, site):
    found = documents(site, timed(tmp_path, times[::-1]), group_by="group", order_by="time")
    assert found == encoded(["\n\n".join(f"Text {at}." for at in reversed(range(len(times))))])


@pytest.mark.parametrize(
    ("times", "condition", "kept"),
    [
        (['"2024-03-01T10:00:00.5Z"', '"2024-03-01T11:00:00Z"'], {"min": "2024-03-01T10:00:00Z"}, [0, 1]),
        (['"2024-03-01T12:00:00+05:00"', '"2024-03-01T11:00:00Z"'], {"min": "2024-03-01T10:00:00Z"}, [1]),
        (['"2024-03-01T12:00:00+05:00"', '"2024-03-01T12:00:00Z"'], "2024-03-01T07:00:00Z", [0]),
        (['"Wed Oct 11 06:55:44 +0000 2017"', '"Mon Oct 11 06:55:44 +0000 2021"'], {"min": "2020-01-01"}, [1]),
        (["1500000000", "1700000000", "1500000000000", "20191231"], {"max": "2020-01-01"}, [0, 2, 3]),
        (["1500000000", '"1700000000"', '"unknown"', "2021"], {"min": "2020-01-01"}, [1, 3]),
        (['"2020-12-31T23:59:59.9Z"', '"2021-01-01"', '"2019-12-31"'], {"min": "Mar 2020", "max": 2020}, [0]),
        (['"2017-01-01"', '"2018-01-01"'], {"min": 1500000000}, [1]),
        (['"2024-03-01.txt"', '"2024-04-01.txt"'], {"min": "2024", "max": "2024-03-01"}, [0]),
        ([2**64 + 1, 2**64 + 2, 9], {"min": 2**64 + 2}, [1]),
        ([2**64 + 1, 2**64 + 2], 2**64 + 1, [0]),
    ],
)
def test_where_compares_dates_as_instants_and_numbers_by_all_their_digits(times, condition, kept, tmp_path, site):
    found = documents(site, timed(tmp_path, times), where={"time": condition})
    assert found == encoded(f"Text {at}." for at in kept)


def test_groups_are_told_apart_by_value_and_not_by_spelling(tmp_path, site):
    times = [2**64 + 1, 2**64 + 2, f'"{2**64 + 1}"', '"2024-03-01T12:00+05:00"', '"2024-03-01T07:00:00.0Z"']
    found = documents(site, timed(tmp_path, [*times, '"03/04/2024"']), group_by="time")
    assert sorted(found) == sorted(encoded(["Text 0.\n\nText 2.", "Text 1.", "Text 3.\n\nText 4.", "Text 5."]))


@pytest.mark.parametrize(
    ("time", "settings", "message"),
    [
        ('"03/04/2024"', {"group_by": "group", "order_by": "time"}, "may be 2024-03-04 or 2024-04-03"),
        ('"03.04.2024 10:00"', {"where": {"time": {"min": "2024"}}}, "may be 2024-03-04 or 2024-04-03"),
        ('"2024-03-01"', {"where": {"time": {"min": "03/04/24"}}}, "'03/04/24' may be"),
        ('"1 Mar 2024 10:00 IST"', {"where": {"time": {"min": "2024"}}}, "time zone IST"),
        ("45352", {"where": {"time": {"min": "2024-01-01"}}}, "only one of '45352' and '2024-01-01'"),
        ('"2024-03-01"', {"where": {"time": {"min": 3}}}, "only one of '2024-03-01' and 3"),
    ],
)
def test_an_ambiguous_date_is_refused(time, settings, message, tmp_path, site):
    with pytest.raises(UserError, match=f"cannot compare 'time': .*{message}"):
        documents(site, timed(tmp_path, [time]), **settings)


def test_a_new_file_of_a_grouped_source_costs_no_more_storage_as_the_source_grows(tmp_path, site):
    def stored():
        folders = "shards", "sums", "texts", "joins", "receipts"
        return sum(file.stat().st_size for folder in folders for file in site.workspace.glob(f"{folder}/*"))

    sizes, threads = [0], {}
    for night in range(12):  # each has ten new threads, and a reply to one of the night before
        posts = [{"text": f"Post {n} of {night}. " * 20, "thread": n} for n in range(10 * night - 1, 10 * night + 10)]
        saved(tmp_path / "c", "jsonl", posts, f"{night:02}")
        for post in posts:
            threads.setdefault(post["thread"], []).append(post["text"])
        snapshot = prepare(recipe := reading(tmp_path / "c", group_by="thread"), site, spawn=False).tokenized.snapshot
        sizes.append(stored())
    assert sizes[12] - sizes[11] < 1.3 * (sizes[3] - sizes[2])
    assert sorted(stored_documents(site, snapshot)) == sorted(encoded(map("\n\n".join, threads.values())))
    elsewhere = site.model_copy(update={"workspace": tmp_path / "fresh"})
    assert prepare(recipe, elsewhere, spawn=False).tokenized.snapshot.id == snapshot.id
