"""Documents that hold an example of a task.

Texts are compared by their letters and digits alone, in one case and without accents. A few anchors of each example
are looked for at every eighth letter of the corpus. Where one stands, the whole example has to stand around it, so a
stock phrase that an example happens to use drops nothing.
"""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from ddpipe.data.marks import FOLDER, Marked, Marks
from ddpipe.data.progress import Mapper, Progress
from ddpipe.data.shard import Shard, read_documents, read_whole
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import Tokenizer, TokenizerSpec, load_tokenizer
from ddpipe.recipe.ids import make_id
from ddpipe.store.arrow import Array, bytes_column, column, deserialize, offsets_of, view
from ddpipe.store.files import Store

SHORTEST = 32
"""An example of fewer letters cannot be told from ordinary text, and is not looked for."""
EXACT, LENIENCY = 64, 0.2
"""A document may lack this share of an example's letters beyond so many. A question of so many needs no answer."""
SHOWN = 3
_STRIDE, _SEED, _ANCHOR, _ANCHORS, _TILE = 8, 24, 40, 4, 12
_BETWEEN = 400  # the letters of labels and wrong options that may stand among an example's parts
_FILTER_BITS, _CHUNK_TOKENS, _TOKENS_PER_SECOND = 25, 2**19, 3e7
_LABEL = re.compile(r"^(?:[A-Z][\w'&]*(?: [\w'&]+){0,4}): ", re.MULTILINE)
_PARTING = 0xFF


@functools.cache
def _codes() -> Array:
    """A byte for each UTF-16 unit: 0 for all but letters and digits, and outside ASCII a hash."""
    plain = (unicodedata.normalize("NFKD", chr(unit).casefold())[0].lower()[0] for unit in range(1, 2**16))
    codes = [0 if not own.isalnum() else ord(own) if own.isascii() else 128 + ord(own) % 127 for own in plain]
    return np.array([_PARTING, *codes], np.uint8)


def letters(texts: Sequence[str]) -> list[bytes]:
    joined = (
        "\0".join(text.replace("\0", "") for text in texts).replace("ß", "ss").replace("ﬁ", "fi").replace("ﬂ", "fl")
    )
    codes = _codes()[np.frombuffer(joined.encode("utf-16-le", "surrogatepass"), "<u2")]
    return bytes(codes).replace(b"\0", b"").split(bytes([_PARTING]))[: len(texts)]


class Sought(BaseModel):
    """The examples of some tasks, as letters."""

    lines: list[str]
    """Each once, as Latin-1."""
    examples: dict[str, list[list[int]]]
    """By task: each example's lines, of which the last is its answer. One that is too short has none."""

    @classmethod
    def of(cls, tasks: Mapping[str, Sequence[tuple[str, str]]]) -> "Sought":
        """From questions and answers. Labels such as `Question:`, and instructions, are no part of an example."""
        numbers, examples = dict[bytes, int](), {}
        for name, pairs in tasks.items():
            split = [question.split("\n") for question, _ in pairs]
            counts = Counter(line for own in split for line in set(own))
            texts = [*counts, *(answer for _, answer in pairs)]
            spelt = dict(zip(texts, letters([_LABEL.sub("", f"{text} ") for text in texts]), strict=True))
            common = max(10, len(pairs) / 2)
            found = [
                [*(spelt[line] for line in own if spelt[line] and counts[line] <= common), spelt[answer]]
                for own, (_, answer) in zip(split, pairs, strict=True)
            ]
            examples[name] = [
                [numbers.setdefault(line, len(numbers)) for line in own] if sum(map(len, own)) >= SHORTEST else []
                for own in found
            ]
        return cls(lines=[line.decode("latin-1") for line in numbers], examples=examples)


class Match(BaseModel):
    task: str
    example: int
    """Its place in the task, from 1."""
    source: str = ""
    file: str
    record: int
    text: str
    """The document, around the match."""


class Contamination(Marks, BaseModel):
    tasks: dict[str, int] = {}
    """Documents by task. One may count for several."""
    matches: list[Match] = []
    examples: dict[str, tuple[int, int]] = {}
    """By task: those that were looked for, and all."""


