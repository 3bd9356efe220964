"""The report on how a run changed the loss on its data and at each length, against the model that it started from."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ddpipe.report.differences import Difference, in_held_out, outgrown_length, paired
from ddpipe.report.figures import COLOURS, Figure, length_axis, rows_axis, tick_labels
from ddpipe.report.numbers import rounded
from ddpipe.report.page import Section
from ddpipe.report.results import Results

MODELS = {"before": "Before", "untrained": "New RoPE, untrained", "after": "After"}
_PANELS = {
    "context_gain": ("tokens read", "loss on the same last tokens"),
    "copy": ("distance", "loss on a passage (dotted: no copy)"),
}
_COLOURS = dict(zip(MODELS, (COLOURS[7], COLOURS[1], COLOURS[0]), strict=True))
_SPANS = {"loss": "", "short_loss": "the first 512 tokens of "}
_FEW_DOCUMENTS = 10
"""With fewer, a change of three standard errors may not be significant, which a reader would not expect."""


def _sets(scores: Mapping[str, Any], by_source: bool = False) -> dict[str, Any]:
    """The results on held-out documents, and on each validation set."""
    held_out = scores.get("held_out", {})
    sources = held_out.get("by_source", {}) if by_source else {}
    sets = {"held-out text": held_out} | {f"held-out {name}": one for name, one in sources.items() if len(sources) > 1}
    return {name: result for name, result in (sets | held_out.get("validation", {})).items() if "loss" in result}


def _on_context(scores: Mapping[str, Any]) -> str:
    by_length = scores["context_gain"]["by_length"]
    if length := outgrown_length(by_length):
        return f"context beyond {length:,} tokens helps"
    return f"no gain from context beyond {int(next(iter(by_length))):,} tokens was measured"


def _claims(after: Mapping[str, Any], before: Mapping[str, Any]) -> Iterator[str]:
    old = _sets(before)
    for name, result in _sets(after).items():
        for key, span in _SPANS.items():
            if key not in result or key not in old.get(name, ()) or (span and result[key] == result["loss"]):
                continue
            change = in_held_out(result, old[name], key)
            verb = ("rose" if change.mean > 0 else "fell") if change.is_significant() else "shows no clear change"
            few = f", on only {change.samples} documents" * (1 < change.samples < _FEW_DOCUMENTS)
            yield f"Loss on {span}{name} {verb} ({change}{few})."
    if "context_gain" in after:
        earlier = f" Before, {_on_context(before)}." if "context_gain" in before else ""
        yield f"After training, {_on_context(after)}.{earlier}"


def verdict(results: Results) -> str | None:
    return " ".join(_claims(results.scores, results.before.get("before", {}))) or None


def context_sections(results: Results) -> list[Section]:
    models, tasks = results.models, [task for task in _PANELS if task in results.scores]
    sets = {name: _sets(scores, by_source=True) for name, scores in models.items()} if results.before else {}
    if not tasks and not sets.get("after"):
        return []
    rows: list[list[object]] = []
    for name, last in sets.get("after", {}).items():
        for key, span in _SPANS.items():
            found = [by_set[name] if key in by_set.get(name, ()) else None for by_set in sets.values()]
            changes = (result and str(in_held_out(last, result, key)) for result in found[:-1])
            rows += [[span + name, *(result and result[key] for result in found), *changes]] if key in last else []
    for task in tasks:
        if "unseen" in results.scores[task]:
            baselines = [scores.get(task, {}).get("unseen") for scores in models.values()]
            changes = (None if loss is None else str(Difference(baselines[-1] - loss)) for loss in baselines[:-1])
            rows.append([f"{task}, with no earlier copy", *baselines, *changes])
        for length, last in results.scores[task]["by_length"].items():
            found = [scores.get(task, {}).get("by_length", {}).get(length) for scores in models.values()]
            row = [
                f"{task} at {length}",
                *(result and f"{result['loss']:.3f} ± {rounded(result['stderr'], 3)}" for result in found),
            ]
            rows.append([*row, *(result and _paired(last, result) for result in found[:-1])])
    header = ["Loss on", *(MODELS[name] for name in models), *(f"After, less {name}" for name in results.before)]
    text = [
        *filter(None, [verdict(results)]),
        "Errors are standard errors over documents, paired where two models meet. Claims hold at the 5% level.",
    ]
    short = {
        model: {name: result["short_loss"] for name, result in _sets(scores).items() if "short_loss" in result}
        for model, scores in models.items()
        if results.before
    }
    figure = _figure(models, tasks, short) if tasks else None
    return [Section("Before and after" if results.before else "Context", text, figure, header, rows)]


def _paired(after: Mapping[str, Any], before: Mapping[str, Any]) -> str | None:
    return str(paired(after["losses"], before["losses"])) if len(after["losses"]) == len(before["losses"]) else None


def _figure(models: Mapping[str, Any], tasks: list[str], short: Mapping[str, dict[str, float]]) -> Figure:
    sets = list(short.get("after", ()))[:4]
    labels, notes = tick_labels(sets)
    styles = {name: {"color": _COLOURS[name], "label": MODELS[name] if len(models) > 1 else None} for name in models}

    def draw_task(task: str, axes: Any) -> None:
        for name, scores in models.items():
            found = scores.get(task, {}).get("by_length", {})
            lengths = list(map(int, found))
            axes.plot(lengths, [result["loss"] for result in found.values()], ".-", **styles[name])
            if (baseline := scores.get(task, {}).get("unseen")) is not None:
                axes.axhline(baseline, color=_COLOURS[name], ls=":", lw=1)
        bits = range(lengths[0].bit_length() - 1, (lengths[-1] - 1).bit_length() + 1)
        length_axis(axes.xaxis, [1 << bit for bit in bits])
        axes.set(xlabel=_PANELS[task][0], ylabel=_PANELS[task][1])

    def draw_short(axes: Any) -> None:
        for at, (name, losses) in enumerate(short.items()):
            places = np.arange(len(sets)) + (at - (len(short) - 1) / 2) / 8
            axes.plot([losses.get(set_name, np.nan) for set_name in sets], places, "o", **styles[name])
        rows_axis(axes, labels)
        axes.set_xlabel("loss on the first 512 tokens")

    return Figure([*(functools.partial(draw_task, task) for task in tasks), *[draw_short] * bool(sets)], notes=notes)
