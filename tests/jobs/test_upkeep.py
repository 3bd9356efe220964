import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, plan_recipe, prepare, preparing
from ddpipe.jobs.upkeep import collect_garbage, verify
from ddpipe.model.config import ModelConfig
from ddpipe.recipe import Site
from ddpipe.runs import metrics
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.manifest import Manifest
from ddpipe.runs.run import COPY_MARK
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train.loader import Loader
from tests.helpers import ddpipe, ddpipe_json, jsonl, recipe_for, write

FOLDERS = "shards indexes tokenizers snapshots histograms rejects receipts counts layouts plans fingerprints heads"


def all_batches(site, plan):
    with Loader(Plan.load(Store.of(site), plan), site) as loader:
        return [batch.targets.tolist() for batch in loader.iterate()]


@pytest.mark.parametrize("folder", FOLDERS.split())
def test_one_flipped_bit_in_any_stored_file_is_found_and_a_rerun_repairs_it(folder, corpus, site):
    recipe = recipe_for(corpus)
    plan_recipe(recipe, site)
    [file] = site.workspace.glob(f"{folder}/*")
    whole = file.read_bytes()
    middle = len(whole) // 2
    write(file, whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :])
    assert verify(site, silent).damaged == [f"{folder}/{file.name}"]
    plan_recipe(recipe, site)
    assert file.read_bytes() == whole
    assert verify(site, silent)[1:] == ([], [], {})


def test_a_lost_shard_fails_verify_and_the_loader_and_resuming_rebuilds_it(corpus, site):
    run = choose_run(recipe_for(corpus), site)
    expected = all_batches(site, run.plan)
    [shard] = site.workspace.glob("shards/*")
    shard.unlink()
    done = ddpipe("verify", "--workspace", site.workspace, "--json")
    assert (done.returncode, json.loads(done.stdout)["missing"]) == (1, [f"shards/{shard.name}"])
    with pytest.raises(UserError, match="is missing"):
        all_batches(site, run.plan)
    assert all_batches(site, choose_run(recipe_for(corpus), site).plan) == expected


def test_gc_removes_only_what_no_run_and_no_latest_preparation_needs(tmp_path, site):
    def corpus_of(word):
        return recipe_for(write(tmp_path / "a.jsonl", jsonl([f"{word} " * 3000])))

    run = choose_run(corpus_of("trained"), site)
    expected = all_batches(site, run.plan)
    replaced = prepare(corpus_of("replaced"), site).tokenized.snapshot
    latest = corpus_of("latest")
    plan_recipe(latest, site)
    write(site.workspace / "shards" / f".{32 * '0'}.partial", "by a killed writer")

    files = sorted(site.workspace.rglob("*"))
    dry = ddpipe_json("gc", "--dry-run", "--workspace", site.workspace)
    assert sorted(site.workspace.rglob("*")) == files
    assert list(collect_garbage(site, dry_run=False)) == dry["files"]
    assert [key for key in dry["files"] if key.startswith("shards")] == [
        f"shards/.{32 * '0'}.partial",
        replaced.shards[0].key,
    ]
    assert all_batches(site, run.plan) == expected
    assert prepare(latest, site).tokenized.built == 0
    assert verify(site, silent)[1:] == ([], [], {})


def test_a_users_own_files_in_the_workspace_are_never_touched(site):
    users = [
        write(site.workspace / "tokenizers" / "mine.json", "{}"),
        write(site.workspace / "plans" / "todo.json", "{}"),
    ]
    with pytest.raises(UserError, match="holds no prepared data"):
        collect_garbage(site, dry_run=False)
    users.append(write(site.workspace / "shards" / "a.jsonl", jsonl(["text"])))
    prepare(recipe_for(users[-1]), site)
    assert verify(site, silent).damaged == []
    assert collect_garbage(site, dry_run=False) == {}
    assert all(path.exists() for path in users)


def test_gc_stops_at_a_run_whose_record_it_cannot_read(corpus, site):
    run = choose_run(recipe_for(corpus), site)
    write(run.folder(site) / "run.json", "{")
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        collect_garbage(site, dry_run=False)


def check_gc_is_held_off(corpus, site):
    prepare(recipe_for(corpus), site)
    command = [sys.executable, "-m", "ddpipe", "gc", "--store", Store.of(site).address, "--workspace", site.workspace]
    with preparing(site):
        assert "a preparation is running" in subprocess.run(command, capture_output=True, text=True).stderr
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_gc_refuses_while_a_preparation_runs(corpus, site):
    check_gc_is_held_off(corpus, site)


