"""The types, limits and errors that all readers share."""

import enum
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddpipe.data.tokenizer import Ids
from ddpipe.errors import UserError, printable
from ddpipe.store import hub

MAX_LEADING_REJECTS = 20_000
"""A file is refused if this many records at its start all lack the text field, or are all unreadable."""
MAX_RECORD_BYTES = 2**28
MAX_RECORD_VALUES = 10**7
"""A parsed value takes up to a hundred bytes, so a record's size alone does not bound its memory."""
SEPARATOR = "\n\n"
"""Comes between a record's text fields, and between the records of a group."""
CONVERSATION_FIELDS = "messages", "conversations", "conversation", "instruction"


@dataclass(frozen=True)
class File:
    address: str
    name: str
    """Its path under its source's folder."""
    size: int
    stamp: str
    """Changes whenever the content may have."""

    @property
    def immutable(self) -> bool:
        """Whether the file is immutable, as at a commit on the hub. Its stamp is then a hash of its content."""
        return self.address.startswith(hub.SCHEME)


@dataclass(frozen=True)
class Part:
    """A file, or a range of a large one."""

    file: File
    bytes: tuple[int, int] | None = None
    """For line formats, the part has the lines that start in this range. For Parquet, its row groups lie here."""
    row_groups: tuple[int, int] | None = None
    sidecars: tuple[File, ...] = ()
    """A token file's index, or the next file when documents run across files."""
    follows: bool = False
    """Whether this token file continues the previous one, which then owns the document that spans both."""


class Rejected(enum.Enum):
    """Why a record did not become a document."""

    empty = enum.auto()
    filtered = enum.auto()
    null = enum.auto()
    missing = enum.auto()
    not_text = enum.auto()
    invalid_json = enum.auto()
    invalid_utf8 = enum.auto()
    lone_surrogate = enum.auto()
    wrong_columns = enum.auto()
    not_conversation = enum.auto()
    no_assistant_turn = enum.auto()
    rejected_by_template = enum.auto()


@dataclass(frozen=True)
class Conversation:
    """What a chat template renders."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None

    @property
    def text(self) -> str:
        return SEPARATOR.join(message["content"] for message in self.messages)


Records = Generator[tuple[int, str | Conversation | Ids | Rejected | None], None, None]
"""Each record with its line number, or else its position from 1. None stands for a blank line, which is skipped."""


def too_large(file: File, record_number: int | str) -> UserError:
    return UserError(
        f"{file.address}, record {record_number}, is over the limit of {MAX_RECORD_BYTES >> 20} MiB. "
        "Split it into several documents, or remove it."
    )


def check_value_count(record: bytes | str, separators: bytes, file: File, record_number: int) -> None:
    """Refuses a record with too many values, counted as the `separators` outside its quoted strings."""
    if len(record) <= MAX_RECORD_VALUES:
        return
    values, quoted, escaping = 0, False, b""
    for start in range(0, len(record), 2**22):
        piece = record[start : start + 2**22]
        piece = escaping + (piece.encode(errors="replace") if isinstance(piece, str) else piece)
        piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        codes, escaping = np.frombuffer(piece + b" ", np.uint8), b"\\" * piece.endswith(b"\\")
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ quoted
        values, quoted = values + sum(map(codes[~inside].tobytes().count, separators)), inside[-1]
        if values > MAX_RECORD_VALUES:
            raise UserError(
                f"{file.address}, record {record_number}, is over the limit of {MAX_RECORD_VALUES:,} values. "
                "Write each document as a separate record, without its large lists, or remove the record."
            )


class NoSuchFieldError(UserError):
    def __init__(self, file: File, field: str, found: Sequence[str], hint: str = "") -> None:
        super().__init__(file, field, found, hint)
        self.file, self.field, self.found, self.hint = file, field, found, hint

    def __str__(self) -> str:
        listed = ", ".join(repr(name[:60]) for name in self.found[:40]) or "none"
        remedy = f"Set the source's text_field{self.hint}."
        if chats := [name for name in CONVERSATION_FIELDS if name in self.found]:
            remedy += f" {for_conversations(chats[0])}"
        return printable(f"{self.file.address} has no field {self.field!r}. Its fields are: {listed}. {remedy}")


def for_conversations(field: str) -> str:
    return f"To read conversations, give the source `messages_field: {field}`."


def as_text(value: Any) -> str | Rejected:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return Rejected.invalid_utf8
    if isinstance(value, str):
        return value
    return Rejected.null if value is None else Rejected.not_text


def join_texts(texts: Sequence[str | Rejected]) -> str | Rejected:
    """Joins a record's text fields. Those that are blank, null or missing are skipped."""
    if len(texts) == 1:
        return texts[0]
    present = [text for text in texts if text not in (Rejected.null, Rejected.missing)] or texts
    if reasons := [text for text in present if isinstance(text, Rejected)]:
        return reasons[0]
    return SEPARATOR.join(text for text in present if isinstance(text, str) and text.strip())


def reject_surrogates(text: str | Conversation | Rejected, reason: Rejected) -> str | Conversation | Rejected:
    """Rejects a text that holds a lone surrogate, which would make the tokenizer fail on its whole batch."""
    try:
        if isinstance(text, str):
            text.encode()
    except UnicodeEncodeError:
        return reason
    return text
