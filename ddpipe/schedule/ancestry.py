"""Finds the spans of a snapshot that a branch's ancestors have trained on.

A plan draws each bucket in a keyed order, so inverting that order tells whether a sequence has been drawn. Spans are
found again by their shard. In new shards they are found by their document's hash, so that neither a document that has
moved nor a new copy of it is trained on.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ddpipe.data.exclusions import USED, ExcludedList, Exclusions, ShardExclusion
from ddpipe.data.executor import Executor
from ddpipe.data.shard import Shard, read_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.errors import UserError
from ddpipe.layout.index import Index, read_index, unpack
from ddpipe.layout.layout import Layout
from ddpipe.layout.shuffling import permute
from ddpipe.recipe.ids import make_id
from ddpipe.schedule.plan import Ancestor, Plan, lineage, shuffle_key
from ddpipe.store.arrow import Array
from ddpipe.store.files import DamagedError, Store

_Lists = dict[str, list[ExcludedList]]
"""By shard id."""

_COMPARED = 2**24  # new documents at a time


class Drawn(NamedTuple):
    """How much of one source set's bucket was drawn, and which entries of one index belong to it."""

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
        """Returns the entries that were trained on, and which part of each if a transform cuts them."""
        entries = np.arange(self.entries.start, self.entries.stop)
        # A whole pass leaves out only the pieces that fill no joined row, and the next may take those.
        passes = itertools.islice(self.draws(entries), None if self.length > self.piece_length else 1)
        at, part = np.nonzero(functools.reduce(np.logical_or, (draws >= 0 for draws in passes)))
        return entries[at], part

    def draws(self, entries: Array) -> Iterator[Array]:
        """For each pass, by entry and part: how many of the source set's rows were drawn before it, or -1."""
        joined, cut = max(1, self.length // self.piece_length), max(1, self.piece_length // self.length)
        numbers = (self.first + entries - self.entries.start)[:, None] * cut + np.arange(cut)
        for repeat, before in enumerate(range(0, self.taken, self.supply)):
            key = shuffle_key(*self.key, self.length, repeat)
            turns = permute(numbers.ravel(), self.pieces * cut, key, inverse=True).reshape(numbers.shape) // joined
            yield np.where(turns < min(self.supply, self.taken - before), before + turns, -1)


@dataclass(frozen=True)
class IndexUse:
    """The sequences that an ancestor drew from one index."""

    group: int
    index: Index
    shards: list[Shard]
    drawn: list[Drawn]


def index_uses(store: Store, plan: Plan, steps: int) -> tuple[Snapshot, Layout, list[IndexUse]]:
    layout, snapshot = Layout.load(store, plan.layout), Snapshot.load(store, plan.snapshot)
    taken = plan.taken_by(steps)
    pieces, shards = layout.supply().tolist(), snapshot.shards
    before = np.zeros_like(layout.supply())

    def drawn(source_set: int, sequences: list[int]) -> Iterator[Drawn]:
        for bucket, counts in zip(plan.buckets, taken, strict=True):
            at = layout.lengths.index(bucket.piece_length)
            if counts[source_set] and sequences[at]:
                entries = range(sum(sequences[:at]), sum(sequences[: at + 1]))
                sizes = (
                    pieces[source_set][at],
                    bucket.piece_length,
                    bucket.length,
                    counts[source_set],
                    bucket.supply[source_set],
                )
                yield Drawn(entries, int(before[source_set, at]), *sizes, (plan.seed, plan.source_sets[source_set]))

    uses = []
    for at, group in enumerate(layout.groups):
        if found := list(drawn(group.source_set, group.index.sequences)):
            uses.append(IndexUse(at, group.index, [shards[number] for number in group.shards], found))
        before[group.source_set] += group.index.sequences
    return snapshot, layout, uses


def _spans_of(use: IndexUse, store: Store) -> _Lists:
    index = read_index(store, use.index)
    starts = unpack(index["place"])[0]
    found = []  # for each bucket: its used spans' entries, offsets in those and lengths
    for drawn in use.drawn:
        entries, part = drawn.parts()
        if "row" in index and drawn.entries.start < (packed_rows := len(index["row"]) - 1):
            is_used = np.bincount(entries, minlength=packed_rows) > 0
            entries = np.flatnonzero(np.repeat(is_used, np.diff(index["row"])))
            found.append((entries, np.zeros_like(entries), index["length"][entries]))
        else:
            length = min(drawn.length, drawn.piece_length)
            found.append((entries + use.index.extra_spans, part * length, np.full(len(part), length)))
    entries, offsets, lengths = map(np.concatenate, zip(*found, strict=True))
    starts, shard = starts[entries] + offsets, index["shard"][entries] if "shard" in index else np.zeros_like(entries)
    lists: _Lists = {}
    for number in np.unique(shard).tolist():
        here = shard == number
        spans = ExcludedList.of_spans(store, starts[here], starts[here] + lengths[here])
        lists.setdefault(use.shards[number].id, []).append(spans)
    return lists


def _by_document(used: tuple[Shard, list[ExcludedList]], among: Array, store: Store) -> Array:
    """Returns the used spans of the documents whose hashes are in `among`, which is sorted. The three rows are the
    document's hash, and the span's start and end in that document."""
    documents = read_documents(store, used[0])
    _, spans = ShardExclusion(USED, [spans.file for spans in used[1]]).read(store, documents.hashes)
    document = np.searchsorted(documents.starts, spans[0], "right") - 1
    hashes = documents.hashes[document].view(np.int64)
    return np.stack([hashes, *(spans - documents.starts[document])])[:, _is_among(hashes, among)]


def _find_again(shard: Shard, moved: Array, store: Store) -> ExcludedList | None:
    """Locates in this shard the spans that `_by_document` gave. `moved` is sorted by hash."""
    documents = read_documents(store, shard)
    first, end = (np.searchsorted(moved[0], documents.hashes.view(np.int64), side) for side in ("left", "right"))
    counts = end - first
    spans = np.repeat(end - np.cumsum(counts), counts) + np.arange(counts.sum())
    starts, ends = moved[1:, spans] + np.repeat(documents.starts, counts)
    return ExcludedList.of_spans(store, starts, ends) if len(spans) else None


def used_spans(executor: Executor, ancestors: Sequence[Ancestor], snapshot: Snapshot, corpus: Snapshot) -> Exclusions:
    """`snapshot` is the `corpus`, or its new documents."""

    def build() -> Exclusions:
        used, chain = Exclusions(reason=USED), lineage(executor.store, ancestors)
        for done, (ancestor, plan) in enumerate(chain, 1):
            lists = _used_by(executor, plan, ancestor.steps, snapshot, corpus)
            for number, shard in enumerate(snapshot.shards):
                if shard.id in lists:
                    used.shards.setdefault(number, []).extend(lists[shard.id])
            executor.progress("ancestors", done, len(chain))
        return used

    if not ancestors:
        return Exclusions(reason=USED)
    with reading_ancestors():
        return executor.cached(Exclusions, make_id("used", ancestors[-1].model_dump(), snapshot.id, corpus.id), build)


def trained_spans(executor: Executor, ancestors: Sequence[Ancestor]) -> list[tuple[Shard, ShardExclusion]]:
    """Each shard that the ancestors had, with the spans of it that they trained on."""
    store, shards, files = executor.store, dict[str, Shard](), dict[str, set[str]]()
    with reading_ancestors():
        for ancestor, plan in lineage(store, ancestors):
            theirs, _, uses = index_uses(store, plan, ancestor.steps)
            shards |= {shard.id: shard for shard in theirs.shards}
            for found in executor.map(functools.partial(_spans_of, store=store), uses, len(uses) / 50):
                for id, lists in found.items():
                    files.setdefault(id, set()).update(spans.file for spans in lists)
    return [(shard, ShardExclusion(USED, sorted(files.get(id, ())))) for id, shard in shards.items()]


@contextmanager
def reading_ancestors() -> Iterator[None]:
    """Preparing today's corpus need not bring back an ancestor's files, so their loss has other remedies."""
    try:
        yield
    except DamagedError as error:
        where, problem = error.args
        raise UserError(
            f"{where} is {problem}, so the tokens that this run's ancestors used cannot be told. Restore that file, or "
            "run `ddpipe verify` and plan the ancestor's recipe on the corpus that it had. To accept repeats instead, "
            "start from the weights with model.from_pretrained."
        ) from None


def _used_by(executor: Executor, plan: Plan, steps: int, snapshot: Snapshot, corpus: Snapshot) -> _Lists:
    store = executor.store
    theirs, layout, uses = index_uses(store, plan, steps)
    then, now, wanted = ({shard.id: shard for shard in version.shards} for version in (theirs, corpus, snapshot))
    # Where the ancestor dropped a copy, the branch may keep that one, so such shards are searched like new ones.
    ids = [shard.id for shard in theirs.shards]
    copies = {ids[number] for group in layout.groups if "duplicate" in group.index.excluded for number in group.shards}
    added = [shard for id, shard in wanted.items() if id not in then or id in copies]
    # New documents are known to be no copies of those that the corpus still has.
    to_match = (then.keys() if snapshot.id == corpus.id else then.keys() - now.keys()) if added else set()
    to_match = _holders(executor, [then[id] for id in sorted(to_match)], added)
    uses = [use for use in uses if any(shard.id in wanted or shard.id in to_match for shard in use.shards)]
    lists: _Lists = {}
    for found in executor.map(functools.partial(_spans_of, store=store), uses, len(uses) / 50):
        for id, spans in found.items():
            lists.setdefault(id, []).extend(spans)
    used = {id: list(spans) for id, spans in lists.items() if id in wanted}
    if not (to_match := to_match & lists.keys()):
        return used

    # Each side is narrowed by the other's hashes, so that the driver holds only the spans that match.
    for batch in _batches(added):
        among = functools.partial(_by_document, among=_hashes(store, batch), store=store)
        jobs = [(then[id], lists[id]) for id in sorted(to_match)]
        matches = np.unique(np.concatenate(executor.map(among, jobs, len(jobs) / 100), 1), axis=1)
        work = functools.partial(_find_again, moved=matches, store=store)
        for shard, moved in zip(batch, executor.map(work, batch, len(batch) / 50), strict=True):
            if moved:
                used.setdefault(shard.id, []).append(moved)
    return used


def _holders(executor: Executor, shards: list[Shard], added: list[Shard]) -> set[str]:
    """The ids of the shards that have a document of `added`. Most nights none has, and then no index is read."""
    found: set[str] = set()
    for batch in _batches(added) if shards else ():
        holds = functools.partial(_holds, among=_hashes(executor.store, batch), store=executor.store)
        found.update(itertools.compress((shard.id for shard in shards), executor.map(holds, shards, len(shards) / 100)))
    return found


def _holds(shard: Shard, among: Array, store: Store) -> bool:
    return bool(_is_among(read_documents(store, shard).hashes.view(np.int64), among).any())


def _is_among(hashes: Array, among: Array) -> Array:
    return np.asarray(among[np.searchsorted(among, hashes) % len(among)] == hashes)


def _hashes(store: Store, shards: list[Shard]) -> Array:
    return np.unique(np.concatenate([read_documents(store, shard).hashes.view(np.int64) for shard in shards]))


def _batches(shards: list[Shard]) -> Iterator[list[Shard]]:
    counts = np.cumsum([shard.documents for shard in shards]) // _COMPARED
    for number in np.unique(counts):
        yield [shards[at] for at in np.flatnonzero(counts == number)]
