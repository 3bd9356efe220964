"""Turns task files into examples, as text: the prompts of the few-shot and the long-context tasks.

One bad line fails a file, since a score on the rest would mislead.
"""

import re
import string
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import orjson

from ddpipe.data.readers.streams import READ_ERRORS, as_utf8, open_bytes
from ddpipe.errors import UserError
from ddpipe.eval.spacing import as_written, with_one_space
from ddpipe.recipe.ids import make_key

Parsed = TypeVar("Parsed")

_FORMS = "query, choices and gold; or context_options, continuation and gold; or context and continuation"


class Question(NamedTuple):
    """Any of the three record forms. A completion has one candidate."""

    candidates: tuple[tuple[str, str], ...]
    """Pairs of a context and a continuation."""
    gold: int


def content_of(path: Path, as_text: bool = False) -> bytes:
    """Reads and decompresses a file. With `as_text`, it is also converted to UTF-8 with no byte-order mark."""
    if not path.is_file():
        raise UserError(f"there is no task file {path}; give the path of a JSON lines file")
    try:
        with open_bytes(str(path)) as stream:
            return (as_utf8(stream, str(path)) if as_text else stream).read()
    except PermissionError:
        raise
    except READ_ERRORS:
        raise UserError(f"{path} is cut short or damaged; copy it again") from None


def read_records(path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> list[Parsed]:
    """Parses every line. `parse` raises ValueError, with the cause, for a record that it cannot use."""
    parsed = []
    for number, line in enumerate(content_of(path, as_text=True).splitlines(), 1):
        # Files joined with `cat` have a byte-order mark in the middle.
        if line := line.removeprefix(b"\xef\xbb\xbf").strip():
            try:
                parsed.append(parse(_record(line)))
            except ValueError as error:
                raise UserError(f"{path}, line {number}: {error}") from None
            except (LookupError, TypeError) as error:
                raise UserError(f"{path}, line {number} is not a record of this task ({error!r})") from None
    if not parsed:
        raise UserError(f"{path} has no records; write one JSON object on each line")
    return parsed


def _record(line: bytes) -> dict[str, Any]:
    try:
        record = orjson.loads(line.decode())
    except UnicodeError:
        raise ValueError("this is not UTF-8; save the file as UTF-8") from None
    except orjson.JSONDecodeError as error:
        raise ValueError(f"not valid JSON ({error.msg}); write one JSON object on each line") from None
    if not isinstance(record, dict):
        raise ValueError("not a JSON object; write one object on each line")
    return record


def _published_question(record: dict[str, Any]) -> Question:
    """As in llm-foundry, white space is stripped from texts but not from options."""
    return parse_question({key: one.strip() if isinstance(one, str) else one for key, one in record.items()})


def _own_question(record: dict[str, Any]) -> Question:
    if not isinstance(delimiter := record.get("delimiter"), str | None):
        raise ValueError(f"delimiter is {delimiter!r:.80}; give a text, in quotes")
    candidates, gold = parse_question(record)
    return Question(as_written(candidates, delimiter), gold)


def parse_question(record: dict[str, Any]) -> Question:
    # Tables that were saved as JSON lines have a null for every column that a row lacks.
    record = {key: one for key, one in record.items() if one is not None}
    match record:
        case {"query": query, "choices": choices, "gold": gold}:
            context = _text(query, "query", may_be_empty=True)
            candidates = tuple((context, choice) for choice in _texts(choices, "choices"))
        case {"context_options": options, "continuation": continuation, "gold": gold}:
            ending = _text(continuation, "continuation")
            candidates = tuple((option, ending) for option in _texts(options, "context_options"))
        case {"context": context, "continuation": continuation}:
            context = _text(context, "context", may_be_empty=True)
            return Question(((context, _text(continuation, "continuation")),), 0)
        case _:
            raise ValueError(f"a record needs {_FORMS}. This one has {', '.join(record) or 'no values'}.")
    # An exported table may have numbers in quotes. That is an index, unless it could be the answer's own text.
    if isinstance(gold, str) and (digits := gold.strip()).isdecimal():
        gold = gold if any(digits == text.strip() for pair in candidates for text in pair) else int(digits)
    if isinstance(gold, bool) or gold not in range(len(candidates)):
        raise ValueError(
            f"gold is {gold!r:.80}; give the right option's index as a number from 0 to {len(candidates) - 1}"
        )
    return Question(candidates, int(gold))


def _texts(values: Any, field: str) -> list[str]:
    if not isinstance(values, list) or len(values) < 2:
        raise ValueError(f"{field} is {values!r:.80}; give a list of two or more texts")
    return [_text(value, f"one of {field}") for value in values]


def _text(value: Any, field: str, may_be_empty: bool = False) -> str:
    if type(value) is int:  # unlike 1.50 or true, it has only one spelling
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"{field} is {value!r:.80}; give a text, in quotes")
    if not value.strip() and not may_be_empty:
        raise ValueError(f"{field} is empty; give a text")
    return value


