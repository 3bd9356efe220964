"""Evaluates a source's `where`, `group_by` and `order_by` on the fields of each record."""

import re
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from ddpipe.data.readers.conditions import predicate
from ddpipe.data.readers.values import AmbiguousError, date_of, number_of, text_of
from ddpipe.errors import UserError
from ddpipe.recipe.data import Source

ABSENT = object()
"""The value of a field that a record does not have."""
SHOWN_VALUES = 10
_DIGITS = re.compile(r"(?<![0-9])(?<!:\d\d\.)[0-9]+")  # except the fraction of a second


class Fields:
    """Filters one file's records, and gives the group and sort key of the latest one.

    A reader calls `keeps` for a record, and yields that record before it calls `keeps` again.
    """

    def __init__(self, source: Source) -> None:
        self.names, self._source = source.fields, source
        column = self.names.index
        self._predicates = [
            (name, column(name), self._compared("where", name, predicate, condition))
            for name, condition in source.where.items()
        ]
        self._group_and_order = [column(name) if name else None for name in (source.group_by, source.order_by)]
        self.unseen = set(self.names)
        """The fields that no record has had so far."""
        self.other_fields: dict[str, None] = {}
        """Fields that the records do have, collected for the error message while any field is unseen."""
        self.unmet: dict[str, dict[str, None]] = {name: {} for name in source.where}
        """The fields whose condition no record has passed so far, with some of their values."""
        self._values: Sequence[Any] = ()
        self._samples_left = 100

    def _compared(self, setting: str, name: str | None, read: Callable[[Any], Any], value: Any) -> Any:
        try:
            return read(value)
        except AmbiguousError as error:
            raise UserError(f"source {self._source.name!r}: `{setting}` cannot compare {name!r}: {error}") from None

    @property
    def needed(self) -> set[str]:
        """The source's fields, except those whose condition asks for records that lack them."""
        negated = {name for name, wanted in self._source.where.items() if isinstance(wanted, dict)}
        return set(self.names) - ({name for name, _, passes in self._predicates if passes(None)} - negated)

    def keeps(self, values: Sequence[Any], present: Callable[[], Iterable[str]]) -> bool:
        """Whether a record passes `where`. `values` follow `names`, and `present` lists all the record's fields."""
        self._values, kept = values, True
        if self.unseen:
            self.unseen -= {name for name, value in zip(self.names, values, strict=True) if value is not ABSENT}
            if self.unseen and self._samples_left:
                self.other_fields |= dict.fromkeys(present())
                self._samples_left -= 1
        for name, at, passes in self._predicates:
            value = None if values[at] is ABSENT else values[at]
            if self._compared("where", name, passes, value):
                self.unmet.pop(name, None)
                continue
            kept = False
            if name in self.unmet and len(self.unmet[name]) <= SHOWN_VALUES:
                self.unmet[name]["null" if value is None else repr(text_of(value)[:60])] = None
        return kept

    def keeps_file(self, name: str) -> bool:
        """Like `keeps`, for a format with no fields. A file has its `path`, and its top-level `folder`."""
        values = {"path": name} | ({"folder": name.partition("/")[0]} if "/" in name else {})
        return self.keeps([values.get(field, ABSENT) for field in self.names], values.keys)

    @property
    def group(self) -> str | None:
        """The latest record's group. 7, 7.0 and "7" are one group, and so are two spellings of one instant."""
        if (value := self._group_or_order_value(0)) is None:
            return None
        if isinstance(value, float | Decimal) and (number := number_of(value)) is not None:
            digits = f"{number:f}"
            return (digits.rstrip("0").rstrip(".") if "." in digits else digits) if number else "0"
        with suppress(AmbiguousError):  # whichever date it is, the same spelling is the same date
            if date := date_of(value):
                return f"\0{date.start.normalize()} {date.end.normalize()}"
        return text_of(value)

    @property
    def order(self) -> bytes:
        """The latest record's sort key within its group. Numbers and dates come first, then texts, then missing
        values. A date sorts as its Unix time."""
        if (value := self._group_or_order_value(1)) is None:
            return b"\3"
        if (number := number_of(value)) is not None:
            return b"\1" + _number_sort_key(number)
        if date := self._compared("order_by", self._source.order_by, date_of, value):
            return b"\1" + _number_sort_key(date.start)
        return b"\2" + natural_sort_key(text_of(value))

    def _group_or_order_value(self, which: int) -> Any:
        value = ABSENT if (at := self._group_and_order[which]) is None else self._values[at]
        empty = value in ([], {}) or (isinstance(value, str) and not value.strip())
        return None if value is ABSENT or value != value or empty else value


def _number_sort_key(number: Decimal) -> bytes:
    """Bytes that sort as numbers of any size do: the sign, the exponent and the digits."""
    if not number:
        return b"\1"
    exponent = number.adjusted() if number.is_finite() else 2**31 - 1
    magnitude = struct.pack(">I", exponent + 2**31) + bytes(digit + 1 for digit in number.as_tuple().digits)
    magnitude = magnitude[:4] + magnitude[4:].rstrip(b"\1") + b"\0"
    return b"\2" + magnitude if number > 0 else b"\0" + bytes(255 - byte for byte in magnitude)


def natural_sort_key(text: str) -> bytes:
    """A natural sort key, which puts `ch2` before `ch10`. It contains no zero byte."""

    def with_length(digits: re.Match[str]) -> str:
        number = digits[0].lstrip("0")
        return f"0{chr(64 + min(len(number), 60))}{number}"

    return _DIGITS.sub(with_length, text[:1000]).encode(errors="replace").replace(b"\0", b"\1")