@pytest.mark.slow
def test_gc_refuses_while_a_preparation_runs_on_s3(corpus, s3, tmp_path):
    check_gc_is_held_off(corpus, Site(workspace=tmp_path, store=s3))


def test_a_newer_format_is_refused_by_name(corpus, site):
    plan_recipe(recipe_for(corpus), site)
    [file] = site.workspace.glob("plans/*")
    write(file, json.dumps({"format": 99}))
    with pytest.raises(UserError, match=f"{file.name} has format version 99"):
        plan_recipe(recipe_for(corpus), site)


def test_the_catalog_has_every_kind_that_any_module_defines():
    """In a new process, since this one has imported everything. `gc` and the migration would skip a missing kind."""
    script = "from ddpipe.runs.catalog import KINDS; print(*KINDS)"
    known = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    sources = "".join(path.read_text() for path in (Path(__file__).parents[2] / "ddpipe").rglob("*.py"))
    assert set(known) == set(re.findall(r'(?:folder_name: ClassVar\[str\] = |Blobs\()"(\w+)"', sources))


def checkpoints_at(steps, corpus, site):
    """A run whose checkpoints each have a manifest and a file of weights."""
    run = choose_run(recipe_for(corpus), site)
    checkpoints, spec = Checkpoints(run, site), Plan.load(Store.of(site), run.plan).tokenizer
    for step in steps:
        manifest = Manifest(config=ModelConfig.preset("tiny", 9, 9), tokenizer=spec, files={})
        checkpoints.store.save(checkpoints.key(step, "model.json"), manifest)
        checkpoints.store.write(checkpoints.key(step, "weights"), b"%d" % step)
    return run, checkpoints


def test_pruning_counts_no_damaged_checkpoint_and_keeps_a_milestone_that_lost_its_manifest(corpus, site):
    _, checkpoints = checkpoints_at(range(1, 6), corpus, site)
    (checkpoints.folder(1) / "model.json").unlink()
    write(checkpoints.folder(4) / "model.json", "{")
    checkpoints.prune(2, {1})
    assert checkpoints.steps() == [5, 4, 3, 1]


@pytest.mark.parametrize("remote", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_checkpoint_that_is_set_aside_replaces_no_earlier_one(remote, corpus, tmp_path, request):
    site = Site(workspace=tmp_path, store=request.getfixturevalue("s3") if remote else None)
    for _ in range(2):
        run, checkpoints = checkpoints_at([4], corpus, site)
        checkpoints.set_aside(4)
    assert not checkpoints.steps()
    for name in ("step-00000004", "step-00000004-2"):
        assert checkpoints.store.read(f"{run.key}/damaged/{name}/weights") == b"4"


def test_checkpoints_without_their_runs_record_stop_gc_and_fail_verify(corpus, site):
    run, _ = checkpoints_at([4], corpus, site)
    (run.folder(site) / "run.json").unlink()
    assert verify(site, silent).missing == [f"{run.key}/run.json"]
    with pytest.raises(UserError, match=f"run.json is missing.* or delete {run.folder(site)} to"):
        collect_garbage(site, dry_run=False)
    (run.folder(site) / COPY_MARK).touch()
    assert verify(site, silent).missing == []


def test_a_runs_unreadable_record_is_kept_when_its_recipe_starts_it_again(corpus, site):
    run = choose_run(recipe_for(corpus), site)
    write(run.folder(site) / "run.json", "{")
    assert choose_run(recipe_for(corpus), site).name == run.name
    assert [path.read_text() for path in run.folder(site).glob("damaged/*")] == ["{"]


def test_a_damaged_head_lets_no_tokens_go(corpus, site):
    prepare(recipe_for(corpus), site)
    write(next(site.workspace.glob("heads/*")), "{")
    verify(site, silent)
    with pytest.raises(UserError, match=r"is missing.* or delete .*damaged/heads/"):
        collect_garbage(site, dry_run=False)


def test_a_damaged_line_of_metrics_costs_no_later_one(tmp_path):
    path = write(tmp_path / "metrics.jsonl", '{"step":0}\n{"step"?1}\n{"stEp":2}\n{"step":3}\n{"step":4}\n{"st')
    metrics.cut(path, 4)
    assert path.read_text().endswith('{"step":3}\n')
    assert [line["step"] for line in metrics.read(path)] == [0, 3]
