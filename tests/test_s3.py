"""Corpora and stores on a real S3 server."""

import os
import subprocess
import sys
import threading
import time

import pytest
from pyarrow import fs

from ddpipe.data.checksums import BLOCK
from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import plan_recipe, prepare
from ddpipe.jobs.upkeep import verify
from ddpipe.recipe import Site
from ddpipe.store import locks
from ddpipe.store.files import Store, locate
from ddpipe.store.locks import Lease, collecting, preparing
from ddpipe.train.loader import Loader
from tests.conftest import free_ports
from tests.flows.stack import Background
from tests.helpers import jsonl, recipe_for, wait_for, write
from tests.proxy import page, proxy

pytestmark = pytest.mark.slow


def test_a_listing_of_several_pages_gives_the_local_snapshot_and_notices_a_change(s3, tmp_path, site):
    files = {f"notes/{number % 3}/{number}.txt": f"Note {number}.".encode() for number in range(1100)}
    bucket = Store(s3)
    bucket.each(lambda name: bucket.write(name, files[name]), files)
    for name, data in files.items():
        write(tmp_path / name, data)
    remote = recipe_for(f"{s3}/notes")
    first = prepare(remote, site, spawn=False).tokenized
    assert first.snapshot.id == prepare(recipe_for(tmp_path / "notes"), site).tokenized.snapshot.id
    assert prepare(recipe_for(f"{s3}/notes/1/1?.txt"), site).tokenized.snapshot.documents == 4
    bucket.write("notes/0/0.txt", b"Nose 0.")
    assert prepare(remote, site, spawn=False).tokenized.snapshot.id != first.snapshot.id


@pytest.mark.parametrize("kind", ["decompose", "best-fit"])
@pytest.mark.parametrize("cache_size", [10**9, 300_000])
def test_batches_are_the_local_ones_whether_or_not_the_store_fits_the_cache(
    kind, cache_size, corpus, s3, tmp_path, site
):
    recipe = recipe_for(*corpus.iterdir(), layout__kind=kind, layout__min_length=128, schedule__steps=40)
    remote = Site(workspace=tmp_path / "machine", store=s3, cache_size=cache_size)
    plan = plan_recipe(recipe, remote)
    assert plan.id == plan_recipe(recipe, site).id
    with Loader(plan, site) as local, Loader(plan, remote) as loader:
        assert all(
            a.inputs.equal(b.inputs) and a.targets.equal(b.targets)
            for a, b in zip(local.iterate(), loader.iterate(), strict=True)
        )
        cache, read = loader.access.cache, list(map(local.rows.spans, range(40)))
        wait_for(lambda: all(map(cache.find, cache.chosen)))
    cached = sum(file.stat().st_size for file in (remote.workspace / "cache").iterdir())
    stored = sum((Store(s3).sizes("shards") | Store(s3).sizes("indexes")).values())
    assert 0 < cached <= cache_size
    assert (cached == stored) == (cache_size >= stored)
    # A span is fetched in whole blocks.
    spans = sum(len(step.row) for step in read)
    assert loader.access.fetched <= cached + 2 * 40 * 1024 + 1.2 * BLOCK * spans


def test_a_damaged_object_is_never_cached_and_is_repaired(corpus, s3, tmp_path):
    site, recipe = Site(workspace=tmp_path, store=s3), recipe_for(corpus)
    plan, store = plan_recipe(recipe, site), Store(s3)
    [key] = store.sizes("indexes")
    store.write(key, store.read(key)[::-1])
    with pytest.raises(UserError, match="is damaged"), Loader(plan, site) as loader:
        loader.batch(0)
    assert verify(site, silent).damaged == [key]
    plan_recipe(recipe, site)
    assert verify(site, silent)[1:] == ([], [], {})


def test_another_runs_files_make_room_in_the_cache(s3, tmp_path):
    site = Site(workspace=tmp_path / "w", store=s3, cache_size=30_000)
    for word in ("one", "two"):
        plan = plan_recipe(recipe_for(write(tmp_path / "a.jsonl", jsonl([f"{word} " * 9000]))), site)
        with Loader(plan, site) as loader:
            wait_for(lambda cache=loader.access.cache: len(cache.chosen) == 2 and all(map(cache.find, cache.chosen)))
        assert sum(file.stat().st_size for file in (site.workspace / "cache").iterdir()) <= 30_000


