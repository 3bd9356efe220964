"""Exclusions: the documents or spans of a snapshot that a layout leaves out, each for a reason. They change no shard.

A filter is a function that returns `Exclusions`. The indexes, the ledger and the reports loop over `REASONS`.
"""

from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from ddpipe.data.shard import SHARDS
from ddpipe.store.arrow import Array, column, deserialize, serialize, view
from ddpipe.store.artifacts import Artifact, Blobs, Dependency
from ddpipe.store.files import Store

REASONS = ("duplicate", "validation", "held_out", "contaminated", "repetitive", "near_duplicate", "used")
"""In the order that they are applied. A token that has several counts for the first."""
HELD_OUT, USED = "held_out", "used"
SETTINGS = {
    "duplicate": "data.deduplicate",
    "validation": "eval.validation",
    "held_out": "data.holdout",
    "contaminated": "data.decontaminate",
    "repetitive": "data.max_repetition",
    "near_duplicate": "data.deduplicate: near",
}
"""The recipe's key that asks for each reason."""

LISTS = Blobs("excluded", ".arrow")


class ExcludedList(BaseModel):
    """A file that lists documents of one shard by their rows, or spans of it by their starts and ends."""

    file: str
    documents: int = 0
    tokens: int = 0
    """Of those documents. Spans may overlap, so they are counted only when an index is built."""

    @classmethod
    def of_documents(cls, store: Store, rows: Array, lengths: Array) -> Self:
        data = serialize({"row": column(rows.astype(np.uint32))})
        return cls(file=LISTS.write(store, data), documents=len(rows), tokens=int(lengths.sum()))

    @classmethod
    def of_spans(cls, store: Store, starts: Array, ends: Array) -> Self:
        data = serialize({"start": column(starts.astype(np.int64)), "end": column(ends.astype(np.int64))})
        return cls(file=LISTS.write(store, data))


class ShardExclusion(NamedTuple):
    """What one reason leaves out of one shard. It is all that a worker needs to know."""

    reason: str
    files: Sequence[str] = ()
    hash_fraction: float = 0.0

    def read(self, store: Store, hashes: Array) -> tuple[Array, Array]:
        """For a shard whose documents have these hashes: whether each is excluded, and the excluded spans."""
        excluded, spans = in_hash_fraction(hashes, self.hash_fraction), [np.empty((2, 0), np.int64)]
        for id in self.files:
            batch = deserialize(LISTS.read(store, id), store.path(LISTS.key_for(id)))
            if "row" in batch.schema.names:
                excluded[view(batch["row"])] = True
            else:
                spans.append(np.stack([view(batch["start"]), view(batch["end"])]))
        return excluded, np.concatenate(spans, 1)


def in_hash_fraction(hashes: Array, fraction: float) -> Array:
    """A sample by content: the same documents in every corpus and layout, with all their copies."""
    return hashes < np.uint64(int(fraction * 2**64)) if fraction < 1 else np.ones(len(hashes), bool)


class Exclusions(Artifact):
    """What one reason leaves out of a snapshot."""

    folder_name: ClassVar[str] = "exclusions"

    reason: str
    shards: dict[int, list[ExcludedList]] = {}
    """By the shard's number, since one shard may be in a snapshot twice."""
    hash_fraction: float = 0.0
    """Also excludes that fraction of all documents, by their hashes. It needs no list."""
    searched: list[str] = []
    """The ids of the shards that these were found in, if they are worth keeping for as long as those."""

    def needs(self) -> Iterable[Dependency]:
        return (Dependency(LISTS.key_for(excluded.file)) for excluded in self.lists)

    def kept_with(self, id: str) -> Iterable[str] | None:
        return [SHARDS.key_for(shard) for shard in self.searched] or None

    @property
    def lists(self) -> list[ExcludedList]:
        return [excluded for lists in self.shards.values() for excluded in lists]

    @property
    def documents(self) -> int:
        return sum(excluded.documents for excluded in self.lists)

    @property
    def tokens(self) -> int:
        return sum(excluded.tokens for excluded in self.lists)

    def in_shard(self, number: int) -> ShardExclusion:
        files = sorted({excluded.file for excluded in self.shards.get(number, ())})
        return ShardExclusion(self.reason, files, self.hash_fraction)
