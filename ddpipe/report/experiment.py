"""The report across an experiment's runs."""

import functools
from typing import Any

from ddpipe.recipe import Site
from ddpipe.report.page import Report, Section, duration
from ddpipe.report.results import Results
from ddpipe.report.run import draw_held_out, score_text
from ddpipe.runs import Run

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