@pytest.mark.parametrize(
    "later", [Lease(renewals=123456789), Lease(renewals=1), None], ids=["longer", "shorter", "gone"]
)
def test_a_record_that_changes_while_it_is_read_is_read_again(later, s3, monkeypatch):
    store, open_file = Store(s3), Store.open
    store.save("lease.json", Lease(renewals=1234))

    def open_then_change(self, key):
        monkeypatch.setattr(Store, "open", open_file)
        file = open_file(self, key)
        store.save(key, later) if later else store.delete(key)
        return file

    monkeypatch.setattr(Store, "open", open_then_change)
    assert store.find("lease.json", Lease) == later


def test_gc_tells_a_live_preparation_from_a_dead_one_whatever_their_clocks_say(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL", 0.1)
    site, store = Site(workspace=tmp_path, store=s3), Store(s3)
    with preparing(site):
        monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600)  # gc's machine is an hour ahead
        with pytest.raises(UserError, match="a preparation is running"), collecting(site):
            pass
    store.save("leases/prepare/dead.json", Lease(until=1e12))  # as format 1's first release wrote them
    with collecting(site):
        assert not store.sizes("leases/prepare")
    assert not store.sizes("leases")


def test_a_preparation_waits_for_gc(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "RENEWAL", 0.05)
    site, began = Site(workspace=tmp_path, store=s3), threading.Event()

    def prepare():
        with preparing(site):
            began.set()

    with collecting(site):
        (thread := threading.Thread(target=prepare)).start()
        assert not began.wait(2 * locks.MISSED_RENEWALS * locks.RENEWAL)
    assert began.wait(60)
    thread.join()


STORING = """
import sys
from ddpipe.store.files import Store
store = Store(sys.argv[1])
for size in (10, 12 * 2**20):
    store.write("file", bytes(size))
    assert store.size("file") == size
"""


@pytest.mark.parametrize("style", ["path", "virtual"])
def test_a_store_that_refuses_checksums_or_wants_the_bucket_in_its_host_name(style, s3):
    requests = []

    def strictly(request):
        requests.append(request[:2000])
        return (b"crc64nvme" in request[:2000].lower() or style == "virtual") and page(400)

    with proxy(os.environ["AWS_ENDPOINT_URL"], strictly) as front:
        env = {name: value for name, value in os.environ.items() if "CHECKSUM" not in name}
        env |= {"AWS_ENDPOINT_URL": front.url.replace("127.0.0.1", "localhost"), "DDPIPE_S3_ADDRESSING": style}
        done = subprocess.run([sys.executable, "-c", STORING, s3], env=env, capture_output=True, text=True)
    assert style == "virtual" or done.returncode == 0, done.stderr
    assert (b"host: bucket.localhost" in requests[0].lower()) == (style == "virtual")


def test_a_bucket_is_reached_in_its_own_region(monkeypatch):
    for name, value in {"AWS_REGION": "us-east-1", "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(fs, "resolve_s3_region", {"far-away": "eu-west-3"}.get)  # Amazon's answer
    assert locate("s3://far-away/prefix")[0].region == "eu-west-3"


def test_a_corpus_and_a_store_on_google_cloud_storage(corpus, tmp_path, site, monkeypatch):
    [port] = free_ports(1)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    flags = "--host", "127.0.0.1", "--port", port, "--in-memory", "--default-bucket", "bucket"
    with Background("start", *flags, program=[sys.executable, "-m", "gcp_storage_emulator"]):
        for file in corpus.iterdir():
            Store("gs://bucket/corpus").upload(file.name, file)
        remote = Site(workspace=tmp_path / "machine", store="gs://bucket/store")
        plan = plan_recipe(recipe_for("gs://bucket/corpus"), remote)
        assert plan.id == plan_recipe(recipe_for(corpus), site).id
        with Loader(plan, site) as local, Loader(plan, remote) as loader:
            assert local.batch(3).targets.equal(loader.batch(3).targets)
