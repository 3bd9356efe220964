"""Evaluates a source's `where`, `group_by` and `order_by` on the fields of each record."""

import datetime
import math
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from typing import Any

from ddpipe.errors import UserError
from ddpipe.recipe.data import Source

ABSENT = object()
"""The value of a field that a record does not have."""
_NUMBER = re.compile(r"\s*[-+]?(\d{1,40}\.?\d*|\.\d+)([eE][-+]?\d{1,3})?\s*", re.ASCII)
_DIGITS = re.compile(r"(?<![0-9])(?<!:\d\d\.)[0-9]+")  # except the fraction of a second
_LOCALIZED_NUMBER = re.compile(r"\s*[-+]?\d[\d,.'\s]*")
_SPACED_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d")
# YAML reads a bare `no` as false, even where it means Norwegian.
_BOOLEAN_WORDS = {True: ("true", "yes", "on", "1"), False: ("false", "no", "off", "0")}


class Fields:
    """Filters one file's records, and gives the group and sort key of the latest one.

    A reader calls `keeps` for a record, and yields that record before it calls `keeps` again.
    """

    def __init__(self, source: Source) -> None:
        self.names = source.fields
        column = self.names.index
        self._predicates = [(column(name), _predicate(name, condition)) for name, condition in source.where.items()]
        self._group_and_order = [column(name) if name else None for name in (source.group_by, source.order_by)]
        self.unseen = set(self.names)
        """The fields that no record has had so far."""
        self.other_fields: dict[str, None] = {}
        """Fields that the records do have, collected for the error message while any field is unseen."""
        self._values: Sequence[Any] = ()
        self._samples_left = 100

    @property
    def needed(self) -> set[str]:
        """The source's fields, except those whose condition accepts a record that lacks them."""
        return set(self.names) - {self.names[at] for at, passes in self._predicates if passes(ABSENT)}

    def keeps(self, values: Sequence[Any], present: Callable[[], Iterable[str]]) -> bool:
        """Whether a record passes `where`. `values` follow `names`, and `present` lists all the record's fields."""
        self._values = values
        if self.unseen:
            self.unseen -= {name for name, value in zip(self.names, values, strict=True) if value is not ABSENT}
            if self.unseen and self._samples_left:
                self.other_fields |= dict.fromkeys(present())
                self._samples_left -= 1
        return all(passes(values[at]) for at, passes in self._predicates)

    def keeps_file(self, name: str) -> bool:
        """Like `keeps`, for a format with no fields. A file has its `path`, and its top-level `folder`."""
        values = {"path": name} | ({"folder": name.partition("/")[0]} if "/" in name else {})
        return self.keeps([values.get(field, ABSENT) for field in self.names], values.keys)

    @property
    def group(self) -> str | None:
        """The latest record's group. 7, 7.0 and "7" are one group, since formats store one value in these ways."""
        value = self._group_or_order_value(0)
        if value is None:
            return None
        whole = isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value)
        return str(int(value)) if whole else _text(value)

    @property
    def order(self) -> bytes:
        """The latest record's sort key within its group. Numbers come first, then texts, then missing values."""
        if (value := self._group_or_order_value(1)) is None:
            return b"\3"
        if (number := _number(value)) is None:
            return b"\2" + natural_sort_key(_text(value))
        rounded = float(number) + 0.0
        bits = int.from_bytes(struct.pack(">d", rounded))
        # What rounding lost breaks ties between large integers. The bit flips make floats sort as bytes.
        lost = max(-(2**31), min(2**31 - 1, int(number) - int(rounded))) if 2**53 < abs(rounded) < 2**100 else 0
        return b"\1" + struct.pack(">QI", bits ^ (2**64 - 1 if bits >> 63 else 2**63), lost + 2**31)

    def _group_or_order_value(self, which: int) -> Any:
        value = ABSENT if (at := self._group_and_order[which]) is None else self._values[at]
        empty = value in ([], {}) or (isinstance(value, str) and not value.strip())
        return None if value is ABSENT or value != value or empty else value


def natural_sort_key(text: str) -> bytes:
    """A natural sort key, which puts `ch2` before `ch10`. It contains no zero byte."""

    def with_length(digits: re.Match[str]) -> str:
        number = digits[0].lstrip("0")
        return f"0{chr(64 + min(len(number), 60))}{number}"

    return _DIGITS.sub(with_length, text[:1000]).encode(errors="replace").replace(b"\0", b"\1")


def _text(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return text.replace(" ", "T", 1) if _SPACED_TIME.match(text) else text


def _number(value: Any) -> int | float | None:
    """Also parses strings, since every value in a CSV is one."""
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Decimal) or (isinstance(value, str) and _NUMBER.fullmatch(value)):
        return int(value) if str(value).strip(" +-").isdigit() else float(value)
    return None


def _predicate(name: str, condition: Any) -> Callable[[Any], bool]:
    """Builds the predicate for one `where` condition. A list value passes if any of its elements does."""
    if isinstance(condition, dict):
        low, high = condition.get("min"), condition.get("max")
        if as_texts := isinstance(high if low is None else low, str):
            low, high = (end and _text(end) for end in (low, high))

        def passes(value: Any) -> bool:
            key: Any = None if value is None or value == "" else _text(value) if as_texts else _number(value)
            if key is None and isinstance(value, str) and _LOCALIZED_NUMBER.fullmatch(value):
                raise UserError(f"`where` cannot tell which number {value[:40]!r} in {name!r} is. Save it like 1250.5.")
            if key is None or not (low is None or key >= low):
                return False
            # Texts are compared by prefix, so that a `max` date includes every time on that day.
            return high is None or bool((key[: len(high)] if as_texts else key) <= high)

    else:
        options = condition if isinstance(condition, list) else [condition]
        texts = {_text(option) for option in options if type(option) is str}
        numbers = {option for option in options if type(option) in (int, float)}
        boolean_words = {word for option in options if isinstance(option, bool) for word in _BOOLEAN_WORDS[option]}

        def passes(value: Any) -> bool:
            if value is None or value != value or value == "":
                return None in options or value in texts
            text = str(value).lower() if isinstance(value, bool) else _text(value)
            return text in texts or bool(numbers and _number(value) in numbers) or text.lower() in boolean_words

    return lambda value: any(map(passes, value)) if type(value) is list else passes(None if value is ABSENT else value)
