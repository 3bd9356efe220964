"""The report on a comparison: which differences are significant, and which are within noise."""

import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ddpipe.errors import UserError
from ddpipe.recipe import Site
from ddpipe.report.differences import paired
from ddpipe.report.figures import COLOURS, Figure, length_axis, rows_axis, tick_labels
from ddpipe.report.numbers import duration, percent, rounded, short, with_error
from ddpipe.report.page import Report, Section
from ddpipe.report.plan import ledger_columns
from ddpipe.report.results import Results, step_times
from ddpipe.runs.run import Comparison, Run
from ddpipe.schedule.advice import corpus_mix, design_warnings, trained_mix
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store


@dataclass(frozen=True)
class Arm:
    """An arm's runs. The arrays are by seed and by evaluation."""

    runs: list[Results]
    tokens: Array
    seconds: Array
    losses: Array
    unit: str = "seconds"

    @classmethod
    def of(cls, runs: list[Results], length: int, times: list[Array], unit: str) -> "Arm":
        """Losses cover the first `length` positions, which every arm was scored on. `times` has each run's step
        times."""
        steps = sorted(set.intersection(*({line["step"] for line in run.held_out} for run in runs)))
        lines = [[line for line in run.held_out if line["step"] in steps] for run in runs]
        return cls(
            runs,
            np.array(steps) * runs[0].plan.tokens_per_step,
            np.array([np.cumsum(seconds)[np.array(steps) - 1] for seconds in times]),
            np.array([[scored(line, length)[0] for line in run_lines] for run_lines in lines]),
            unit,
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

    def late(self, length: int) -> Array:
        """By seed, the loss on the last range of positions before `length`."""
        ranges = ([span for span in run.final["by_position"] if span["start"] < length] for run in self.runs)
        return np.array([spans[-1]["loss"] for spans in ranges])

    def gains(self) -> dict[int, Array]:
        """By length and seed: how far context of that length lowers the loss, against the shortest."""
        found = [run.scores.get("context_gain", {}).get("by_length", {}) for run in self.runs]
        shared = [length for length in list(found[0])[1:] if all(length in by_length for by_length in found)]
        return {int(length): np.array([by_length[length]["gain"] for by_length in found]) for length in shared}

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
    ranges = [span for span in line["by_position"] if span["tokens"] and span["start"] < length]
    tokens = sum(span["tokens"] for span in ranges)
    return sum(span["loss"] * span["tokens"] for span in ranges) / tokens, tokens


MOST_SEEDS = 100


class Interval(NamedTuple):
    """The confidence interval of a difference between two arms."""

    mean: float
    margin: float | None
    """Half of its width; unknown with one seed."""
    more_seeds: int | None = None
    """How many more would make it significant, at this mean and spread. None if even `MOST_SEEDS` would not."""

    def __str__(self) -> str:
        return with_error(self.mean, self.margin, 4)


def difference(ours: Array, theirs: Array, among: int = 1) -> Interval:
    """Paired by seed, since arms of one seed start from the same weights. `among` such intervals all hold together
    95% of the time or more."""
    gap = paired(ours, theirs)
    seeds = range(gap.samples, max(gap.samples, MOST_SEEDS) + 1)
    enough = (count - gap.samples for count in seeds if gap.with_samples(count).is_significant(among))
    return Interval(gap.mean, gap.margin(among), next(enough, None))


def _rivals(arms: Mapping[str, Arm]) -> list[str]:
    return [name for name, arm in arms.items() if "decompose" in arms and arm.runs[0].plan.layout_kind.packed]


def claims(arms: Mapping[str, Arm], baseline: str) -> int:
    """Counts the pairs that a verdict could be about, since any rival might have turned out the strongest."""
    pairs = [
        *((name, baseline) for name in arms if name != baseline),
        *(("decompose", rival) for rival in _rivals(arms)),
    ]
    return len(set(map(frozenset, pairs)))


def verdict(arms: Mapping[str, Arm], baseline: str) -> Iterator[str]:
    """Each arm against the baseline; then decomposition against the masked one, and against its strongest rival."""
    pairs = [(name, baseline) for name in arms if name != baseline]
    if rivals := _rivals(arms):
        strongest = min(rivals, key=lambda name: arms[name].final.mean())
        pairs += [("decompose", name) for name in ("concat-masked", strongest) if name in rivals]
    for name, other in dict.fromkeys(pairs):
        gap = difference(arms[name].final, arms[other].final, claims(arms, baseline))
        if gap.margin is None:
            finding = f"differs from {other} by {gap} in held-out loss, which one seed cannot tell from noise"
        elif abs(gap.mean) <= gap.margin:
            more = f"about {gap.more_seeds} more seed{'s' * (gap.more_seeds != 1)} would"
            settling = f"{more if gap.more_seeds else f'{MOST_SEEDS} seeds would not'} settle a difference of that size"
            finding = f"is within noise of {other} in held-out loss ({gap}); {settling}"
        else:
            finding = f"is {'better' if gap.mean < 0 else 'worse'} than {other} in held-out loss ({gap})"
        yield f"{name} {finding}. {_cost(arms[name], arms[other])}"


def _cost(arm: Arm, other: Arm) -> str:
    by_seed, tokens = arm.seconds[:, -1] / other.seconds[:, -1], arm.tokens[-1] / other.tokens[-1]
    spread = f" ({by_seed.min():.2f} to {by_seed.max():.2f} by seed)" if len(by_seed) > 1 else ""
    unequal = "" if tokens == 1 else f", on {short(tokens)} times the tokens"
    return f"It took {arm.time / other.time:.2f} times as long to train{spread}{unequal}."


Arms = dict[str, Arm]


def load_arms(comparison: Comparison, site: Site) -> Arms:
    store = Store.of(site)
    results = {arm: [Results.load(Run.load(store, run), site) for run in runs] for arm, runs in comparison.arms.items()}
    every = [run for runs in results.values() for run in runs]
    for run in every:
        if run.final.get("step") != run.plan.steps:
            raise UserError(
                f"{run.run.name} has no final held-out loss; its log says why. Remove its folder and run again."
            )
    length = min(run.plan.max_length for run in every)
    if len({scored(run.final, length)[1] for run in every}) > 1:
        raise UserError(
            "some arms were trained earlier with another eval.held_out_tokens, so their losses do not compare. "
            "Restore that setting, or give the recipe another name."
        )
    times, unit = step_times(every)
    by_run = {run.run.name: steps for run, steps in zip(every, times, strict=True)}
    return {arm: Arm.of(runs, length, [by_run[run.run.name] for run in runs], unit) for arm, runs in results.items()}


def _shared_length(arms: Arms) -> int:
    return min(run.plan.max_length for arm in arms.values() for run in arm.runs)


def arm_summaries(arms: Arms) -> dict[str, dict[str, Any]]:
    length = _shared_length(arms)
    return {
        name: {
            "tokens": int(arm.tokens[-1]),
            "seconds": float(np.mean([run.seconds for run in arm.runs])),
            "cpu_seconds": None if arm.unit == "seconds" else arm.time,
            "last_positions_loss": float(arm.late(length).mean()),
            "context_gain": {size: float(gains.mean()) for size, gains in arm.gains().items()},
            "held_out_loss": float(arm.final.mean()),
            "held_out_loss_by_seed": arm.final.tolist(),
            "attention": arm.attention,
            "runs": [run.run.name for run in arm.runs],
        }
        for name, arm in arms.items()
    }


def comparison_report(comparison: Comparison, arms: Arms) -> Report:
    first = arms[comparison.baseline].runs[0]
    length, among = _shared_length(arms), claims(arms, comparison.baseline)
    facts = {
        "Baseline": comparison.baseline,
        "Matched by": comparison.match,
        "Seeds": len(arms[comparison.baseline].runs),
        "Parameters": first.trainer.get("parameters"),
        "Device": first.trainer.get("device"),
        "Held-out tokens": scored(first.final, length)[1],
        "Dataset": first.run.snapshot[:12],
    }
    together = f" that hold for all {among} pairs together" * (among > 1)
    method = (
        f"Loss is over the first {length:,} tokens of the same held-out documents. Differences are paired by seed, "
        f"with 95% intervals{together}. Time counts training steps only, in "
        f"{arms[comparison.baseline].unit}. The last column follows the mean curves, so it is no firmer than the "
        "differences."
    )
    positions = "Means over seeds. Only long documents reach the later positions, so compare arms, not positions."
    sections = [
        Section("Verdict", [*verdict(arms, comparison.baseline), *_tuned(comparison)]),
        *_tuning(comparison),
        _results(arms, comparison.baseline, method),
        _long_context(arms, comparison.baseline),
        Section("Loss by position", [positions], _positions(arms, comparison.baseline)),
        _step_times(arms),
        *_validation(arms),
        *_scores(arms),
        *_data(arms),
    ]
    devices = {(run.trainer.get("device"), run.trainer.get("ranks")) for arm in arms.values() for run in arm.runs}
    warnings = ["The runs were trained on different hardware, so their times do not compare."] * (len(devices) > 1)
    runs = [run for arm in arms.values() for run in arm.runs]
    asked = {run.run.recipe.train.precision for run in runs}
    if len({(run.run.recipe.train.precision, run.trainer.get("precision")) for run in runs}) > len(asked):
        warnings.append("Only some of the runs were trained in bf16, so their times do not compare.")
    if len({run.trainer.get("compile") for run in runs}) > 1:
        warnings.append("Only some of the runs were compiled, so their times do not compare.")
    warnings += design_warnings(
        {name: arm.runs[0].plan for name, arm in arms.items()}, len(arms[comparison.baseline].runs)
    )
    return Report(f"Comparison {comparison.name}", facts, sections, warnings)


def best_candidates(comparison: Comparison) -> dict[str, str]:
    return {
        arm: min((label for label in losses if losses[label] is not None), key=lambda label: losses[label] or 0)
        for arm, losses in comparison.tuning.items()
    }


def _tuned(comparison: Comparison) -> Iterator[str]:
    for arm, best in best_candidates(comparison).items():
        tried = list(map(_numbers_in, comparison.tuning[arm]))
        ends = [
            key
            for key, value in _numbers_in(best).items()
            if len(values := {one[key] for one in tried if key in one}) > 1 and value in (min(values), max(values))
        ]
        edge = f" That is at the end of the sweep for {' and '.join(ends)}, so a value beyond it may be better."
        yield f"{arm} did best in the sweep with {best}.{edge * bool(ends)}"


def _numbers_in(label: str) -> dict[str, float]:
    """The settings of a candidate that are numbers, since only those have ends. Its label is `KEY VALUE, KEY VALUE`."""
    settings = re.findall(r"(?:^|, )(\w+\.[\w.]+) (\d[\d.]*(?:e[-+]?\d+)?)(?=, |$)", label)
    return {key: float(value) for key, value in settings}


def _tuning(comparison: Comparison) -> list[Section]:
    if not (tuning := comparison.tuning):
        return []
    labels = dict.fromkeys(label for losses in tuning.values() for label in losses)
    rows = [
        [label, *((losses[label] or "failed") if label in losses else None for losses in tuning.values())]
        for label in labels
    ]
    text = "Held-out loss of each candidate, on one seed that the comparison itself does not use."
    return [Section("Tuning", [text], header=["Candidate", *tuning], rows=rows)]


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
                None if name == baseline else str(difference(arm.final, arms[baseline].final, claims(arms, baseline))),
                f"{short(reached[0])}, {duration(reached[1], shortest)}" if reached else "not reached",
            ]
        )
    header = ["Arm", "Tokens", "Time", "Held-out loss", "Over seeds", "Against baseline", "To baseline's final loss"]
    return Section("Results", [method], _curves(arms), header, rows)


