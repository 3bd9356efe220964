"""Estimates how much of a branch's text its ancestors had in other documents.

`ancestry.py` finds used tokens by their document's hash, which changes when the same text is grouped, split or edited.
So the passages of the documents that it cannot recognise are sampled by their hashes, and looked for in the ancestors'
shards. A passage is an n-gram of tokens, or a whole line, which still matches when short records are regrouped.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from ddpipe.data.duplicates import find_duplicates
from ddpipe.data.exclusions import ShardExclusion
from ddpipe.data.executor import Executor
from ddpipe.data.shard import Shard, read_documents, read_whole
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import TokenizerSpec, load_tokenizer
from ddpipe.layout.shuffling import mix
from ddpipe.recipe.ids import make_id
from ddpipe.schedule.ancestry import reading_ancestors
from ddpipe.schedule.plan import Ancestor, lineage
from ddpipe.store.arrow import Array
from ddpipe.store.artifacts import Artifact
from ddpipe.store.files import Store

NGRAM, SHORTEST_LINE = 32, 6
"""In tokens. Unrelated texts rarely share an n-gram of that length."""
SAMPLE = 2**13
"""The passages of each kind that are looked for, for each source."""
_FEWEST_MATCHES = 8
_MOST_LINES = 0.75
"""Unrelated texts share many short lines, so lines are evidence only if more than this share of them match."""
_CHUNK, _BATCH, _TOKENS_PER_SECOND = 2**20, 256, 3e7

_Passages = list[Array]
"""The hashes of n-grams, and those of lines."""


class Overlap(Artifact):
    folder_name: ClassVar[str] = "overlaps"

    shares: dict[str, float] = {}
    """By source: the text that it shares with the ancestors in other documents, as a share of the smaller side."""


def find_overlap(executor: Executor, ancestors: Sequence[Ancestor], snapshot: Snapshot) -> Overlap:
    """Reads no tokens if the ancestors had all of the snapshot's documents."""
    id = make_id(ancestors[-1].plan, snapshot.id)
    with reading_ancestors():
        return executor.cached(Overlap, id, functools.partial(_find, executor, ancestors, snapshot))


def _find(executor: Executor, ancestors: Sequence[Ancestor], snapshot: Snapshot) -> Overlap:
    store, spec = executor.store, snapshot.tokenizer
    snapshots = (Snapshot.load(store, plan.snapshot) for _, plan in lineage(store, ancestors))
    by_id = {shard.id: shard for earlier in snapshots for shard in earlier.shards}
    added = [pair for pair in zip(snapshot.shard_sources, snapshot.shards, strict=True) if pair[1].id not in by_id]
    if not added:
        return Overlap()
    old = list(by_id.values())
    known = find_duplicates(executor, [shard for _, shard in added], old)

    samples, unknown = dict[str, _Passages](), dict[str, int]()
    for start in range(0, len(added), _BATCH):  # so that the driver holds few samples at a time
        batch = added[start : start + _BATCH]
        jobs = [(shard, known.in_shard(number)) for number, (_, shard) in enumerate(batch, start)]
        seconds = sum(shard.tokens for shard, _ in jobs) / _TOKENS_PER_SECOND
        results = executor.map(functools.partial(_sample, store=store, spec=spec), jobs, seconds)
        for (source, _), (tokens, sample) in zip(batch, results, strict=True):
            samples[source] = _smallest(samples.get(source, sample), sample)
            unknown[source] = unknown.get(source, 0) + tokens
    wanted = [np.unique(np.concatenate(hashes)) for hashes in zip(*samples.values(), strict=True)]
    if not any(map(len, wanted)):
        return Overlap()

    old_tokens, found = sum(shard.tokens for shard in old), [hashes[:0] for hashes in wanted]
    search = functools.partial(_search, wanted=wanted, store=store, spec=spec)
    for done, (_, matches) in enumerate(executor.cluster.map(search, old, old_tokens / _TOKENS_PER_SECOND), 1):
        found = list(map(np.union1d, found, matches))
        executor.progress("overlap", done, len(old))

    overlap = Overlap()
    for source, sample in samples.items():
        ngrams, lines = map(_share_found, sample, found)
        smaller = min(old_tokens, sum(shard.tokens for shard in snapshot.sources[source]))
        overlap.shares[source] = min(1.0, max(ngrams, lines * (lines > _MOST_LINES)) * unknown[source] / smaller)
    return overlap


def _share_found(sample: Array, found: Array) -> float:
    matches = int(np.isin(sample, found).sum())
    return matches / len(sample) if matches >= _FEWEST_MATCHES else 0.0


def _sample(job: tuple[Shard, ShardExclusion], store: Store, spec: TokenizerSpec) -> tuple[int, _Passages]:
    """The number of tokens in the documents that are not excluded, and a sample of their passages."""
    shard, known = job
    documents, sample = read_documents(store, shard), [np.empty(0, np.uint64)] * 2
    if not (unknown := ~known.read(store, documents.hashes)[0]).any():
        return 0, sample
    tokens = _tokens(store, shard, spec)[np.repeat(unknown, documents.lengths)]
    return len(tokens), functools.reduce(_smallest, _passages(tokens, store, spec), sample)


def _smallest(first: _Passages, second: _Passages) -> _Passages:
    """The smallest distinct hashes are a uniform sample, in which boilerplate counts only once."""
    return [
        np.union1d(ours, theirs[theirs < ours[-1]] if len(ours) == SAMPLE else theirs)[:SAMPLE]
        for ours, theirs in zip(first, second, strict=True)
    ]


def _search(shard: Shard, wanted: _Passages, store: Store, spec: TokenizerSpec) -> _Passages:
    found = [hashes[:0] for hashes in wanted]
    for passages in _passages(_tokens(store, shard, spec), store, spec):
        for kind, (hashes, among) in enumerate(zip(passages, wanted, strict=True)):
            found[kind] = np.union1d(found[kind], np.intersect1d(hashes[hashes <= among.max(initial=0)], among))
    return found


def _tokens(store: Store, shard: Shard, spec: TokenizerSpec) -> Array:
    return np.frombuffer(read_whole(store, shard), spec.dtype, shard.tokens, shard.tokens_at)


def _passages(tokens: Array, store: Store, spec: TokenizerSpec) -> Iterator[_Passages]:
    """By chunk. Ends of lines and of documents are no part of a passage, since another cut turns one into the other."""
    tokenizer, is_end = load_tokenizer(store, spec), np.zeros(spec.vocab_size, bool)
    is_end[tokens] = True  # so that only the ids which occur are decoded
    is_end[is_end] = [id == spec.eos or "\n" in tokenizer.decode([id]) for id in np.flatnonzero(is_end).tolist()]
    for start in range(0, len(tokens), _CHUNK):
        chunk = tokens[start : start + _CHUNK]
        ends, words = np.flatnonzero(is_end[chunk]), mix(chunk[~is_end[chunk]].astype(np.uint64))
        # A passage's hash is the sum of its trigrams' hashes, which is a difference of two running sums.
        sums = np.insert(np.cumsum(mix(words[:-2] + 3 * words[1:-1] + 5 * words[2:])), 0, 0)
        edges = np.concatenate([[0], ends - np.arange(len(ends)), [len(words)]])
        lines = np.flatnonzero(np.diff(edges) >= SHORTEST_LINE)
        yield [sums[NGRAM - 2 :] - sums[: 2 - NGRAM], sums[edges[lines + 1] - 2] - sums[edges[lines]]]
