"""Near-deduplication: finds the documents that are nearly the same as a preferred one, without reading tokens twice.

    signatures -> sorted by band -> candidate pairs -> sorted by leader -> verified pairs -> sorted by shard

The documents that share a band are compared only with the most preferred of them, their leader. So a cluster of any
size takes linear time, and no step needs more than a slice of a sort in memory. Clusters are not joined
transitively: two documents that resemble a less preferred third one, but not each other, both stay.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ddpipe.data import minhash
from ddpipe.data.duplicates import list_by_shard, places_run
from ddpipe.data.exclusions import USED, Exclusions, ShardExclusion
from ddpipe.data.executor import Executor
from ddpipe.data.measures import Measured, measure_shards
from ddpipe.data.shard import Documents, Place, Shard, read_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.sorting import SLICE_BYTES, Rows, Run, Slice, slices, without_repeats, write_run
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

_PLACE = np.dtype([("shard", ">u4"), ("row", ">u4")])
_BY_BAND = np.dtype([("band", ">u8"), ("rank", "u1"), ("shortness", ">u4"), ("hash", ">u8"), ("place", _PLACE)])
_PAIR = np.dtype([("copy", _PLACE), ("leader", _PLACE)])
_BY_LEADER = np.dtype([("leader", _PLACE), ("copy", _PLACE), ("length", ">u4"), ("signature", "u1", minhash.SIZE)])
_BAND, _SHARD = 8, 4  # the keys' first bytes
_SCORED, _TRAINED, _CANDIDATE = range(3)  # ranks, the most preferred first
_PASS_ROWS = 2**30  # a larger corpus is sorted a few bands at a time, which bounds the scratch files
_ROWS_PER_SECOND = 10**6
_EXAMPLES, _CLUSTERS = 3, 16  # those that are shown, and those that they are chosen from

Protected = tuple[Shard, ShardExclusion]
"""The documents of a shard that an exclusion touches: those that are scored on, or were trained on."""


class NearDuplicates(Exclusions):
    reason: str = "near_duplicate"
    pairs: list[tuple[Place, Place]] = []
    """From the largest clusters: a document that is dropped, and the one that was preferred to it."""


class _Cluster(NamedTuple):
    size: int
    leader: tuple[int, int]
    copy: tuple[int, int]
    """One of them, by its input's number and its row."""


class _Input(NamedTuple):
    number: int
    shard: Shard
    signatures: Measured
    rank: int
    exclusions: Sequence[ShardExclusion]
    """Candidates are the documents that these leave. For another rank, they are the documents that these touch."""

    def rows(self, store: Store, documents: Documents) -> Array:
        touched = np.zeros(self.shard.documents, bool)
        for exclusion in self.exclusions:
            whole, spans = exclusion.read(store, documents.hashes)
            touched |= whole
            touched[np.searchsorted(documents.starts, spans[0], "right") - 1] = True
        return np.flatnonzero((touched != (self.rank == _CANDIDATE)) & (documents.lengths >= minhash.NGRAM))

    def read_signatures(self, store: Store) -> Array:
        return self.signatures.values(store).reshape(-1, minhash.SIZE)


def find_near_duplicates(
    executor: Executor, snapshot: Snapshot, earlier: Sequence[Exclusions], protected: Sequence[Protected]
) -> NearDuplicates:
    """Searches the documents that the `earlier` filters leave. A `protected` document is preferred to its near-copies,
    and otherwise the longer one, and then the one with the lower hash."""
    parts = [
        (shard, _CANDIDATE, [excluded.in_shard(number) for excluded in earlier])
        for number, shard in enumerate(snapshot.shards)
    ]
    parts += [(shard, _TRAINED if rule.reason == USED else _SCORED, [rule]) for shard, rule in protected]

    def build() -> NearDuplicates:
        shards = [shard for shard, *_ in parts]
        stored = measure_shards(executor, "signatures", minhash.VERSION, minhash.signatures, shards, snapshot.tokenizer)
        inputs = [_Input(at, shard, stored[at], rank, rules) for at, (shard, rank, rules) in enumerate(parts)]
        return _find(executor, inputs)

    named = [(shard.id, rank, list(map(list, rules))) for shard, rank, rules in parts]
    return executor.cached(NearDuplicates, make_id("near-duplicates", minhash.VERSION, named), build)