def find_contamination(
    store: Store,
    snapshot: Snapshot,
    tasks_id: str,
    read_tasks: Callable[[], Mapping[str, Sequence[tuple[str, str]]]],
    cluster: Mapper,
    progress: Progress,
) -> Contamination:
    """Only shards that have not been searched for these tasks are read."""
    shards, sources, stored = snapshot.shards, snapshot.shard_sources, store.sizes(FOLDER)

    def recall(shard: Shard) -> Contamination | None:
        found = store.find(_key(shard, tasks_id), Contamination)
        return found if found and all(own.key in stored for own in found.every) else None

    found = dict(enumerate(store.each(recall, shards)))
    if todo := [number for number, own in found.items() if not own]:
        if not store.find(key := f"{FOLDER}/{tasks_id}.json", Sought):
            store.save(key, Sought.of(read_tasks()))
        work = functools.partial(_search, store=store, spec=snapshot.tokenizer, tasks_id=tasks_id)
        seconds = sum(shards[number].tokens for number in todo) / _TOKENS_PER_SECOND
        for done, (at, own) in enumerate(cluster.map(work, [shards[number] for number in todo], seconds), 1):
            found[todo[at]] = own
            progress("decontaminate", done, len(todo))
    whole = Contamination()
    for number, own in ((number, own) for number, own in found.items() if own):
        whole.examples, whole.tasks = (
            own.examples,
            {task: whole.tasks.get(task, 0) + n for task, n in own.tasks.items()},
        )
        whole.shards |= {number: own.every} if own.shards else {}
        for match in own.matches:
            if sum(other.task == match.task for other in whole.matches) < SHOWN:
                place = {"source": sources[number], "record": shards[number].records_before + match.record}
                whole.matches.append(match.model_copy(update=place))
    return whole


def _key(shard: Shard, tasks_id: str) -> str:
    return f"{FOLDER}/{make_id(shard.id, tasks_id)}.json"


def _hashes(words: Array) -> Array:
    """Of each three 64-bit words in a row, along the last axis."""
    mixed = words * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(29)
    two = mixed[..., :-2] * np.uint64(0xBF58476D1CE4E5B9) + mixed[..., 1:-1]
    return np.asarray(two * np.uint64(0x94D049BB133111EB) + mixed[..., 2:])


