"""Which spans of a snapshot a branch's ancestors have trained on.

A plan draws each bucket in a keyed order, so inverting that order tells of any sequence whether its turn had come.
Spans are found again by their shard; and in shards that are new, by their document's hash, so that neither a document
that has moved nor a new copy of it is trained on.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from ddpipe.data.progress import Mapper, Progress
from ddpipe.data.shard import Shard, read_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.layout.index import Index, read_index, unpack
from ddpipe.layout.layout import Layout
from ddpipe.layout.shuffling import permute
from ddpipe.layout.used import read_spans, write_spans
from ddpipe.recipe.ids import make_id
from ddpipe.schedule.plan import Ancestor, Plan, shuffle_key
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

_COMPARED = 2**24  # new documents at a time


class Drawn(NamedTuple):
    """How far one bucket of one source set was drawn, and where an index's part of it lies."""

    entries: range
    first: int
    """The number of the first entry among all `pieces`."""
    pieces: int
    piece_length: int
    length: int
    taken: int
    supply: int
    key: tuple[int, str]

    def parts(self) -> tuple[Array, Array]:
        """The entries that were trained on, and which part of each, if a transform cuts them."""
        joined, cut = max(1, self.length // self.piece_length), max(1, self.piece_length // self.length)
        numbers, used = self.first * cut + np.arange(len(self.entries) * cut), np.zeros(len(self.entries) * cut, bool)
        # A whole pass leaves out only the pieces that fill no joined row, and the next may take those.
        for repeat in range(-(-self.taken // self.supply) if joined > 1 else 1):
            turns = permute(numbers, self.pieces * cut, shuffle_key(*self.key, self.length, repeat), inverse=True)
            used |= turns < min(self.supply, self.taken - repeat * self.supply) * joined
        return np.divmod(self.entries.start * cut + np.flatnonzero(used), cut)


@dataclass(frozen=True)
class Claim:
    """What an ancestor took from one index."""

    index: Index
    shards: list[Shard]
    drawn: list[Drawn]


def _claims(store: Store, ancestor: Ancestor) -> tuple[Snapshot, Layout, list[Claim]]:
    plan = Plan.load(store, ancestor.plan)
    layout, snapshot = Layout.load(store, plan.layout), Snapshot.load(store, plan.snapshot)
    taken = plan.taken_by(ancestor.steps)
    pieces, shards = layout.supply().tolist(), snapshot.shards
    before = np.zeros_like(layout.supply())

    def drawn(own: int, sequences: list[int]) -> Iterator[Drawn]:
        for bucket, counts in zip(plan.buckets, taken, strict=True):
            at = layout.lengths.index(bucket.piece_length)
            if counts[own] and sequences[at]:
                entries = range(sum(sequences[:at]), sum(sequences[: at + 1]))
                sizes = pieces[own][at], bucket.piece_length, bucket.length, counts[own], bucket.supply[own]
                yield Drawn(entries, int(before[own, at]), *sizes, (plan.seed, plan.source_sets[own]))

    claims = []
    for group in layout.groups:
        if found := list(drawn(group.source_set, group.index.sequences)):
            claims.append(Claim(group.index, [shards[number] for number in group.shards], found))
        before[group.source_set] += group.index.sequences
    return snapshot, layout, claims


def _mark(claim: Claim, store: Store) -> dict[str, list[str]]:
    index = read_index(store, claim.index)
    starts = unpack(index["place"])[0]
    if "row" in index:
        rows, _ = claim.drawn[0].parts()
        used = np.repeat(np.bincount(rows, minlength=len(index["row"]) - 1) > 0, np.diff(index["row"]))
        shard, starts, lengths = index["shard"][used], starts[used], index["length"][used]
    else:
        found = [(*own.parts(), min(own.length, own.piece_length)) for own in claim.drawn]
        lengths = np.concatenate([np.full(len(part), length) for _, part, length in found])
        starts = np.concatenate([starts[entry] + part * length for entry, part, length in found])
        shard = np.zeros(len(starts), np.int64)
    marks: dict[str, list[str]] = {}
    for number in np.unique(shard).tolist():
        own = shard == number
        marks.setdefault(claim.shards[number].id, []).append(
            write_spans(store, starts[own], starts[own] + lengths[own])
        )
    return marks


def _by_document(marked: tuple[Shard, list[str]], among: Array, store: Store) -> Array:
    """Rows of the spans' documents' hashes, and of their starts and ends in those. `among` is sorted."""
    documents, spans = read_documents(store, marked[0]), read_spans(store, marked[1])
    document = np.searchsorted(documents.starts, spans[0], "right") - 1
    hashes = documents.hashes[document].view(np.int64)
    wanted = among[np.searchsorted(among, hashes) % len(among)] == hashes
    return np.stack([hashes, *(spans - documents.starts[document])])[:, wanted]


def _find_again(shard: Shard, moved: Array, store: Store) -> str | None:
    """`moved` is in order of hash."""
    documents = read_documents(store, shard)
    first, end = (np.searchsorted(moved[0], documents.hashes.view(np.int64), side) for side in ("left", "right"))
    counts = end - first
    spans = np.repeat(end - np.cumsum(counts), counts) + np.arange(counts.sum())
    starts, ends = moved[1:, spans] + np.repeat(documents.starts, counts)
    return write_spans(store, starts, ends) if len(spans) else None


class Used(BaseModel):
    """The files of the spans that one ancestor used in one snapshot, by shard id."""

    spans: dict[str, list[str]] = {}


def used_spans(
    store: Store,
    ancestors: Sequence[Ancestor],
    snapshot: Snapshot,
    corpus: Snapshot,
    cluster: Mapper,
    progress: Progress,
) -> dict[str, list[str]]:
    """By shard id. `snapshot` is the `corpus`, or its new documents."""
    used: dict[str, list[str]] = {}
    stored = store.sizes("used") if ancestors else {}
    for done, ancestor in enumerate(ancestors, 1):
        own = store.find(key := f"used/{make_id(ancestor.model_dump(), snapshot.id, corpus.id)}.json", Used)
        if not own or not all(f"used/{id}.arrow" in stored for ids in own.spans.values() for id in ids):
            store.save(key, own := _used_by(store, ancestor, snapshot, corpus, cluster))
        for shard, ids in own.spans.items():
            used[shard] = sorted({*used.get(shard, ()), *ids})
        progress("ancestors", done, len(ancestors))
    return used


def _used_by(store: Store, ancestor: Ancestor, snapshot: Snapshot, corpus: Snapshot, cluster: Mapper) -> Used:
    theirs, layout, claims = _claims(store, ancestor)
    then, now, wanted = ({shard.id: shard for shard in own.shards} for own in (theirs, corpus, snapshot))
    # Where the ancestor dropped a copy, the branch may keep that one, so such shards are searched like new ones.
    ids = [shard.id for shard in theirs.shards]
    copies = {ids[number] for group in layout.groups if any(group.index.duplicate) for number in group.shards}
    added = [shard for id, shard in wanted.items() if id not in then or id in copies]
    # New documents are known to be no copies of those that the corpus still has.
    sought = (then.keys() if snapshot.id == corpus.id else then.keys() - now.keys()) if added else set()
    claims = [claim for claim in claims if any(own.id in wanted or own.id in sought for own in claim.shards)]
    marks: dict[str, list[str]] = {}
    for _, found in cluster.map(functools.partial(_mark, store=store), claims, len(claims) / 50):
        for id, files in found.items():
            marks.setdefault(id, []).extend(files)
    used = Used(spans={id: files for id, files in marks.items() if id in wanted})
    if not (sought := sought & marks.keys()):
        return used

    # Each side is narrowed by the other's hashes, so that the driver holds only the spans that match.
    for batch in _batches(added):
        hashes = np.unique(np.concatenate([read_documents(store, shard).hashes.view(np.int64) for shard in batch]))
        among = functools.partial(_by_document, among=hashes, store=store)
        jobs = [(then[id], marks[id]) for id in sorted(sought)]
        matches = np.unique(np.concatenate([own for _, own in cluster.map(among, jobs, len(jobs) / 100)], 1), axis=1)
        work = functools.partial(_find_again, moved=matches, store=store)
        for at, file in cluster.map(work, batch, len(batch) / 50):
            if file:
                used.spans.setdefault(batch[at].id, []).append(file)
    return used


def _batches(shards: list[Shard]) -> Iterator[list[Shard]]:
    counts = np.cumsum([shard.documents for shard in shards]) // _COMPARED
    for number in np.unique(counts):
        yield [shards[at] for at in np.flatnonzero(counts == number)]
