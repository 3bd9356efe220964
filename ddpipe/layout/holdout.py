"""Held-out documents. They are chosen by a hash of their tokens, so all layouts and all copies of a document agree."""

import functools
import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

from ddpipe.data.exclusions import HELD_OUT, Exclusions, in_hash_fraction
from ddpipe.data.shard import Shard, loss_mask_at, read_document, read_documents, read_turns
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import Ids
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

_SHARDS, _MOST_SHARDS = 32, 1024
_Document = tuple[Shard, int, int, int]  # its start, length and hash


class HeldOut(NamedTuple):
    source: str
    tokens: Ids
    loss_mask: Array | None = None
    """Of a conversation: whether each token is a target."""


def holdout(fraction: float) -> Exclusions:
    return Exclusions(reason=HELD_OUT, hash_fraction=fraction)


def held_out_documents(
    store: Store, snapshot_id: str, fraction: float, max_tokens: int, length: float = math.inf
) -> list[HeldOut]:
    """A sample of about `max_tokens` at most, shared among the sources by size, with one document at least. Only the
    first `length` tokens of a document are scored, so only those count."""
    snapshot = Snapshot.load(store, snapshot_id)
    total, sources = snapshot.tokens, snapshot.sources.items() if fraction else ()
    quotas = {name: max_tokens * sum(shard.tokens for shard in shards) / total for name, shards in sources}
    return _documents(store, snapshot, fraction, quotas, length)


def validation_documents(store: Store, snapshot_id: str, max_tokens: int, length: float) -> list[HeldOut]:
    """Returns each source whole, or a sample of about `max_tokens` of it."""
    snapshot = Snapshot.load(store, snapshot_id)
    return _documents(store, snapshot, 1, dict.fromkeys(snapshot.sources, max_tokens), length)


def long_documents(store: Store, snapshot_id: str, fraction: float, length: int, count: int) -> list[HeldOut]:
    """Returns `count` held-out documents of more than `length` tokens or, if there are too few, the longest."""
    snapshot = Snapshot.load(store, snapshot_id)
    found = _held_out(store, snapshot, fraction, length + 1, count)
    return [HeldOut(name, read_document(store, shard, snapshot.tokenizer, *place)) for name, (shard, *place) in found]


def longest_held_out(store: Store, snapshot_id: str, fraction: float, enough: int) -> int:
    found = _held_out(store, Snapshot.load(store, snapshot_id), fraction, enough, 1)
    return found[0][1][2] if found else 0


def _held_out(
    store: Store, snapshot: Snapshot, fraction: float, length: int, count: int
) -> list[tuple[str, _Document]]:
    """Returns the `count` longest distinct texts. It stops reading shards once that many have `length` tokens."""

    def order(entry: tuple[str, _Document]) -> tuple[int, int]:
        return -min(entry[1][2], length), entry[1][3]

    found: list[tuple[str, _Document]] = []
    pairs = zip(snapshot.shards, snapshot.shard_sources, strict=True)
    shards = sorted((pair for pair in pairs if not pair[0].conversations), key=lambda pair: pair[0].id)
    for number, (shard, name) in enumerate(shards[:_MOST_SHARDS], 1):
        documents = read_documents(store, shard)
        held = zip(*(array[in_hash_fraction(documents.hashes, fraction)].tolist() for array in documents), strict=True)
        by_hash = {hash: (name, (shard, start, size, hash)) for start, size, hash in held}
        found = heapq.nsmallest(count, (by_hash | {entry[1][3]: entry for entry in found}).values(), order)
        if number >= min(count, _SHARDS) and len(found) == count and found[-1][1][2] >= length:
            break
    return found


def _documents(
    store: Store, snapshot: Snapshot, fraction: float, quotas: Mapping[str, float], counted: float
) -> list[HeldOut]:
    by_id = {shard.id: shard for shard in snapshot.shards}
    turns = functools.cache(lambda id: read_turns(store, by_id[id]))
    return [
        HeldOut(
            name,
            read_document(store, shard, snapshot.tokenizer, start, length, hash),
            loss_mask_at(turns(shard.id), start, length) if shard.conversations else None,
        )
        for name, quota in quotas.items()
        for shard, start, length, hash in _sample(store, snapshot.sources[name], fraction, quota, counted)
    ]


def _sample(store: Store, shards: list[Shard], fraction: float, quota: float, counted: float) -> list[_Document]:
    candidates: dict[int, _Document] = {}  # by hash, so that a duplicate is scored once
    seen = 0.0
    for count, shard in enumerate(sorted(shards, key=lambda shard: shard.id), 1):
        documents = read_documents(store, shard)
        held = in_hash_fraction(documents.hashes, fraction)
        starts, lengths, hashes = (array[held].tolist() for array in documents)
        candidates |= {
            hash: (shard, start, length, hash) for start, length, hash in zip(starts, lengths, hashes, strict=True)
        }
        seen += sum(min(length, counted) for length in lengths)
        if count >= _SHARDS and seen >= quota:
            break
    chosen: list[_Document] = []
    for _, candidate in sorted(candidates.items()):
        quota -= min(candidate[2], counted)
        if quota < 0 and chosen:
            break
        chosen.append(candidate)
    return chosen
