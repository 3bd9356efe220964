"""Indexing and loading beside OLMo-core, on the same tokens; then planning and seeking at 10^12 tokens.

    python benchmarks/loader.py CORPUS TOKENIZER.json --olmo-python PYTHON

Each of the shards is a random draw of CORPUS's documents, by default as large as the shard that a full
work unit of English text gives. PYTHON has `ai2-olmo-core`.
"""

import argparse
import functools
import json
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from unittest.mock import patch

import numpy as np
from common import describe_machine, measure

from ddpipe.data.progress import silent
from ddpipe.data.shard import Shard, ShardWriter, read_documents, read_whole
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.jobs.cluster import Cluster
from ddpipe.jobs.pipeline import Stages
from ddpipe.jobs.stages import plainly
from ddpipe.layout import access
from ddpipe.layout.index import Index
from ddpipe.layout.layout import Group, Layout, Tally
from ddpipe.recipe import Recipe, Site, override, parse_recipe
from ddpipe.schedule.plan import Plan
from ddpipe.schedule.planner import make_plan
from ddpipe.schedule.rows import Rows
from ddpipe.store.files import Store

Result = TypeVar("Result")

STEP = 2**19
LENGTHS = [1 << bit for bit in range(6, 14)]

OLMO = """
import json, pathlib, resource, sys, time
import numpy as np, torch
from olmo_core.data import DataCollator, NumpyVSLDataset

def cpu():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))

def warm():
    for path in paths:
        pathlib.Path(path).read_bytes()

torch.set_num_threads(1)
eos, vocab_size = map(int, sys.argv[1:])
paths = sorted(map(str, pathlib.Path("olmo").glob("*.npy")))
dataset = NumpyVSLDataset(*paths, pad_token_id=1, eos_token_id=eos, vocab_size=vocab_size,
                          min_sequence_length=64, max_sequence_length=8192)
dataset.work_dir = "olmo-work"
warm()
started = cpu()
dataset.prepare()
result = {"index": cpu() - started, "counts": dict(dataset.instances_per_bucket), "load": {}}
collate = DataCollator(pad_token_id=1)
for length, steps in ((64, 2), (8192, 300)):
    rows = np.random.default_rng(0).permutation(dataset.get_instance_bucket(length))[: steps * 2**19 // length]
    warm()
    started = cpu()
    for step in np.array_split(rows, steps):
        collate([dataset[row] for row in step])
    result["load"][length] = len(rows) * length / (cpu() - started)
print(json.dumps(result))
"""


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    started = time.process_time()
    return work(), time.process_time() - started


def warm(folder: Path) -> None:
    """Each side is timed with its files in the page cache."""
    for path in folder.iterdir():
        path.read_bytes()


def ids_of(store: Store, shard: Shard, spec: TokenizerSpec) -> np.ndarray:
    return np.frombuffer(read_whole(store, shard), spec.dtype, shard.tokens, shard.tokens_at)


