"""How figures look, and the kinds of chart that several reports share."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# Okabe and Ito's colours, which readers with colour blindness can tell apart, and two greys.
COLOURS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#F0E442", "#555555", "#BBBBBB"]
_MOST_POINTS = 1000


def render(draw: Callable[[Any], None]) -> bytes:
    import matplotlib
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
        figure.savefig(png, format="png")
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
    figure.legend(labelled, [handle.get_label() for handle in labelled], loc="outside right upper", title=title)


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
    """Means over even stretches, so that a million steps draw as fast as a thousand."""
    xs, ys = np.asarray(x, float), np.asarray(y, float)
    starts = np.unique(np.linspace(0, len(xs), points, endpoint=False).astype(int))
    sizes = np.diff(starts, append=len(xs))
    return np.add.reduceat(xs, starts) / sizes, np.add.reduceat(ys, starts) / sizes
