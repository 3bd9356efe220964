import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import psutil
import pyarrow as pa
import pytest
from pyarrow import parquet

from ddpipe.data import shard, units
from ddpipe.data.progress import silent
from ddpipe.data.tokenizer import BUILTIN
from ddpipe.errors import UserError
from ddpipe.jobs.cluster import Cluster
from ddpipe.jobs.pipeline import Stages, choose_run, prepare
from ddpipe.jobs.stages import plainly
from ddpipe.recipe import Site, load_recipe
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train.loader import Loader
from tests.helpers import ddpipe_json, encoded, jsonl, recipe_for, stored_documents, wait_for, write


def large(name, times=3):
    """Over a mebibyte, so that it is a work unit of its own."""
    return jsonl(f"{name} {copy} {text}" for copy in range(times) for text in topics.values())


def work(recipe, site):
    tokenized = prepare(recipe, site).tokenized
    return tokenized.built, tokenized.reused


def test_only_affected_work_is_redone_and_an_older_run_keeps_its_data(tmp_path, site):
    for name in "abc":
        write(tmp_path / "c" / f"{name}.jsonl", large(name))
    tokenizer = write(tmp_path / "tokenizer.json", BUILTIN.read_bytes())
    recipe = recipe_for(tmp_path / "c", data__tokenizer=str(tokenizer))
    assert work(recipe, site) == (3, 0)
    run = choose_run(recipe, site)
    first = Loader(Plan.load(Store.of(site), run.plan), site).batch(0).inputs

    (tmp_path / "c" / "a.jsonl").touch()
    assert work(recipe, site) == (0, 3)
    write(tmp_path / "c" / "0.jsonl", large("0"))
    assert work(recipe, site) == (1, 3)
    before = (tmp_path / "c" / "b.jsonl").stat()
    os.utime(write(tmp_path / "c" / "b.jsonl", large("B")), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert work(recipe, site) == (1, 3)
    (tmp_path / "c" / "c.jsonl").unlink()
    assert work(recipe, site) == (0, 3)
    config = json.loads(BUILTIN.read_text()) | {"normalizer": {"type": "Lowercase"}}
    write(tokenizer, json.dumps(config))
    assert work(recipe, site) == (3, 0)

    assert choose_run(recipe, site).name == run.name
    assert Loader(Plan.load(Store.of(site), run.plan), site).batch(0).inputs.equal(first)
    assert choose_run(recipe, site, fresh=True).snapshot != run.snapshot


def test_ids_do_not_depend_on_place_order_or_history(tmp_path, corpus):
    other = write(tmp_path / "other.jsonl", jsonl(["more text " * 99]))
    moved = shutil.copytree(corpus, tmp_path / "elsewhere" / corpus.name)
    worn = Site(workspace=tmp_path / "worn")
    prepare(recipe_for(other), worn)
    one = choose_run(recipe_for(corpus, other), Site(workspace=tmp_path / "new"))
    two = choose_run(recipe_for(other, moved), worn)
    assert (one.snapshot, one.plan, one.id) == (two.snapshot, two.plan, two.id)


@pytest.mark.parametrize("unit_bytes", [37, 64, 1000])
def test_a_large_file_is_shared_out_without_losing_or_doubling_a_line(unit_bytes, tmp_path, site, monkeypatch):
    monkeypatch.setattr(units, "TINY_BYTES", 0)
    monkeypatch.setattr(units, "UNIT_BYTES", unit_bytes)
    texts = ["x" * (number * 7 % 90) for number in range(60)]
    path = write(tmp_path / "a.jsonl", b"\xef\xbb\xbf\n" + jsonl(texts).replace(b"\n", b"\r\n"))
    tokenized = prepare(recipe_for(path), site).tokenized
    assert tokenized.built > 3
    assert stored_documents(site, tokenized.snapshot) == encoded(filter(None, texts))
    write(path, path.read_bytes() + jsonl(["", "appended"]))
    tokenized = prepare(recipe_for(path), site).tokenized
    assert tokenized.built <= 3
    assert [record_number for reject in tokenized.rejects.records for record_number in reject.record_numbers] == [2, 62]


def test_a_large_parquet_file_is_shared_out_by_row_groups(tmp_path, site, monkeypatch):
    monkeypatch.setattr(units, "TINY_BYTES", 0)
    monkeypatch.setattr(units, "UNIT_BYTES", 2000)
    monkeypatch.setattr(shard, "SHARD_BYTES", 500)
    for word in ("text", "tent"):
        texts = [f"{word} {number} " * 9 if number != 150 else None for number in range(200)]
        parquet.write_table(pa.table({"text": texts}), tmp_path / "a.parquet", row_group_size=16)
        tokenized = prepare(recipe_for(tmp_path / "a.parquet", data__max_bad_fraction=0.1), site).tokenized
        assert len(tokenized.snapshot.shards) > tokenized.built > 3
        assert stored_documents(site, tokenized.snapshot) == encoded(filter(None, texts))
        assert tokenized.rejects.records[0].record_numbers == [151]


def test_5000_tiny_files_make_few_units_and_dask_gives_the_snapshot_of_one_process(tmp_path, site):
    for number in range(5000):
        write(tmp_path / "c" / f"{number}.txt", f"Note {number} spells <|endoftext|> in its middle.")
    recipe = recipe_for(tmp_path / "c")
    alone = prepare(recipe, site).tokenized
    assert alone.snapshot.documents == 5000
    assert 1 < alone.built == len(alone.snapshot.shards) < 10
    assert all(ids.index(0) == len(ids) - 1 for ids in stored_documents(site, alone.snapshot))

    other = Site(workspace=tmp_path / "dask", workers=2)
    with Cluster(other, always=True) as cluster:
        assert Stages(other, cluster, silent, plainly).tokenize(recipe).snapshot.id == alone.snapshot.id
        write(tmp_path / "bad.jsonl", jsonl(["x"], "body"))
        with pytest.raises(UserError, match="Its fields are: 'body'"):
            Stages(other, cluster, silent, plainly).tokenize(recipe_for(tmp_path / "bad.jsonl"))
    write(tmp_path / "c" / "2500a.txt", "One more.")
    assert work(recipe, site)[0] <= 2


def test_new_documents_are_those_that_the_earlier_snapshot_lacked(tmp_path, site):
    write(tmp_path / "c" / "large.jsonl", large("a"))
    write(tmp_path / "c" / "log.jsonl", jsonl(["old one", "old two"]))
    recipe = recipe_for(tmp_path / "c")
    before = prepare(recipe, site).tokenized.snapshot
    write(tmp_path / "c" / "log.jsonl", jsonl(["old one", "old two", "new one"]))
    write(tmp_path / "c" / "more.jsonl", jsonl(["new two"]))
    (tmp_path / "c" / "large.jsonl").rename(tmp_path / "c" / "renamed.jsonl")
    after = prepare(recipe, site).tokenized.snapshot
    stages = Stages(site, Cluster(site), silent, plainly)
    assert stored_documents(site, stages.new_documents(recipe, after, before.id)) == encoded(["new one", "new two"])
    assert stages.new_documents(recipe, after, after.id).tokens == 0


@pytest.fixture(scope="module")
def big(tmp_path_factory):
    """A recipe with twelve work units, and its snapshot."""
    folder = tmp_path_factory.mktemp("big")
    for number in range(12):
        write(folder / "c" / f"{number}.jsonl", large(number, 5))
    recipe = write(folder / "r.yaml", "data: {tokenizer: builtin-4k, sources: [c]}")
    return recipe, prepare(load_recipe(recipe), Site(workspace=folder / "clean"), spawn=False).tokenized.snapshot.id


def start(recipe, site, *flags, **options):
    command = [sys.executable, "-m", "ddpipe", "prepare", recipe, "--workspace", site.workspace, "--json", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def receipts(site):
    return len(list(site.workspace.glob("receipts/*.json")))


def test_a_killed_driver_leaves_no_worker_and_its_finished_work_is_kept(big, site):
    driver = start(big[0], site, "--workers", "2")
    wait_for(lambda: receipts(site) >= 2)
    family = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    driver.communicate()
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
    finished = receipts(site)
    assert len(family) >= 2
    assert not list(site.workspace.glob("snapshots/*"))
    again = prepare(load_recipe(big[0]), site, spawn=False).tokenized
    assert (again.snapshot.id, again.reused, again.built) == (big[1], finished, 12 - finished)


def test_a_killed_worker_costs_nothing(big, site):
    driver = start(big[0], site, "--workers", "2")
    wait_for(lambda: receipts(site) >= 1)
    max(psutil.Process(driver.pid).children(recursive=True), key=lambda p: p.memory_info().rss).kill()
    output, errors = driver.communicate()
    assert driver.returncode == 0, errors
    assert json.loads(output)["snapshot"] == big[1]


def test_a_full_disk_is_named_and_a_rerun_gives_the_clean_snapshot(big, site):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    driver = start(big[0], site, preexec_fn=limit_files)
    _, errors = driver.communicate()
    assert driver.returncode == 2
    assert "cannot write" in errors
    assert not list(site.workspace.glob("shards/*"))
    assert ddpipe_json("prepare", big[0], "--workspace", site.workspace)["snapshot"] == big[1]


def test_two_preparations_at_once_both_end_well(big, site):
    drivers = [start(big[0], site) for _ in range(2)]
    assert [json.loads(driver.communicate()[0])["snapshot"] for driver in drivers] == [big[1]] * 2
    assert ddpipe_json("verify", "--workspace", site.workspace)["damaged"] == []
