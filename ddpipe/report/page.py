"""A report's parts, and its forms. Users' text is escaped in each."""

import base64
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ddpipe.report.figures import render
from ddpipe.storage import replacing


@dataclass
class Section:
    title: str
    text: Sequence[str] = ()
    figure: Callable[[Any], None] | None = None
    """Draws on a matplotlib figure. It is called only if the figure is wanted."""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()

    @property
    def name(self) -> str:
        return re.sub(r"\W+", "-", self.title.lower())


@dataclass
class Report:
    title: str
    facts: dict[str, object]
    sections: list[Section]
    warnings: Sequence[str] = field(default_factory=list)

    @functools.cached_property
    def figures(self) -> dict[str, bytes]:
        """PNG files by name."""
        return {section.name: render(section.figure) for section in self.sections if section.figure}

    def figure_uri(self, section: Section) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.figures[section.name]).decode()}"

    @property
    def html(self) -> str:
        import jinja2

        templates = jinja2.FileSystemLoader(Path(__file__).with_name("dashboards"))
        environment = jinja2.Environment(loader=templates, autoescape=True, trim_blocks=True)
        environment.filters["cell"] = cell
        return environment.get_template("report.html.jinja").render(report=self)

    @property
    def markdown(self) -> str:
        blocks = [f"# {_escaped(self.title)}", _table(list(self.facts), [list(self.facts.values())])]
        blocks += [f"**Warning:** {_escaped(warning)}" for warning in self.warnings]
        for section in self.sections:
            blocks += [f"## {_escaped(section.title)}", *map(_escaped, section.text)]
            if section.figure:
                blocks.append(f"![{section.name}]({self.figure_uri(section)})")
            if section.rows:
                blocks.append(_table(section.header, section.rows))
        return "\n\n".join(blocks)

    def save(self, path: Path) -> Path:
        with replacing(path) as scratch:
            scratch.write_text(self.html, "utf-8")
        return path


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}"
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def percent(part: float, whole: float = 1) -> str:
    return f"{part / whole:.1%}" if whole else "–"


def duration(seconds: float, shortest: float | None = None) -> str:
    """In the unit that suits `shortest`, if given, so that times that stand together share one."""
    scale = seconds if shortest is None else shortest
    size, unit = (1, "s") if scale < 120 else (60, "min") if scale < 3600 else (3600, "h")
    return f"{seconds / size:,.1f} {unit}"


def _escaped(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!#~$@:\r\n]|(?<=www)\.", lambda found: f"&#{ord(found[0])};", cell(value))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [list(map(_escaped, row)) for row in (header, *rows)]
    lines.insert(1, ["---", *["--:"] * (len(header) - 1)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
