"""What every reader is given, and what it gives back."""

import enum
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddpipe.data.tokenizer import Ids
from ddpipe.errors import UserError
from ddpipe.store import hub

HOPELESS = 20_000
"""A file that starts with so many records which lack the field, or cannot be read, is given up."""
MAX_RECORD_BYTES = 2**28
MAX_RECORD_VALUES = 10**7
"""Parsing takes up to a hundred bytes for each, so a record's size alone does not bound its memory."""


@dataclass(frozen=True)
class File:
    address: str
    name: str
    """Its path under its source's folder."""
    size: int
    stamp: str
    """Changes whenever the content may have."""

    @property
    def pinned(self) -> bool:
        """Whether it cannot change, and its stamp is a hash of its content."""
        return self.address.startswith(hub.SCHEME)


@dataclass(frozen=True)
class Part:
    """A file, or a range of a large one."""

    file: File
    bytes: tuple[int, int] | None = None
    """Of JSON lines, the lines that start in this range. Of Parquet, where its row groups lie."""
    row_groups: tuple[int, int] | None = None
    sidecars: tuple[File, ...] = ()
    """A token file's index, or the next file when documents run across files."""
    follows: bool = False
    """Whether the file before takes the document that this one starts in the middle of."""


class Rejected(enum.Enum):
    """Why a record is no document."""

    empty = enum.auto()
    filtered = enum.auto()
    null = enum.auto()
    missing = enum.auto()
    not_text = enum.auto()
    invalid_json = enum.auto()
    invalid_utf8 = enum.auto()
    lone_surrogate = enum.auto()
    wrong_columns = enum.auto()


Records = Generator[tuple[int, str | Ids | Rejected | None], None, None]
"""Each record with its number, which is its line or counts from 1. None is a line that holds no record."""


def too_large(file: File, record_number: int | str) -> UserError:
    return UserError(
        f"{file.address}, record {record_number}, is over the limit of {MAX_RECORD_BYTES >> 20} MiB. "
        "Split it into several documents, or remove it."
    )


def check_values(record: bytes | str, marks: bytes, file: File, record_number: int) -> None:
    """Refuse a record with too many `marks`, which part its values, outside its quoted strings."""
    if len(record) <= MAX_RECORD_VALUES:
        return
    values, quoted, escaping = 0, False, b""
    for start in range(0, len(record), 2**22):
        piece = record[start : start + 2**22]
        piece = escaping + (piece.encode(errors="replace") if isinstance(piece, str) else piece)
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        codes, escaping = np.frombuffer(piece + b" ", np.uint8), b"\\" * piece.endswith(b"\\")
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ quoted
        values, quoted = values + sum(map(codes[~inside].tobytes().count, marks)), inside[-1]
        if values > MAX_RECORD_VALUES:
            raise UserError(
                f"{file.address}, record {record_number}, is over the limit of {MAX_RECORD_VALUES:,} values. "
                "Write each document as a record of its own, without such fields, or remove it."
            )


class NoSuchFieldError(UserError):
    def __init__(self, file: File, field: str, found: Sequence[str], otherwise: str = "") -> None:
        super().__init__(file, field, found, otherwise)
        self.file, self.field, self.found, self.otherwise = file, field, found, otherwise

    def __str__(self) -> str:
        listed = ", ".join(repr(name[:60]) for name in self.found[:40]) or "none"
        return (
            f"{self.file.address} has no field {self.field!r}. Its fields are: {listed}. "
            f"Set the source's text_field{self.otherwise}."
        )


def as_text(value: Any) -> str | Rejected:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return Rejected.invalid_utf8
    if isinstance(value, str):
        return value
    return Rejected.null if value is None else Rejected.not_text


def well_formed(text: str | Rejected, otherwise: Rejected) -> str | Rejected:
    """For text from a decoder that lets surrogates through, one of which would fail a whole batch."""
    try:
        if isinstance(text, str):
            text.encode()
    except UnicodeEncodeError:
        return otherwise
    return text
