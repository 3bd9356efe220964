"""Decontamination: finds the documents that contain an example of an evaluation task.

Texts are compared by their letters and digits alone, ignoring case and accents. Each example contributes a few n-grams,
its anchors, to an index that is probed at every eighth letter of the corpus. A hit counts only if the whole example
occurs around it, so a stock phrase that an example happens to use drops nothing.
"""

import functools
import re
import unicodedata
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
from ddpipe.data.tokenizer import Tokenizer, TokenizerSpec, load_tokenizer
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import Array, bytes_column, column, deserialize, offsets_of, view
from ddpipe.store.artifacts import Artifact
from ddpipe.store.files import Store

SHORTEST = 32
"""An example of fewer letters cannot be told from ordinary text, and is not looked for."""
EXACT, LENIENCY = 64, 0.2
"""A match may miss LENIENCY of an example's letters beyond the first EXACT. A question that long matches without its
answer."""
SHOWN = 3
_STRIDE, _SEED, _ANCHOR, _ANCHORS, _TILE = 8, 24, 40, 4, 12
_BETWEEN = 400  # the letters of labels and wrong options that may come between an example's parts
_FILTER_BITS, _CHUNK_TOKENS, _TOKENS_PER_SECOND = 25, 2**19, 3e7
_LABEL = re.compile(r"^(?:[A-Z][\w'&]*(?: [\w'&]+){0,4}): ", re.MULTILINE)
_SEPARATOR = 0xFF


@functools.cache
def _codes() -> Array:
    """Maps each UTF-16 code unit to a byte: 0 unless it is a letter or digit, and a hash outside ASCII."""
    plain = (unicodedata.normalize("NFKD", chr(unit).casefold())[0].lower()[0] for unit in range(1, 2**16))
    codes = [0 if not char.isalnum() else ord(char) if char.isascii() else 128 + ord(char) % 127 for char in plain]
    return np.array([_SEPARATOR, *codes], np.uint8)


def letters(texts: Sequence[str]) -> list[bytes]:
    joined = (
        "\0".join(text.replace("\0", "") for text in texts).replace("ß", "ss").replace("ﬁ", "fi").replace("ﬂ", "fl")
    )
    codes = _codes()[np.frombuffer(joined.encode("utf-16-le", "surrogatepass"), "<u2")]
    return bytes(codes).replace(b"\0", b"").split(bytes([_SEPARATOR]))[: len(texts)]


class TaskExamples(Artifact):
    """The examples of some tasks, reduced to their letters. The workers build their n-gram index from it."""

    folder_name: ClassVar[str] = "examples"

    lines: list[str]
    """The distinct lines, as Latin-1."""
    examples: dict[str, list[list[int]]]
    """By task: each example's lines, of which the last is its answer. One that is too short has none."""

    @classmethod
    def of(cls, tasks: Mapping[str, Sequence[tuple[str, str]]]) -> "TaskExamples":
        """Takes (question, answer) pairs by task. Labels such as `Question:` and repeated instructions are dropped."""
        numbers, examples = dict[bytes, int](), {}
        for name, pairs in tasks.items():
            split = [question.split("\n") for question, _ in pairs]
            counts = Counter(line for lines in split for line in set(lines))
            texts = [*counts, *(answer for _, answer in pairs)]
            reduced = dict(zip(texts, letters([_LABEL.sub("", f"{text} ") for text in texts]), strict=True))
            common = max(10, len(pairs) / 2)
            found = [
                [*(reduced[line] for line in lines if reduced[line] and counts[line] <= common), reduced[answer]]
                for lines, (_, answer) in zip(split, pairs, strict=True)
            ]
            examples[name] = [
                [numbers.setdefault(line, len(numbers)) for line in lines] if sum(map(len, lines)) >= SHORTEST else []
                for lines in found
            ]
        return cls(lines=[line.decode("latin-1") for line in numbers], examples=examples)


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
    read_tasks: Callable[[], Mapping[str, Sequence[tuple[str, str]]]],
) -> Contamination:
    """Only shards that have not been searched for these tasks are read."""
    store, shards, sources = executor.store, snapshot.shards, snapshot.shard_sources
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


def _hashes(words: Array) -> Array:
    """Hashes every three consecutive 64-bit words along the last axis."""
    mixed = words * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    two = mixed[..., :-2] * np.uint64(0xBF58476D1CE4E5B9) + mixed[..., 1:-1]
    return np.asarray(two * np.uint64(0x94D049BB133111EB) + mixed[..., 2:])


