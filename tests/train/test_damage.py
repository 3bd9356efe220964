"""No step is trained on tokens that differ from those that were stored."""

import json
import random

import numpy as np
import pytest

from ddpipe.data.snapshot import Snapshot
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, plan_recipe
from ddpipe.layout.holdout import held_out_documents
from ddpipe.recipe import Site, load_recipe
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train.loader import Loader
from tests.helpers import ddpipe, ddpipe_json, recipe_for, write
from tests.train.batches import LAYOUTS, served


def flipped(data, byte, bit=0):
    return data[:byte] + bytes([data[byte] ^ (1 << bit)]) + data[byte + 1 :]


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_flipped_bit_of_a_token_that_a_step_reads_stops_that_step(name, counted, site):
    plan, rng = plan_recipe(counted()[1](**LAYOUTS[name]), site), random.Random(0)
    for step in rng.sample(range(plan.steps), 12):
        with Loader(plan, site) as loader:
            spans = loader.rows.spans(step)
            row = rng.randrange(len(spans.row))
            shard = loader.access.shards[spans.shard[row]]
        token = spans.start[row] + rng.choice([-1, 0, spans.length[row] - 1, rng.randrange(spans.length[row])])
        whole = (file := site.workspace / shard.key).read_bytes()
        write(file, flipped(whole, shard.tokens_at + 4 * token + rng.randrange(4), rng.randrange(8)))
        with (
            pytest.raises(UserError, match=f"{shard.key} is damaged. Run `ddpipe verify`"),
            Loader(plan, site) as loader,
        ):
            loader.batch(step)
        write(file, whole)


@pytest.mark.parametrize("kind", ["decompose", "best-fit"])
def test_a_flipped_bit_of_an_index_is_found(kind, corpus, site):
    plan = plan_recipe(recipe_for(corpus, layout__kind=kind), site)
    [index] = site.workspace.glob("indexes/*")
    write(index, flipped(index.read_bytes(), index.stat().st_size // 2))
    with pytest.raises(UserError, match=f"{index.name} is damaged"):
        served(plan, site)


def test_damaged_or_missing_sums_are_made_again_but_never_from_a_damaged_shard(corpus, site):
    plan_recipe(recipe_for(corpus), site)
    [sums], [shard] = site.workspace.glob("sums/*"), site.workspace.glob("shards/*")
    whole = sums.read_bytes()
    for number, byte in enumerate(range(0, len(whole), len(whole) // 9)):
        write(sums, flipped(whole, byte))
        assert served(plan_recipe(recipe_for(corpus, data__holdout=(number + 1) / 100), site), site)
    sums.unlink()
    write(shard, flipped(shard.read_bytes(), 5000))
    with pytest.raises(UserError, match=f"{shard.name} is damaged"):
        plan_recipe(recipe_for(corpus, layout__min_length=32), site)


def test_held_out_documents_are_checked_too(corpus, site):
    plan = plan_recipe(recipe_for(corpus, data__holdout=0.1), site)
    [shard], store = site.workspace.glob("shards/*"), Store.of(site)
    tokens = held_out_documents(store, plan.snapshot, 0.1, 10**9)[0].tokens
    write(shard, flipped(shard.read_bytes(), shard.read_bytes().index(tokens.tobytes())))
    with pytest.raises(UserError, match="is damaged"):
        held_out_documents(store, plan.snapshot, 0.1, 10**9)


def test_train_stops_before_the_damage_verify_names_the_run_and_it_ends_as_a_clean_one(recipe_file, site, tmp_path):
    run, flags = choose_run(load_recipe(recipe_file), site), ("--workspace", site.workspace)
    plan = Plan.load(Store.of(site), run.plan)
    [shard] = Snapshot.load(Store.of(site), plan.snapshot).shards
    with Loader(plan, site) as loader:
        byte = shard.tokens_at + 2 * loader.rows.spans(0).start[-1] + 1
    write(site.workspace / shard.key, flipped((site.workspace / shard.key).read_bytes(), byte, 7))

    stopped = ddpipe("train", recipe_file, *flags, "--nproc", 2)
    assert (stopped.returncode, f"{shard.key} is damaged" in stopped.stderr) == (2, True)
    assert not list(run.folder(site).glob("checkpoints/*"))
    assert json.loads(ddpipe("verify", *flags, "--json").stdout)["runs"] == {shard.key: [run.name]}
    mended, clean = (
        ddpipe_json("train", recipe_file, "--workspace", folder) for folder in (site.workspace, tmp_path / "w")
    )
    assert mended["held_out_loss"] == clean["held_out_loss"]


@pytest.mark.slow
def test_rows_that_are_read_from_s3_by_range_are_checked(corpus, s3, tmp_path):
    site = Site(workspace=tmp_path, store=s3, cache_size=100_000)
    plan, store = plan_recipe(recipe_for(corpus), site), Store(s3)
    [key] = store.sizes("shards")
    data = np.frombuffer(store.read(key), np.uint8).copy()
    data[2000:200_000:1000] ^= 1
    store.write(key, data.tobytes())
    with pytest.raises(UserError, match=f"{s3}/{key} is damaged"):
        served(plan, site)
