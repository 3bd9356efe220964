"""A report's sections, its HTML and Markdown forms, and the charts that reports share. Users' text is always
escaped."""

import base64
import functools
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ddpipe.errors import printable
from ddpipe.recipe.ids import content_id, make_id
from ddpipe.store.files import file_id, replacing


@dataclass
class Section:
    title: str
    text: Sequence[str] = ()
    figure: Callable[[Any], None] | None = None
    """Draws on a matplotlib figure. It is called only if the figure is wanted."""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    prose: bool = False
    """Whether the cells hold passages of text, which are wrapped and aligned to the left."""

    @property
    def name(self) -> str:
        return re.sub(r"\W+", "-", self.title.lower())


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
        return {section.name: render(section.figure) for section in self.sections if section.figure}

    def figure_uri(self, section: Section) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.figures[section.name]).decode()}"

    @property
    def html(self) -> str:
        return self._render("page.html.jinja")

    def _repr_html_(self) -> str:
        """Jupyter calls this to display the report in a cell."""
        return self._render("report.html.jinja")

    def _render(self, template: str) -> str:
        import jinja2

        templates = jinja2.FileSystemLoader(Path(__file__).with_name("dashboards"))
        environment = jinja2.Environment(loader=templates, autoescape=True, trim_blocks=True, finalize=cell)
        return environment.get_template(template).render(report=self)

    @property
    def markdown(self) -> str:
        blocks = [f"# {_escaped(self.title)}", _table(list(self.facts), [list(self.facts.values())])]
        blocks += [f"**Warning:** {_escaped(warning)}" for warning in self.warnings]
        for section in self.sections:
            blocks += [f"## {_escaped(section.title)}", *map(_escaped, section.text)]
            if section.figure:
                blocks.append(f"![{section.name}]({self.figure_uri(section)})")
            if section.rows:
                blocks.append(_table(section.header, section.rows, section.prose))
        return "\n\n".join(blocks)

    def save(self, path: Path) -> Path:
        if not self.is_saved(path):
            page = self.html.encode()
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


def cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3f}"
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else printable(str(value))


def percent(part: float, whole: float = 1) -> str:
    return f"{part / whole:.1%}" if whole else "–"


def duration(seconds: float, shortest: float | None = None) -> str:
    """In the unit that suits `shortest`, if given, so that times that stand together share one."""
    scale = seconds if shortest is None else shortest
    size, unit = (1, "s") if scale < 120 else (60, "min") if scale < 3600 else (3600, "h")
    return f"{seconds / size:,.1f} {unit}"


def _escaped(value: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&!#~$@:\r\n]|(?<=www)\.", lambda found: f"&#{ord(found[0])};", cell(value))


def _table(header: Sequence[str], rows: Sequence[Sequence[object]], prose: bool = False) -> str:
    lines = [list(map(_escaped, row)) for row in (header, *rows)]
    lines.insert(1, ["---", *["---" if prose else "--:"] * (len(header) - 1)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


# Okabe and Ito's colours, which readers with colour blindness can tell apart, and two greys.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#555555", "#BBBBBB"]
_MOST_POINTS = 1000


def render(draw: Callable[[Any], None]) -> bytes:
    import matplotlib
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure
    from matplotlib.rcsetup import cycler

    style: Any = {
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": "#E4E7EB",
        "legend.frameon": False,
        "font.size": 9,
        "text.parse_math": False,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(9, 3.2), dpi=130, layout="constrained")
        draw(figure)
        png = io.BytesIO()
        canvas: Any = FigureCanvasAgg(figure)
        canvas.print_png(png)  # `savefig` would draw it twice
    return png.getvalue()


def short(number: float, _position: object = None) -> str:
    """1500000 as 1.5M."""
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if abs(number) >= size:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def binary(length: int) -> str:
    """A power of two in few characters: 4096 as 4Ki."""
    prefix, bits = divmod(length.bit_length() - 1, 10)
    return f"{2**bits}{['', 'Ki', 'Mi', 'Gi'][prefix]}"


def legend(figure: Any, axes: Any, title: str | None = None) -> None:
    handles = axes.containers or axes.lines
    labelled = [handle for handle in handles if not handle.get_label().startswith("_child")]
    figure.legend(
        labelled, [printable(handle.get_label()) for handle in labelled], loc="outside right upper", title=title
    )


def stacked_bars(axes: Any, labels: Sequence[object], series: Mapping[str, ArrayLike]) -> None:
    """The smallest series are merged when there are more than colours."""
    arrays = {name: np.asarray(values, float) for name, values in series.items()}
    if len(arrays) > len(COLOURS):
        kept = list(arrays)[: len(COLOURS) - 1]
        arrays = {name: arrays[name] for name in kept} | {"others": np.sum([*arrays.values()][len(kept) :], 0)}
    bottom = np.zeros(len(labels))
    for name, values in arrays.items():
        axes.bar(range(len(labels)), values, bottom=bottom, label=name)
        bottom = bottom + values
    axes.set_xticks(range(len(labels)), list(map(str, labels)), rotation=90 if len(labels) > 9 else 0)
    axes.set_ylim(0, 1.04 * (bottom.max() or 1))
    axes.yaxis.set_major_formatter(short)
    axes.grid(False, axis="x")


def length_axis(axis: Any, lengths: Sequence[int]) -> None:
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=2)
    axis.set_ticks(lengths, list(map(binary if axis.axis_name == "x" else str, lengths)))
    axis.set_ticks([], minor=True)


def length_colours(lengths: Sequence[int]) -> dict[int, Any]:
    import matplotlib

    return dict(zip(lengths, matplotlib.colormaps["viridis"](np.linspace(0.88, 0, len(lengths))), strict=True))


def lengths_by_step(axes: Any, lengths: ArrayLike) -> None:
    values = np.asarray(lengths)
    steps = np.unique(np.linspace(0, len(values) - 1, 4 * _MOST_POINTS).astype(int))
    colours = length_colours(np.unique(values).tolist())
    axes.scatter(steps, values[steps], c=[colours[length] for length in values[steps].tolist()], marker="|", s=60)
    length_axis(axes.yaxis, list(colours))
    axes.set(xlabel="step", ylabel="sequence length", ylim=(min(colours) / 1.5, max(colours) * 1.5))


def thinned(x: ArrayLike, y: ArrayLike, points: int = 300) -> tuple[Any, Any]:
    """Averages over even intervals, so that a million steps draw as fast as a thousand."""
    xs, ys = np.asarray(x, float), np.asarray(y, float)
    starts = np.unique(np.linspace(0, len(xs), points, endpoint=False).astype(int))
    sizes = np.diff(starts, append=len(xs))
    return np.add.reduceat(xs, starts) / sizes, np.add.reduceat(ys, starts) / sizes