def _long_context(arms: Arms, baseline: str) -> Section:
    length, gains = _shared_length(arms), {name: arm.gains() for name, arm in arms.items()}
    last = [span for span in arms[baseline].runs[0].final["by_position"] if span["start"] < length][-1]
    measures = {
        "Held-out loss": {name: arm.final for name, arm in arms.items()},
        f"Loss at positions {last['start']:,} to {last['end']:,}": {
            name: arm.late(length) for name, arm in arms.items()
        },
    }
    text = "A higher `context_gain` is better: it is the loss that the longer context saves on the same tokens."
    if lengths := set.intersection(*map(set, gains.values())):
        measures[f"context_gain at {max(lengths):,}"] = {
            name: by_length[max(lengths)] for name, by_length in gains.items()
        }
    else:
        text = "Too few held-out documents are long enough for `context_gain`. Raise data.holdout."
    text = f"The figure shows differences from {baseline}, with 95% intervals. " * (len(arms) > 1) + text
    gaps = {
        title: {
            name: difference(by_arm[name], by_arm[baseline], claims(arms, baseline))
            for name in arms
            if name != baseline
        }
        for title, by_arm in measures.items()
    }

    labels, notes = tick_labels(name for name in arms if name != baseline)

    def draw(title: str, axes: Any) -> None:
        axes.axvline(0, color=COLOURS[7], lw=1)
        for at, (name, gap) in enumerate(gaps[title].items()):
            colour = COLOURS[list(arms).index(name) % len(COLOURS)]
            axes.errorbar(gap.mean, at, xerr=gap.margin, fmt="o", capsize=3, color=colour)
        rows_axis(axes, labels)
        better = "higher" if title.startswith("context") else "lower"
        axes.set(title=title, xlabel=f"nats against the baseline\n({better} is better)")

    figure = Figure([functools.partial(draw, title) for title in gaps], notes=notes)
    rows = [
        [
            name,
            *(
                cell
                for title, by_arm in measures.items()
                for cell in (f"{by_arm[name].mean():.4f}", gaps[title].get(name))
            ),
        ]
        for name in arms
    ]
    header = ["Arm", *(cell for title in measures for cell in (title, "Against baseline"))]
    return Section("Long context", [text], figure if len(arms) > 1 else None, header, rows)


