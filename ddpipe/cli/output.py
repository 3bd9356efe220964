"""Terminal output. Results go to stdout, progress and logs to stderr. User text is never interpreted as markup."""

import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import orjson
from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from ddpipe.console import LogHandler, PlainConsole, err

if TYPE_CHECKING:
    from ddpipe.report import Report

REJECTED = 3
"""The exit status when a model was trained and then rejected."""


out = PlainConsole(width=None if sys.stdout.isatty() else 160)


def start_logging() -> None:
    logger = logging.getLogger("ddpipe")
    logger.handlers = [LogHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False


def fail(message: str, status: int = 2) -> NoReturn:
    err.print(f"Error: {message}", style="red")
    raise SystemExit(status)


def fail_if_rejected(reason: str | None) -> None:
    if reason:
        fail(reason, REJECTED)


def print_result(as_json: bool, result: Mapping[str, Any], *renderables: RenderableType) -> None:
    """Print a command's result, as JSON or as the given text and tables."""
    if as_json:
        sys.stdout.buffer.write(orjson.dumps(result, default=str, option=orjson.OPT_NON_STR_KEYS) + b"\n")
        sys.stdout.flush()
    else:
        for item in renderables:
            out.print(item, soft_wrap=isinstance(item, str))


def json_of(result: NamedTuple) -> dict[str, Any]:
    """Fields that have a default are left out where they do not apply."""
    return {
        key: value for key, value in result._asdict().items() if value is not None or key not in result._field_defaults
    }


def table(
    header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None, prose: bool = False
) -> Table:
    """A table with left-aligned labels in its first column. The rest is right-aligned, unless it is `prose`."""
    result = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for number, name in enumerate(header):
        result.add_column(name, justify="right" if number and not prose else "left", overflow="fold")
    for row in rows:
        result.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    return result


def render_report(report: "Report", *titles: str) -> Iterator[RenderableType]:
    """Render a report for the terminal, without its figures. With `titles`, only those sections."""
    from ddpipe.report.numbers import cell

    yield "\n".join(f"{name + ':':18} {cell(value)}" for name, value in report.facts.items()) + "\n"
    for section in report.sections:
        if (section.text or section.rows) and (section.title in titles or not titles):
            yield Text(section.title, style="bold")
            yield from section.text
            rows = [list(map(cell, row)) for row in section.rows]
            yield table(section.header, rows, prose=section.prose) if rows else ""
