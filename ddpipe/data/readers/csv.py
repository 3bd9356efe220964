"""Reads CSV and TSV files, as programs and spreadsheets write them."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from typing import NamedTuple

from ddpipe.data.readers.conversations import conversation_of
from ddpipe.data.readers.fields import ABSENT, Fields
from ddpipe.data.readers.records import (
    MAX_RECORD_BYTES,
    File,
    NoSuchFieldError,
    Part,
    Records,
    Rejected,
    check_value_count,
    join_texts,
    reject_surrogates,
    too_large,
)
from ddpipe.data.readers.streams import HEAD_BYTES, Stream
from ddpipe.errors import UserError

log = logging.getLogger(__name__)

DELIMITERS = ",\t;|"
_MAX_TITLE_LINES = 20
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class Header(NamedTuple):
    line: int
    """Counted from 0. With no header it is -1, and `names` are the columns' numbers."""
    delimiter: str
    names: list[str]
    column: int


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=delimiter), [])]


def _lines_of(head: bytes) -> list[str]:
    return head.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n").split("\n")


def _find_header(head: bytes, field: str) -> Header | None:
    """Finds the first line that has the field among its cells. Title lines may come before it."""
    lines = _lines_of(head)[:_MAX_TITLE_LINES]
    for number, line in enumerate(lines):
        for delimiter in sorted(DELIMITERS, key=line.count, reverse=True):
            names = _cells(line, delimiter)
            folded = [name.casefold() for name in names]
            if field.casefold() not in folded:
                continue
            # A title has fewer cells than a header. If a line above has as many, this line is data.
            filled = [sum(map(bool, _cells(earlier, delimiter))) for earlier in lines[: number + 1]]
            if max(filled[:-1], default=0) < filled[-1]:
                column = names.index(field) if field in names else folded.index(field.casefold())
                return Header(number, delimiter, names, column)
    return None


def _header_by_position(head: bytes, field: str) -> Header | None:
    """Takes a numeric `field` as a column's position in a file with no header.

    Returns None if the first row has that number above a column of text: pandas names its columns so by default.
    """
    delimiter, [first, *rest] = _first_rows(head)
    below = [row[first.index(field)] for row in rest if field in first and len(row) == len(first)]
    named = 2 * sum(not _NUMBER.fullmatch(cell) for cell in below) > len(below)
    if named or field not in (numbers := [str(number + 1) for number in range(len(first))]):
        return None
    return Header(-1, delimiter, numbers, numbers.index(field))


def _first_rows(head: bytes) -> tuple[str, list[list[str]]]:
    """Returns the likeliest delimiter, and the first 50 rows as it splits them."""
    lines = [line + "\n" for line in itertools.dropwhile(lambda line: not line.strip(), _lines_of(head))]
    csv.field_size_limit(MAX_RECORD_BYTES)

    def rows(delimiter: str) -> list[list[str]]:
        found = itertools.islice(filter(None, csv.reader(lines, delimiter=delimiter)), 50)
        return [[cell.strip() for cell in row] for row in found] or [[]]

    def score(delimiter: str) -> tuple[bool, int, bool, int]:
        """Ranks a delimiter. Commas in prose vary in number from row to row, and have a space after them."""
        widths = [len(row) for row in rows(delimiter)]
        return widths[0] > 1, widths.count(widths[0]), f"{delimiter} " not in "".join(lines[:1]), widths[0]

    delimiter = max(DELIMITERS, key=score)
    return delimiter, rows(delimiter)


def check_header(head: bytes, field: str, file: File) -> None:
    """Asks the user if `field`, which `init` took from the first row, may be a document and not a column's name."""
    first, *rest = _first_rows(head)[1]
    if field not in first or field.isdigit():
        return
    question = (
        f"{file.address} may have no header: its first row has {field[:60]!r} in the column with the most text. "
        f"If that row is data, give the column's number: --text-field {first.index(field) + 1}. "
        "If it is a header, give --text-field the column's name."
    )
    repeats = any(top and top == cell for row in rest if row != first for top, cell in zip(first, row, strict=False))
    is_sentence = len(field.split()) > 2 or len(field) > 40 or field.endswith(tuple(".!?。"))
    if repeats or is_sentence or any(map(_NUMBER.fullmatch, first)):
        raise UserError(question)
    if " " in field:  # such as "Review Text", which is probably a name
        log.warning(question)


