"""Figures, and the charts that reports share.

A figure is a row of panels. On a page each panel is an image that fits a phone's width, so that a narrow window stacks
them, and the legend is text, so that the browser wraps names and finds a font for any script. For Markdown and MLflow
the same panels are drawn as one image, with the legend in it.
"""

import functools
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ddpipe.errors import printable
from ddpipe.report.numbers import binary, short

# Okabe and Ito's colours, which readers with colour blindness can tell apart, and two greys.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#555555", "#BBBBBB"]
_MOST_POINTS = 1000
_WIDTH, _HEIGHT = 4.4, 2.8  # of a panel, in inches
_LONGEST_TICK, _LONGEST_ENTRY = 16, 80  # in characters
_IN_THE_FONT = re.compile(r"[ -~¡-ɏΑ-ΡΣ-ωЀ-џ]*")
"""Latin, Greek and Cyrillic. matplotlib's own font draws boxes for most other scripts."""

Panel = Callable[[Any], object]
"""Draws on matplotlib axes. What it gives a `label` goes into the legend."""


class Drawing(NamedTuple):
    panels: list[bytes]
    legend: dict[str, str]
    """The colour of each name."""


class Picture(NamedTuple):
    png: bytes
    notes: list[str]


@dataclass
class Figure:
    """It is drawn only when it is wanted."""

    panels: Sequence[Panel]
    legend_title: str | None = None
    notes: Sequence[str] = ()

    @functools.cached_property
    def drawing(self) -> Drawing:
        """For a page."""
        panels, legend = [], dict[str, str]()
        for draw in self.panels:
            with _canvas(_WIDTH, dpi=180) as figure:
                draw(axes := figure.subplots())
                legend |= dict(_legend_entries(axes))
                panels.append(_png(figure))
        return Drawing(panels, legend)

    @functools.cached_property
    def picture(self) -> Picture:
        """As one image."""
        from matplotlib.patches import Patch

        with _canvas(max(8, _WIDTH * len(self.panels)), dpi=130) as figure:
            legend: dict[str, str] = {}
            for draw, axes in zip(self.panels, figure.subplots(1, len(self.panels), squeeze=False)[0], strict=True):
                draw(axes)
                legend |= dict(_legend_entries(axes))
            labels, notes = _drawable(legend, _LONGEST_ENTRY, len(self.notes))
            if legend:
                columns = min(len(labels), 110 // (max(map(len, labels)) + 7))
                figure.set_figheight(_HEIGHT + 0.22 * (-(-len(labels) // columns) + 1))
                swatches = [Patch(color=colour) for colour in legend.values()]
                figure.legend(swatches, labels, loc="outside lower center", ncols=columns, title=self.legend_title)
            return Picture(_png(figure), [*self.notes, *notes])


@contextmanager
def _canvas(width: float, dpi: int) -> Iterator[Any]:
    import matplotlib
    import matplotlib.figure
    from matplotlib.rcsetup import cycler

    style: Any = {
        "axes.prop_cycle": cycler(color=COLOURS),
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": "#9AA5B1",
        "axes.grid": True,
        "axes.axisbelow": True,
        "axes.titlesize": "medium",
        "axes.formatter.limits": (-30, 30),
        "axes.formatter.useoffset": False,
        "grid.color": "#E4E7EB",
        "legend.frameon": False,
        "font.size": 9.5,
        "text.parse_math": False,
    }
    with matplotlib.rc_context(style):
        yield matplotlib.figure.Figure(figsize=(width, _HEIGHT), dpi=dpi, layout="constrained")


def _png(figure: Any) -> bytes:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    png = io.BytesIO()
    canvas: Any = FigureCanvasAgg(figure)
    canvas.print_png(png)  # `savefig` would draw it twice
    return png.getvalue()


def _legend_entries(axes: Any) -> Iterator[tuple[str, str]]:
    """Unlike matplotlib's own legend, this keeps a name that starts with an underscore."""
    from matplotlib.colors import to_hex

    lines = [(line.get_label(), line.get_color()) for line in axes.lines]
    bars = [(bars.get_label(), bars[0].get_facecolor()) for bars in axes.containers if hasattr(bars, "patches")]
    for label, colour in lines + bars:
        if not re.fullmatch(r"_(child\d+|container\d+|nolegend_)", label):  # these are matplotlib's for no label
            yield label, to_hex(colour)


def _drawable(names: Iterable[str], longest: int, notes_before: int = 0) -> tuple[list[str], list[str]]:
    """Labels for an image, and notes for below it. A name that cannot be drawn whole becomes a note's number."""
    labels: list[str] = []
    notes: list[str] = []
    for name in map(printable, names):
        if len(name) <= longest and _IN_THE_FONT.fullmatch(name):
            labels.append(name)
        else:
            labels.append(f"[{notes_before + len(notes) + 1}]")
            notes.append(f"{labels[-1]} {name}")
    return labels, notes


def tick_labels(names: Iterable[str]) -> tuple[list[str], list[str]]:
    """For `rows_axis`, with the figure's notes."""
    return _drawable(names, _LONGEST_TICK)


def rows_axis(axes: Any, labels: Sequence[str]) -> None:
    """Makes the y axis a list, from the top."""
    axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=4)


def bars_axis(axes: Any, labels: Sequence[object]) -> None:
    """Labels the bars at 0, 1, 2 and so on."""
    texts = list(map(str, labels))
    is_crowded = len(texts) * (max(map(len, texts)) + 1) > 42
    axes.set_xticks(range(len(texts)), texts, rotation=90 * is_crowded)
    axes.grid(False, axis="x")


def stacked_bars(axes: Any, labels: Sequence[object], series: Mapping[str, ArrayLike]) -> None:
    """The last series are merged when there are more than colours."""
    arrays = [(name, np.asarray(values, float)) for name, values in series.items()]
    if len(arrays) > len(COLOURS):
        rest = [values for _, values in arrays[len(COLOURS) - 1 :]]
        arrays[len(COLOURS) - 1 :] = [(f"({len(rest)} others)", np.sum(rest, 0))]
    bottom = np.zeros(len(labels))
    for name, values in arrays:
        axes.bar(range(len(labels)), values, bottom=bottom, label=name)
        bottom = bottom + values
    bars_axis(axes, labels)
    axes.set_ylim(0, 1.04 * (bottom.max() or 1))
    axes.yaxis.set_major_formatter(short)


def count_axis(axis: Any) -> None:
    """For steps or tokens, with few enough ticks for a panel's width."""
    from matplotlib.ticker import MaxNLocator

    axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(short)


def length_axis(axis: Any, lengths: Sequence[int]) -> None:
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=2)
    ticks = lengths[::-2] if len(lengths) > 9 else lengths
    axis.set_ticks(ticks, list(map(binary if axis.axis_name == "x" else str, ticks)))
    axis.set_ticks([], minor=True)


def length_colours(lengths: Sequence[int]) -> dict[int, Any]:
    import matplotlib

    return dict(zip(lengths, matplotlib.colormaps["viridis"](np.linspace(0.88, 0, len(lengths))), strict=True))


def lengths_by_step(lengths: ArrayLike, axes: Any) -> None:
    values = np.asarray(lengths)
    steps = np.unique(np.linspace(0, len(values) - 1, 4 * _MOST_POINTS).astype(int))
    colours = length_colours(np.unique(values).tolist())
    axes.scatter(steps, values[steps], c=[colours[length] for length in values[steps].tolist()], marker="|", s=60, lw=1)
    length_axis(axes.yaxis, list(colours))
    count_axis(axes.xaxis)
    axes.set(xlabel="step", ylabel="sequence length", ylim=(min(colours) / 1.5, max(colours) * 1.5))


def thinned(x: ArrayLike, y: ArrayLike, points: int = 300) -> tuple[Any, Any]:
    """Averages over even intervals, so that a million steps draw as fast as a thousand."""
    xs, ys = np.asarray(x, float), np.asarray(y, float)
    starts = np.unique(np.linspace(0, len(xs), points, endpoint=False).astype(int))
    sizes = np.diff(starts, append=len(xs))
    return np.add.reduceat(xs, starts) / sizes, np.add.reduceat(ys, starts) / sizes
