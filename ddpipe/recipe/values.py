"""The value types that settings are made of, and the base class of all settings."""

import difflib
import os
import re
import reprlib
import unicodedata
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

MOST_DIGITS = 100
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring = 2, 80
_POWER = re.compile(r"(?:(\d+)\s*\*\s*)?2\s*(?:\^|\*\*)\s*(\d{1,2})")
_DECIMAL = re.compile(r"(\d+(?:\.\d+)?(?:e\+?\d{1,2})?)\s*([a-z]*)")
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}


def _parse(value: Any, units: dict[str, int], examples: str) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{value} is not a number; write it like {examples}")
    if not isinstance(value, str):
        return value
    text = value.strip().lower().replace("_", "")
    if len(text) > MOST_DIGITS:
        raise ValueError(f"{reprlib.repr(value)} is too long for a number; write it like {examples}")
    if power := _POWER.fullmatch(text):
        return int(power[1] or 1) << int(power[2])
    if (number := _DECIMAL.fullmatch(text)) and number[2] in units:
        exact = Decimal(number[1]) * units[number[2]]
        if exact == int(exact):
            return int(exact)
    raise ValueError(f"{value!r} is not a whole positive number; write it like {examples}")


def parse_count(value: Any) -> Any:
    return _parse(value, _COUNTS, "524288, 2^19, 500M or 8.6B")


def _parse_bytes(value: Any) -> Any:
    return _parse(value, _COUNTS | _BYTES, "500MB or 50GB")


def absolute(path: str | Path, base: Path | None = None) -> Path:
    """Links stay as they are written: a file keeps its name and its neighbours, and a link may be repointed."""
    whole = (base or Path.cwd()).resolve() / os.path.expanduser(path)  # noqa: PTH111  (never raises)
    climbed = max((at + 1 for at, part in enumerate(whole.parts) if part == ".."), default=0)
    return Path(*whole.parts[:climbed]).resolve().joinpath(*whole.parts[climbed:])


def _power_of_two(value: int) -> int:
    if value & (value - 1):
        below = 1 << (value.bit_length() - 1)
        raise ValueError(f"{value} is not a power of two; use {below} or {2 * below}")
    return value


def _moderate(value: float) -> float:
    if value and not 1e-30 <= value <= 1e30:
        raise ValueError(f"{value:g} is out of range; use a number from 1e-30 to 1e30")
    return value


def _plain_name(value: str) -> str:
    value = unicodedata.normalize("NFC", value)  # macOS writes an accent as a character of its own
    if not re.fullmatch(r"\w[\w.+ -]{0,79}(?<! )", value):
        raise ValueError(
            f"{value!r} will name folders and runs, so it must be up to 80 letters, digits, spaces "
            "or . _ + -, and start with a letter or digit"
        )
    return value


Count = Annotated[int, Field(gt=0, lt=2**62), BeforeValidator(parse_count)]
Bytes = Annotated[int, Field(gt=0), BeforeValidator(_parse_bytes)]
Length = Annotated[int, Field(gt=0, le=2**20), BeforeValidator(parse_count), AfterValidator(_power_of_two)]
# Sums, products and ratios of these stay finite, in fp32 too.
Amount = Annotated[float, Field(ge=0), AfterValidator(_moderate)]
Positive = Annotated[float, Field(gt=0), AfterValidator(_moderate)]
Name = Annotated[str, AfterValidator(_plain_name)]


def form_fields(types: dict[str, str]) -> WithJsonSchema:
    """Where a mapping is one of several choices, Prefect's form has an editor only for keys that the schema names."""
    fields = {key: {"type": kind, "title": key, "position": at} for at, (key, kind) in enumerate(types.items())}
    return WithJsonSchema({"type": "object", "properties": fields})


class Settings(BaseModel):
    """Settings reject unknown keys. A field's docstring is its text in the manual and the UI."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if values is None:  # a section whose lines are all commented out
            return {}
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                near = difflib.get_close_matches(str(key).lower(), cls.model_fields, 1)
                hint = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown key {key!r}; {hint}")
        return values


def explain(error: ValidationError) -> str:
    """Returns a line for each invalid setting, which starts with its path."""
    lines = []
    for item in error.errors()[:20]:
        where = ".".join(str(part) for part in item["loc"] if "[" not in str(part))
        message = item["msg"].removeprefix("Value error, ")
        if item["type"] not in ("value_error", "missing"):
            message += f", not {_SHORT.repr(item['input']):.80}"
        message = message if len(message) < 600 else f"{message[:200]} ... {message[-300:]}"
        lines.append(f"{where:.200}: {message}" if where else message)
    return "\n".join(lines)
