"""What `on_new_data: continue` stores grows with the new data, and not with the nights before."""

import pytest

from ddpipe.data.progress import silent
from ddpipe.data.shard import Shard
from ddpipe.data.snapshot import Head, Snapshot
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, prepare
from ddpipe.jobs.upkeep import collect_garbage, verify
from ddpipe.recipe.ids import make_id
from ddpipe.store.files import Store
from tests.helpers import encoded, jsonl, recipe_for, stored_documents, write


def texts_of(night):
    return [" ".join(str(10**6 + 1000 * night + 50 * record + word) for word in range(50)) for record in range(10)]


def stored(site):
    return [path.stat().st_size for path in site.workspace.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "name_of", [lambda night: f"{night}", lambda night: make_id(night), lambda _: "all"], ids=["dated", "mixed", "one"]
)
def test_a_late_night_stores_as_much_as_an_early_one(name_of, tmp_path, site):
    (folder := tmp_path / "c").mkdir()
    recipe, store = (
        recipe_for(folder, schedule__tokens_per_step=256, operations__on_new_data="continue"),
        Store.of(site),
    )
    sizes, files = [], []
    for night in range(12):
        with (folder / f"{name_of(night)}.jsonl").open("ab") as file:
            file.write(jsonl([*texts_of(night), ""]))
        (run := choose_run(recipe, site)).finish(store)
        assert stored_documents(site, Snapshot.load(store, run.snapshot)) == encoded(texts_of(night))
        sizes.append(sum(stored(site)))
        files.append(len(stored(site)))
    assert sizes[11] - sizes[10] < 1.15 * (sizes[4] - sizes[3])
    assert files[11] - files[10] == files[4] - files[3]

    assert choose_run(recipe, site).name == run.name
    collect_garbage(site, dry_run=False)
    store.delete(Snapshot.load(store, run.snapshot).shards[0].key)
    assert choose_run(recipe, site).name == run.name
    assert verify(site, silent)[1:] == ([], [], {})


@pytest.fixture
def snapshot_of(corpus, site):
    """Saves a snapshot of made-up shards."""
    spec = prepare(recipe_for(corpus), site).tokenized.snapshot.tokenizer

    def save(numbers):
        shards = [Shard(id=make_id(number), size=1, documents=1, tokens=1, tokens_at=0) for number in numbers]
        (snapshot := Snapshot.of(spec, {"c": shards})).save(Store.of(site))
        return snapshot

    return save


@pytest.mark.parametrize("at", [0, 1500, 3000])
def test_a_snapshot_with_one_more_shard_shares_the_rest_with_the_last(at, snapshot_of, site):
    start = sum(stored(site))
    snapshot_of(range(3000))
    before = sum(stored(site))
    snapshot = snapshot_of([*range(at), -1, *range(at, 3000)])
    assert sum(stored(site)) - before < (before - start) / 30
    assert Snapshot.load(Store.of(site), snapshot.id) == snapshot


def test_gc_keeps_a_snapshots_lists_and_a_damaged_one_is_found_and_written_again(snapshot_of, site):
    store, kept = Store.of(site), snapshot_of(range(300))
    Head(snapshot=kept.id).save(store, make_id("head"))
    nodes = store.sizes("lists")
    snapshot_of(range(100, 400))
    collect_garbage(site, dry_run=False)
    assert store.sizes("lists") == nodes

    write(site.workspace / (key := min(nodes)), "[]")
    assert verify(site, silent).damaged == [key]
    assert verify(site, silent).missing.count(key) == 1
    with pytest.raises(UserError, match="so the data that it needs is unknown"):
        collect_garbage(site, dry_run=False)
    snapshot_of(range(300))
    assert Snapshot.load(store, kept.id) == kept
