"""The eleven synthetic tasks of RULER (arXiv 2404.06654), in prompts of our own that suit a base model.

Words are made up, and the haystack is the user's text, so the scores are not comparable with published ones.
"""

import random
import string
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ddpipe.errors import UserError
from ddpipe.eval.context import doublings
from ddpipe.eval.language_model import Ids, LanguageModel
from ddpipe.eval.passkey import PLAIN_TEXT
from ddpipe.eval.scoring import Encoded, fitted
from ddpipe.recipe.ids import make_key

SHORTEST, TRIALS = 512, 10


def _word(chance: random.Random) -> str:
    return "".join(chance.choice("bdfgklmnprstvz") + chance.choice("aeiou") for _ in range(3))


def _words(chance: random.Random) -> Iterator[str]:
    """Yields made-up words, never the same one twice."""
    seen = set()
    while True:
        if (word := _word(chance) + chance.choice("lmnrst")) not in seen:
            seen.add(word)
            yield word


def _number(chance: random.Random) -> str:
    return str(chance.randrange(10**6, 10**7))


def _uuid(chance: random.Random) -> str:
    return str(uuid.UUID(int=chance.getrandbits(128), version=4))


class Needles(NamedTuple):
    filler: str
    """`plain` sentences, the `text`, or other `needles`."""
    uuid_keys: bool = False
    value: Callable[[random.Random], str] = _number
    keys: int = 1
    values: int = 1
    """The number of values for each key."""
    asked: int = 1


NEEDLES = {
    "niah_single_1": Needles("plain"),
    "niah_single_2": Needles("text"),
    "niah_single_3": Needles("text", value=_uuid),
    "niah_multikey_1": Needles("text", keys=4),
    "niah_multikey_2": Needles("needles"),
    "niah_multikey_3": Needles("needles", uuid_keys=True, value=_uuid),
    "niah_multivalue": Needles("text", values=4),
    "niah_multiquery": Needles("text", keys=4, asked=4),
}
TASKS = [*NEEDLES, "vt", "cwe", "fwe"]


class Probe(NamedTuple):
    task: str
    length: int
    """The number of input tokens."""
    trial: int


def probes(max_length: int, limit: int | None) -> list[Probe]:
    if max_length < SHORTEST:
        raise UserError(f"ruler needs a context of {SHORTEST} tokens, and the model has {max_length}")
    lengths = doublings(SHORTEST, max_length)
    return [Probe(task, length, trial) for task in TASKS for length in lengths for trial in range(limit or TRIALS)]


class Puzzle(NamedTuple):
    facts: list[str]
    """They are inserted at random positions, in this order."""
    filler: Iterator[Ids]
    """Spans of tokens. Facts go only between them."""
    question: str
    answer: str


def encode(model: LanguageModel, probe: Probe, text: Ids) -> Encoded:
    """The parts are joined as tokens, so that the length is exact."""
    chance = random.Random(make_key("ruler", *probe))
    make = {"vt": _variables, "cwe": _common_words, "fwe": _frequent_words}.get(probe.task, _needles)
    puzzle = make(model, probe, text, chance)
    question, answer, *facts = model.encode_continuations([puzzle.question, puzzle.answer, *puzzle.facts])
    room, runs = probe.length + 1 - len(model.bos_ids) - sum(map(len, [question, answer, *facts])), []
    while room > 0:
        runs.append(next(puzzle.filler)[:room])
        room -= len(runs[-1])
    if probe.task == "cwe":
        chance.shuffle(runs)
    places = sorted(chance.randrange(max(1, len(runs))) for _ in facts)
    for place, fact in zip(places[::-1], facts[::-1], strict=True):
        runs.insert(place, fact)
    return fitted(model, [(model.prompt(np.concatenate([*runs, question])), answer)])


def _runs(model: LanguageModel, next_text: Callable[[], str]) -> Iterator[Ids]:
    while True:
        yield from model.encode_continuations([next_text() for _ in range(32)])


def _needles(model: LanguageModel, probe: Probe, text: Ids, chance: random.Random) -> Puzzle:
    task, words = NEEDLES[probe.task], _words(chance)

    def new_key() -> str:
        return _uuid(chance) if task.uuid_keys else next(words)

    def needle(key: str, value: str) -> str:
        return f"\nThe code for {key} is {value}.\n"

    def text_runs() -> Iterator[Ids]:
        start = chance.randrange(len(text))
        while True:
            yield text.take(range(start, start := start + 16), mode="wrap")

    keys = [new_key() for _ in range(task.keys)]
    pairs = [(key, task.value(chance)) for key in keys for _ in range(task.values)]
    asked = chance.sample(keys, task.asked)
    values = [value for wanted in asked for key, value in pairs if key == wanted]
    if task.filler == "needles":
        filler = _runs(model, lambda: needle(new_key(), task.value(chance)))
    else:
        filler = text_runs() if task.filler == "text" else _runs(model, lambda: f" {PLAIN_TEXT}")
    what = f"codes for {', '.join(asked)} are" if len(values) > 1 else f"code for {asked[0]} is"
    return Puzzle([needle(*pair) for pair in pairs], filler, f"\nTo repeat: The {what}", f" {', '.join(values)}")


def _variables(model: LanguageModel, probe: Probe, text: Ids, chance: random.Random) -> Puzzle:
    """One chain of assignments, of four hops."""
    chain = [_number(chance), *("".join(chance.choices(string.ascii_uppercase, k=5)) for _ in range(5))]
    facts = [f"\nVAR {chain[at + 1]} = {chain[at]}\n" for at in range(5)]
    question = f"\nThe five variables that hold the value {chain[0]} are, in order:"
    return Puzzle(facts, _runs(model, lambda: f" {PLAIN_TEXT}"), question, f" {' '.join(chain[1:])}")


def _common_words(model: LanguageModel, probe: Probe, text: Ids, chance: random.Random) -> Puzzle:
    """Ten words occur 30 times each, and the rest 3 times. Short rows have room for only 5 times and once."""
    words, (often, seldom) = _words(chance), (30, 3) if probe.length >= 4096 else (5, 1)
    common = sorted(next(words) for _ in range(10))
    facts = [f" {word}" for word in common * often]
    chance.shuffle(facts)
    filler = (ids for ids in _runs(model, lambda: f" {next(words)}") for _ in range(seldom))
    question = "\nThe ten most common words in that list are, in alphabetical order:"
    return Puzzle(facts, filler, question, f" {' '.join(common)}")


def _frequent_words(model: LanguageModel, probe: Probe, text: Ids, chance: random.Random) -> Puzzle:
    """The word of rank k has a share of 1 / k², and is spread evenly, so that no draw can change the first three."""
    words = _words(chance)
    ranked = [next(words) for _ in range(16)]
    occurrences = [
        (k * k * (n + chance.random()), word) for k, word in enumerate(ranked, 1) for n in range(probe.length // k**2)
    ]
    ids = dict(zip(ranked, model.encode_continuations([f" {word}" for word in ranked]), strict=True))
    question = "\nThe three most frequent words in that list are, in order:"
    return Puzzle([], (ids[word] for _, word in sorted(occurrences)), question, f" {' '.join(ranked[:3])}")
