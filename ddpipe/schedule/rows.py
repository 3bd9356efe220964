"""Maps a training step to its token spans, and spans back to their source documents."""

import functools
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ddpipe.data.grouping import records_within
from ddpipe.data.shard import loss_mask_at, read_columns, read_document, read_documents, turns_of
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import load_tokenizer
from ddpipe.layout.access import Access
from ddpipe.layout.index import unpack
from ddpipe.layout.layout import Layout
from ddpipe.layout.shuffling import permute
from ddpipe.recipe import Site
from ddpipe.schedule.plan import Bucket, Plan, shuffle_key
from ddpipe.schedule.quotas import taken_before
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

_key = functools.lru_cache(2**14)(shuffle_key)


class Spans(NamedTuple):
    """Arrays with an entry for each span, in order of row and of position in the row."""

    row: Array
    shard: Array
    start: Array
    length: Array
    first: Array
    """Whether the span starts its document."""
    checksum: Array
    """The checksum of the indexed piece that contains the span. That is the span itself, unless a transform cuts it."""
    skipped: Array
    """That piece's tokens before the span."""
    whole: Array
    """That piece's length."""
    loss_mask: Array
    """For a span of a conversation, an array of whether each token is a target. None for text."""


class Rows:
    def __init__(self, plan: Plan, layout: Layout, access: Access) -> None:
        self.plan, self.layout, self.access = plan, layout, access
        counts = layout.counts()
        # Groups lie in order of source set, so a source set's sequences are one run of each bucket's numbering.
        self._group_ends = np.ascontiguousarray(np.cumsum(counts, 0).T)
        self._to_index = np.cumsum(counts, 1) - self._group_ends.T
        self._to_index[:, 1:] += np.array([[group.index.extra_spans] for group in layout.groups])
        self._pieces = layout.supply()
        self._source_set_starts = np.cumsum(self._pieces, 0) - self._pieces
        self._shards = np.array([shard for group in layout.groups for shard in group.shards])
        self._is_chat = np.array([bool(group.index.conversations) for group in layout.groups])
        self._has_remainders = np.array([bool(group.index.remainders) for group in layout.groups])
        self._first_member = np.cumsum([0, *(len(group.shards) for group in layout.groups)])

    def spans(self, step: int, rank: int = 0, world_size: int = 1) -> Spans:
        self.plan.check_step(step)
        bucket = self.plan.buckets[self.plan.step_buckets[step]]
        group, entry, part = self._entries(step, rank, world_size)
        packed = self._are_packed(group, bucket)
        if packed.all():
            return self._packed(group, entry)
        if not packed.any():
            return self._whole(bucket, group, entry, part)
        parts = (
            self._packed(group[packed], entry[packed]),
            self._whole(bucket, *(a[~packed] for a in (group, entry, part))),
        )
        rows = np.concatenate([np.flatnonzero(packed)[parts[0].row], np.flatnonzero(~packed)])
        order = np.argsort(rows, kind="stable")
        return Spans(*(np.concatenate(arrays)[order] for arrays in zip(*parts, strict=True)))._replace(row=rows[order])

    def _are_packed(self, groups: Array, bucket: Bucket) -> Array:
        """Whether the rows that each of these groups gives to a bucket have their spans listed."""
        remainders = self._has_remainders[groups] & (bucket.length == self.layout.lengths[0])
        return np.asarray(self._is_chat[groups] | remainders | self.layout.packed)

    def _whole(self, bucket: Bucket, group: Array, entry: Array, part: Array) -> Spans:
        start, first, checksum = unpack(self.access.places(group, entry))
        length = min(bucket.length, bucket.piece_length)
        return Spans(
            row=np.arange(len(start)) // (bucket.length // length),
            shard=self._shards[self._first_member[group]],
            start=start + part * length,
            length=np.full(len(start), length),
            first=first & (part == 0),
            checksum=checksum,
            skipped=part * length,
            whole=np.full(len(start), bucket.piece_length),
            loss_mask=np.empty(len(start), object),
        )

    def targets(self, step: int) -> int:
        """The targets of a step, over all ranks. It reads no tokens."""
        bucket, (group, entry, _) = self.plan.buckets[self.plan.step_buckets[step]], self._entries(step, 0, 1)
        packed, chat = self._are_packed(group, bucket), self._is_chat[group]
        counts = (
            self.access.packed_rows(group[rows], entry[rows], name)[1].sum()
            for rows, name in ((packed & ~chat, "length"), (chat, "targets"))
        )
        return int(sum(counts) + bucket.length * np.count_nonzero(~packed))

    def _entries(self, step: int, rank: int, world_size: int) -> tuple[Array, Array, Array]:
        """For each sequence that a rank draws: its group, its entry in that index, and its part under a transform."""
        bucket = self.plan.buckets[self.plan.step_buckets[step]]
        rows = self.plan.tokens_per_step // bucket.length
        source_set, position = _draws(bucket, int(self.plan.step_positions[step]) * rows, rows)
        ours = slice(rank * rows // world_size, (rank + 1) * rows // world_size)
        source_set, position = source_set[ours], position[ours]
        repeat, position = np.divmod(position, np.array(bucket.supply)[source_set])

        # Under a transform, a row joins several pieces, or a piece is cut into several rows.
        joined = max(1, bucket.length // bucket.piece_length)
        cut = max(1, bucket.piece_length // bucket.length)
        if joined > 1:
            position = (position[:, None] * joined + np.arange(joined)).ravel()
            source_set, repeat = np.repeat(source_set, joined), np.repeat(repeat, joined)
        column = self.layout.lengths.index(bucket.piece_length)
        drawn = permute(position, self._pieces[source_set, column] * cut, self._keys(bucket, source_set, repeat))
        piece, part = np.divmod(drawn, cut)

        number = self._source_set_starts[source_set, column] + piece
        group = np.searchsorted(self._group_ends[column], number, "right")
        return group, number + self._to_index[group, column], part

    def tokens(self, spans: Spans) -> tuple[Array, Array]:
        """Returns the tokens read, and for each span the position in them of the token before it."""
        tokens, at = self.access.read(spans.shard, spans.start - spans.skipped, spans.whole, spans.checksum)
        return tokens, at + spans.skipped

    def _keys(self, bucket: Bucket, source_set: Array, repeat: Array) -> Array:
        first, source_sets = int(repeat.min()), self.plan.source_sets
        passes = range(first, int(repeat.max()) + 1)
        keys = [[_key(self.plan.seed, name, bucket.length, time) for name in source_sets] for time in passes]
        return np.asarray(np.array(keys, np.uint64)[repeat - first, source_set])

    def _packed(self, groups: Array, entries: Array) -> Spans:
        names = "place", "length", *["shard"] * self.layout.packed
        counts, places, length, *member = self.access.packed_rows(groups, entries, *names)
        row = np.repeat(np.arange(len(counts)), counts)
        shard = self._shards[self._first_member[groups][row] + sum(member)]
        (start, first, checksum), length = unpack(places), length.astype(np.int64)
        loss_masks, chat = np.empty(len(start), object), self._is_chat[groups]
        for at, turns in zip(np.flatnonzero(chat[row]), self.access.turns(groups[chat], entries[chat]), strict=True):
            loss_masks[at] = loss_mask_at(turns, 0, length[at])
        return Spans(row, shard, start, length, first, checksum, np.zeros_like(start), length, loss_masks)


def _draws(bucket: Bucket, position: int, rows: int) -> tuple[Array, Array]:
    """For `rows` sequences from a position in the bucket's order, returns each one's source set and its number
    there."""
    before = np.array(taken_before(position, bucket.quotas))
    counts = taken_before(position + rows, bucket.quotas) - before
    source_set = np.repeat(np.arange(len(counts)), counts)
    within = np.arange(rows) - (np.cumsum(counts) - counts)[source_set]
    interleaved = np.argsort((within + 0.5) / counts[source_set], kind="stable")  # so that every rank sees the mix
    return source_set[interleaved], (before[source_set] + within)[interleaved]


class Origin(NamedTuple):
    """Where one span of a row comes from. A packed row has several spans."""

    row: int
    source: str
    file: str
    record: int
    """Its line in JSON lines and CSV; otherwise its number, from 1."""
    offset: int
    """The offset of the span's first token in its document."""
    tokens: int
    text: str
    records: list[tuple[str, int]]
    """Each file and record that the span touches. In a joined document there may be several, and `record` is the
    first."""
    targets: int
    target_texts: list[str] | None
    """Of a conversation: the parts of `text` that are targets."""


def trace_step(plan: Plan, site: Site, step: int) -> list[Origin]:
    store = Store.of(site)
    snapshot, layout = Snapshot.load(store, plan.snapshot), Layout.load(store, plan.layout)
    shards, sources, tokenizer = snapshot.shards, snapshot.shard_sources, load_tokenizer(store, plan.tokenizer)
    with closing(Access(site, snapshot, layout)) as access:
        rows = Rows(plan, layout, access)
        tokens, ats = rows.tokens(spans := rows.spans(step))
    texts = [tokenizer.decode(tokens[at + 1 : at + 1 + n]) for at, n in zip(ats, spans.length, strict=True)]
    origins = {}
    for number in set(spans.shard.tolist()):
        shard = shards[number]
        documents = read_documents(store, shard)
        columns = read_columns(store, shard, "file", "place", *["records"] * shard.joined)
        for at in np.flatnonzero(spans.shard == number).tolist():
            document = int(np.searchsorted(documents.starts, spans.start[at], "right")) - 1
            offset = int(spans.start[at] - documents.starts[document])
            records = [(columns["file"][document].as_py(), shard.records_before + columns["place"][document].as_py())]
            if shard.joined:
                ids = read_document(store, shard, plan.tokenizer, *(int(array[document]) for array in documents))
                whole, before = tokenizer.decode(ids), tokenizer.decode(ids[:offset])
                records = records_within(columns["records"][document].as_py(), whole, before, texts[at])
            place = int(spans.row[at]), sources[number], *records[0], offset, int(spans.length[at])
            targets, turns = int(spans.length[at]), None
            if (loss_mask := spans.loss_mask[at]) is not None:
                targets, edges = int(loss_mask.sum()), ats[at] + 1 + turns_of(loss_mask).reshape(-1, 2)
                turns = [tokenizer.decode(tokens[begin:end]) for begin, end in edges]
            origins[at] = Origin(*place, texts[at], records, targets, turns)
    return [origins[at] for at in sorted(origins)]
