"""Records' fields besides the text: those that `where` tests, and those that `group_by` and `order_by` join by."""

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
_NUMBER = re.compile(r"\s*[-+]?(\d{1,40}\.?\d*|\.\d+)([eE][-+]?\d{1,3})?\s*", re.ASCII)
_DIGITS = re.compile(r"(?<![0-9])(?<!:\d\d\.)[0-9]+")  # but not a time's fraction
_LOCAL_NUMBER = re.compile(r"\s*[-+]?\d[\d,.'\s]*")
_SPACED_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d")
# YAML reads a bare `no` as false, also where it means Norwegian.
_SPELLINGS = {True: ("true", "yes", "on", "1"), False: ("false", "no", "off", "0")}


class Fields:
    """A reader asks `keeps` of each record, and yields it before it asks of the next."""

    def __init__(self, source: Source) -> None:
        self.names = source.fields
        self._tests = [(self.names.index(name), _test(name, wanted)) for name, wanted in source.where.items()]
        self._joining = [self.names.index(name) if name else None for name in (source.group_by, source.order_by)]
        self.unseen = set(self.names)
        self.others: dict[str, None] = {}
        """Some that records do have, while any is unseen."""
        self._values: Sequence[Any] = ()
        self._looks = 100

    @property
    def needed(self) -> set[str]:
        """All but those whose condition lets a record without them pass."""
        return set(self.names) - {self.names[at] for at, test in self._tests if test(ABSENT)}

    def keeps(self, values: Sequence[Any], present: Callable[[], Iterable[str]]) -> bool:
        """`values` are in the order of `names`."""
        self._values = values
        if self.unseen:
            self.unseen -= {name for name, value in zip(self.names, values, strict=True) if value is not ABSENT}
            if (looks := self._looks) and self.unseen:
                self.others, self._looks = self.others | dict.fromkeys(present()), looks - 1
        return all(test(values[at]) for at, test in self._tests)

    def keeps_file(self, name: str) -> bool:
        """For a format with no fields. `folder` is the topmost one under the source."""
        own = {"path": name} | ({"folder": name.partition("/")[0]} if "/" in name else {})
        return self.keeps([own.get(field, ABSENT) for field in self.names], own.keys)

    @property
    def group(self) -> str | None:
        """Of the last record. 7, 7.0 and "7" are one group, as formats differ in that."""
        value = self._joined_by(0)
        if value is None:
            return None
        whole = isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value)
        return str(int(value)) if whole else _text(value)

    @property
    def order(self) -> bytes:
        """Bytes that sort as its place in the group: numbers, then texts, then those with neither."""
        if (value := self._joined_by(1)) is None:
            return b"\3"
        if (number := _number(value)) is None:
            return b"\2" + naturally(_text(value))
        rounded = float(number) + 0.0
        bits = int.from_bytes(struct.pack(">d", rounded))
        lost = max(-(2**31), min(2**31 - 1, int(number) - int(rounded))) if 2**53 < abs(rounded) < 2**100 else 0
        return b"\1" + struct.pack(">QI", bits ^ (2**64 - 1 if bits >> 63 else 2**63), lost + 2**31)

    def _joined_by(self, which: int) -> Any:
        value = ABSENT if (at := self._joining[which]) is None else self._values[at]
        empty = value in ([], {}) or (isinstance(value, str) and not value.strip())
        return None if value is ABSENT or value != value or empty else value


def naturally(text: str) -> bytes:
    """Sorts `ch2` before `ch10`, and has no zero byte."""

    def counted(digits: re.Match[str]) -> str:
        number = digits[0].lstrip("0")
        return f"0{chr(64 + min(len(number), 60))}{number}"

    return _DIGITS.sub(counted, text[:1000]).encode(errors="replace").replace(b"\0", b"\1")


def _text(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return text.replace(" ", "T", 1) if _SPACED_TIME.match(text) else text


def _number(value: Any) -> int | float | None:
    """A CSV has only texts."""
    if type(value) in (int, float):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Decimal) or (isinstance(value, str) and _NUMBER.fullmatch(value)):
        return int(value) if str(value).strip(" +-").isdigit() else float(value)
    return None


def _test(name: str, wanted: Any) -> Callable[[Any], bool]:
    """A record whose field is a list passes if any element does."""
    if isinstance(wanted, dict):
        low, high = wanted.get("min"), wanted.get("max")
        if as_texts := isinstance(high if low is None else low, str):
            low, high = (end and _text(end) for end in (low, high))

        def one(value: Any) -> bool:
            own: Any = None if value is None or value == "" else _text(value) if as_texts else _number(value)
            if own is None and isinstance(value, str) and _LOCAL_NUMBER.fullmatch(value):
                raise UserError(f"`where` cannot tell which number {value[:40]!r} in {name!r} is. Save it like 1250.5.")
            if own is None or not (low is None or own >= low):
                return False
            return high is None or bool((own[: len(high)] if as_texts else own) <= high)  # a day has its hours

    else:
        options = wanted if isinstance(wanted, list) else [wanted]
        texts = {_text(own) for own in options if type(own) is str}
        numbers = {own for own in options if type(own) in (int, float)}
        spelt = {word for own in options if isinstance(own, bool) for word in _SPELLINGS[own]}

        def one(value: Any) -> bool:
            if value is None or value != value or value == "":
                return None in options or value in texts
            text = str(value).lower() if isinstance(value, bool) else _text(value)
            return text in texts or bool(numbers and _number(value) in numbers) or text.lower() in spelt

    return lambda value: any(map(one, value)) if type(value) is list else one(None if value is ABSENT else value)