class _Example(NamedTuple):
    task: str
    number: int
    lines: list[bytes]

    def anchors(self) -> Iterator[bytes]:
        """Spread over it. A label may stand between two lines, so an anchor lies within one where it can."""
        long = sorted((line for line in self.lines if len(line) >= _SEED + _STRIDE - 1), key=len)[-2:]
        *question, answer = self.lines
        for line in long or [b"".join([*question, label, answer]) for label in (b"", b"a", b"answer")]:
            count = min(_ANCHORS, len(line) // _ANCHOR)
            starts = [at * (len(line) - _ANCHOR) // (count - 1) for at in range(count)] if count > 1 else [0]
            yield from (line[start : start + _ANCHOR] for start in starts)

    def is_in(self, stretch: bytes) -> bool:
        def lacking(line: bytes) -> int:
            tiles = (line[at : at + _TILE] for at in range(0, len(line), _TILE))
            return 0 if line in stretch else max(1, sum(len(tile) for tile in tiles if tile not in stretch))

        *question, answer = self.lines
        size, lacks = sum(map(len, question)), sum(map(lacking, question))
        if size >= EXACT and lacks <= LENIENCY * (size - EXACT):
            return True
        if (size := size + len(answer)) >= EXACT:
            return lacks + lacking(answer) <= LENIENCY * (size - EXACT)
        near = b".{0,%d}" % (_BETWEEN // 4)  # so few letters must also stand close together, and in order
        return not lacks and bool(re.search(near.join(map(re.escape, self.lines)), stretch))


class _Finder:
    def __init__(self, store: Store, spec: TokenizerSpec, tasks_id: str) -> None:
        sought = store.load(f"{FOLDER}/{tasks_id}.json", Sought)
        self.counts = {task: (sum(map(bool, own)), len(own)) for task, own in sought.examples.items()}
        lines, holders = [line.encode("latin-1") for line in sought.lines], dict[bytes, list[_Example]]()
        for task, examples in sought.examples.items():
            for example in (_Example(task, n, [lines[at] for at in own]) for n, own in enumerate(examples, 1) if own):
                for anchor in example.anchors():
                    holders.setdefault(anchor, []).append(example)
        self.anchors = list(holders.items())
        # Wherever an anchor stands, one of its first eight letters lies on a multiple of eight.
        heads = np.array(list(holders), f"S{_SEED + _STRIDE}").view(np.uint8).reshape(-1, _SEED + _STRIDE)
        seeds = np.concatenate([_hashes(heads[:, at : at + _SEED].copy().view(np.uint64)) for at in range(_STRIDE)], 1)
        self.order = np.argsort(seeds, None).astype(np.int32)
        self.seeds = seeds.ravel()[self.order]
        self.filter = np.zeros(2**_FILTER_BITS, bool)
        self.filter[self.seeds >> np.uint64(64 - _FILTER_BITS)] = True
        self.speller = _Speller(load_tokenizer(store, spec), spec)

    def anchored(self, text: bytes) -> Iterator[tuple[int, list[_Example]]]:
        """Each place where an anchor stands, with the examples that have it."""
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


_finder = functools.lru_cache(1)(_Finder)


class _Speller:
    """Tokens as letters, by a table, which is several times as fast as decoding them."""

    def __init__(self, tokenizer: Tokenizer, spec: TokenizerSpec) -> None:
        texts = [tokenizer.decode([id]) for id in range(spec.vocab_size)]
        self.tokenizer, self.eos, self.end = tokenizer, spec.eos, texts[spec.eos]
        texts[spec.eos] = ""
        self.broken, self.table = np.array(["\ufffd" in text for text in texts]), _as_column(texts)

    def __call__(self, tokens: Array) -> tuple[bytes, Array]:
        """The letters, and where among them each token starts."""
        table, entries = self.table, tokens.astype(np.int32)
        if len(broken := np.flatnonzero(self.broken.take(entries))):  # parts of characters are decoded together
            starts = np.flatnonzero(np.diff(broken, prepend=-2) > 1)
            texts = self.tokenizer.decode(np.insert(entries[broken], starts[1:], self.eos)).split(self.end or None)
            if len(texts) == len(starts):
                entries[broken], entries[broken[starts]] = self.eos, len(table) + np.arange(len(texts))
                table = pa.concat_arrays([table, _as_column(texts)])
        spelt = table.take(column(entries))
        return spelt.buffers()[2].to_pybytes(), offsets_of(spelt)


def _as_column(texts: list[str]) -> Any:
    spelt = letters(texts)
    return bytes_column(b"".join(spelt), np.cumsum([0, *map(len, spelt)]))


def _search(shard: Shard, store: Store, spec: TokenizerSpec, tasks_id: str) -> Contamination:
    finder, (starts, lengths, _) = _finder(store, spec, tasks_id), read_documents(store, shard)
    batch = deserialize(read_whole(store, shard), store.path(shard.key))
    tokens, edges = view(batch["tokens"].values), np.append(starts, shard.tokens)
    found: dict[tuple[int, str], tuple[int, int]] = {}  # by row and task: the example, and its token
    firsts = np.flatnonzero(np.diff(starts // _CHUNK_TOKENS, prepend=-1)).tolist()
    for first, last in zip(firsts, [*firsts[1:], shard.documents], strict=True):
        text, places = finder.speller(tokens[edges[first] : edges[last]])
        ends = places[edges[first : last + 1] - edges[first]]
        for at, examples in finder.anchored(text):
            row = int(ends.searchsorted(at, "right")) - 1
            for example in (own for own in examples if (first + row, own.task) not in found):
                reach = sum(map(len, example.lines)) + _BETWEEN
                if example.is_in(text[max(ends[row], at - reach) : min(ends[row + 1], at + reach)]):
                    found[first + row, example.task] = example.number, edges[first] + places.searchsorted(at)

    result = Contamination(of=[shard.id], tasks=dict.fromkeys(finder.counts, 0), examples=finder.counts)
    for (row, task), (number, token) in found.items():
        result.tasks[task] += 1
        if result.tasks[task] <= SHOWN:
            ids = tokens[max(edges[row], token - 20) : min(edges[row + 1] - 1, token + 40)]
            around = finder.speller.tokenizer.decode(ids)
            place = {"file": batch["file"][row].as_py(), "record": batch["place"][row].as_py()}
            result.matches.append(Match(task=task, example=number, text=around, **place))
    if len(rows := np.unique([row for row, _ in found])):
        result.shards[0] = [Marked.write(store, rows, lengths[rows])]
    store.save(_key(shard, tasks_id), result)
    return result
