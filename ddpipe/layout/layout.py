"""Layouts: a snapshot's indexes, and the table of their counts."""

import functools
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
from pydantic import BaseModel, Field

from ddpipe.data.marks import Marks
from ddpipe.data.progress import Mapper, Progress
from ddpipe.data.shard import Shard
from ddpipe.data.snapshot import Snapshot
from ddpipe.layout.index import INDEX_FORMAT, Cutting, Index, Member, build_index
from ddpipe.recipe import Recipe, Site
from ddpipe.recipe.ids import make_id, make_key
from ddpipe.store.arrow import Array
from ddpipe.store.files import FORMAT, Store

MIXED = "all sources"
GROUP_DOCUMENTS = 2**21
GROUP_SHARDS = 128
_DOCUMENTS_PER_SECOND, _EMBEDDED_PER_SECOND = 5 * 10**6, 2000


class Group(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The shards of one index: a single one when decomposed, many when packed."""

    source_set: int = Field(alias="pool")
    shards: list[int]
    index: Index


class Tally(BaseModel):
    """What became of one source's tokens."""

    read: int = 0
    held_out: int = 0
    placed: int = 0
    used: int = 0
    """By a branch's ancestors."""
    duplicate: int = 0
    contaminated: int = 0

    @property
    def left_over(self) -> int:
        """The tokens that could be trained on, and lie in no sequence."""
        return self.read - self.held_out - self.placed - self.used - self.duplicate - self.contaminated


class Layout(BaseModel, validate_by_name=True, serialize_by_alias=True):
    id: str
    snapshot: str
    packed: bool
    lengths: list[int]
    source_sets: list[str] = Field(alias="pools")
    """What a plan sets quotas for: each source alone, or all of them as one where packed rows mix them."""
    groups: list[Group]
    sources: dict[str, Tally]

    @classmethod
    def load(cls, store: Store, id: str) -> Self:
        return store.load(f"layouts/{id}.json", cls)

    def save(self, store: Store) -> None:
        store.save(f"layouts/{self.id}.json", self)

    @property
    def checked(self) -> bool:
        """Whether its indexes have checks. Building it again adds them, and changes no sequence and no id."""
        return all(group.index.format == INDEX_FORMAT for group in self.groups)

    def counts(self) -> Array:
        """Sequences by group and bucket."""
        return np.array([group.index.sequences for group in self.groups], np.int64).reshape(-1, len(self.lengths))

    def supply(self) -> Array:
        """Sequences by source set and bucket."""
        supply = np.zeros((len(self.source_sets), len(self.lengths)), np.int64)
        np.add.at(supply, np.array([group.source_set for group in self.groups], np.int64), self.counts())
        return supply

    def buckets(self) -> dict[int, dict[str, int]]:
        sequences = dict(zip(self.lengths, self.supply().sum(0).tolist(), strict=True))
        if self.packed:  # padding is not counted
            tokens = sum(tally.placed for tally in self.sources.values())
            return {length: {"sequences": count, "tokens": tokens} for length, count in sequences.items()}
        return {length: {"sequences": count, "tokens": count * length} for length, count in sequences.items()}


def build_layout(
    recipe: Recipe,
    site: Site,
    snapshot: Snapshot,
    cluster: Mapper,
    progress: Progress,
    used: Mapping[str, list[str]] = {},
    duplicates: Marks | None = None,
    contamination: Marks | None = None,
) -> Layout:
    """Lay the snapshot out as the recipe says, building only the indexes that are not stored. `used` has the files of
    the spans to leave out, by shard id."""
    store, settings, shards = Store.of(site), recipe.layout, snapshot.shards
    method = {"decompose": settings.long_documents, "skyladder": "concat"}.get(settings.kind, settings.kind)
    seed = None if method in ("longest", "iclm") else recipe.seed
    cutting = Cutting(method, settings.lengths, recipe.data.holdout, seed)
    # With weights, each source is packed alone, so that its quota of rows is its share of tokens.
    source_sets = [MIXED] if settings.packed and not recipe.data.weights else list(snapshot.sources)
    numbers: dict[str, list[int]] = {name: [] for name in snapshot.sources}
    for number, source in enumerate(snapshot.shard_sources):
        numbers[source].append(number)
    by_source = list(numbers.values())
    if settings.packed:
        sets = [by_source] if source_sets == [MIXED] else [[source] for source in by_source]
        members = [(n, group) for n, sources in enumerate(sets) for group in _groups(shards, sources, seed)]
    else:
        members = [(n, [number]) for n, source in enumerate(by_source) for number in source]
    copies, leaks = (own or Marks() for own in (duplicates, contamination))
    inputs = [
        [Member(shards[n], used.get(shards[n].id, []), copies.files(n), leaks.files(n)) for n in group]
        for _, group in members
    ]

    indexes = _indexes(inputs, store, cutting, snapshot.tokenizer.dtype.itemsize, cluster, progress)
    groups = [
        Group(source_set=source_set, shards=group, index=indexes[n]) for n, (source_set, group) in enumerate(members)
    ]
    # Embeddings may round differently on another machine, and a plan must never meet other rows than its own.
    contents = [
        [own.id, sum(own.duplicate), sum(own.contaminated)]
        for own in indexes
        if method == "iclm" or copies.shards or leaks.shards
    ]
    layout = Layout(
        id=make_id(snapshot.id, cutting, source_sets, FORMAT, *filter(None, [used, contents])),
        snapshot=snapshot.id,
        packed=settings.packed,
        lengths=settings.lengths,
        source_sets=source_sets,
        groups=groups,
        sources=_tally(snapshot, groups),
    )
    layout.save(store)
    return layout


class Counts(BaseModel):
    """The indexes that one way of cutting has given, by a hash of their shards."""

    known: dict[str, Index] = {}


def _indexes(
    inputs: list[list[Member]],
    store: Store,
    cutting: Cutting,
    width: int,
    cluster: Mapper,
    progress: Progress,
) -> list[Index]:
    key, stored = f"counts/{make_id(cutting, INDEX_FORMAT)}.json", store.sizes("indexes")
    earlier = store.find(key, Counts) or Counts()
    known = {id: index for id, index in earlier.known.items() if stored.get(index.key) == index.size}
    ids = [make_id([own.identity for own in members]) for members in inputs]
    todo = [number for number, id in enumerate(ids) if id not in known]
    rate = _EMBEDDED_PER_SECOND if cutting.method == "iclm" else _DOCUMENTS_PER_SECOND
    seconds = sum(own.shard.documents for n in todo for own in inputs[n]) / rate + len(todo) / 200
    progress("decompose", len(inputs) - len(todo), len(inputs))
    built = cluster.map(
        functools.partial(build_index, store=store, cutting=cutting, width=width), [inputs[n] for n in todo], seconds
    )
    try:
        for done, (at, index) in enumerate(built, len(inputs) - len(todo) + 1):
            known[ids[todo[at]]] = index
            progress("decompose", done, len(inputs))
    finally:
        if known != earlier.known:
            store.save(key, Counts(known=known))
    return [known[id] for id in ids]


def _groups(shards: list[Shard], sources: list[list[int]], seed: int | None) -> Iterator[list[int]]:
    """Bounded groups, over which each source's shuffled shards are spread evenly. A source is its shards' numbers."""
    spaced = []
    for numbers in sources:
        shuffled = sorted(numbers, key=lambda number: make_key("group", seed, shards[number].id))
        spaced += [((rank + 0.5) / len(shuffled), number) for rank, number in enumerate(shuffled)]
    group: list[int] = []
    documents = 0
    for _, number in sorted(spaced):
        group.append(number)
        documents += shards[number].documents
        if documents >= GROUP_DOCUMENTS or len(group) == GROUP_SHARDS:
            yield group
            group, documents = [], 0
    if group:
        yield group


def _tally(snapshot: Snapshot, groups: list[Group]) -> dict[str, Tally]:
    shards, sources = snapshot.shards, snapshot.shard_sources
    tallies = {name: Tally() for name in snapshot.sources}
    for group in groups:
        for at, number in enumerate(group.shards):
            tally = tallies[sources[number]]
            tally.read += shards[number].tokens
            for name in Tally.model_fields.keys() - {"read"}:
                if by_shard := getattr(group.index, name):
                    setattr(tally, name, getattr(tally, name) + by_shard[at])
    return tallies