def multiplied(snapshot: Snapshot, store: Store, shards: int, shard_tokens: int) -> Snapshot:
    """A larger corpus, in which each shard is a random draw of the documents."""
    documents = []
    for shard in snapshot.shards:
        documents += np.split(ids_of(store, shard, snapshot.tokenizer), read_documents(store, shard).starts[1:])
    writer, rng = ShardWriter(store, snapshot.tokenizer), np.random.default_rng(0)
    for _ in range(shards):
        for number in rng.choice(len(documents), shard_tokens * len(documents) // snapshot.tokens).tolist():
            writer.add(documents[number][:-1], 0, "drawn", number)
        writer.flush()
    larger = Snapshot.of(snapshot.tokenizer, {f"s{number}": writer.shards[number::8] for number in range(8)})
    larger.save(store)
    return larger


def beside_olmo(corpus: Path, tokenizer: Path, shards: int, shard_tokens: int, olmo_python: str, scratch: Path) -> None:
    from ddpipe.train.loader import Loader

    data = {"tokenizer": str(tokenizer), "holdout": 0, "deduplicate": False, "sources": [{"path": str(corpus)}]}
    recipe, site = (
        parse_recipe({"data": data, "layout": {"min_length": 64, "remainder": "drop"}}),
        Site(workspace=scratch / "w"),
    )
    store, stages = Store.of(site), Stages(site, Cluster(site, spawn=False), silent, plainly)
    snapshot = multiplied(stages.tokenize(recipe).snapshot, store, shards, shard_tokens)
    (scratch / "olmo").mkdir()
    for number, shard in enumerate(snapshot.shards):
        ids_of(store, shard, snapshot.tokenizer).tofile(scratch / "olmo" / f"{number}.npy")
    print(f"{snapshot.documents:,} documents, {snapshot.tokens:,} tokens, {len(snapshot.shards)} shards")

    with_remainders(stages, recipe, snapshot)
    if not olmo_python:
        return
    usage = measure(olmo_python, "-c", OLMO, snapshot.tokenizer.eos, snapshot.tokenizer.vocab_size, cwd=scratch)
    olmo = json.loads(usage.output.splitlines()[-1])
    warm(site.workspace / "shards")
    warm(site.workspace / "sums")
    layout, seconds = timed(lambda: stages.layout(recipe, snapshot))
    counts = {str(length): bucket["sequences"] for length, bucket in layout.buckets().items()}
    if counts != olmo["counts"]:
        sys.exit(f"The counts differ: {counts} against {olmo['counts']}")
    print(f"The same sequences per bucket: {counts}")
    print(f"Indexing, CPU s: ddpipe {seconds:.3f}, OLMo-core {olmo['index']:.3f}: {olmo['index'] / seconds:.1f}x")
    for length, theirs in olmo["load"].items():
        changes = {"schedule.mixture": {length: 1}, "schedule.steps": {"64": 50, "8192": 300}[length]}
        warm(site.workspace / "shards")
        with Loader(make_plan(store, override(recipe, changes).plan_settings, layout), site) as loader:
            tokens, seconds = timed(lambda: sum(batch.targets.numel() for batch in loader.iterate()))
        ours = tokens / seconds
        print(f"Loading at {length}, tokens/CPU s: ddpipe {ours:,.0f}, OLMo-core {theirs:,.0f}: {ours / theirs:.1f}x")
        plan = make_plan(store, override(recipe, changes).plan_settings, layout)
        print(f"  Adding up the checks takes {share_of_checks(plan, site):.1%} of that")
    plan = make_plan(
        store, override(recipe, {"schedule.mixture": {256: 1}, "schedule.steps": 50}).plan_settings, layout
    )
    seconds = {}
    for access.MAPPINGS in (shards, shards // 3) * 5:
        with Loader(plan, site) as loader:
            seconds.setdefault(access.MAPPINGS, []).append(timed(lambda: sum(1 for _ in loader.iterate()))[1])
    print(f"With a third of the files mapped, at 256: {min(seconds[shards // 3]) / min(seconds[shards]):.2f}x the time")


def with_remainders(stages: Stages, recipe: Recipe, snapshot: Snapshot) -> None:
    """The default layout beside the paper's, which is the one that OLMo-core has. Each is the best of three rounds."""
    from ddpipe.train.loader import Loader

    site, times = stages.site, dict[str, list[tuple[float, float]]]()
    for remainder in ("drop", "keep") * 3:
        changed = override(recipe, {"layout.remainder": remainder, "layout.min_length": 256, "schedule.steps": 300})
        shutil.rmtree(site.workspace / "counts", ignore_errors=True)
        layout, indexing = timed(functools.partial(stages.layout, changed, snapshot))
        with Loader(make_plan(stages.store, changed.plan_settings, layout), site) as loader:
            tokens, loading = timed(lambda: sum(batch.step_targets for batch in loader.iterate()))
        times.setdefault(remainder, []).append((indexing, loading / tokens))
    for remainder, rounds in times.items():
        indexing, loading = np.min(rounds, 0)
        print(f"Remainders, {remainder}: indexing {indexing:.3f} CPU s, loading {1 / loading:,.0f} tokens/CPU s")


def share_of_checks(plan: Plan, site: Site) -> float:
    """The share of loading that goes to adding up checksums."""
    from ddpipe.train.loader import Loader

    spent, add_up = [], access.add_up

    def timed_add_up(*arguments: np.ndarray) -> np.ndarray:
        result, seconds = timed(lambda: add_up(*arguments))
        spent.append(seconds)
        return result

    with Loader(plan, site) as loader, patch.object(access, "add_up", timed_add_up):
        total = timed(lambda: [loader.batch(step).step for step in range(plan.steps)])[1]
    return sum(spent) / total


class SyntheticIndexes:
    """Stands for 20,000 index files that do not exist, so seeking is timed up to the reading of tokens."""

    def places(self, groups: np.ndarray, entries: np.ndarray) -> np.ndarray:
        return np.zeros(len(entries), np.int64)


def at_scale(scratch: Path) -> None:
    site, rng, names = Site(workspace=scratch / "huge"), np.random.default_rng(0), [f"s{n}" for n in range(10)]
    store, shares = Store.of(site), np.array([3, 6, 10, 17, 21, 17, 13, 9]) / 96
    counts = rng.poisson(5.01e7 * shares / LENGTHS, (20_000, len(LENGTHS)))
    tokens = counts @ LENGTHS
    shards = [
        Shard(id=f"{n:032x}", size=0, documents=1, tokens=size, tokens_at=0) for n, size in enumerate(tokens.tolist())
    ]
    spec = TokenizerSpec(id="none", eos=0, bos=None, vocab_size=50_277)
    snapshot = Snapshot.of(spec, {name: shards[2000 * n : 2000 * (n + 1)] for n, name in enumerate(names)})
    snapshot.save(store)
    groups = [
        Group(
            source_set=n // 2000,
            shards=[n],
            index=Index(id=shard.id, size=0, sequences=sequences, placed=[shard.tokens]),
        )
        for n, (shard, sequences) in enumerate(zip(shards, counts.tolist(), strict=True))
    ]
    tallies = {
        name: Tally(read=size, placed=size)
        for name, size in zip(names, tokens.reshape(10, -1).sum(1).tolist(), strict=True)
    }
    Layout(
        id="huge",
        snapshot=snapshot.id,
        packed=False,
        lengths=LENGTHS,
        source_sets=names,
        groups=groups,
        sources=tallies,
    ).save(store)
    recipe = parse_recipe(
        {"data": {"sources": [{"path": name, "weight": 1} for name in names]}, "layout": {"min_length": 64}}
    )

    started = time.perf_counter()
    layout = Layout.load(store, "huge")
    plan = make_plan(store, recipe.plan_settings, layout)
    seconds, megabytes = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"Planning {plan.ledger.trained:.4g} tokens in {plan.steps:,} steps: {seconds:.1f} s, {megabytes:.0f} MB")

    def seek(step: int) -> float:
        rows = functools.partial(Rows, layout=layout, access=SyntheticIndexes())
        return timed(lambda: rows(Plan.load(store, plan.id)).spans(step))[1]

    same_length = np.flatnonzero(plan.lengths == plan.lengths[-1])
    first, last = np.median([[seek(same_length[0]), seek(plan.steps - 1)] for _ in range(15)], 0)
    print(f"Open and seek, CPU ms: first step of the same length {1000 * first:.0f}, last step {1000 * last:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("tokenizer", type=Path)
    parser.add_argument("--olmo-python")
    parser.add_argument("--shards", type=int, default=100)
    parser.add_argument("--shard-tokens", type=int, default=16_000_000)
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        at_scale(Path(folder))  # first, so that the peak of memory is its own
        corpus, tokenizer = arguments.corpus.resolve(), arguments.tokenizer.resolve()
        beside_olmo(corpus, tokenizer, arguments.shards, arguments.shard_tokens, arguments.olmo_python, Path(folder))
