"""Indexes: which spans of a group of shards form each sequence. They are built without reading tokens.

An index is an Arrow file of named arrays. `place` has an entry for each span, bucket after bucket: twice its first
token's offset in its shard, plus one if it starts a document, with the span's checksum in the upper 32 bits. A row is
one span, except in a packed bucket. That is any bucket of a baseline, or the shortest one where remainders are kept,
and it adds each span's `length` and each `row`'s first span. A baseline also has each span's `shard`.

In an index of conversations every bucket is packed, and each span has its number of `targets`. Its loss mask is a run
of `turns`, from its entry in `first_turn` to the next: the offsets in the span at which targets begin and end.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, Field

from ddpipe.data.checksums import blocks
from ddpipe.data.shard import read_checksums
from ddpipe.errors import UserError
from ddpipe.layout.conversations import Turns, pack_conversations
from ddpipe.layout.documents import Member, read_candidates
from ddpipe.layout.kinds import KINDS, IndexSettings, Tokens
from ddpipe.recipe.ids import content_id
from ddpipe.store.arrow import Array, deserialize, list_column, serialize, view
from ddpipe.store.artifacts import Artifact, Blobs, Dependency
from ddpipe.store.files import DamagedError, Store

INDEX_FORMAT = 2
INDEXES = Blobs("indexes", ".arrow")


class PackedBucket(BaseModel):
    """Counts of a decomposed index's shortest bucket, where that has packed remainders."""

    spans: int
    pairs: int
    """Of a token and an earlier one of its span."""
    padded_rows: list[int]
    padding: list[int]
    """The bucket's first rows come in runs: `padded_rows[n]` of them have `padding[n]` tokens of padding each."""

    @classmethod
    def of(cls, row: Array, lengths: Array, row_length: int) -> "PackedBucket":
        padding = row_length - np.bincount(row, lengths).astype(np.int64)
        amounts, rows = (part[::-1].tolist() for part in np.unique(padding[padding > 0], return_counts=True))
        return cls(spans=len(lengths), pairs=int(lengths @ (lengths - 1)) // 2, padded_rows=rows, padding=amounts)

    @property
    def total_padding(self) -> int:
        return sum(rows * amount for rows, amount in zip(self.padded_rows, self.padding, strict=True))


class Conversations(BaseModel):
    """Counts of an index of conversations."""

    tokens: list[int]
    """By bucket, without padding."""
    cut: int
    """The conversations that are longer than the longest row."""


class Index(Artifact):
    """Describes an index file, with the counts that spare the planner from reading it. It is cached by its inputs."""

    folder_name: ClassVar[str] = "counts"

    id: str
    """The hash of the file."""
    size: int
    sequences: list[int]
    """By bucket."""
    placed: list[int]
    """The tokens that lie in a sequence, by shard."""
    excluded: dict[str, list[int]] = {}
    """Tokens by reason and shard. A reason that excludes none is not listed."""
    remainders: PackedBucket | None = None
    conversations: Conversations | None = Field(None, exclude_if=lambda counts: counts is None)  # or ids would change

    @property
    def extra_spans(self) -> int:
        """What to add to the number of a sequence beyond the shortest bucket, to get its entry in `place`."""
        return self.remainders.spans - self.sequences[0] if self.remainders else 0

    @property
    def key(self) -> str:
        return INDEXES.key_for(self.id)

    def needs(self) -> Iterable[Dependency]:
        return [Dependency(self.key, self.size)]

    def kept_with(self, id: str) -> Iterable[str]:
        return [self.key]


def build_index(members: Sequence[Member], store: Store, settings: IndexSettings, width: int) -> Index:
    """`width` is the bytes of a token id."""
    kind, tokens = KINDS[settings.kind], Tokens(store, [member.shard for member in members], width)
    candidates, excluded = read_candidates(store, members)
    turns = Turns.read(store, tokens.shards) if tokens.shards[0].conversations else None
    documents = candidates if turns else candidates.select(kind.order(candidates, settings, tokens))
    omitted = candidates.tokens_by_shard(len(members)) - documents.tokens_by_shard(len(members))
    excluded["duplicate"] = excluded.get("duplicate", 0) + omitted

    spans = pack_conversations(documents, turns, settings.lengths) if turns else kind.cut(documents, settings)
    row, document, offset, length = spans
    shard, starts = documents.shard[document], documents.starts[document] + offset
    first = documents.begins[document] & (offset == 0)
    arrays = {"place": 2 * starts + first + span_checksums(tokens, shard, starts, length)}
    ends = np.searchsorted(length, settings.lengths, "right")  # of each bucket's spans
    sequences, remainders, conversations = np.diff(ends, prepend=0).tolist(), None, None
    if turns:
        arrays |= _packed_arrays(row, length, shard, kind.packed) | turns.of_spans(shard, starts, length)
        bucket, buckets = np.searchsorted(settings.lengths, length[arrays["row"][:-1]]), len(settings.lengths)
        sequences = np.bincount(bucket, minlength=buckets).tolist()
        filled = np.bincount(bucket[row], length, buckets).astype(np.int64).tolist()
        conversations = Conversations(tokens=filled, cut=int((documents.sizes > settings.lengths[-1]).sum()))
    elif kind.packed:
        arrays |= _packed_arrays(row, length, shard, mixes_shards=True)
        bucket = np.searchsorted(settings.lengths, np.bincount(row, length))
        sequences = np.bincount(bucket, minlength=len(settings.lengths)).tolist()
    elif settings.remainders:
        row, packed = row[: ends[0]], length[: ends[0]]
        arrays |= _packed_arrays(row, packed, shard, mixes_shards=False)
        sequences[0] = len(arrays["row"]) - 1
        remainders = PackedBucket.of(row, packed, settings.lengths[0])
    id, size = write_index(store, arrays)
    return Index(
        id=id,
        size=size,
        sequences=sequences,
        remainders=remainders,
        conversations=conversations,
        placed=np.bincount(shard, length, len(members)).astype(np.int64).tolist(),
        excluded={reason: counts.tolist() for reason, counts in excluded.items() if counts.any()},
    )


def _packed_arrays(row: Array, length: Array, shard: Array, mixes_shards: bool) -> dict[str, Array]:
    shards = {"shard": shard.astype(np.int32)} if mixes_shards else {}
    return {"length": length.astype(np.int32), **shards, "row": np.append(0, np.cumsum(np.bincount(row)))}


def span_checksums(tokens: Tokens, shard: Array, starts: Array, lengths: Array) -> Array:
    """Each span's checksum, in the upper 32 bits. `shard` has the spans' shards, by their numbers in the group."""
    checksums, by_shard = np.zeros(len(starts), np.int64), list[Any]([slice(None)])
    if len(tokens.shards) > 1:
        order = np.argsort(shard, kind="stable")
        by_shard = np.split(order, np.searchsorted(shard[order], np.arange(1, len(tokens.shards))))
    for member, spans in zip(tokens.shards, by_shard, strict=True):
        if member.tokens >= 2**31:  # only a tokenizer that makes eight tokens of a byte could get there
            where = tokens.store.path(member.key)
            raise UserError(f"{where} has a document of over 2^31 tokens. Split it, or remove it.")
        sums = read_checksums(tokens.store, member)
        first, end = blocks(member.tokens_at, tokens.width, starts[spans], lengths[spans])
        checksums[spans] = sums[end] - sums[first]
    return checksums << 32


def unpack(places: Array) -> tuple[Array, Array, Array]:
    """Each span's start, whether that starts a document, and its checksum."""
    return (places & 0xFFFFFFFF) >> 1, places & 1 == 1, (places >> 32).astype(np.uint32)


def write_index(store: Store, arrays: Mapping[str, Array]) -> tuple[str, int]:
    """Returns the file's id and size."""
    columns = {name: list_column(values, np.array([0, len(values)])) for name, values in arrays.items()}
    data = serialize(columns, INDEX_FORMAT)
    return INDEXES.write(store, data), data.size


def read_index(store: Store, index: Index, data: Any = None) -> dict[str, Array]:
    """Reads the file, unless its bytes are given as `data`."""
    data, where = store.read(index.key) if data is None else data, store.path(index.key)
    if content_id(data) != index.id:
        raise DamagedError(where)
    batch = deserialize(data, where, newest=INDEX_FORMAT)
    return {name: view(batch[name].values) for name in batch.schema.names}
