"""Turns a condition of a source's `where` into a predicate on a field's value."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ddpipe.data.readers.values import AmbiguousError, Period, date_of, number_as_date, number_of, text_of

Predicate = Callable[[Any], bool]

_LOCALIZED_NUMBER = re.compile(r"\s*[-+]?\d[\d,.'\s]*")
_STARTS_WITH_YEAR = re.compile(r"[12]\d{3}(?!\d)")  # such as the name 2024-03-01.txt, which sorts well as a text
# YAML reads a bare `no` as false, even where it means Norwegian.
_BOOLEAN_WORDS = {True: ("true", "yes", "on", "1"), False: ("false", "no", "off", "0")}


def predicate(condition: Any) -> Predicate:
    """A list passes if any of its elements does, and so passes `not` only if none of them is excluded."""
    if isinstance(condition, dict):
        ends = [_range_end(condition[end], end == "min") for end in ("min", "max") if end in condition]
        in_range = _on_any_element(lambda value: not _is_empty(value) and all(end(value) for end in ends))
        excluded = predicate(condition["not"]) if "not" in condition else lambda _: False
        return lambda value: (not ends or in_range(value)) and not excluded(value)
    return _on_any_element(_one_of(condition if isinstance(condition, list) else [condition]))


def _on_any_element(passes: Predicate) -> Predicate:
    return lambda value: any(map(passes, value or [None])) if type(value) is list else passes(value)


def _is_empty(value: Any) -> bool:
    return value is None or value != value or value == ""


def _one_of(options: list[Any]) -> Predicate:
    texts = {text_of(option) for option in options if type(option) is str}
    # A quoted number is a text, as 007 is, unless it is too large for a recipe to hold it in any other way.
    numbers = {
        number
        for option in options
        if (number := number_of(option)) is not None and (type(option) is not str or abs(number) >= 2**63)
    }
    boolean_words = {word for option in options if isinstance(option, bool) for word in _BOOLEAN_WORDS[option]}
    periods: list[Period] = []
    for text in texts:
        with suppress(AmbiguousError):  # it still matches the same spelling
            periods += filter(None, [date_of(text)])

    def passes(value: Any) -> bool:
        if _is_empty(value):
            return None in options or value in texts
        text = str(value).lower() if isinstance(value, bool) else text_of(value)
        if text in texts or (numbers and number_of(value) in numbers) or text.lower() in boolean_words:
            return True
        date = _as_date(value) if periods else None
        return bool(date and any(date.start >= each.start and not each.ends_before(date.start) for each in periods))

    return passes


def _as_date(value: Any) -> Period | None:
    return date_of(value) if (number := number_of(value)) is None else number_as_date(number)


def _range_end(end: str | float, is_min: bool) -> Predicate:
    """Compares as dates if either side is one, as numbers if both are, and otherwise as texts."""
    number, period, text = number_of(end), _as_date(end), text_of(end)
    is_date = bool(period) and isinstance(end, str) and (number is None or len(end) == 4)  # "2023" is a year

    def passes(value: Any) -> bool:
        found = number_of(value)
        date = _as_date(value) if is_date else date_of(value) if found is None and number is not None else None
        if date and period:
            return date.start >= period.start if is_min else not period.ends_before(date.start)
        if found is not None and number is not None:
            return found >= number if is_min else found <= number
        if date or (is_date and not all(map(_STARTS_WITH_YEAR.match, (text, text_of(value))))):
            if not re.search("[1-9]", text_of(value)):  # such as "unknown" or 0000-00-00
                return False
            raise AmbiguousError(
                f"only one of {text_of(value)[:40]!r} and {end!r} is clearly a date. Write both like 2024-03-31."
            )
        if isinstance(end, str):
            return text_of(value) >= text if is_min else text_of(value)[: len(text)] <= text
        if isinstance(value, str) and _LOCALIZED_NUMBER.fullmatch(value):
            raise AmbiguousError(f"it is not clear which number {value[:40]!r} is. Save it like 1250.5.")
        return False

    return passes
