"""The report on one run, and the one across an experiment's runs."""

import functools
from typing import Any

from ddpipe.recipe import Site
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
from ddpipe.runs.run import Run


def run_report(run: Run, site: Site) -> Report:
    results = Results.load(run, site)
    steps, final = results.steps, results.final
    facts = {
        "Steps": f"{len(steps['step']):,} of {results.plan.steps:,}",
        "Tokens": results.tokens,
        "Training time": duration(results.seconds),
        "Held-out loss": final.get("loss"),
        "Bits per byte": final.get("bits_per_byte"),
        "Parameters": results.trainer.get("parameters"),
        "Device": results.trainer.get("device"),
        "Precision": results.trainer.get("precision"),
        "Attention": results.trainer.get("attention"),
        "Dataset": run.snapshot[:12],
    }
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
    if final:
        rows = [[name, own["tokens"], own["loss"], own["bits_per_byte"]] for name, own in final["by_source"].items()]
        draw = functools.partial(draw_held_out, {run.name: results})
        sections.append(Section("Held-out loss", [], draw, ["Source", "Tokens", "Loss", "Bits per byte"], rows))
    if tasks := results.scores.get("tasks"):
        rows = [[name, score_text(own), own["examples"], own["shots"], own["truncated"]] for name, own in tasks.items()]
        means = results.scores.get("means", {})
        rows += [[f"Mean: {name}", score_text(own), None, None, None] for name, own in means.items()]
        sections.append(
            Section("Scores", header=["Task", "Score ± standard error", "Examples", "Shots", "Truncated"], rows=rows)
        )
    return Report(f"Run {run.name}", facts, [*sections, ledger_section(results.plan)], results.plan.warnings)


def score_text(own: dict[str, Any]) -> str:
    return f"{100 * own['score']:.1f}" + ("" if own.get("stderr") is None else f" ± {100 * own['stderr']:.1f}")


def _draw_loss(results: Results, figure: Any) -> None:
    axes, steps = figure.subplots(), results.steps
    for length, colour in length_colours(list(results.step_seconds())).items():
        own = steps["length"] == length
        axes.plot(
            *thinned(steps["step"][own], steps["loss"][own], 150), ".-", color=colour, label=str(length), lw=0.8, ms=3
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


def draw_held_out(runs: dict[str, Results], figure: Any) -> None:
    over_time, by_position = figure.subplots(1, 2)
    for name, results in runs.items():
        tokens, _, loss = results.curve()
        over_time.plot(tokens, loss, ".-", label=name)
        by_position.plot(*results.by_position(), ".-")
    over_time.set(xlabel="tokens trained", ylabel="held-out loss")
    over_time.xaxis.set_major_formatter(short)
    length_axis(by_position.xaxis, max((results.by_position()[0] for results in runs.values()), key=len))
    by_position.set(xlabel="position in the document, up to", ylabel="loss of the last model")
    if len(runs) > 1:
        legend(figure, over_time)


_DRAWN_RUNS = 9


def experiment_report(name: str, runs: list[Run], site: Site) -> Report:
    every = {run.id: Results.load(run, site) for run in reversed(runs)}
    shortest = min((own.seconds for own in every.values() if own.seconds), default=0)
    rows = [
        [
            id,
            f"{own.run.created:%Y-%m-%d %H:%M}",
            "finished" if own.run.finished else f"{len(own.steps['step']):,} of {own.plan.steps:,}",
            own.run.snapshot[:8],
            own.tokens,
            duration(own.seconds, shortest),
            own.final.get("loss"),
            own.final.get("bits_per_byte"),
        ]
        for id, own in every.items()
    ]
    header = ["Run", "Started (UTC)", "State", "Dataset", "Tokens", "Time", "Held-out loss", "Bits per byte"]
    sections = [Section("Runs", ["Runs on different datasets are scored on different documents."], None, header, rows)]
    if scored := [item for item in every.items() if item[1].final]:
        text = [f"The latest {_DRAWN_RUNS} runs."] * (len(scored) > _DRAWN_RUNS)
        sections.append(Section("Held-out loss", text, functools.partial(draw_held_out, dict(scored[:_DRAWN_RUNS]))))
    settings = {id: _flat(own.run.recipe.model_dump(mode="json")) for id, own in every.items()}
    keys = dict.fromkeys(key for own in settings.values() for key in own)
    if differing := [key for key in keys if len({own.get(key) for own in settings.values()}) > 1]:
        rows = [[id, *map(own.get, differing)] for id, own in settings.items()]
        sections.append(Section("Settings that differ", header=["Run", *differing], rows=rows))
    scores = {id: own.tasks_and_means for id, own in every.items()}
    if tasks := list(dict.fromkeys(task for own in scores.values() for task in own)):
        rows = [[task, *(score_text(own[task]) if task in own else None for own in scores.values())] for task in tasks]
        sections.append(Section("Scores", header=["Task", *scores], rows=rows))
    facts: dict[str, object] = {"Runs": len(runs), "Finished": sum(run.finished for run in runs)}
    return Report(f"Experiment {name}", facts, sections)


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