def _curves(arms: Arms) -> Figure:
    def draw(by_time: bool, axes: Any) -> None:
        for name, arm in arms.items():
            x = arm.seconds.mean(0) if by_time else arm.tokens
            [line] = axes.plot(x, arm.losses.mean(0), ".-", label=name, lw=1.2, ms=4)
            axes.fill_between(x, arm.losses.min(0), arm.losses.max(0), color=line.get_color(), alpha=0.15, lw=0)
        xlabel = f"training time, {arm.unit}" if by_time else "tokens trained"
        axes.set(xlabel=xlabel, ylabel="held-out loss (band: all seeds)")
        axes.locator_params(axis="x", nbins=6)
        axes.xaxis.set_major_formatter(short)

    return Figure([functools.partial(draw, by_time) for by_time in (False, True)])


def _positions(arms: Arms, baseline: str) -> Figure:
    curves = {}
    for name, arm in arms.items():
        ends = min((run.by_position()[0] for run in arm.runs), key=len)
        curves[name] = ends, np.mean([run.by_position()[1][: len(ends)] for run in arm.runs], 0)

    def draw(relative: bool, axes: Any) -> None:
        for name, (ends, losses) in curves.items():
            shared = min(len(ends), len(curves[baseline][0]))
            points = (ends[:shared], losses[:shared] - curves[baseline][1][:shared]) if relative else (ends, losses)
            axes.plot(*points, ".-", label=name, lw=1.2)
        length_axis(axes.xaxis, max((ends for ends, _ in curves.values()), key=len))
        ylabel = "difference from the baseline" if relative else "held-out loss"
        axes.set(xlabel="position in the document, up to", ylabel=ylabel)

    return Figure([functools.partial(draw, relative) for relative in (False, True)])


