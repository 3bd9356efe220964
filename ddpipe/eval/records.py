"""Reading task files. One bad line fails the file, since a score on the rest would mislead."""

import lzma
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import orjson

from ddpipe.data.readers.streams import as_utf8, open_bytes
from ddpipe.errors import UserError

Parsed = TypeVar("Parsed")

_FORMS = "query, choices and gold; or context_options, continuation and gold; or context and continuation"


class Question(NamedTuple):
    """Any of the three record forms. A completion has one candidate."""

    candidates: tuple[tuple[str, str], ...]
    """Pairs of a context and a continuation."""
    gold: int


def content_of(path: Path, as_text: bool = False) -> bytes:
    """A file's bytes, decompressed; as text, also in UTF-8 with no byte-order mark."""
    if not path.is_file():
        raise UserError(f"there is no task file {path}; give the path of a JSON lines file")
    try:
        with open_bytes(str(path)) as stream:
            return (as_utf8(stream) if as_text else stream).read()
    except PermissionError:
        raise
    except (OSError, EOFError, UnicodeError, lzma.LZMAError):
        raise UserError(f"{path} is cut short or damaged; copy it again") from None


def read_records(path: Path, parse: Callable[[dict[str, Any]], Parsed]) -> list[Parsed]:
    """Parse every line. `parse` raises ValueError, with the cause, for a record that it cannot use."""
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


def parse_question(record: dict[str, Any]) -> Question:
    # Tables that were saved as JSON lines have a null for every column that a row lacks.
    record = {key: value for key, value in record.items() if value is not None}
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
    # A table's export has numbers in quotes. That is a place, unless it may as well be the answer itself.
    if isinstance(gold, str) and gold.isdecimal() and all(gold != text.strip() for pair in candidates for text in pair):
        gold = int(gold)
    if isinstance(gold, bool) or gold not in range(len(candidates)):
        raise ValueError(
            f"gold is {gold!r:.80}; give the right option's place as a number from 0 to {len(candidates) - 1}"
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
