"""A report's sections, and its HTML and Markdown forms. Users' text is always escaped."""

import base64
import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

from rich.cells import cell_len

from ddpipe.recipe.ids import content_id, make_id
from ddpipe.report.figures import Figure
from ddpipe.report.numbers import cell
from ddpipe.store.files import file_id, replacing

_LONGEST_UNWRAPPED = 20
"""A cell of up to so many characters stays on one line."""


@dataclass(frozen=True)
class Linked:
    """A cell that has links on a page. Elsewhere it is only its text."""

    text: str
    links: Mapping[str, Path | str]
    """Files or web addresses, by the words to click on."""

    def __str__(self) -> str:
        return self.text


@dataclass
class Section:
    title: str
    text: Sequence[str] = ()
    figure: Figure | None = None
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    prose: bool = False
    """Whether the cells hold passages of text, which are wrapped and aligned to the left."""

    @property
    def name(self) -> str:
        return re.sub(r"\W+", "-", self.title.lower())

    @functools.cached_property
    def column_widths(self) -> list[int]:
        """The least that each column needs, in characters. Headers and long cells wrap."""
        columns = [[*name.split(), *map(cell, cells)] for name, *cells in zip(self.header, *self.rows, strict=True)]
        return [min(max(map(cell_len, texts)), _LONGEST_UNWRAPPED) for texts in columns]

    @property
    def table_width(self) -> int:
        """In characters. With less room than this, a page shows each row as a card."""
        return 30 * len(self.header) if self.prose else sum(width + 2 for width in self.column_widths)


@dataclass
class Report:
    title: str
    facts: dict[str, object]
    sections: list[Section]
    warnings: Sequence[str] = field(default_factory=list)
    inputs: str | None = None
    """An id of all that it is made from. With one, a page that is saved already is not drawn again."""

    @functools.cached_property
    def figures(self) -> dict[str, bytes]:
        """PNG files by name."""
        return {section.name: section.figure.picture.png for section in self.sections if section.figure}

    @property
    def html(self) -> str:
        return self._render("page.html.jinja")

    def _repr_html_(self) -> str:
        """Jupyter calls this to display the report in a cell."""
        return self._render("report.html.jinja")

    def _render(self, template: str, folder: Path = Path()) -> str:
        """Links to files are relative to `folder`, so they survive when the workspace is moved or served."""
        import jinja2

        def href(target: Path | str) -> str:
            return quote(os.fsencode(os.path.relpath(target, folder))) if isinstance(target, Path) else target

        templates = jinja2.FileSystemLoader(Path(__file__).with_name("dashboards"))
        environment = jinja2.Environment(loader=templates, autoescape=True, trim_blocks=True, finalize=cell)
        environment.filters |= {"href": href, "data_uri": _data_uri}
        environment.tests["long"] = lambda value: cell_len(cell(value)) > _LONGEST_UNWRAPPED
        environment.tests["sparkline"] = re.compile("[▁-█]+").fullmatch
        return environment.get_template(template).render(report=self)

    @property
    def markdown(self) -> str:
        blocks = [f"# {escape_markdown(self.title)}", _table(list(self.facts), [list(self.facts.values())])]
        blocks += [f"**Warning:** {escape_markdown(warning)}" for warning in self.warnings]
        for section in self.sections:
            blocks += [f"## {escape_markdown(section.title)}", *map(escape_markdown, section.text)]
            if section.figure:
                png, notes = section.figure.picture
                blocks += [f"![{section.name}]({_data_uri(png)})", *map(escape_markdown, notes)]
            if section.rows:
                blocks.append(_table(section.header, section.rows, section.prose))
        return "\n\n".join(blocks)

    def save(self, path: Path) -> Path:
        if not self.is_saved(path):
            page = self._render("page.html.jinja", path.parent).encode()
            with replacing(path) as scratch:
                scratch.write_bytes(page)
            if self.inputs:
                with replacing(_stamp_file(path)) as scratch:
                    scratch.write_text(self._stamp(content_id(page)))
        return path

    def is_saved(self, path: Path) -> bool:
        """Whether the file is the page that the same code made from the same inputs."""
        if not (self.inputs and _stamp_file(path).is_file()):
            return False
        return _stamp_file(path).read_bytes() == self._stamp(file_id(path)).encode()

    def _stamp(self, page_id: str | None) -> str:
        return make_id(self.inputs, _code_id(), page_id)


def _stamp_file(page: Path) -> Path:
    return page.with_name(f".{page.name}.stamp")


@functools.cache
def _code_id() -> str:
    """Changes with the code, the template and the library that draw reports."""
    folder = Path(__file__).parent
    files = sorted([*folder.glob("*.py"), *folder.glob("dashboards/*.*")])
    return make_id(version("matplotlib"), list(map(file_id, files)))


def _data_uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def escape_markdown(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!#~$@:\r\n]|(?<=www)\.", lambda found: f"&#{ord(found[0])};", cell(value))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], prose: bool = False) -> str:
    lines = [list(map(escape_markdown, row)) for row in (header, *rows)]
    lines.insert(1, ["---", *["---" if prose else "--:"] * (len(header) - 1)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
