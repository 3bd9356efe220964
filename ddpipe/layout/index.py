"""Indexes: which spans of a group of shards form each sequence. Made without reading tokens.

An index is an Arrow file of named arrays. `place` has an entry for each span: twice its first token's
offset in its shard, plus one if it starts a document, with the span's check (see `sums`) in the upper
32 bits. A decomposed index has only that, bucket after bucket. A packed one adds each span's `length` and
`shard`, and each `row`'s first span.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from ddpipe.data.marks import read_marks
from ddpipe.data.shard import Shard, read_documents, read_sums
from ddpipe.data.sums import blocks
from ddpipe.errors import UserError
from ddpipe.layout.decompose import decompose, spread
from ddpipe.layout.holdout import is_held_out
from ddpipe.layout.neighbours import similar_order
from ddpipe.layout.pack import best_fit, concat_and_chunk
from ddpipe.layout.shuffling import mix
from ddpipe.layout.used import read_spans, unused_stretches
from ddpipe.recipe.ids import content_id, make_key
from ddpipe.store.arrow import Array, deserialize, list_column, serialize, view
from ddpipe.store.files import DamagedError, Store

INDEX_FORMAT = 2
"""Format 1 has no checks."""


@dataclass(frozen=True)
class Cutting:
    """All that decides an index, besides its shards."""

    method: str
    lengths: list[int]
    holdout: float
    seed: int | None


class Index(BaseModel):
    """An index's file, and the counts that let the planner do without it."""

    id: str
    size: int
    sequences: list[int]
    """By bucket."""
    held_out: list[int]
    """Tokens, by shard, like the next."""
    placed: list[int]
    """The tokens that lie in a sequence."""
    format: int = 1
    used: list[int] = []
    """The tokens that are left out because a branch's ancestors trained on them."""
    duplicate: list[int] = []
    contaminated: list[int] = []

    @property
    def key(self) -> str:
        return f"indexes/{self.id}.arrow"


class Member(NamedTuple):
    """A shard, with the ids of the files that say what to leave out of it."""

    shard: Shard
    used: list[str]
    duplicate: list[str]
    contaminated: list[str]

    @property
    def identity(self) -> list[Any]:
        marks = [self.duplicate, self.contaminated]
        return [self.shard.id, *self.used, *marks * any(marks)]


