"""Reads a field's value as a text, a number or a date, however its file spells it."""

import datetime
import functools
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple, cast

from dateutil import parser
from dateutil.relativedelta import relativedelta

EXACT_FROM = 1e9
"""Numbers from this size on are ids and times, in which every digit counts. Smaller ones are rounded to doubles, so
that 0.69999999999999996 is 0.7."""
_NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?\s*", re.ASCII)
_SPACED_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d")

# dateutil finds a date in nearly any digits, so only texts of these shapes are given to it.
_YEAR_FIRST = re.compile(r"\d{4}(-\d\d$|([-/.])\d\d?\2\d\d?($|[T ,Z+-]))|\d{8}T\d\d", re.ASCII)
_YEAR_LAST = re.compile(r"\d\d?(([-/.])\d\d?\2\d{4}|/\d\d?/\d\d)($|[T ,])", re.ASCII)
_MONTH_NAME = re.compile(r"(?<![a-z])(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)", re.IGNORECASE)
_FULL_YEAR = re.compile(r"(?<!\d)(?<!:\d\d[+-])(?<!:\d\d [+-])[12]\d{3}(?!\d)")
_SHORT_YEAR = re.compile(r"\d\d?([- /])[a-z]{3}\1\d\d\b", re.IGNORECASE)
_TIME = re.compile(r"\d:\d\d|\d[T ]\d\d(\d\d|$)|T\d|\d ?[ap]m", re.IGNORECASE)
_FRACTION = re.compile(r":\d\d[.,](\d+)")
# dateutil would reverse the sign of GMT+2, as POSIX does. A zone's name after its offset adds nothing.
_REDUNDANT_ZONE = re.compile(r"(GMT|UTC)(?=[+-]\d)|(?<=[+-]\d{4}) [A-Z]{3,5}$| \(.*\)$|\[.*\]$")
_RFC_5322_ZONES = {"UT": 0, "EDT": -4, "EST": -5, "CDT": -5, "CST": -6, "MDT": -6, "MST": -7, "PDT": -7, "PST": -8}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_UNIX_TIME_DECIMALS = {9: 0, 10: 0, 13: 3, 16: 6, 19: 9}  # by its digits: seconds, ms, µs or ns


class AmbiguousError(Exception):
    """A value has several readings. The message gives them, and the remedy."""


class Period(NamedTuple):
    """A year, month or day, or with no length an instant. Both ends are seconds since 1970, in UTC."""

    start: Decimal
    end: Decimal

    def ends_before(self, instant: Decimal) -> bool:
        return instant > self.start and instant >= self.end


def text_of(value: Any) -> str:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return text.replace(" ", "T", 1) if _SPACED_TIME.match(text) else text


def parse_number(text: str) -> float | Decimal:
    rounded = float(text)
    return Decimal(text) if abs(rounded) >= EXACT_FROM and _NUMBER.fullmatch(text) else rounded


def number_of(value: Any) -> Decimal | None:
    """Also parses strings, since every value in a CSV is one."""
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        value = parse_number(value)
    if type(value) is float:
        return Decimal(repr(value)) if value == value else None
    return Decimal(value) if type(value) in (int, Decimal) else None


def date_of(value: Any) -> Period | None:
    """None for anything but a date or a text that spells one. A time with no zone is in UTC."""
    if not isinstance(value, str | bytes | datetime.date):
        return None
    return _parse_date(text) if len(text := text_of(value).strip()) < 80 else None


def number_as_date(number: Decimal) -> Period | None:
    """Reads a year, 20240301, 20240301120000 or a Unix time. Their numbers of digits tell them apart."""
    digits = number.adjusted() + 1 if number.is_finite() and number > 0 else 0
    if digits in _UNIX_TIME_DECIMALS:
        return Period(*[number.scaleb(-_UNIX_TIME_DECIMALS[digits])] * 2)
    if digits not in (4, 8, 14) or number % 1:
        return None
    if digits == 4:
        return _period(datetime.datetime(int(number), 1, 1), years=1)
    text = str(int(number))
    return _parse_date(f"{text[:8]}T{text[8:]}" if text[8:] else f"{text[:4]}-{text[4:6]}-{text[6:]}")


@functools.lru_cache(2**12)
def _parse_date(text: str) -> Period | None:
    named = _MONTH_NAME.search(text)
    if _YEAR_FIRST.match(text) or (named and _FULL_YEAR.search(text)):
        orders = [(False, False)]
    elif _YEAR_LAST.match(text) or (named and _SHORT_YEAR.search(text)):
        orders = [(False, False), (True, False), (False, True)]
    else:
        return None
    try:
        moment, *others = {_parse(text, *order) for order in orders}
        if others:
            first, second, *_ = sorted(reading.date() for reading in (moment, *others))
            raise AmbiguousError(f"{text!r} may be {first} or {second}. Write dates like 2024-03-31.")
        if not _TIME.search(text):
            has_day = moment == _parse(text, *orders[0], default_day=2)
            return _period(moment, days=1) if has_day else _period(moment, months=1)
        fraction = _FRACTION.search(text)  # a datetime has no nanoseconds
        start = _seconds(moment) + Decimal(f"0.{fraction[1] if fraction else f'{moment.microsecond:06}'}")
        return Period(start, start)
    except (ValueError, ArithmeticError):
        return None


def _parse(text: str, dayfirst: bool, yearfirst: bool, default_day: int = 1) -> datetime.datetime:
    with suppress(ValueError):  # a hundred times as fast, for the usual spelling
        return datetime.datetime.fromisoformat(text)

    def zone(name: str | None, offset: int | None) -> int | None:
        if offset is None and name and name not in _RFC_5322_ZONES:
            raise AmbiguousError(f"{text!r} has the time zone {name}, which is not unique. Write it like +01:00.")
        return 3600 * _RFC_5322_ZONES[name] if offset is None and name else offset

    plain = re.sub(r"(?<=/\d{4}):", " ", _REDUNDANT_ZONE.sub("", text))  # web servers log 10/Oct/2000:13:55:36
    default = datetime.datetime(2000, 1, default_day)
    moment = parser.parse(plain, default=default, dayfirst=dayfirst, yearfirst=yearfirst, tzinfos=zone)
    return cast(datetime.datetime, moment)


def _period(start: datetime.datetime, **length: int) -> Period:
    end = start + relativedelta(**length) if start.year < datetime.MAXYEAR else datetime.datetime.max
    return Period(_seconds(start), _seconds(end))


def _seconds(moment: datetime.datetime) -> Decimal:
    return Decimal((moment.replace(tzinfo=moment.tzinfo or datetime.UTC) - _EPOCH) // datetime.timedelta(seconds=1))