def _find(executor: Executor, inputs: list[_Input]) -> NearDuplicates:
    store, cluster = executor.store, executor.cluster
    rows = minhash.BANDS * np.cumsum([each.shard.documents for each in inputs])
    passes = np.array_split(np.arange(minhash.BANDS), min(minhash.BANDS, 1 + rows[-1] // _PASS_ROWS))
    seconds = rows[-1] / _ROWS_PER_SECOND + len(inputs) / 200
    steps = itertools.count(1)

    def step(work: Callable[..., list[Run]], items: Sequence[object]) -> list[Run]:
        runs = list(itertools.chain(*executor.map(partial(work, store=store), items, seconds / len(passes))))
        executor.progress("near-duplicates", next(steps), 2 * len(passes) + 1)
        return runs

    pairs, by_size = list[Run](), rows * 2 * _BY_BAND.itemsize // (SLICE_BYTES * len(passes))
    batches = [list(batch) for _, batch in itertools.groupby(inputs, lambda each: by_size[each.number])]
    for bands in passes:
        with slices(step(partial(_banded, bands=bands), batches), _BAND, store, cluster) as by_band:
            pairs += step(_candidate_pairs, by_band)
    with slices(pairs, _SHARD, store, cluster) as by_copy:
        signed = step(_with_signatures, _with_inputs(by_copy, inputs))
    with slices(signed, _SHARD, store, cluster) as by_leader:
        verified = executor.map(partial(_verified, store=store), _with_inputs(by_leader, inputs), len(by_leader) / 4)

    found = NearDuplicates(searched=sorted({each.shard.id for each in inputs}))
    found.shards = list_by_shard(executor, [run for run, _ in verified])
    clusters = heapq.nlargest(_CLUSTERS, (cluster for _, largest in verified for cluster in largest))
    found.pairs = list(itertools.islice(_examples(store, found, inputs, clusters), _EXAMPLES))
    return found


def _examples(
    store: Store, found: Exclusions, inputs: list[_Input], clusters: list[_Cluster]
) -> Iterator[tuple[Place, Place]]:
    """Leaves out the clusters whose leader has lost to another."""
    for _, (number, row), (copy_number, copy_row) in clusters:
        shard = inputs[number].shard
        if not found.in_shard(number).read(store, read_documents(store, shard).hashes)[0][row]:
            yield Place(inputs[copy_number].shard, copy_row), Place(shard, row)


def _with_inputs(pieces: list[Slice], inputs: list[_Input]) -> list[tuple[Slice, dict[int, _Input]]]:
    """For slices whose keys start with an input's number: each with just the inputs that it may need."""

    def numbers(piece: Slice) -> slice:
        end = int.from_bytes(piece.high[:_SHARD]) + 1 if piece.high else None
        return slice(int.from_bytes(piece.low[:_SHARD]), end)

    return [(piece, {each.number: each for each in inputs[numbers(piece)]}) for piece in pieces]


def _write(store: Store, parts: Iterator[Array]) -> list[Run]:
    """Stores records as sorted runs of about a slice each."""
    runs, held = [], list[Array]()
    for part in itertools.chain(parts, [None]):
        held += [] if part is None else [part]
        if held and (part is None or sum(records.nbytes for records in held) >= SLICE_BYTES / 2):
            runs.append(write_run(store, Rows.of_keys(np.concatenate(held, dtype=held[0].dtype)).sorted()))
            held = []
    return runs


def _in_chunks(values: Array, size: int) -> list[Array]:
    """`size` is the bytes that each will become."""
    return np.array_split(values, 1 + 2 * len(values) * size // SLICE_BYTES)


def _by_shard(records: Array, field: str) -> Iterator[tuple[int, Array]]:
    numbers, starts = np.unique(records[field]["shard"], return_index=True)
    return zip(numbers.tolist(), np.split(records, starts[1:]), strict=False)


def _banded(inputs: list[_Input], store: Store, bands: Array) -> list[Run]:
    def keys_of(each: _Input) -> Iterator[Array]:
        documents, signatures = read_documents(store, each.shard), each.read_signatures(store)
        for rows in _in_chunks(each.rows(store, documents), len(bands) * _BY_BAND.itemsize):
            keys = np.empty((len(bands), len(rows)), _BY_BAND)
            keys["band"], keys["rank"] = minhash.band_hashes(signatures[rows], bands).T, each.rank
            keys["shortness"], keys["hash"] = ~documents.lengths[rows].astype(np.uint32), documents.hashes[rows]
            keys["place"]["shard"], keys["place"]["row"] = each.number, rows
            yield keys.ravel()

    return _write(store, itertools.chain.from_iterable(map(keys_of, inputs)))


def _candidate_pairs(piece: Slice, store: Store) -> list[Run]:
    keys = piece.read(store).key_records(_BY_BAND)
    if piece.high and len(piece.high) > _BAND:  # a band goes on in the next slice, whose leader this one's must meet
        keys = np.concatenate([keys, np.frombuffer(piece.high, _BY_BAND)], dtype=_BY_BAND)
    is_first = np.ones(len(keys), bool)
    is_first[1:] = keys["band"][1:] != keys["band"][:-1]
    copies = np.flatnonzero(~is_first & (keys["rank"] == _CANDIDATE))
    leaders = np.flatnonzero(is_first)[np.cumsum(is_first)[copies] - 1]
    differ = keys["hash"][copies] != keys["hash"][leaders]  # a protected document may be a candidate too
    pairs = np.empty(differ.sum(), _PAIR)
    pairs["copy"], pairs["leader"] = keys["place"][copies[differ]], keys["place"][leaders[differ]]
    return _write(store, iter([pairs]))


def _with_signatures(job: tuple[Slice, dict[int, _Input]], store: Store) -> list[Run]:
    piece, inputs = job
    pairs = without_repeats(piece.read(store).key_records(_PAIR))  # a pair may share many bands

    def signed() -> Iterator[Array]:
        for number, of_shard in _by_shard(pairs, "copy"):
            lengths, signatures = (
                read_documents(store, inputs[number].shard).lengths,
                inputs[number].read_signatures(store),
            )
            for chunk in _in_chunks(of_shard, _BY_LEADER.itemsize):
                records, rows = np.empty(len(chunk), _BY_LEADER), chunk["copy"]["row"]
                records["leader"], records["copy"] = chunk["leader"], chunk["copy"]
                records["length"], records["signature"] = lengths[rows], signatures[rows]
                yield records

    return _write(store, signed())


def _verified(job: tuple[Slice, dict[int, _Input]], store: Store) -> tuple[Run, list[_Cluster]]:
    """The places of the copies that are similar enough to their leaders, and the largest clusters."""
    piece, inputs = job
    records, is_similar = piece.read(store).key_records(_BY_LEADER), [np.empty(0, bool)]
    for number, of_shard in _by_shard(records, "leader"):
        theirs = inputs[number].read_signatures(store)[of_shard["leader"]["row"]]
        is_similar.append(minhash.similarity(of_shard["signature"], theirs) >= minhash.THRESHOLD)
    found = np.flatnonzero(np.concatenate(is_similar))
    copies, leaders = records["copy"][found], records["leader"][found]
    _, firsts, sizes = np.unique(leaders, return_index=True, return_counts=True)
    clusters = zip(sizes.tolist(), leaders[firsts].tolist(), copies[firsts].tolist(), strict=True)
    run = places_run(store, copies["shard"], copies["row"], records["length"][found])
    return run, heapq.nlargest(_CLUSTERS, itertools.starmap(_Cluster, clusters))
