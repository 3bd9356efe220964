"""Snapshots, which list the shards that make up a corpus at one moment, and the difference between two of them."""

import functools
from collections.abc import Iterable
from typing import ClassVar, Self

import numpy as np

from ddpipe.data.checksums import CHECKSUMS
from ddpipe.data.duplicates import find_duplicates
from ddpipe.data.exclusions import ShardExclusion
from ddpipe.data.executor import Executor
from ddpipe.data.shard import Shard, ShardWriter, loss_mask_at, read_documents, read_turns, read_whole
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import deserialize, view
from ddpipe.store.artifacts import Artifact, Dependency
from ddpipe.store.files import Store


class Snapshot(Artifact):
    folder_name: ClassVar[str] = "snapshots"
    shared_lists: ClassVar[tuple[str, ...]] = ("sources",)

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
        shards = {
            name: [(shard.id, shard.records_before) for shard in source_shards]
            for name, source_shards in sources.items()
        }
        return cls(id=make_id(tokenizer.model_dump(), shards), tokenizer=tokenizer, sources=sources)

    def needs(self) -> Iterable[Dependency]:
        return [Dependency(self.tokenizer.key), *(shard.dependency for shard in self.shards)]

    def retains(self) -> Iterable[str]:
        return (CHECKSUMS.key_for(shard.id) for shard in self.shards)

    @property
    def shards(self) -> list[Shard]:
        """Layouts refer to shards by their number in this list."""
        return [shard for source_shards in self.sources.values() for shard in source_shards]

    @property
    def shard_sources(self) -> list[str]:
        return [name for name, source_shards in self.sources.items() for _ in source_shards]

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


class Head(Artifact):
    """A corpus's latest snapshot, which `gc` keeps even if no run uses it."""

    folder_name: ClassVar[str] = "heads"
    is_root: ClassVar[bool] = True

    snapshot: str

    def needs(self) -> Iterable[Dependency]:
        return [Dependency(Snapshot.key_for(self.snapshot))]


class OfSnapshot(Artifact):
    """An artifact that describes a snapshot, is stored under its id, and is kept for as long as it is."""

    def kept_with(self, id: str) -> Iterable[str]:
        return [Snapshot.key_for(id)]


def new_documents(executor: Executor, snapshot: Snapshot, since: str, deduplicate: bool = False) -> Snapshot:
    """Returns a snapshot of the documents that were not in the snapshot `since`.

    A new shard may hold old documents, from a file that grew, moved or was regrouped. Their old shards are then gone
    from the snapshot, so only the vanished shards are compared. With `deduplicate`, all old shards are.
    """
    store = executor.store
    before = {shard.id: shard for shard in Snapshot.load(store, since).shards}
    now = {shard.id for shard in snapshot.shards}
    old = [shard for id, shard in before.items() if deduplicate or id not in now]
    added = [pair for pair in zip(snapshot.shard_sources, snapshot.shards, strict=True) if pair[1].id not in before]
    kept = {number: [shard] for number, (_, shard) in enumerate(added)}
    if old and added:
        seen = find_duplicates(executor, [shard for _, shard in added], old)
        numbers, work = list(seen.shards), functools.partial(_without, store=store, spec=snapshot.tokenizer)
        jobs = [(added[number][1], seen.in_shard(number)) for number in numbers]
        kept |= zip(numbers, executor.map(work, jobs, len(jobs) / 20, "new documents"), strict=True)
    sources: dict[str, list[Shard]] = {}
    for number, (source, _) in enumerate(added):
        if kept[number]:
            sources.setdefault(source, []).extend(kept[number])
    fresh = Snapshot.of(snapshot.tokenizer, sources)
    fresh.revisions = snapshot.revisions
    fresh.save(store)
    return fresh


def _without(job: tuple[Shard, ShardExclusion], store: Store, spec: TokenizerSpec) -> list[Shard]:
    shard, seen = job
    starts, lengths, hashes = read_documents(store, shard)
    new = np.flatnonzero(~seen.read(store, hashes)[0])
    writer = ShardWriter(store, spec)
    batch = deserialize(read_whole(store, shard), store.path(shard.key))  # or damage would get a new, valid id
    tokens, files = view(batch["tokens"].values), batch["file"].to_pylist()
    sizes, record_numbers = view(batch["text_bytes"]).tolist(), view(batch["place"]).tolist()
    turns = read_turns(store, shard) if shard.conversations else None
    for row in new.tolist():
        loss_mask = None if turns is None else loss_mask_at(turns, starts[row], lengths[row])
        ids = tokens[starts[row] : starts[row] + lengths[row] - (loss_mask is None)]
        records = batch["records"][row].as_py() if shard.joined else ""
        writer.add(ids, sizes[row], files[row], shard.records_before + record_numbers[row], records, loss_mask)
    writer.flush()
    return writer.shards
