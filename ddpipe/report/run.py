"""The report on one run."""

import functools
from typing import Any

import numpy as np

from ddpipe.recipe import Site
from ddpipe.report.context import MODELS, context_sections
from ddpipe.report.differences import Difference
from ddpipe.report.figures import (
    COLOURS,
    Figure,
    Panel,
    count_axis,
    length_axis,
    length_colours,
    lengths_by_step,
    thinned,
)
from ddpipe.report.numbers import duration, percent, rounded, short
from ddpipe.report.page import Report, Section
from ddpipe.report.plan import ledger_section
from ddpipe.report.results import Results
from ddpipe.runs.run import Run
from ddpipe.runs.verdicts import Verdict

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
    if results.skipped:
        facts["Skipped steps"] = len(results.skipped)
    if results.state != "finished" and results.standing != "unfinished":
        facts = {"State": results.state} | facts
    sections = [_gate(results.verdict)] if results.verdict and results.verdict.changes else []
    sections += [_loss_by_bucket(results)] if results.tokens else []
    if "loss" in final:
        rows = [[name, *map(result.get, _FIGURES)] for name, result in final["by_source"].items()]
        figure = held_out_figure({run.name: results})
        sections.append(Section("Held-out loss", [], figure, ["Source", *_FIGURES.values()], rows))
    if sets := final.get("validation"):
        rows = [[name, *map(result.get, _FIGURES)] for name, result in sets.items()]
        figure = Figure([functools.partial(_draw_validation, results)])
        sections.append(Section("Validation sets", [], figure, ["Set", *_FIGURES.values()], rows))
    sections += context_sections(results)
    sections += [_throughput(results)] if results.tokens else []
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
    warnings = [*filter(None, [results.problem]), *results.plan.warnings]
    return Report(f"Run {run.name}", facts, sections, warnings, results.id)


def _gate(verdict: Verdict) -> Section:
    header = ["Documents", "Count", "Earlier model", "Its loss", "This model's loss", "Change ± standard error"]
    rows = [
        [
            one.validation_set or "held out",
            one.documents,
            one.against,
            one.before,
            one.after,
            str(Difference(one.rise, one.error)),
        ]
        for one in verdict.changes
    ]
    why = (
        "Both models are scored on the same text. "
        f"operations.max_regression allows a rise of {verdict.max_regression:g}."
    )
    return Section("Compared with the model it would replace", [why], header=header, rows=rows)


def score_text(score: dict[str, Any]) -> str:
    text = f"{100 * score['score']:.1f}" + ("" if score.get("stderr") is None else f" ± {100 * score['stderr']:.1f}")
    return text + (f" (log p {score['log_probability']:.1f})" if "log_probability" in score else "")


def _loss_by_bucket(results: Results) -> Section:
    steps = results.steps

    def draw(axes: Any) -> None:
        for length, colour in length_colours(list(results.step_seconds())).items():
            chosen = (steps["length"] == length) & (steps["skipped"] != 1) & np.isfinite(steps["loss"])
            if not chosen.any():
                continue
            points = thinned(steps["step"][chosen], steps["loss"][chosen], 100)
            axes.plot(*points, ".-", color=colour, label=str(length), lw=0.8, ms=3)
        if skipped := results.skipped:  # along the top edge, since their losses may be far off the scale
            where = axes.get_xaxis_transform()
            axes.plot(skipped, [0.97] * len(skipped), "x", color=COLOURS[3], label="skipped step", transform=where)
        axes.set(xlabel="step", ylabel="training loss")
        count_axis(axes.xaxis)

    why = "Longer sequences give more context and come from other texts, so compare losses within a length."
    panels: list[Panel] = [draw, functools.partial(lengths_by_step, steps["length"].astype(int))]
    return Section("Loss by bucket", [why, *_on_skipped(results.skipped)], Figure(panels, "Length"))


def _on_skipped(steps: list[int]) -> list[str]:
    listed = ", ".join(map(str, steps[:20])) + f", and {len(steps) - 20:,} more" * (len(steps) > 20)
    return [f"These steps had a wild loss or gradient norm, so their updates were skipped: {listed}."] * bool(steps)


def _throughput(results: Results) -> Section:
    steps, step_tokens = results.steps, results.plan.tokens_per_step

    def draw(axes: Any) -> None:
        axes.plot(*thinned(steps["step"], steps["tokens_per_s"]), lw=1)
        axes.set(xlabel="step", ylabel="tokens/s", ylim=(0, None))
        count_axis(axes.xaxis)
        axes.yaxis.set_major_formatter(short)

    rows = [
        [str(length), int((steps["length"] == length).sum()), rounded(1000 * seconds, 1), round(step_tokens / seconds)]
        for length, seconds in results.step_seconds().items()
    ]
    text = [f"{percent(steps['data_wait'].sum(), results.seconds)} of the time went on waiting for data."]
    return Section("Throughput", text, Figure([draw]), ["Length", "Steps", "Median step, ms", "Tokens/s"], rows)


def _draw_validation(results: Results, axes: Any) -> None:
    for name in list(results.final["validation"])[: len(COLOURS)]:
        axes.plot(*results.curve(name), ".-", label=name)
    axes.set(xlabel="tokens trained", ylabel="loss")
    count_axis(axes.xaxis)


def held_out_figure(runs: dict[str, Results]) -> Figure:
    def over_time(axes: Any) -> None:
        for name, results in runs.items():
            tokens, loss = results.curve()
            [line] = axes.plot(tokens, loss, ".-", label=name if len(runs) > 1 else None)
            for parent in (other.curve() for other in runs.values() if other.run.name == results.run.continues):
                if len(parent[0]) and len(tokens):  # a branch grows out of its parent's curve
                    fork = results.run.tokens_before
                    axes.plot([fork, tokens[0]], [np.interp(fork, *parent), loss[0]], ":", color=line.get_color())
        axes.set(xlabel="tokens trained", ylabel="held-out loss")
        count_axis(axes.xaxis)

    def by_position(axes: Any) -> None:
        for results in runs.values():
            axes.plot(*results.by_position(), ".-")
        length_axis(axes.xaxis, max((results.by_position()[0] for results in runs.values()), key=len))
        axes.set(xlabel="position in the document, up to", ylabel="loss of the last model")

    return Figure([over_time, by_position])
