"""What a comparison's numbers say, and what they do not."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ddpipe.data.arrow import Array
from ddpipe.report.results import Results


@dataclass(frozen=True)
class Arm:
    """An arm's runs. Tables are by seed and scoring."""

    runs: list[Results]
    tokens: Array
    seconds: Array
    losses: Array

    @classmethod
    def of(cls, runs: list[Results], length: int) -> "Arm":
        """Losses cover the first `length` positions, which every arm was scored on."""
        steps = sorted(set.intersection(*({line["step"] for line in run.held_out} for run in runs)))
        lines = [[line for line in run.held_out if line["step"] in steps] for run in runs]
        return cls(
            runs,
            np.array(steps) * runs[0].plan.tokens_per_step,
            np.array([np.cumsum(run.steps["seconds"])[np.array(steps) - 1] for run in runs]),
            np.array([[scored(line, length)[0] for line in own] for own in lines]),
        )

    @property
    def final(self) -> Array:
        return self.losses[:, -1]

    @property
    def time(self) -> float:
        return float(self.seconds[:, -1].mean())

    @property
    def attention(self) -> str:
        """The kernels that its runs were trained with."""
        return ", ".join(sorted({run.trainer.get("attention", "unknown") for run in self.runs}))

    def to_reach(self, loss: float) -> tuple[float, float] | None:
        """Tokens and seconds until the mean curve first gets there, interpolated between scorings."""
        curve = self.losses.mean(0)
        if not (curve <= loss + 1e-12).any():
            return None
        at = int((curve <= loss + 1e-12).argmax())
        between = [at, max(0, at - 1)]
        tokens, seconds = (np.interp(loss, curve[between], x[between]) for x in (self.tokens, self.seconds.mean(0)))
        return float(tokens), float(seconds)


def scored(line: Mapping[str, Any], length: int) -> tuple[float, int]:
    """The mean loss and the count of the tokens before a position."""
    ranges = [own for own in line["by_position"] if own["tokens"] and own["start"] < length]
    tokens = sum(own["tokens"] for own in ranges)
    return sum(own["loss"] * own["tokens"] for own in ranges) / tokens, tokens


class Difference(NamedTuple):
    mean: float
    margin: float | None
    """Half of a 95% interval; unknown with one seed."""

    def __str__(self) -> str:
        return f"{self.mean:+.4f}" + ("" if self.margin is None else f" ± {self.margin:.4f}")


def difference(ours: Array, theirs: Array) -> Difference:
    """Paired by seed, since arms of one seed start from the same weights."""
    from scipy.stats import sem, t

    gaps = ours - theirs
    return Difference(float(gaps.mean()), float(t.ppf(0.975, len(gaps) - 1) * sem(gaps)) if len(gaps) > 1 else None)


def verdict(arms: Mapping[str, Arm], baseline: str) -> Iterator[str]:
    """Each arm against the baseline; then decomposition against the masked one, and against its strongest rival."""
    pairs = [(name, baseline) for name in arms if name != baseline]
    rivals = [name for name, arm in arms.items() if arm.runs[0].plan.kind != "decompose"]
    if "decompose" in arms and rivals:
        strongest = min(rivals, key=lambda name: arms[name].final.mean())
        pairs += [("decompose", name) for name in ("concat-masked", strongest) if name in rivals]
    for name, other in dict.fromkeys(pairs):
        gap = difference(arms[name].final, arms[other].final)
        if gap.margin is None:
            finding = f"differs from {other} by {gap} in held-out loss, which one seed cannot tell from noise"
        elif abs(gap.mean) <= gap.margin:
            finding = f"is within noise of {other} in held-out loss ({gap})"
        else:
            finding = f"is {'better' if gap.mean < 0 else 'worse'} than {other} in held-out loss ({gap})"
        yield f"{name} {finding}. {_cost(arms[name], arms[other])}"


def _cost(arm: Arm, other: Arm) -> str:
    by_seed, tokens = arm.seconds[:, -1] / other.seconds[:, -1], arm.tokens[-1] / other.tokens[-1]
    spread = f" ({by_seed.min():.2f} to {by_seed.max():.2f} by seed)" if len(by_seed) > 1 else ""
    unequal = "" if tokens == 1 else f", on {tokens:.3g} times the tokens"
    return f"It took {arm.time / other.time:.2f} times as long to train{spread}{unequal}."
