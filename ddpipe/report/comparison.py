"""The report on a comparison: what its numbers say, and what they do not."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.report.page import Report, Section, duration, legend, length_axis, percent, short
from ddpipe.report.results import Results
from ddpipe.runs.run import Comparison, Run
from ddpipe.schedule.advice import corpus_mix, trained_mix
from ddpipe.schedule.plan import Ledger
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store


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


Arms = dict[str, Arm]


def load_arms(comparison: Comparison, site: Site) -> Arms:
    store = Store.of(site)
    results = {arm: [Results.load(Run.load(store, run), site) for run in runs] for arm, runs in comparison.arms.items()}
    every = [own for runs in results.values() for own in runs]
    for own in every:
        if own.final.get("step") != own.plan.steps:
            raise UserError(
                f"{own.run.name} has no final held-out loss; its log says why. Remove its folder and run again."
            )
    length = min(own.plan.max_length for own in every)
    if len({scored(own.final, length)[1] for own in every}) > 1:
        raise UserError(
            "some arms were trained earlier with another eval.held_out_tokens, so their losses do not compare. "
            "Restore that setting, or give the recipe another name."
        )
    return {arm: Arm.of(runs, length) for arm, runs in results.items()}


def arm_summaries(arms: Arms) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "tokens": int(arm.tokens[-1]),
            "seconds": arm.time,
            "held_out_loss": float(arm.final.mean()),
            "held_out_loss_by_seed": arm.final.tolist(),
            "attention": arm.attention,
            "runs": [own.run.name for own in arm.runs],
        }
        for name, arm in arms.items()
    }


def comparison_report(comparison: Comparison, arms: Arms) -> Report:
    first = arms[comparison.baseline].runs[0]
    length = min(own.plan.max_length for arm in arms.values() for own in arm.runs)
    facts = {
        "Baseline": comparison.baseline,
        "Seeds": len(arms[comparison.baseline].runs),
        "Parameters": first.trainer.get("parameters"),
        "Device": first.trainer.get("device"),
        "Held-out tokens": scored(first.final, length)[1],
        "Dataset": first.run.snapshot[:12],
    }
    method = (
        f"Loss is over the first {length:,} tokens of the same held-out documents. Differences are paired by seed, "
        "with 95% intervals. Time counts training steps only. The last column follows the mean curves, so it is "
        "no firmer than the differences."
    )
    positions = "Means over seeds. Only long documents reach the later positions, so compare arms, not positions."
    sections = [
        Section("Verdict", list(verdict(arms, comparison.baseline))),
        _results(arms, comparison.baseline, method),
        Section("Loss by position", [positions], functools.partial(_draw_positions, arms, comparison.baseline)),
        _step_times(arms),
        *_validation(arms),
        *_scores(arms),
        *_data(arms),
    ]
    devices = {(own.trainer.get("device"), own.trainer.get("ranks")) for arm in arms.values() for own in arm.runs}
    warnings = ["The runs were trained on different hardware, so their times do not compare."] * (len(devices) > 1)
    return Report(f"Comparison {comparison.name}", facts, sections, warnings)


def _results(arms: Arms, baseline: str, method: str) -> Section:
    rows, shortest = [], min(arm.time for arm in arms.values())
    for name, arm in arms.items():
        reached = arm.to_reach(arms[baseline].final.mean())
        rows.append(
            [
                name,
                short(arm.tokens[-1]),
                duration(arm.time, shortest),
                f"{arm.final.mean():.4f}",
                f"{arm.final.min():.4f} to {arm.final.max():.4f}",
                None if name == baseline else str(difference(arm.final, arms[baseline].final)),
                f"{short(reached[0])}, {duration(reached[1], shortest)}" if reached else "not reached",
            ]
        )
    header = ["Arm", "Tokens", "Time", "Held-out loss", "Over seeds", "Against baseline", "To baseline's final loss"]
    return Section("Results", [method], functools.partial(_draw_curves, arms), header, rows)


def _draw_curves(arms: Arms, figure: Any) -> None:
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for name, arm in arms.items():
        for axes, x in ((by_tokens, arm.tokens), (by_time, arm.seconds.mean(0))):
            [line] = axes.plot(x, arm.losses.mean(0), ".-", label=name, lw=1.2, ms=4)
            axes.fill_between(x, arm.losses.min(0), arm.losses.max(0), color=line.get_color(), alpha=0.15, lw=0)
    by_tokens.set(xlabel="tokens trained", ylabel="held-out loss (band: all seeds)")
    by_tokens.xaxis.set_major_formatter(short)
    by_time.set(xlabel="training time, seconds")
    legend(figure, by_tokens)


def _draw_positions(arms: Arms, baseline: str, figure: Any) -> None:
    own, against = figure.subplots(1, 2)
    curves = {}
    for name, arm in arms.items():
        ends = min((run.by_position()[0] for run in arm.runs), key=len)
        curves[name] = ends, np.mean([run.by_position()[1][: len(ends)] for run in arm.runs], 0)
    for name, (ends, losses) in curves.items():
        shared = min(len(ends), len(curves[baseline][0]))
        own.plot(ends, losses, ".-", label=name, lw=1.2)
        against.plot(ends[:shared], losses[:shared] - curves[baseline][1][:shared], ".-", lw=1.2)
    for axes, label in ((own, "held-out loss"), (against, f"difference from {baseline}")):
        length_axis(axes.xaxis, max((ends for ends, _ in curves.values()), key=len))
        axes.set(xlabel="position in the document, up to", ylabel=label)
    legend(figure, own)


def _step_times(arms: Arms) -> Section:
    medians = {name: [run.step_seconds() for run in arm.runs] for name, arm in arms.items()}
    lengths = sorted({length for runs in medians.values() for run in runs for length in run})

    def milliseconds(runs: list[dict[int, float]], length: int) -> str | None:
        found = [run[length] for run in runs if length in run]
        return f"{1000 * np.median(found):,.0f}" if found else None

    rows = [
        [name, arms[name].attention, *(milliseconds(runs, length) for length in lengths)]
        for name, runs in medians.items()
    ]
    text = "Medians, in milliseconds. Times depend on the attention kernel, which each run picks for its own rows."
    return Section("Step time by length", [text], header=["Arm", "Attention", *map(str, lengths)], rows=rows)


def _validation(arms: Arms) -> list[Section]:
    sets = [[own.final.get("validation", {}) for own in arm.runs] for arm in arms.values()]
    names = [name for name in sets[0][0] if all(name in own for runs in sets for own in runs)]
    rows = [[name, *(f"{np.mean([own[name]['loss'] for own in runs]):.4f}" for runs in sets)] for name in names]
    return [Section("Validation sets", ["Mean loss over seeds."], header=["Set", *arms], rows=rows)] if rows else []


def _scores(arms: Arms) -> list[Section]:
    scores = [[own.tasks_and_means for own in arm.runs] for arm in arms.values()]
    tasks = [task for task in scores[0][0] if all(task in own for runs in scores for own in runs)]
    rows = [
        [task, *(f"{100 * np.mean([own[task]['score'] for own in runs]):.1f}" for runs in scores)] for task in tasks
    ]
    return [Section("Scores", ["Means over seeds."], header=["Task", *arms], rows=rows)] if rows else []


def _data(arms: Arms) -> list[Section]:
    plans = {name: arm.runs[0].plan for name, arm in arms.items()}
    first = next(iter(plans.values()))
    mixes = np.array([corpus_mix(first), *map(trained_mix, plans.values())]).T
    why = (
        "The arms differ in more than attention. Decomposition leaves out documents' short tails, and a mixture "
        "can shift the sources. These are the first seed's."
    )
    fields = [name for name in Ledger.model_fields if name != "ancestors" or any(p.ancestors for p in plans.values())]
    columns = [name.replace("_", " ").capitalize() for name in fields]
    return [
        Section(
            "What each arm trained on",
            [why],
            header=["Arm", *columns, "Average context"],
            rows=[
                [name, *(getattr(plan.ledger, own) for own in fields), round(plan.average_context_length)]
                for name, plan in plans.items()
            ],
        ),
        Section(
            "Mix of sources",
            header=["Source", "Corpus", *arms],
            rows=[[name, *map(percent, shares)] for name, shares in zip(first.sources, mixes, strict=True)],
        ),
    ]