class _Example(NamedTuple):
    task: str
    number: int
    lines: list[bytes]

    def anchors(self) -> Iterator[bytes]:
        """Yields n-grams spread over the example. A label may come between two lines, so they avoid crossing lines."""
        long = sorted((line for line in self.lines if len(line) >= _SEED + _STRIDE - 1), key=len)[-2:]
        *question, answer = self.lines
        for line in long or [b"".join([*question, label, answer]) for label in (b"", b"a", b"answer")]:
            count = min(_ANCHORS, len(line) // _ANCHOR)
            starts = [at * (len(line) - _ANCHOR) // (count - 1) for at in range(count)] if count > 1 else [0]
            yield from (line[start : start + _ANCHOR] for start in starts)

    def is_in(self, text: bytes) -> bool:
        def missing_letters(line: bytes) -> int:
            tiles = (line[at : at + _TILE] for at in range(0, len(line), _TILE))
            return 0 if line in text else max(1, sum(len(tile) for tile in tiles if tile not in text))

        *question, answer = self.lines
        size, missing = sum(map(len, question)), sum(map(missing_letters, question))
        if size >= EXACT and missing <= LENIENCY * (size - EXACT):
            return True
        if (size := size + len(answer)) >= EXACT:
            return missing + missing_letters(answer) <= LENIENCY * (size - EXACT)
        near = b".{0,%d}" % (_BETWEEN // 4)  # so few letters must also be close together, and in order
        return not missing and bool(re.search(near.join(map(re.escape, self.lines)), text))


class _NgramIndex:
    def __init__(self, store: Store, spec: TokenizerSpec, tasks_id: str) -> None:
        stored = TaskExamples.load(store, tasks_id)
        self.counts = {task: (sum(map(bool, examples)), len(examples)) for task, examples in stored.examples.items()}
        lines, holders = [line.encode("latin-1") for line in stored.lines], dict[bytes, list[_Example]]()
        for task, examples in stored.examples.items():
            for example in (
                _Example(task, n, [lines[at] for at in numbers]) for n, numbers in enumerate(examples, 1) if numbers
            ):
                for anchor in example.anchors():
                    holders.setdefault(anchor, []).append(example)
        self.anchors = list(holders.items())
        # Wherever an anchor occurs, one of its first eight letters lies on a multiple of eight.
        heads = np.array(list(holders), f"S{_SEED + _STRIDE}").view(np.uint8).reshape(-1, _SEED + _STRIDE)
        seeds = np.concatenate([_hashes(heads[:, at : at + _SEED].copy().view(np.uint64)) for at in range(_STRIDE)], 1)
        self.order = np.argsort(seeds, None).astype(np.int32)
        self.seeds = seeds.ravel()[self.order]
        self.filter = np.zeros(2**_FILTER_BITS, bool)
        self.filter[self.seeds >> np.uint64(64 - _FILTER_BITS)] = True
        self.to_letters = _LetterTable(load_tokenizer(store, spec), spec)

    def anchored(self, text: bytes) -> Iterator[tuple[int, list[_Example]]]:
        """Yields each position at which an anchor occurs, with the examples that contain it."""
        hashes = _hashes(np.frombuffer(text, np.uint64, len(text) // _STRIDE))
        likely = np.flatnonzero(self.filter.take((hashes >> np.uint64(64 - _FILTER_BITS)).view(np.int64)))
        firsts = np.searchsorted(self.seeds, hashes[likely])
        found = self.seeds.take(firsts, mode="clip") == hashes[likely] if len(likely) else likely
        ends = np.searchsorted(self.seeds, hashes[likely[found]], "right")
        for word, first, end in zip(likely[found].tolist(), firsts[found].tolist(), ends.tolist(), strict=True):
            for seed in self.order[first:end].tolist():
                (anchor, examples), at = self.anchors[seed // _STRIDE], _STRIDE * word - seed % _STRIDE
                if at >= 0 and text.startswith(anchor, at):
                    yield at, examples


_ngram_index = functools.lru_cache(1)(_NgramIndex)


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
    index, (starts, lengths, _) = _ngram_index(store, spec, tasks_id), read_documents(store, shard)
    batch = deserialize(read_whole(store, shard), store.path(shard.key))
    tokens, edges = view(batch["tokens"].values), np.append(starts, shard.tokens)
    found: dict[tuple[int, str], tuple[int, int]] = {}  # by row and task: the example, and its token
    firsts = np.flatnonzero(np.diff(starts // _CHUNK_TOKENS, prepend=-1)).tolist()
    for first, last in zip(firsts, [*firsts[1:], shard.documents], strict=True):
        text, places = index.to_letters(tokens[edges[first] : edges[last]])
        ends = places[edges[first : last + 1] - edges[first]]
        for at, examples in index.anchored(text):
            row = int(ends.searchsorted(at, "right")) - 1
            for example in (candidate for candidate in examples if (first + row, candidate.task) not in found):
                reach = sum(map(len, example.lines)) + _BETWEEN
                if example.is_in(text[max(ends[row], at - reach) : min(ends[row + 1], at + reach)]):
                    found[first + row, example.task] = example.number, edges[first] + places.searchsorted(at)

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
