"""Decontamination: finds the documents that contain an example of an evaluation task.

`task_patterns.py` reduces each example to patterns of letters. Each pattern contributes a few n-grams, its anchors, to
an index that is probed at every eighth letter of the corpus, or at every letter for the few that have only short lines.
A hit counts only if the whole pattern occurs around it, so a stock phrase that an example happens to use drops nothing.
"""

import functools
import itertools
import string
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from ddpipe.data.exclusions import ExcludedList, Exclusions
from ddpipe.data.executor import Builder, Executor
from ddpipe.data.shard import Shard, read_documents, read_whole
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.task_patterns import Kind, Pattern, Solved, letters, ngram_hashes, patterns_of
from ddpipe.data.tokenizer import Tokenizer, TokenizerSpec, load_tokenizer
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import Array, bytes_column, column, deserialize, offsets_of, view
from ddpipe.store.artifacts import Artifact
from ddpipe.store.files import Store

SHOWN = 3
_SEARCH_VERSION = 2
"""Raise it when the search would find other documents, so that its cached results are not reused."""
_ANCHOR, _ANCHORS = 40, 4
_BETWEEN = 400  # the letters of labels and wrong options that may come between an example's parts
_CHUNK_TOKENS, _TOKENS_PER_SECOND = 2**19, 2e7


class TaskExamples(Artifact):
    """The examples of some tasks, as patterns. The workers build their n-gram index from it."""

    folder_name: ClassVar[str] = "examples"

    lines: list[str]
    """The distinct lines, as Latin-1."""
    patterns: dict[str, list[list[tuple[Kind, list[int]]]]] = {}
    """By task and example: each pattern's kind and lines. An example that is too short has none."""

    @classmethod
    def of(cls, tasks: Mapping[str, Sequence[Solved]]) -> "TaskExamples":
        numbers: dict[bytes, int] = {}
        patterns = {
            name: [
                [(kind, [numbers.setdefault(line, len(numbers)) for line in lines]) for kind, lines in found]
                for found in patterns_of(examples)
            ]
            for name, examples in tasks.items()
        }
        return cls(lines=[line.decode("latin-1") for line in numbers], patterns=patterns)


class Match(BaseModel):
    task: str
    example: int
    """Its number in the task, counted from 1."""
    source: str = ""
    file: str
    record: int
    text: str
    """The document, around the match."""


class Contamination(Exclusions):
    """The result for a snapshot. One is also cached for each shard, in which that shard has the number 0."""

    folder_name: ClassVar[str] = "contamination"

    reason: str = "contaminated"
    tasks_id: str
    tasks: dict[str, int] = {}
    """Documents by task. One may count for several."""
    matches: list[Match] = []
    examples: dict[str, tuple[int, int]] = {}
    """By task: how many examples were searched for, and how many there are."""

    def retains(self) -> Iterable[str]:
        return [TaskExamples.key_for(self.tasks_id)]


def find_contamination(
    executor: Executor,
    snapshot: Snapshot,
    tasks_id: str,
    read_tasks: Callable[[], Mapping[str, Sequence[Solved]]],
) -> Contamination:
    """Only shards that have not been searched for these tasks are read."""
    store, shards, sources = executor.store, snapshot.shards, snapshot.shard_sources
    tasks_id = make_id(tasks_id, _SEARCH_VERSION)
    if not store.exists(TaskExamples.key_for(tasks_id)):
        TaskExamples.of(read_tasks()).save(store, tasks_id)
    search = functools.partial(_search, store=store, spec=snapshot.tokenizer, tasks_id=tasks_id)
    builder = Builder(Contamination, functools.partial(_result_id, tasks_id), search)
    by_shard = executor.cached_map("decontaminate", builder, shards, lambda shard: shard.tokens / _TOKENS_PER_SECOND)
    total = Contamination(tasks_id=tasks_id)
    for number, found in enumerate(by_shard):
        total.examples = found.examples
        total.tasks = {task: total.tasks.get(task, 0) + count for task, count in found.tasks.items()}
        total.shards |= {number: found.lists} if found.shards else {}
        for match in found.matches:
            if sum(other.task == match.task for other in total.matches) < SHOWN:
                place = {"source": sources[number], "record": shards[number].records_before + match.record}
                total.matches.append(match.model_copy(update=place))
    return total


def _result_id(tasks_id: str, shard: Shard) -> str:
    return make_id(shard.id, tasks_id)


class _Sought(NamedTuple):
    task: str
    example: int
    pattern: Pattern


