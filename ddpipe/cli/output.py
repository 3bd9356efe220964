"""Terminal output. Results go to stdout, progress and logs to stderr. User text is never interpreted as markup."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import orjson
from rich import box
from rich import progress as bars
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ddpipe.data.progress import Progress
from ddpipe.errors import printable

if TYPE_CHECKING:
    from ddpipe.report import Report

REJECTED = 3
"""The exit status when a model was trained and then rejected."""


class _Console(Console):
    def render_str(self, text: str, **options: Any) -> Text:
        """Escape unprintable characters. Rich calls this for every string, including table cells."""
        return super().render_str(printable(text), **options)


out = _Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160)
err = _Console(markup=False, highlight=False, emoji=False, stderr=True, soft_wrap=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        err.print(("Warning: " if warning else "") + record.getMessage(), style="yellow" if warning else None)


def start_logging() -> None:
    logger = logging.getLogger("ddpipe")
    logger.handlers = [_Handler()]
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


def table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> Table:
    """A table with left-aligned labels in its first column and right-aligned values in the rest."""
    result = Table(title=title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, pad_edge=False)
    for number, name in enumerate(header):
        result.add_column(name, justify="right" if number else "left", overflow="fold")
    for row in rows:
        result.add_row(*(f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row))
    return result


def render_report(report: "Report", *titles: str) -> Iterator[RenderableType]:
    """Render a report for the terminal, without its figures. With `titles`, only those sections."""
    from ddpipe.report.page import cell

    yield "\n".join(f"{name + ':':18} {cell(value)}" for name, value in report.facts.items()) + "\n"
    for section in report.sections:
        if (section.text or section.rows) and (section.title in titles or not titles):
            yield Text(section.title, style="bold")
            yield from section.text
            yield table(section.header, [list(map(cell, row)) for row in section.rows]) if section.rows else ""


@contextmanager
def progress() -> Iterator[Progress]:
    """Show progress: a bar for each stage on a terminal, or else a line every ten seconds."""
    columns = bars.TextColumn("{task.description:12}", markup=False), bars.BarColumn()
    tasks: dict[str, bars.TaskID] = {}
    printed: dict[str, float] = {}
    live = bars.Progress(*columns, bars.MofNCompleteColumn(), bars.TimeElapsedColumn(), console=err)

    def update(stage: str, done: int, total: int) -> None:
        if err.is_terminal:
            if stage not in tasks:
                live.start()
                tasks[stage] = live.add_task(stage)
            live.update(tasks[stage], completed=done, total=total)
        elif done == total or stage not in printed or time.monotonic() - printed[stage] > 10:
            printed[stage] = time.monotonic()
            err.print(f"{stage}: {done:,} of {total:,}")

    try:
        yield update
    finally:
        if tasks:
            live.stop()
