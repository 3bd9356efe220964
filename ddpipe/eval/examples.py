"""Examples as text: the prompts of the few-shot and the long-context tasks."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from ddpipe.errors import UserError
from ddpipe.eval.records import Question, parse_question, read_records
from ddpipe.ids import make_key

# The wording is part of the benchmark (Liu et al., "Lost in the Middle").
MDQA_INSTRUCTION = (
    "Write a high-quality answer for the given question using only the provided search results "
    "(some of which might be irrelevant)."
)
_OPTION = re.compile(r"\n\s*(?:[A-D]\.|\([A-D]\)) ")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Example:
    """Right if its gold candidate is the likeliest or, with only one, if that is the greedy continuation.
    With `answers`, the model writes on from the context instead, and has to give one of them."""

    index: int
    """The question's place in its file, from 0."""
    candidates: Sequence[tuple[str, str]]
    gold: int = 0
    answers: Sequence[str] = ()
    part: Mapping[str, float] = field(default_factory=dict)
    """What the task's score is broken down by."""


def few_shot(path: Path, cue: str, shots: int, limit: int | None) -> list[Example]:
    questions = read_records(path, parse_question)
    asked = [_asked(question) for question in questions]
    copies = Counter(asked)
    if shots > (others := len(questions) - max(copies.values())):
        raise UserError(f"{path} has too few different questions for {shots} shots; ask for up to {others}")

    def solved(index: int) -> Iterator[str]:
        # A draw depends on the question's place alone, so neither a limit nor the ranks change it.
        taken: set[int] = set()
        for draw in count():
            if len(taken) == shots:
                return
            other = make_key("shot", index, draw) % len(questions)
            if other not in taken and asked[other] != asked[index]:
                taken.add(other)
                yield "".join(_spaced(*questions[other].candidates[questions[other].gold], cue)) + "\n"

    examples = []
    for index, question in enumerate(questions[:limit]):
        before = "".join(solved(index))
        pairs = [_spaced(before + context, ending, cue) for context, ending in question.candidates]
        examples.append(Example(index, pairs, question.gold))
    return examples


def _asked(question: Question) -> object:
    """Equal for a question that a file holds twice, since the copy would give the answer away."""
    return frozenset(question.candidates) if len(question.candidates) > 1 else question.candidates[0][0]


def _spaced(context: str, continuation: str, cue: str) -> tuple[str, str]:
    """One space between the two, on the continuation's side, where a tokenizer expects it."""
    return (context + cue).rstrip(" "), " " + continuation.removeprefix(" ")


def leval(path: Path, limit: int | None) -> list[Example]:
    """A long text, a question, and each option's own words as the answer."""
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
    """MDQA's rule: whatever the case, the punctuation and the articles."""
    return any(_normal(answer) in _normal(text) for answer in answers)


def _normal(text: str) -> str:
    return " ".join(re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split())