def is_table(head: bytes, field: str) -> bool:
    """Detects a CSV under another suffix. Prose may start with "Text, images", so the rows must fit the header."""
    first_line = head.partition(b"\n")[0]
    if not any(delimiter in first_line for delimiter in DELIMITERS.encode()):
        return False
    header = _find_header(first_line, field)
    if not header or len(header.names) == 1:
        return False
    csv.field_size_limit(MAX_RECORD_BYTES)
    rows = [row for row in itertools.islice(csv.reader(_lines_of(head), delimiter=header.delimiter), 50) if row]
    complete = rows[:-1] if len(head) > HEAD_BYTES // 2 and len(rows) > 1 else rows  # the head may end in mid-row
    return len(rows) > 1 and {len(row) for row in complete} == {len(header.names)}


def _header_with(head: bytes, field: str, file: File) -> Header:
    header = (field.isdigit() and _header_by_position(head, field)) or _find_header(head, field)
    if not header:
        found = _first_rows(head)[1][0]
        raise NoSuchFieldError(file, field, found, ": a name, or with no header the column's number, from 1")
    if header.names.count(header.names[header.column]) > 1:
        raise UserError(f"{file.address} has two columns named {field!r}. Rename one.")
    return header


def first_csv_records(head: bytes) -> list[dict[str, str]]:
    """The first row is taken for the header. If there is no other, it is a record too."""
    names, *rows = _first_rows(head)[1]
    return [dict(zip(names, row, strict=False)) for row in rows or [names]]


def read_csv(stream: Stream, part: Part, names: list[str], quoted: bool, fields: Fields | None, chat: bool) -> Records:
    head = stream.peek(HEAD_BYTES)
    headers = [_header_with(head, name, part.file) for name in names]
    header = headers[0]
    if any(other.line != header.line for other in headers):
        raise UserError(f"{part.file.address} has no header row with all of {names}. Check the source's text_field.")
    csv.field_size_limit(MAX_RECORD_BYTES)
    width = len(header.names)
    rows = csv.reader(
        itertools.islice(_lines(stream, part), header.line + 1, None),
        # A single column has no delimiter, so use one that text does not contain.
        delimiter=header.delimiter if width > 1 else "\x1f",
        quoting=csv.QUOTE_MINIMAL if quoted and not _is_unquoted_tsv(head, header) else csv.QUOTE_NONE,
        skipinitialspace=f"{header.delimiter} " in _lines_of(head)[header.line] and header.line >= 0,
        strict=True,
    )
    line, columns = header.line + 2, {name.casefold(): at for at, name in enumerate(header.names)}
    wanted = [columns.get(name.casefold()) for name in fields.names] if fields else []
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and (cells != header.names or header.line < 0):  # `cat` repeats the header
                if len(row) < width or any(row[width:]):
                    yield line, Rejected.wrong_columns
                elif fields and not fields.keeps(
                    [ABSENT if at is None else cells[at] for at in wanted], header.names.copy
                ):
                    yield line, Rejected.filtered
                elif chat:
                    yield (
                        line,
                        conversation_of(names[0].casefold(), {name: row[at] for name, at in columns.items()}.get),
                    )
                else:
                    text = join_texts([row[each.column] for each in headers])
                    yield line, reject_surrogates(text, Rejected.invalid_utf8)
            line = header.line + 2 + rows.line_num
    except csv.Error as error:
        if "limit" in str(error):
            raise too_large(part.file, line) from None
        raise UserError(
            f"{part.file.address}, line {line}: a quoted cell is not closed properly ({error}), so the start of "
            "the next row cannot be found. Fix the quotes, or set `format: tsv` if the file has no quoting."
        ) from None


def _is_unquoted_tsv(head: bytes, header: Header) -> bool:
    """Detects a TSV with no quoting, as many programs write it. A text in it may start with a literal quote."""
    if header.delimiter != "\t":
        return False
    lines = list(filter(None, _lines_of(head)[max(0, header.line) : -1]))
    every_line_is_a_row = all(line.count("\t") == len(header.names) - 1 for line in lines) and b'""' not in head
    try:
        rows = list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error) or every_line_is_a_row
    return every_line_is_a_row and len(rows) < len(lines)


def _lines(stream: Stream, part: Part) -> Iterator[str]:
    text = io.TextIOWrapper(stream, "utf-8", "surrogateescape")
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_BYTES + 1), ""), 1):
        if len(line) > MAX_RECORD_BYTES:
            raise too_large(part.file, number)
        check_value_count(line, DELIMITERS.encode(), part.file, number)
        if line != "\x1a":
            yield line.removeprefix("\ufeff")