# The wording is part of the benchmark (Liu et al., "Lost in the Middle").
MDQA_INSTRUCTION = (
    "Write a high-quality answer for the given question using only the provided search results "
    "(some of which might be irrelevant)."
)
_OPTION = re.compile(r"\n\s*(?:[A-D]\.|\([A-D]\)) ")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Example:
    """An example is correct if its gold candidate is the likeliest or, with only one, if that is the greedy
    continuation. With `answers`, the model generates text after the context instead, which must contain one of them."""

    index: int
    """The question's index in its file, from 0."""
    candidates: Sequence[tuple[str, str]]
    gold: int = 0
    answers: Sequence[str] = ()
    part: Mapping[str, float] = field(default_factory=dict)
    """What the task's score is broken down by."""


def few_shot(path: Path, cue: str | None, shots: int, limit: int | None) -> list[Example]:
    """`cue` is that of a `Task`."""
    questions = read_records(path, _own_question if cue is None else _published_question)
    asked = [_asked(question) for question in questions]
    copies = Counter(asked)
    if shots > (others := len(questions) - max(copies.values())):
        raise UserError(f"{path} has too few different questions for {shots} shots; ask for up to {others}")

    def solved(index: int) -> Iterator[str]:
        # A draw depends only on the question's index, so neither a limit nor the number of ranks changes it.
        taken: set[int] = set()
        for draw in count():
            if len(taken) == shots:
                return
            other = make_key("shot", index, draw) % len(questions)
            if other not in taken and asked[other] != asked[index]:
                taken.add(other)
                context, answer = questions[other].candidates[questions[other].gold]
                yield f"{context}{answer}\n" if cue is None else f"{context}{cue} {answer}\n"

    examples = []
    for index, question in enumerate(questions[:limit]):
        before = "".join(solved(index))
        pairs = [(before + context, ending) for context, ending in question.candidates]
        examples.append(Example(index, pairs if cue is None else with_one_space(pairs, cue), question.gold))
    return examples


def _asked(question: Question) -> object:
    """A key that is equal for duplicates of a question, since a duplicate among the shots would reveal the answer."""
    return frozenset(question.candidates) if len(question.candidates) > 1 else question.candidates[0][0]


def leval(path: Path, limit: int | None) -> list[Example]:
    """L-Eval's examples: a long text and a question, with each option's text as a candidate answer."""
    questions = [question for some in read_records(path, _leval_questions) for question in some]
    return [Example(index, *question) for index, question in enumerate(questions[:limit])]


def _leval_questions(record: dict[str, Any]) -> list[Question]:
    questions = []
    for instruction, output in zip(record["instructions"], record["outputs"], strict=True):
        question, *options = (part.strip() for part in _OPTION.split(instruction))
        letter = re.match(r"\(?([A-D])\b", output)
        if len(options) != 4 or not letter:
            raise ValueError(f"{instruction!r:.80} needs the options A to D, and one of them as its output")
        context = f"{record['input'].strip()}\n\nQuestion: {question}\nAnswer:"
        pairs = tuple((context, f" {option}") for option in options)
        questions.append(Question(pairs, "ABCD".index(letter[1])))
    return questions


def mdqa(path: Path, gold_position: int | None, limit: int | None) -> list[Example]:
    part = {} if gold_position is None else {"gold_position": gold_position}
    return [
        Example(index, [(prompt, "")], answers=answers, part=part)
        for index, (prompt, answers) in enumerate(read_records(path, _mdqa_question)[:limit])
    ]


def _mdqa_question(record: dict[str, Any]) -> tuple[str, list[str]]:
    passages = "\n".join(
        f"Document [{number}](Title: {passage['title']}) {passage['text']}"
        for number, passage in enumerate(record["ctxs"], 1)
    )
    if not isinstance(record["answers"], list) or not record["answers"]:
        raise ValueError("answers must be a list of one or more texts")
    return f"{MDQA_INSTRUCTION}\n\n{passages}\n\nQuestion: {record['question']}\nAnswer:", record["answers"]


def holds_answer(text: str, answers: Sequence[str]) -> bool:
    """MDQA's rule: the text contains an answer, ignoring case, punctuation and articles."""
    return any(_normal(answer) in _normal(text) for answer in answers)


def _normal(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())