def _step_times(arms: Arms) -> Section:
    medians = {name: [run.step_seconds() for run in arm.runs] for name, arm in arms.items()}
    lengths = sorted({length for runs in medians.values() for run in runs for length in run})

    def milliseconds(runs: list[dict[int, float]], length: int) -> str | None:
        found = [run[length] for run in runs if length in run]
        return rounded(1000 * float(np.median(found)), 0) if found else None

    rows = [
        [name, arms[name].attention, *(milliseconds(runs, length) for length in lengths)]
        for name, runs in medians.items()
    ]
    text = "Medians, in milliseconds. Times depend on the attention kernel, which each run picks for its own rows."
    return Section("Step time by length", [text], header=["Arm", "Attention", *map(str, lengths)], rows=rows)


def _validation(arms: Arms) -> list[Section]:
    sets = [[run.final.get("validation", {}) for run in arm.runs] for arm in arms.values()]
    names = [name for name in sets[0][0] if all(name in by_set for runs in sets for by_set in runs)]
    rows = [[name, *(f"{np.mean([by_set[name]['loss'] for by_set in runs]):.4f}" for runs in sets)] for name in names]
    return [Section("Validation sets", ["Mean loss over seeds."], header=["Set", *arms], rows=rows)] if rows else []


def _scores(arms: Arms) -> list[Section]:
    scores = [[run.tasks_and_means for run in arm.runs] for arm in arms.values()]
    tasks = [task for task in scores[0][0] if all(task in by_task for runs in scores for by_task in runs)]
    rows = [
        [task, *(f"{100 * np.mean([by_task[task]['score'] for by_task in runs]):.1f}" for runs in scores)]
        for task in tasks
    ]
    return [Section("Scores", ["Means over seeds."], header=["Task", *arms], rows=rows)] if rows else []


def _data(arms: Arms) -> list[Section]:
    plans = {name: arm.runs[0].plan for name, arm in arms.items()}
    first = next(iter(plans.values()))
    mixes = np.array([corpus_mix(first), *map(trained_mix, plans.values())]).T
    why = "The arms may differ in more than attention, since a mixture of lengths can shift the sources."
    if dropping := [name for name, plan in plans.items() if plan.ledger.too_short]:
        why += f" With `layout.remainder: drop`, documents' short tails are left out: in {', '.join(dropping)}."
    why += " These are the first seed's."
    fields = ledger_columns(list(plans.values()))
    columns = [name.replace("_", " ").capitalize() for name in fields]
    return [
        Section(
            "What each arm trained on",
            [why],
            header=["Arm", *columns, "Average context"],
            rows=[
                [name, *(plan.ledger.columns()[field] for field in fields), round(plan.average_context_length)]
                for name, plan in plans.items()
            ],
        ),
        Section(
            "Mix of sources",
            header=["Source", "Corpus", *arms],
            rows=[[name, *map(percent, shares)] for name, shares in zip(first.sources, mixes, strict=True)],
        ),
    ]