def build_index(members: Sequence[Member], store: Store, cutting: Cutting, width: int) -> Index:
    """`width` is the bytes of an id."""
    shards = [own.shard for own in members]
    documents = [read_documents(store, shard) for shard in shards]
    starts, sizes, hashes = (np.concatenate(arrays) for arrays in zip(*documents, strict=True))
    shard = np.repeat(np.arange(len(shards)), [shard.documents for shard in shards])
    reasons = {  # of which the first counts
        "duplicate": np.concatenate([read_marks(store, own.duplicate, own.shard.documents) for own in members]),
        "held_out": is_held_out(hashes, cutting.holdout),
        "contaminated": np.concatenate([read_marks(store, own.contaminated, own.shard.documents) for own in members]),
    }
    kept, left_out = np.ones(len(sizes), bool), {}
    for reason, own in reasons.items():
        left_out[reason], kept = _by_shard(shard[own & kept], sizes[own & kept], len(shards)), kept & ~own
    starts, sizes, hashes, shard = starts[kept], sizes[kept], hashes[kept], shard[kept]
    key, begins, used = np.uint64(make_key("layout", cutting.seed)), np.ones(len(starts), bool), []
    if any(own.used for own in members):  # from here on, each stretch that is left stands for a document
        spans = [read_spans(store, own.used) + (number << 32) for number, own in enumerate(members)]
        before, whole = _by_shard(shard, sizes, len(shards)), starts + (shard << 32)
        document, left, sizes = unused_stretches(whole, sizes, np.concatenate(spans, 1))
        starts, begins, shard = left & 0xFFFFFFFF, left == whole[document], shard[document]
        hashes = hashes[document] + (left - whole[document]).astype(np.uint64)
        used = np.subtract(before, _by_shard(shard, sizes, len(shards))).tolist()

    if cutting.method in ("longest", "spread"):
        lengths = cutting.lengths
        # With documents' places in the high bits, each piece's offset in its document stays in the low ones.
        apart, even = (2 * starts + begins) << 32, cutting.method == "spread"
        pieces = spread(apart, sizes, lengths, mix(hashes ^ key)) if even else decompose(apart, sizes, lengths)
        both = np.concatenate([pieces[length] for length in lengths])
        offset = both & 0xFFFFFFFF
        sequences, at = [len(pieces[length]) for length in lengths], (both >> 33) + offset
        checks = _checks(store, shards[0], width, at, np.repeat(lengths, sequences))
        arrays = {"place": 2 * at + (both & 0x1FFFFFFFF == 1 << 32) + checks}
        placed = [int(np.dot(sequences, lengths))]
    else:
        if cutting.method == "iclm":
            order = similar_order(store, shards, f"<u{width}", shard, starts, sizes)
            near = _by_shard(np.delete(shard, order), np.delete(sizes, order), len(shards))
            left_out["duplicate"] = np.add(left_out["duplicate"], near).tolist()
        else:  # The position goes into the key too, or exact duplicates would always be neighbours.
            order = np.argsort(mix(mix(np.arange(len(sizes), dtype=np.uint64) ^ key) + hashes), kind="stable")
        pack = best_fit if cutting.method == "best-fit" else concat_and_chunk
        row, document, offset, length = pack(sizes[order], cutting.lengths[0])
        document, sequences = order[document], [int(row.max(initial=-1)) + 1]
        at, checks = starts[document] + offset, np.zeros(len(document), np.int64)
        by_shard = np.argsort(shard[document])
        edges = np.searchsorted(shard[document[by_shard]], np.arange(1, len(shards)))
        for one, own in zip(shards, np.split(by_shard, edges), strict=True):
            checks[own] = _checks(store, one, width, at[own], length[own])
        arrays = {
            "place": 2 * at + (begins[document] & (offset == 0)) + checks,
            "length": length.astype(np.int32),
            "shard": shard[document].astype(np.int32),
            "row": np.searchsorted(row, np.arange(sequences[0] + 1)),
        }
        placed = _by_shard(shard[document], length, len(shards))

    columns = {name: list_column(values, np.array([0, len(values)])) for name, values in arrays.items()}
    data = serialize(columns, INDEX_FORMAT)
    index = Index(
        id=content_id(data),
        size=data.size,
        sequences=sequences,
        placed=placed,
        format=INDEX_FORMAT,
        used=used,
        **left_out,
    )
    store.write(index.key, data)
    return index


def _by_shard(shard: Array, tokens: Array, count: int) -> list[int]:
    return [int(total) for total in np.bincount(shard, tokens, count)]


def _checks(store: Store, shard: Shard, width: int, starts: Array, lengths: Array) -> Array:
    if shard.tokens >= 2**31:  # only a tokenizer that makes eight tokens of a byte could get there
        raise UserError(f"{store.path(shard.key)} has a document of over 2^31 tokens. Split it, or remove it.")
    sums, (first, end) = read_sums(store, shard), blocks(shard.tokens_at, width, starts, lengths)
    return np.asarray((sums[end] - sums[first]).astype(np.int64) << 32)


def unpack(places: Array) -> tuple[Array, Array, Array]:
    """Each span's start, whether that starts a document, and its check."""
    return (places & 0xFFFFFFFF) >> 1, places & 1 == 1, (places >> 32).astype(np.uint32)


def read_index(store: Store, index: Index, data: Any = None) -> dict[str, Array]:
    """From `data`, if the file is at hand."""
    data, where = store.read(index.key) if data is None else data, store.path(index.key)
    if content_id(data) != index.id:
        raise DamagedError(where)
    batch = deserialize(data, where, newest=INDEX_FORMAT)
    return {name: view(batch[name].values) for name in batch.schema.names}
