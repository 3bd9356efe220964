"""Snapshots: the shards that make up a corpus at one moment, and what is new in one since another."""

import functools
from typing import Self

import numpy as np
from pydantic import BaseModel

from ddpipe.data.duplicates import find_duplicates
from ddpipe.data.marks import read_marks
from ddpipe.data.progress import Mapper, Progress
from ddpipe.data.shard import Shard, ShardWriter, read_documents, read_whole
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.recipe import Site
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import deserialize, view
from ddpipe.store.files import Store


class Snapshot(BaseModel):
    id: str
    tokenizer: TokenizerSpec
    sources: dict[str, list[Shard]]
    """In order of name."""
    revisions: dict[str, str] = {}
    """The commit that each source on the hub was read at."""
    records: dict[str, list[list[int]]] = {}
    """For each source with `group_by`: the histogram of its records, before they were joined."""

    @classmethod
    def of(cls, tokenizer: TokenizerSpec, sources: dict[str, list[Shard]]) -> Self:
        sources = dict(sorted(sources.items()))
        shards = {name: [(shard.id, shard.records_before) for shard in held] for name, held in sources.items()}
        return cls(id=make_id(tokenizer.model_dump(), shards), tokenizer=tokenizer, sources=sources)

    @classmethod
    def load(cls, store: Store, id: str) -> Self:
        return store.load(f"snapshots/{id}.json", cls)

    def save(self, store: Store) -> None:
        store.save(f"snapshots/{self.id}.json", self)

    @property
    def shards(self) -> list[Shard]:
        """Layouts refer to shards by their number in this list."""
        return [shard for held in self.sources.values() for shard in held]

    @property
    def shard_sources(self) -> list[str]:
        return [name for name, held in self.sources.items() for _ in held]

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


class Head(BaseModel):
    """A corpus's latest snapshot, which `gc` keeps even if no run uses it."""

    snapshot: str


def new_documents(
    site: Site, snapshot: Snapshot, since: str, cluster: Mapper, progress: Progress, deduplicate: bool = False
) -> Snapshot:
    """A new shard may hold old documents: those of a file that grew, moved or was grouped anew.

    Their old shards are then gone from the snapshot, so only those are compared, unless copies are unwanted too.
    """
    store = Store.of(site)
    before = {shard.id: shard for shard in Snapshot.load(store, since).shards}
    now = {shard.id for shard in snapshot.shards}
    old = [shard for id, shard in before.items() if deduplicate or id not in now]
    added = [pair for pair in zip(snapshot.shard_sources, snapshot.shards, strict=True) if pair[1].id not in before]
    kept = {number: [shard] for number, (_, shard) in enumerate(added)}
    if old and added:
        seen = find_duplicates(store, [shard for _, shard in added], cluster, progress, old)
        numbers, work = list(seen.shards), functools.partial(_without, store=store, spec=snapshot.tokenizer)
        jobs = [(added[number][1], seen.files(number)) for number in numbers]
        for done, (at, shards) in enumerate(cluster.map(work, jobs, len(jobs) / 20), 1):
            kept[numbers[at]] = shards
            progress("new documents", done, len(jobs))
    sources: dict[str, list[Shard]] = {}
    for number, (source, _) in enumerate(added):
        if kept[number]:
            sources.setdefault(source, []).extend(kept[number])
    fresh = Snapshot.of(snapshot.tokenizer, sources)
    fresh.revisions = snapshot.revisions
    fresh.save(store)
    return fresh


def _without(marked: tuple[Shard, list[str]], store: Store, spec: TokenizerSpec) -> list[Shard]:
    shard, seen = marked
    (starts, lengths, _), new = read_documents(store, shard), np.flatnonzero(~read_marks(store, seen, shard.documents))
    writer = ShardWriter(store, spec)
    batch = deserialize(read_whole(store, shard), store.path(shard.key))  # or damage would get a new, valid id
    tokens, files = view(batch["tokens"].values), batch["file"].to_pylist()
    sizes, record_numbers = view(batch["text_bytes"]).tolist(), view(batch["place"]).tolist()
    for row in new.tolist():
        ids = tokens[starts[row] : starts[row] + lengths[row] - 1]
        records = batch["records"][row].as_py() if shard.joined else ""
        writer.add(ids, sizes[row], files[row], shard.records_before + record_numbers[row], records)
    writer.flush()
    return writer.shards
