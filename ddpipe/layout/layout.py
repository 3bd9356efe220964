"""Layouts: a snapshot's indexes, and the table of their counts."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np
from pydantic import BaseModel

from ddpipe.data.exclusions import REASONS, Exclusions
from ddpipe.data.executor import Builder, Executor
from ddpipe.data.shard import Shard
from ddpipe.data.snapshot import Snapshot
from ddpipe.layout.documents import Member
from ddpipe.layout.index import INDEX_FORMAT, Index, build_index
from ddpipe.layout.kinds import KINDS, IndexSettings
from ddpipe.recipe.ids import make_id, make_key
from ddpipe.store.arrow import Array
from ddpipe.store.artifacts import Artifact, Dependency

MIXED = "all sources"
GROUP_DOCUMENTS = 2**21
GROUP_SHARDS = 128


class Group(BaseModel):
    """The shards that share an index: one in a decomposed layout, and many in a packed one."""

    source_set: int
    shards: list[int]
    index: Index


class Tally(BaseModel):
    """Counts where one source's tokens went."""

    read: int = 0
    placed: int = 0
    excluded: dict[str, int] = {}
    """By reason."""

    @property
    def left_over(self) -> int:
        """The tokens that could be trained on, and lie in no sequence."""
        return self.read - self.placed - sum(self.excluded.values())


class Layout(Artifact):
    folder_name: ClassVar[str] = "layouts"

    id: str
    snapshot: str
    packed: bool
    lengths: list[int]
    source_sets: list[str]
    """What a plan sets quotas for: each source alone, or all of them as one where packed rows mix them."""
    groups: list[Group]
    sources: dict[str, Tally]

    def needs(self) -> Iterable[Dependency]:
        yield Dependency(Snapshot.key_for(self.snapshot))
        for group in self.groups:
            yield from group.index.needs()

    def kept_with(self, id: str) -> Iterable[str]:
        return [Snapshot.key_for(self.snapshot)]

    def content_id(self) -> str:
        """A new layout's id. It is a hash of the indexes and not of the settings, since ICLM's embeddings may round
        differently on another machine, and a plan must never meet other rows than its own."""
        return make_id(self.model_dump(exclude={"id"}))

    def counts(self) -> Array:
        """Sequences by group and bucket."""
        return np.array([group.index.sequences for group in self.groups], np.int64).reshape(-1, len(self.lengths))

    def supply(self) -> Array:
        """Sequences by source set and bucket."""
        supply = np.zeros((len(self.source_sets), len(self.lengths)), np.int64)
        np.add.at(supply, np.array([group.source_set for group in self.groups], np.int64), self.counts())
        return supply

    @property
    def has_remainders(self) -> bool:
        return any(group.index.remainders for group in self.groups)

    def tokens(self) -> Array:
        """By source set and bucket. The padding of remainders and conversations is not counted."""
        tokens = self.supply() * self.lengths
        for group in self.groups:
            tokens[group.source_set, 0] -= group.index.remainders.total_padding if group.index.remainders else 0
            if conversations := group.index.conversations:
                tokens[group.source_set] -= np.multiply(group.index.sequences, self.lengths) - conversations.tokens
        return np.asarray(tokens)

    def buckets(self) -> dict[int, dict[str, int]]:
        tokens = self.tokens().sum(0).tolist()
        if self.packed and len(self.lengths) == 1:  # its rows may be padded
            tokens = [sum(tally.placed for tally in self.sources.values())]
        counts = zip(self.supply().sum(0).tolist(), tokens, strict=True)
        return {
            length: {"sequences": sequences, "tokens": tokens}
            for length, (sequences, tokens) in zip(self.lengths, counts, strict=True)
        }


def build_layout(
    executor: Executor, snapshot: Snapshot, settings: IndexSettings, exclusions: Sequence[Exclusions], weighted: bool
) -> Layout:
    """Builds only the indexes that are not stored. If the sources are `weighted`, each is packed alone, so that its
    quota of rows is its share of the tokens."""
    kind, shards = KINDS[settings.kind], snapshot.shards
    source_sets = [MIXED] if kind.packed and not weighted else list(snapshot.sources)
    numbers: dict[str, list[int]] = {name: [] for name in snapshot.sources}
    for number, source in enumerate(snapshot.shard_sources):
        numbers[source].append(number)
    by_source = list(numbers.values())
    if kind.packed:
        sets = [by_source] if source_sets == [MIXED] else [[source] for source in by_source]
        # Conversations are packed by a rule of their own, so they share no index with text.
        apart = [
            (at, [source for source in sources if shards[source[0]].conversations == chat])
            for at, sources in enumerate(sets)
            for chat in (False, True)
        ]
        grouped = [(at, group) for at, sources in apart for group in _groups(shards, sources, settings.seed)]
    else:
        grouped = [(at, [number]) for at, source in enumerate(by_source) for number in source]

    in_order = sorted(exclusions, key=lambda excluded: REASONS.index(excluded.reason))
    members = [Member(shard, [excluded.in_shard(at) for excluded in in_order]) for at, shard in enumerate(shards)]
    width = snapshot.tokenizer.dtype.itemsize
    build = functools.partial(build_index, store=executor.store, settings=settings, width=width)
    indexes = executor.cached_map(
        "decompose",
        Builder(Index, functools.partial(_inputs_id, settings), build),
        [[members[number] for number in group] for _, group in grouped],
        lambda group: sum(member.shard.documents for member in group) / kind.documents_per_second + 0.005,
    )
    groups = [
        Group(source_set=source_set, shards=group, index=index)
        for (source_set, group), index in zip(grouped, indexes, strict=True)
    ]
    layout = Layout(
        id="",
        snapshot=snapshot.id,
        packed=kind.packed,
        lengths=settings.lengths,
        source_sets=source_sets,
        groups=groups,
        sources=_tally(snapshot, groups),
    )
    layout.id = layout.content_id()
    layout.save(executor.store)
    return layout


def _inputs_id(settings: IndexSettings, members: Sequence[Member]) -> str:
    """A reason that excludes nothing here does not count, so a new filter rebuilds only the indexes that it changes."""
    inputs = [
        [member.shard.id, *(list(rule) for rule in member.exclusions if rule.files or rule.hash_fraction)]
        for member in members
    ]
    return make_id(settings, inputs, INDEX_FORMAT)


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
            tally.placed += group.index.placed[at]
            for reason, by_shard in group.index.excluded.items():
                if by_shard[at]:
                    tally.excluded[reason] = tally.excluded.get(reason, 0) + by_shard[at]
    return tallies
