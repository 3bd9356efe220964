"""Values that are computed from each document's tokens, such as a MinHash signature, and stored once for each shard."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from ddpipe.data.exclusions import in_hash_fraction
from ddpipe.data.executor import Builder, Executor
from ddpipe.data.shard import SHARDS, Shard, read_document, read_documents, read_whole
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import Array, column, deserialize, serialize, view
from ddpipe.store.artifacts import Artifact, Blobs, Dependency
from ddpipe.store.files import Store

Measure = Callable[[Array, Array], Array]
"""Takes the tokens of consecutive documents and their lengths, and returns a value or a row of values for each."""

VALUES = Blobs("values", ".arrow")
LONGEST = 2**21
"""A longer document is measured in parts, which bounds the memory."""
_BATCH_TOKENS, _BATCH_DOCUMENTS = 2**15, 2**7  # so that a batch's arrays stay in the CPU's cache
_TOKENS_PER_SECOND = 2e7


class Measured(Artifact):
    """One measure's values for the documents of one shard."""

    folder_name: ClassVar[str] = "measures"

    shard: str
    file: str

    def needs(self) -> Iterable[Dependency]:
        return [Dependency(VALUES.key_for(self.file))]

    def kept_with(self, id: str) -> Iterable[str]:
        return [SHARDS.key_for(self.shard)]

    def values(self, store: Store) -> Array:
        """All values in one dimension, document after document."""
        return view(deserialize(VALUES.read(store, self.file), store.path(VALUES.key_for(self.file)))["values"])


def measure_shards(
    executor: Executor,
    name: str,
    version: int,
    measure: Measure,
    shards: Sequence[Shard],
    spec: TokenizerSpec,
    fraction: float = 1.0,
) -> list[Measured]:
    """Reads only the shards that have not been measured. With a `fraction`, only that sample of their documents is."""
    id_of = functools.partial(_id, [name, version, spec.id, fraction])
    build = functools.partial(_measure, store=executor.store, measure=measure, spec=spec, fraction=fraction)
    distinct = {shard.id: shard for shard in shards}
    found = executor.cached_map(
        name,
        Builder(Measured, id_of, build),
        list(distinct.values()),
        lambda shard: fraction * shard.tokens / _TOKENS_PER_SECOND,
    )
    by_id = dict(zip(distinct, found, strict=True))
    return [by_id[shard.id] for shard in shards]


def _id(settings: object, shard: Shard) -> str:
    return make_id(settings, shard.id)


def _measure(shard: Shard, store: Store, measure: Measure, spec: TokenizerSpec, fraction: float) -> Measured:
    documents = read_documents(store, shard)
    chosen = in_hash_fraction(documents.hashes, fraction)
    if chosen.all():
        tokens = np.frombuffer(read_whole(store, shard), spec.dtype, shard.tokens, shard.tokens_at)
    else:
        places = zip(*(array[chosen].tolist() for array in documents), strict=True)
        tokens = np.concatenate([np.empty(0, spec.dtype), *(read_document(store, shard, spec, *at) for at in places)])
    values = measure(tokens, documents.lengths[chosen]) if chosen.any() else np.empty(0, np.uint8)
    return Measured(shard=shard.id, file=VALUES.write(store, serialize({"values": column(values.ravel())})))


def in_batches(measure: Measure, combine: np.ufunc, tokens: Array, lengths: Array) -> Iterator[Array]:
    """Applies a measure to a few documents at a time. `combine` joins the results for the parts of a long one."""
    edges, is_long = np.append(0, np.cumsum(lengths)), lengths > LONGEST
    batch = edges[:-1] // _BATCH_TOKENS + np.arange(len(lengths)) // _BATCH_DOCUMENTS + np.cumsum(is_long)
    for first, end in itertools.pairwise([*np.flatnonzero(np.diff(batch, prepend=-1)).tolist(), len(lengths)]):
        held = tokens[edges[first] : edges[end]]
        if is_long[first]:
            parts = np.array_split(held, -(-len(held) // LONGEST))
            yield combine.reduce([measure(part, np.array([len(part)])) for part in parts])
        else:
            yield measure(held, lengths[first:end])
