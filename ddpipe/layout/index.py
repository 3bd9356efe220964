"""Indexes: which spans of a group of shards form each sequence. They are built without reading tokens.

An index is an Arrow file of named arrays. `place` has an entry for each span: twice its first token's offset in its
shard, plus one if it starts a document, with the span's checksum in the upper 32 bits. A decomposed index has only
that, bucket after bucket. A packed one adds each span's `length` and `shard`, and each `row`'s first span.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ddpipe.data.checksums import blocks
from ddpipe.data.shard import read_checksums
from ddpipe.errors import UserError
from ddpipe.layout.documents import Member, read_candidates
from ddpipe.layout.kinds import KINDS, IndexSettings, Tokens
from ddpipe.recipe.ids import content_id
from ddpipe.store.arrow import Array, deserialize, list_column, serialize, view
from ddpipe.store.artifacts import Artifact, Blobs, Dependency
from ddpipe.store.files import DamagedError, Store

INDEX_FORMAT = 2
INDEXES = Blobs("indexes", ".arrow")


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
    documents = candidates.select(kind.order(candidates, settings, tokens))
    omitted = candidates.tokens_by_shard(len(members)) - documents.tokens_by_shard(len(members))
    excluded["duplicate"] = excluded.get("duplicate", 0) + omitted

    row, document, offset, length = kind.cut(documents, settings)
    shard, starts = documents.shard[document], documents.starts[document] + offset
    first = documents.begins[document] & (offset == 0)
    arrays = {"place": 2 * starts + first + span_checksums(tokens, shard, starts, length)}
    if kind.packed:
        sequences = [int(row.max(initial=-1)) + 1]
        arrays |= {"length": length.astype(np.int32), "shard": shard.astype(np.int32)}
        arrays["row"] = np.searchsorted(row, np.arange(sequences[0] + 1))
    else:
        sequences = np.diff(np.searchsorted(length, settings.lengths, "right"), prepend=0).tolist()
    id, size = write_index(store, arrays)
    return Index(
        id=id,
        size=size,
        sequences=sequences,
        placed=np.bincount(shard, length, len(members)).astype(np.int64).tolist(),
        excluded={reason: counts.tolist() for reason, counts in excluded.items() if counts.any()},
    )


def span_checksums(tokens: Tokens, shard: Array, starts: Array, lengths: Array) -> Array:
    """Each span's checksum, in the upper 32 bits. `shard` has the spans' shards, by their numbers in the group."""
    checksums, by_shard = np.zeros(len(starts), np.int64), np.argsort(shard, kind="stable")
    edges = np.searchsorted(shard[by_shard], np.arange(1, len(tokens.shards)))
    for member, spans in zip(tokens.shards, np.split(by_shard, edges), strict=True):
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
