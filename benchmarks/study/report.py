"""Writes the table and the figure of docs/study.md from the study's results.

python benchmarks/study/report.py [RESULTS]
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddpipe.report.figures import COLOURS, Figure
from ddpipe.report.findings import difference

HERE = Path(__file__).parent
PAGE, FIGURE = HERE.parents[1] / "docs/study.md", HERE.parents[1] / "docs/figures/study.png"
NAMES = {
    "decompose": "Lossless decomposition",
    "paper": "The paper's decomposition",
    "concat-masked": "Masked concat",
    "short-long": "Masked concat, short then long",
    "skyladder": "SkyLadder",
}
BASELINES = "concat-masked", "short-long", "skyladder"
MEASURES = {"loss": "Test loss", "last_positions": "Last positions", "context_gain": "`context_gain`", "eos": "EOS"}

Study = dict[str, Any]


def by_seed(study: Study, arm: str, key: str = "loss", time: float = 1) -> NDArray[np.float64]:
    return np.array([run[key] for run in study["runs"] if (run["arm"], run["time"]) == (arm, time)])


def best_baseline(study: Study) -> str:
    return min(BASELINES, key=lambda arm: by_seed(study, arm).mean())


def time_to_reach(study: Study, arm: str, loss: float) -> float:
    """As a share of the budget, on the line through the arm's mean loss in half the time and in all, in log time."""
    half, whole = (by_seed(study, arm, time=time).mean() for time in (0.5, 1))
    return float(2 ** ((whole - loss) / (half - whole)))


def table(study: Study) -> str:
    """The best baseline's row has its means. The others have their differences from it, paired by seed."""
    best = best_baseline(study)
    rows = [["Arm", "Tokens", *MEASURES.values(), "Time to its loss"], ["---", *["--:"] * (len(MEASURES) + 2)]]
    for arm in sorted(NAMES, key=lambda arm: (arm != best, by_seed(study, arm).mean())):
        cells = []
        for key in MEASURES:
            gap = difference(by_seed(study, arm, key), by_seed(study, best, key), len(NAMES) - 1)
            mean = by_seed(study, arm, key).mean()
            cells.append(
                f"{mean:.3f}" if arm == best else f"{gap.mean:+.3f} ± {gap.margin:.3f}".replace("-", "\N{MINUS SIGN}")
            )
        time = time_to_reach(study, arm, by_seed(study, best).mean())
        tokens = f"{by_seed(study, arm, 'tokens').mean() / 1e6:,.1f}M"
        rows.append([NAMES[arm], tokens, *cells, f"{time:.2f}" + " (extrapolated)" * (not 0.5 <= round(time, 2) <= 1)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def figure(study: Study) -> Figure:
    def panel(key: str, time: float, title: str) -> Any:
        def draw(axes: Any) -> None:
            for at, (arm, name) in enumerate(NAMES.items()):
                values = by_seed(study, arm, key, time)
                axes.plot([at] * len(values), values, "o", color=COLOURS[at], alpha=0.45, ms=5, label=name)
                axes.hlines(values.mean(), at - 0.3, at + 0.3, color=COLOURS[at])
            axes.set(title=title, xticks=[], ylabel="nats")

        return draw

    return Figure(
        [
            panel("loss", 0.5, "Test loss in half the time"),
            panel("loss", 1, "Test loss"),
            panel("context_gain", 1, f"context_gain at {study['length']:,} (higher is better)"),
        ]
    )


def page(study: Study) -> str:
    """The page, with its first table replaced."""
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: table(study), PAGE.read_text(), count=1)


if __name__ == "__main__":
    results = json.loads(Path(sys.argv[1] if sys.argv[1:] else HERE / "cpu.json").read_text())
    PAGE.write_text(page(results))
    FIGURE.write_bytes(figure(results).picture.png)
