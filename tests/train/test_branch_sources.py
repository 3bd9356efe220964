"""A branch knows its ancestors' text by its content, wherever that lies and however it is cut into documents."""

import gzip
import json
import shutil

import pytest

from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, plan_recipe, prepare
from ddpipe.jobs.runs import remove_run
from ddpipe.jobs.upkeep import collect_garbage, verify
from ddpipe.recipe import override
from ddpipe.report.plan import plan_report
from ddpipe.store.files import Store
from tests.helpers import jsonl, recipe_for, write
from tests.train.runs import as_if_trained

REFUSAL = "into other documents"


def text(record, words=50):
    return " ".join(str(100000 + 50 * record + word) for word in range(words))


def records(numbers, words=50):
    rows = ({"text": text(n, words), "thread": n // 2, "board": n // 4, "author": n % 7} for n in numbers)
    return "".join(json.dumps(row) + "\n" for row in rows)


def recipe(name, *sources, parent=None):
    sources = [source | {"path": str(source["path"])} for source in sources]
    settings = {"name": name, "data__sources": sources, "schedule__tokens_per_step": 256, "schedule__steps": 4}
    return recipe_for("c", layout__max_length=64, train__branch=parent and {"run": parent}, **settings)


def finished(recipe, site):
    (run := as_if_trained(recipe, site, 4)[0]).finish(Store.of(site))
    return run


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "c/a.jsonl", records(range(200))).parent


@pytest.fixture
def trunk(folder, site):
    return finished(recipe("trunk", {"path": folder, "group_by": "thread"}), site)


def linked(folder, other):
    other.symlink_to(folder)
    return {"group_by": "board"}


def renamed(folder, other):
    folder.rename(other)
    return {}


def compressed_and_grown(folder, other):
    write(other / "b.jsonl.gz", gzip.compress(records(range(2500)).encode()))
    return {"group_by": "author"}


def as_lines(folder, other):
    write(other / "all.txt", "\n".join(map(text, range(200))))
    return {"format": "lines"}


def as_one_text(folder, other):
    write(other / "all.txt", " ".join(map(text, range(200))))
    return {}


def with_headings(folder, other):
    write(other / "a.jsonl", jsonl(f"Title\n\n{text(n)}\n\n{text(n + 1)}" for n in range(0, 200, 2)))
    return {}


@pytest.mark.parametrize("way", [linked, renamed, compressed_and_grown, as_lines, as_one_text, with_headings])
def test_the_same_text_in_other_documents_is_refused_unless_repeats_are_allowed(way, folder, trunk, site, caplog):
    other = folder.with_name("other")
    branch = recipe("branch", {"path": other, **way(folder, other)}, parent="trunk")
    with pytest.raises(UserError, match=f"source 'other' cuts .* {REFUSAL}"):
        choose_run(branch, site)
    plan_recipe(override(branch, {"schedule.max_repeats": 1}), site)
    assert REFUSAL in caplog.text


def test_short_records_are_known_in_other_groups(tmp_path, site):
    path = write(tmp_path / "a.jsonl", records(range(400), words=3))
    finished(recipe("trunk", {"path": path}), site)
    with pytest.raises(UserError, match=REFUSAL):
        plan_recipe(recipe("branch", {"path": path, "group_by": "author"}, parent="trunk"), site)


def test_a_removed_ancestors_text_is_known(folder, trunk, site, tmp_path):
    other = write(tmp_path / "b.jsonl", records(range(200, 400)))
    finished(recipe("child", {"path": other}, parent="trunk"), site)
    remove_run(site, trunk.name, print)
    collect_garbage(site, dry_run=False)
    with pytest.raises(UserError, match=REFUSAL):
        plan_recipe(recipe("grandchild", {"path": folder, "group_by": "board"}, parent="child"), site)


def test_a_copy_with_the_same_documents_has_its_used_tokens_left_out(folder, trunk, site):
    copy = write(folder.with_name("copy") / "b.jsonl", records(range(300))).parent
    plan = plan_recipe(recipe("branch", {"path": copy, "group_by": "thread"}, parent="trunk"), site)
    assert 0.9 * 4 * 256 < plan.ledger.ancestors <= 4 * 256


def test_other_text_is_accepted_in_the_same_place_and_with_the_same_boilerplate(tmp_path, site, caplog):
    notice = text(5000, 60)
    path = write(tmp_path / "a.jsonl", jsonl(f"{notice}\n{text(n)}" for n in range(200)))
    finished(recipe("trunk", {"path": path}), site)
    write(path, "\n--\n".join(f"{notice}\n{text(n)}" for n in range(200, 400)))
    assert plan_recipe(recipe("branch", {"path": path, "format": "text", "separator": "--"}, parent="trunk"), site)
    assert REFUSAL not in caplog.text


def test_a_branchs_recipe_outlives_its_parent(trunk, site, tmp_path):
    other = write(tmp_path / "b.jsonl", records(range(200, 400)))
    run = finished(branch := recipe("branch", {"path": other}, parent="trunk"), site)
    remove_run(site, trunk.name, print)
    collect_garbage(site, dry_run=False)
    assert plan_report(branch, plan_recipe(branch, site), site).html
    assert choose_run(branch, site, fresh=True).name == run.name
    write(other, records(range(200, 500)))
    with pytest.raises(UserError, match=f"cannot start from {trunk.name}, which has been removed"):
        choose_run(branch, site)


def test_verify_misses_a_removed_ancestors_shard_and_gc_keeps_its_last_copy(folder, site, tmp_path):
    trunk = finished(recipe("trunk", {"path": folder}), site)
    [shard] = site.workspace.glob("shards/*")
    other = write(tmp_path / "b.jsonl", records(range(200, 400)))
    branch = finished(recipe("branch", {"path": other}, parent="trunk"), site)
    remove_run(site, trunk.name, print)
    write(folder / "a.jsonl", records(range(400, 600)))
    prepare(trunk.recipe, site)
    whole, key = shard.read_bytes(), f"shards/{shard.name}"
    write(shard, whole[:5000] + bytes([whole[5000] ^ 1]) + whole[5001:])
    shutil.rmtree(site.workspace / "runs" / branch.name / "checkpoints")  # it has only a manifest

    assert verify(site, silent)[1:] == ([key], [], {key: [branch.name]})
    collect_garbage(site, dry_run=False)
    assert verify(site, silent)[1:] == ([], [key], {key: [branch.name]})
    as_if_trained(branch.recipe, site, 4)
    with pytest.raises(UserError, match=f"{key} is missing, so the tokens that this run's ancestors used"):
        plan_recipe(recipe("grandchild", {"path": folder}, parent="branch"), site)
    assert (site.workspace / "damaged" / key).is_file()
    write(shard, whole)
    assert f"damaged/{key}" in collect_garbage(site, dry_run=False)