class _Anchor(NamedTuple):
    text: bytes
    seed_at: int = 0
    """Where in it the n-grams start that the index holds."""


class _NgramIndex:
    """Finds anchors by their n-grams of `size` letters. Wherever an anchor occurs, one of `stride` consecutive n-grams
    starts on a multiple of `stride`, so only those places are probed."""

    def __init__(self, anchors: dict[_Anchor, list[_Sought]], size: int, stride: int) -> None:
        self.anchors, self.size, self.stride = list(anchors.items()), size, stride
        width = size + stride - 1
        heads = b"".join(text[at : at + width] for text, at in anchors)
        places = width * np.arange(len(anchors))[:, None] + np.arange(stride)
        seeds = ngram_hashes(heads, size)[places]
        self.order = np.argsort(seeds, None).astype(np.int32)
        self.seeds = seeds.ravel()[self.order]
        bits = min(25, seeds.size.bit_length() + 6)
        self.filter, self.shift = np.zeros(2**bits, bool), np.uint64(64 - bits)
        self.filter[self.seeds >> self.shift] = True

    def find(self, text: bytes) -> Iterator[tuple[int, list[_Sought]]]:
        """Yields each position at which an anchor occurs, with the patterns that contain it."""
        if not self.anchors:
            return
        hashes = ngram_hashes(text, self.size, self.stride)
        likely = np.flatnonzero(self.filter.take((hashes >> self.shift).view(np.int64)))
        firsts = np.searchsorted(self.seeds, hashes[likely])
        found = self.seeds.take(firsts, mode="clip") == hashes[likely]
        ends = np.searchsorted(self.seeds, hashes[likely[found]], "right")
        for probe, first, end in zip(likely[found].tolist(), firsts[found].tolist(), ends.tolist(), strict=True):
            for seed in self.order[first:end].tolist():
                anchor, sought = self.anchors[seed // self.stride]
                at = self.stride * probe - seed % self.stride - anchor.seed_at
                if at >= 0 and text.startswith(anchor.text, at):
                    yield at, sought


_LONG_SEED, _STRIDE = 24, 8
_LONG_LINE, _SHORT_SEED = _LONG_SEED + _STRIDE - 1, 12


def _long_anchors(pattern: Pattern) -> Iterator[_Anchor]:
    """N-grams spread over the pattern. A label may come between lines, so they cross lines only as a last resort."""
    *question, answer = pattern.lines
    long = sorted((line for line in pattern.lines if len(line) >= _LONG_LINE), key=len)[-2:]
    joined = [b"".join([*question, label, answer]) for label in (b"", b"a", b"answer")]
    if pattern.kind == "options":
        asked, *options = pattern.lines
        labels = ([""] * len(options), string.ascii_lowercase, map(str, itertools.count(1)))
        joined = [asked + b"".join(map(bytes.__add__, map(str.encode, each), options)) for each in labels]
    for line in long or [line for line in joined if len(line) >= _LONG_LINE]:
        count = min(_ANCHORS, len(line) // _ANCHOR)
        starts = [at * (len(line) - _ANCHOR) // (count - 1) for at in range(count)] if count > 1 else [0]
        yield from (_Anchor(line[start : start + _ANCHOR]) for start in starts)


def _short_seeds(pattern: Pattern) -> Iterator[tuple[bytes, _Anchor]]:
    for line in pattern.lines:
        yield from ((line[at : at + _SHORT_SEED], _Anchor(line, at)) for at in range(len(line) - _SHORT_SEED + 1))


class _Search:
    """What a worker needs to search shards for some tasks."""

    def __init__(self, store: Store, spec: TokenizerSpec, tasks_id: str) -> None:
        stored = TaskExamples.load(store, tasks_id)
        self.counts = {task: (sum(map(bool, examples)), len(examples)) for task, examples in stored.patterns.items()}
        lines = [line.encode("latin-1") for line in stored.lines]
        every = [
            _Sought(task, number, Pattern(kind, [lines[at] for at in numbers]))
            for task, examples in stored.patterns.items()
            for number, patterns in enumerate(examples, 1)
            for kind, numbers in patterns
        ]
        long, short, seeded = dict[_Anchor, list[_Sought]](), dict[_Anchor, list[_Sought]](), []
        for sought in every:
            # The long lines of an exact pattern may be shared text, and would then be hit wherever that occurs.
            longest = max(map(len, sought.pattern.lines))
            if longest >= _SHORT_SEED and (longest < _LONG_LINE or sought.pattern.kind == "exact"):
                seeded.append(sought)
                continue
            for anchor in _long_anchors(sought.pattern):
                long.setdefault(anchor, []).append(sought)
        counts = Counter(seed for sought in seeded for seed, _ in _short_seeds(sought.pattern))
        for sought in seeded:
            _, rarest = min(_short_seeds(sought.pattern), key=lambda pair: (counts[pair[0]], -len(pair[1].text)))
            short.setdefault(rarest, []).append(sought)
        self.indexes = _NgramIndex(long, _LONG_SEED, _STRIDE), _NgramIndex(short, _SHORT_SEED, 1)
        self.to_letters = _LetterTable(load_tokenizer(store, spec), spec)

    def anchored(self, text: bytes) -> list[tuple[int, list[_Sought]]]:
        return sorted((hit for index in self.indexes for hit in index.find(text)), key=lambda hit: hit[0])


_search_for = functools.lru_cache(1)(_Search)


class _LetterTable:
    """Converts tokens to letters through a lookup table, which is several times as fast as decoding them."""

    def __init__(self, tokenizer: Tokenizer, spec: TokenizerSpec) -> None:
        texts = [tokenizer.decode([id]) for id in range(spec.vocab_size)]
        self.tokenizer, self.eos, self.end = tokenizer, spec.eos, texts[spec.eos]
        texts[spec.eos] = ""
        self.broken, self.table = np.array(["\ufffd" in text for text in texts]), _as_column(texts)

    def __call__(self, tokens: Array) -> tuple[bytes, Array]:
        """Returns the letters, and each token's offset in them."""
        table, entries = self.table, tokens.astype(np.int32)
        if len(broken := np.flatnonzero(self.broken.take(entries))):  # parts of characters are decoded together
            starts = np.flatnonzero(np.diff(broken, prepend=-2) > 1)
            texts = self.tokenizer.decode(np.insert(entries[broken], starts[1:], self.eos)).split(self.end or None)
            if len(texts) == len(starts):
                entries[broken], entries[broken[starts]] = self.eos, len(table) + np.arange(len(texts))
                table = pa.concat_arrays([table, _as_column(texts)])
        reduced = table.take(column(entries))
        return reduced.buffers()[2].to_pybytes(), offsets_of(reduced)


def _as_column(texts: list[str]) -> Any:
    reduced = letters(texts)
    return bytes_column(b"".join(reduced), np.cumsum([0, *map(len, reduced)]))


def _search(shard: Shard, store: Store, spec: TokenizerSpec, tasks_id: str) -> Contamination:
    index, (starts, lengths, _) = _search_for(store, spec, tasks_id), read_documents(store, shard)
    batch = deserialize(read_whole(store, shard), store.path(shard.key))
    tokens, edges = view(batch["tokens"].values), np.append(starts, shard.tokens)
    found: dict[tuple[int, str], tuple[int, int]] = {}  # by row and task: the example, and its token
    firsts = np.flatnonzero(np.diff(starts // _CHUNK_TOKENS, prepend=-1)).tolist()
    for first, last in zip(firsts, [*firsts[1:], shard.documents], strict=True):
        text, places = index.to_letters(tokens[edges[first] : edges[last]])
        ends = places[edges[first : last + 1] - edges[first]]
        for at, candidates in index.anchored(text):
            row = int(ends.searchsorted(at, "right")) - 1
            for task, example, pattern in (sought for sought in candidates if (first + row, sought.task) not in found):
                reach = sum(map(len, pattern.lines)) + _BETWEEN
                if pattern.is_in(text[max(ends[row], at - reach) : min(ends[row + 1], at + reach)]):
                    found[first + row, task] = example, edges[first] + places.searchsorted(at)

    result = Contamination(searched=[shard.id], tasks_id=tasks_id, examples=index.counts)
    result.tasks = dict.fromkeys(index.counts, 0)
    for (row, task), (number, token) in found.items():
        result.tasks[task] += 1
        if result.tasks[task] <= SHOWN:
            ids = tokens[max(edges[row], token - 20) : min(edges[row + 1] - 1, token + 40)]
            around = index.to_letters.tokenizer.decode(ids)
            place = {"file": batch["file"][row].as_py(), "record": batch["place"][row].as_py()}
            result.matches.append(Match(task=task, example=number, text=around, **place))
    if len(rows := np.unique([row for row, _ in found])):
        result.shards[0] = [ExcludedList.of_documents(store, rows, lengths[rows])]
    return result
