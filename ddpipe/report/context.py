"""The report on how a run changed long-context and short-context loss, against the model that it started from."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ddpipe.report.page import COLOURS, Section, legend, length_axis
from ddpipe.report.results import Results

MODELS = {"before": "Before", "untrained": "New RoPE, untrained", "after": "After"}
_PANELS = {
    "context_gain": ("tokens read", "loss on the same last tokens"),
    "copy": ("distance", "loss on a copied passage"),
}
_COLOURS = dict(zip(MODELS, (COLOURS[7], COLOURS[1], COLOURS[0]), strict=True))


def short_losses(scores: Mapping[str, Any]) -> dict[str, float]:
    """On the first 512 tokens of held-out documents, and of those in each validation set."""
    held_out = scores.get("held_out", {})
    sets = {"held-out text": held_out} | held_out.get("validation", {})
    return {name: result["short_loss"] for name, result in sets.items() if "short_loss" in result}


def verdict(results: Results) -> str | None:
    after, before = results.scores, results.before.get("before", {})
    parts = []
    if gain := after.get("context_gain"):
        earlier = f" (before: {before['context_gain']['helps_up_to']:,})" if "context_gain" in before else ""
        parts.append(f"more context helps up to {gain['helps_up_to']:,} tokens{earlier}")
    old = short_losses(before)
    if changes := [f"{loss - old[name]:+.3f} ({name})" for name, loss in short_losses(after).items() if name in old]:
        parts.append(f"short-context loss changed by {' and '.join(changes)}")
    sentence = ", and ".join(parts)
    return f"{sentence[0].upper()}{sentence[1:]}." if sentence else None


def context_sections(results: Results) -> list[Section]:
    models = results.models
    tasks = [task for task in _PANELS if task in results.scores]
    short = {name: short_losses(scores) for name, scores in models.items()} if results.before else {}
    if not tasks and not any(short.values()):
        return []
    rows: list[list[object]] = []
    for task in tasks:
        for length, last in results.scores[task]["by_length"].items():
            found = [scores.get(task, {}).get("by_length", {}).get(length) for scores in models.values()]
            row = [
                f"{task} at {length}",
                *(result and f"{result['loss']:.3f} ± {result['stderr']:.3f}" for result in found),
            ]
            rows.append([*row, *(result and _paired(last, result) for result in found[:-1])])
    for name, loss in short.get("after", {}).items():
        losses = [by_set.get(name) for by_set in short.values()]
        changes = (before and f"{loss - before:+.3f}" for before in losses[:-1])
        rows.append([f"first 512 tokens of {name}", *losses, *changes])
    header = ["Loss", *(MODELS[name] for name in models), *(f"After, less {name}" for name in results.before)]
    text = [
        *filter(None, [verdict(results)]),
        "Errors are standard errors over documents, paired where two models meet.",
    ]
    return [Section("Context", text, functools.partial(_draw, models, tasks, short), header, rows)]


def _paired(after: Mapping[str, Any], before: Mapping[str, Any]) -> str | None:
    if not 1 < len(after["losses"]) == len(before["losses"]):
        return None
    change = np.subtract(after["losses"], before["losses"])
    return f"{change.mean():+.3f} ± {change.std(ddof=1) / len(change) ** 0.5:.3f}"


def _draw(models: Mapping[str, Any], tasks: list[str], short: Mapping[str, dict[str, float]], figure: Any) -> None:
    sets = list(short.get("after", ()))[:4]
    panels = figure.subplots(1, len(tasks) + bool(sets), squeeze=False)[0]
    for axes, task in zip(panels, tasks, strict=False):
        for name, scores in models.items():
            found = scores.get(task, {}).get("by_length", {})
            lengths = list(map(int, found))
            axes.plot(
                lengths, [result["loss"] for result in found.values()], ".-", color=_COLOURS[name], label=MODELS[name]
            )
        length_axis(
            axes.xaxis, [1 << bit for bit in range(lengths[0].bit_length() - 1, (lengths[-1] - 1).bit_length() + 1)]
        )
        axes.set(xlabel=_PANELS[task][0], ylabel=_PANELS[task][1])
    for at, (name, losses) in enumerate(short.items() if sets else ()):
        places = np.arange(len(sets)) + (at - (len(short) - 1) / 2) / 8
        panels[-1].plot(
            places, [losses.get(set_name, np.nan) for set_name in sets], "o", color=_COLOURS[name], label=MODELS[name]
        )
    if sets:
        panels[-1].set_xticks(range(len(sets)), sets)
        panels[-1].set(ylabel="loss on the first 512 tokens", xlim=(-0.5, len(sets) - 0.5))
    if len(models) > 1:
        legend(figure, panels[0])
