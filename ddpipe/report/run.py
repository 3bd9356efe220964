"""The report on one run, and the one across an experiment's runs."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ddpipe.recipe import Site
from ddpipe.report.context import MODELS, context_sections
from ddpipe.report.page import (
    Report,
    Section,
    duration,
    legend,
    length_axis,
    length_colours,
    lengths_by_step,
    percent,
    short,
    thinned,
)
from ddpipe.report.plan import ledger_section
from ddpipe.report.results import Results
from ddpipe.runs.models import settings_used
from ddpipe.runs.run import Run

_FIGURES = {"tokens": "Tokens", "loss": "Loss", "bits_per_byte": "Bits per byte", "eos_loss": "Loss on EOS"}


def run_report(run: Run, site: Site) -> Report:
    results = Results.load(run, site)
    steps, final = results.steps, results.final
    facts = {
        "Steps": f"{len(steps['step']):,} of {results.plan.steps:,}",
        "Tokens": results.tokens,
        "Training time": duration(results.seconds),
        "Held-out loss": final.get("loss"),
        "Bits per byte": final.get("bits_per_byte"),
        "Loss on EOS": final.get("eos_loss"),
        "Parameters": results.trainer.get("parameters"),
        "Device": results.trainer.get("device"),
        "Precision": results.trainer.get("precision"),
        "Attention": results.trainer.get("attention"),
        "Dataset": run.snapshot[:12],
    }
    if run.continues:
        facts["Branch of"] = run.continues + (f" at step {run.parent_step:,}" if run.parent_step else "")
    sections = []
    if len(steps["step"]):
        why = "Longer sequences give more context and come from other texts, so compare losses within a length."
        sections += [
            Section("Loss by bucket", [why], functools.partial(_draw_loss, results)),
            Section(
                "Lengths over time",
                figure=lambda figure: lengths_by_step(figure.subplots(), steps["length"].astype(int)),
            ),
            _throughput(results),
        ]
    if "loss" in final:
        rows = [[name, *map(result.get, _FIGURES)] for name, result in final["by_source"].items()]
        draw = functools.partial(draw_held_out, {run.name: results})
        sections.append(Section("Held-out loss", [], draw, ["Source", *_FIGURES.values()], rows))
    if sets := final.get("validation"):
        rows = [[name, *map(result.get, _FIGURES)] for name, result in sets.items()]
        draw = functools.partial(_draw_validation, results)
        sections.append(Section("Validation sets", [], draw, ["Set", *_FIGURES.values()], rows))
    sections += context_sections(results)
    if results.samples:
        texts = [
            f"[{sample['prompt']}]{sample['text']}" if sample["prompt"] else sample["text"]
            for sample in results.samples
        ]
        why = "The last model continues the starts of held-out documents, in brackets. `ddpipe sample` writes more."
        sections.append(Section("Samples", [why, *texts]))
    if tasks := results.scores.get("tasks"):
        rows = [
            [name, score_text(score), score["examples"], score["shots"], score["truncated"]]
            for name, score in tasks.items()
        ]
        means = results.scores.get("means", {})
        rows += [[f"Mean: {name}", score_text(score), None, None, None] for name, score in means.items()]
        header = ["Task", "Score ± standard error", "Examples", "Shots", "Truncated"]
        for name, scores in results.before.items():
            header.append(MODELS[name])
            for row, group, task in zip(
                rows, ["tasks"] * len(tasks) + ["means"] * len(means), [*tasks, *means], strict=True
            ):
                row.append(score_text(scores[group][task]) if task in scores[group] else None)
        sections.append(Section("Scores", header=header, rows=rows))
    sections.append(ledger_section(results.plan))
    return Report(f"Run {run.name}", facts, sections, results.plan.warnings, results.id)


def score_text(score: dict[str, Any]) -> str:
    text = f"{100 * score['score']:.1f}" + ("" if score.get("stderr") is None else f" ± {100 * score['stderr']:.1f}")
    return text + (f" (log p {score['log_probability']:.1f})" if "log_probability" in score else "")


def _draw_loss(results: Results, figure: Any) -> None:
    axes, steps = figure.subplots(), results.steps
    for length, colour in length_colours(list(results.step_seconds())).items():
        chosen = steps["length"] == length
        axes.plot(
            *thinned(steps["step"][chosen], steps["loss"][chosen], 150),
            ".-",
            color=colour,
            label=str(length),
            lw=0.8,
            ms=3,
        )
    axes.set(xlabel="step", ylabel="training loss")
    legend(figure, axes, "length")


def _throughput(results: Results) -> Section:
    steps, step_tokens = results.steps, results.plan.tokens_per_step

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        axes.plot(*thinned(steps["step"], steps["tokens_per_s"]), lw=1)
        axes.set(xlabel="step", ylabel="tokens/s", ylim=(0, None))
        axes.yaxis.set_major_formatter(short)

    rows = [
        [str(length), int((steps["length"] == length).sum()), f"{1000 * seconds:,.1f}", round(step_tokens / seconds)]
        for length, seconds in results.step_seconds().items()
    ]
    text = [f"{percent(steps['data_wait'].sum(), results.seconds)} of the time went on waiting for data."]
    return Section("Throughput", text, draw, ["Length", "Steps", "Median step, ms", "Tokens/s"], rows)


def _draw_validation(results: Results, figure: Any) -> None:
    axes = figure.subplots()
    for name in list(results.final["validation"])[:_DRAWN_RUNS]:
        axes.plot(*results.curve(name), ".-", label=name)
    axes.set(xlabel="tokens trained", ylabel="loss")
    axes.xaxis.set_major_formatter(short)
    legend(figure, axes)


def draw_held_out(runs: dict[str, Results], figure: Any) -> None:
    over_time, by_position = figure.subplots(1, 2)
    for name, results in runs.items():
        tokens, loss = results.curve()
        [line] = over_time.plot(tokens, loss, ".-", label=name)
        for parent in (other.curve() for other in runs.values() if other.run.name == results.run.continues):
            if len(parent[0]) and len(tokens):  # a branch grows out of its parent's curve
                fork = results.run.tokens_before
                over_time.plot([fork, tokens[0]], [np.interp(fork, *parent), loss[0]], ":", color=line.get_color())
        by_position.plot(*results.by_position(), ".-")
    over_time.set(xlabel="tokens trained", ylabel="held-out loss")
    over_time.xaxis.set_major_formatter(short)
    length_axis(by_position.xaxis, max((results.by_position()[0] for results in runs.values()), key=len))
    by_position.set(xlabel="position in the document, up to", ylabel="loss of the last model")
    if len(runs) > 1:
        legend(figure, over_time)


_DRAWN_RUNS = 9


def experiment_report(name: str, runs: list[Run], site: Site) -> Report:
    every = {run.id if run.recipe.name == name else run.name: Results.load(run, site) for run in reversed(runs)}
    labels = {results.run.name: label for label, results in every.items()}
    shortest = min((results.seconds for results in every.values() if results.seconds), default=0)
    rows = [
        [
            id,
            f"{results.run.created:%Y-%m-%d %H:%M}",
            "finished" if results.run.finished else f"{len(results.steps['step']):,} of {results.plan.steps:,}",
            results.run.snapshot[:8],
            results.tokens,
            duration(results.seconds, shortest),
            results.final.get("loss"),
            results.final.get("bits_per_byte"),
            results.final.get("tokens"),
        ]
        for id, results in every.items()
    ]
    header = ["Run", "Started (UTC)", "State", "Dataset", "Tokens", "Time", "Held-out loss", "Bits per byte"]
    header.append("Tokens scored")
    if any(run.continues for run in runs):
        header.append("Branch of")
        for row, results in zip(rows, every.values(), strict=True):
            parent, step = results.run.continues, results.run.parent_step
            row.append(parent and f"{labels.get(parent, parent)} at {step or 'its end'}")
    if sets := list(dict.fromkeys(name for results in every.values() for name in results.final.get("validation", ()))):
        header += [f"Loss on {name}" for name in sets]
        for row, results in zip(rows, every.values(), strict=True):
            row += [results.final.get("validation", {}).get(name, {}).get("loss") for name in sets]
    sections = [Section("Runs", header=header, rows=rows)]
    if scored := [item for item in every.items() if "loss" in item[1].final]:
        text = [f"The latest {_DRAWN_RUNS} runs."] * (len(scored) > _DRAWN_RUNS)
        sections.append(Section("Held-out loss", text, functools.partial(draw_held_out, dict(scored[:_DRAWN_RUNS]))))
    settings = {id: _flat(settings_used(results.run, site)) for id, results in every.items()}
    keys = dict.fromkeys(key for flat in settings.values() for key in flat)
    if differing := [key for key in keys if len({flat.get(key) for flat in settings.values()}) > 1]:
        rows = [[id, *map(flat.get, differing)] for id, flat in settings.items()]
        sections.append(Section("Settings that differ", header=["Run", *differing], rows=rows))
    scores = {id: results.tasks_and_means for id, results in every.items()}
    if tasks := list(dict.fromkeys(task for by_task in scores.values() for task in by_task)):
        rows = [
            [task, *(score_text(by_task[task]) if task in by_task else None for by_task in scores.values())]
            for task in tasks
        ]
        sections.append(Section("Scores", header=["Task", *scores], rows=rows))
    facts: dict[str, object] = {"Runs": len(runs), "Finished": sum(run.finished for run in runs)}
    return Report(f"Experiment {name}", facts, sections, list(_unlike_scores(every)))


def _unlike_scores(every: dict[str, Results]) -> Iterator[str]:
    for name in dict.fromkeys(
        [None, *(name for results in every.values() for name in results.final.get("validation", ()))]
    ):
        alike: dict[object, list[str]] = {}
        for id, results in every.items():
            if tokens := (results.final.get("validation", {}).get(name, {}) if name else results.final).get("tokens"):
                alike.setdefault((tokens, results.run.validation if name else results.run.corpus), []).append(id)
        if len(alike) > 1:
            yield (
                f"The losses on {name or 'held-out text'} are of different texts. These groups compare: "
                f"{'; '.join(map(', '.join, alike.values()))}. The corpus, the tokenizer, data.holdout, "
                "eval.held_out_tokens and the longest length decide what is scored."
            )


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in settings.items():
        if key == "sources":
            value = {source["name"]: source for source in value}
        if isinstance(value, dict) and key not in ("mixture", "curriculum"):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = str(value)
    return flat
