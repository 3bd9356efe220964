"""Shows progress and the log, in a terminal, a file or a notebook. User text is never interpreted as markup."""

import html
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from typing import Any

from rich import progress as bars
from rich.console import Console
from rich.text import Text

from ddpipe.data.progress import Progress
from ddpipe.errors import printable


class PlainConsole(Console):
    def __init__(self, **options: Any) -> None:
        super().__init__(markup=False, highlight=False, emoji=False, **options)

    def render_str(self, text: str, **options: Any) -> Text:
        """Escape unprintable characters. Rich calls this for every string, including table cells."""
        return super().render_str(printable(text), **options)


err = PlainConsole(stderr=True, soft_wrap=True)


class LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        line = ("Warning: " if warning else "") + record.getMessage()
        if err.is_jupyter:  # where Rich's lines would not wrap, and stderr is shown in red
            print(printable(line), file=sys.stderr if warning else sys.stdout, flush=True)
        else:
            err.print(line, style="yellow" if warning else None)


def progress() -> AbstractContextManager[Progress]:
    """Show progress: a bar for each stage in a notebook or on a terminal, or else a line every ten seconds."""
    return _in_notebook() if err.is_jupyter else _on_terminal() if err.is_terminal else nullcontext(_as_lines())


@contextmanager
def _on_terminal() -> Iterator[Progress]:
    columns = bars.TextColumn("{task.description:12}", markup=False), bars.BarColumn()
    tasks: dict[str, bars.TaskID] = {}
    live = bars.Progress(*columns, bars.MofNCompleteColumn(), bars.TimeElapsedColumn(), console=err)

    def update(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            live.start()
            tasks[stage] = live.add_task(stage)
        live.update(tasks[stage], completed=done, total=total)

    try:
        yield update
    finally:
        if tasks:
            live.stop()


def _as_lines() -> Progress:
    printed: dict[str, float] = {}

    def update(stage: str, done: int, total: int) -> None:
        if done == total or stage not in printed or time.monotonic() - printed[stage] > 10:
            printed[stage] = time.monotonic()
            err.print(f"{stage}: {done:,} of {total:,}")

    return update


@contextmanager
def _in_notebook() -> Iterator[Progress]:
    """Rich's bars would need ipywidgets. These are plain HTML, which a saved notebook keeps too."""
    from IPython.display import HTML, DisplayHandle

    output, drawn, started, lines = DisplayHandle(), 0.0, dict[str, float](), dict[str, str]()

    def draw() -> None:
        nonlocal drawn
        (output.update if drawn else output.display)(HTML("".join(lines.values())))
        drawn = time.monotonic()

    def update(stage: str, done: int, total: int) -> None:
        now, is_new = time.monotonic(), stage not in started
        elapsed = timedelta(seconds=round(now - started.setdefault(stage, now)))
        lines[stage] = (
            f'<div><span style="display: inline-block; min-width: 11em">{html.escape(printable(stage))}</span> '
            f'<progress value="{done}" max="{total}"></progress> {done:,} of {total:,}, {elapsed}</div>'
        )
        if is_new or done == total or now - drawn > 0.5:  # Jupyter drops output that comes too fast
            draw()

    try:
        yield update
    finally:
        if lines:
            draw()
