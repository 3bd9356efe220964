"""The plan report: what would be trained, in what order, and at what cost beside concat-and-chunk."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ddpipe.data.histogram import Histogram
from ddpipe.model.config import ModelConfig
from ddpipe.recipe import Recipe, Site
from ddpipe.report.page import COLOURS, Report, Section, duration, legend, lengths_by_step, percent, short, stacked_bars
from ddpipe.runs.branches import origin_of, warnings_on
from ddpipe.runs.models import model_config, peak_lr
from ddpipe.schedule.advice import corpus_mix, mix_by_bucket, mix_through_cycle, trained_mix
from ddpipe.schedule.plan import Ledger, Plan
from ddpipe.schedule.rates import Rates, rates_of
from ddpipe.store.files import Store


class Cost(NamedTuple):
    context: float
    flops: float
    hours: float | None


def masked_context(histogram: Histogram, length: int) -> float:
    """The average context when documents are joined, cut at `length` and masked.

    A document's token `i` sees `min(i, u)` others, for a uniform `u` below `length`. Each bin of the
    histogram stands in with its mean length, so this is an estimate.
    """
    documents, tokens = (np.sum(list(counts.values()), 0) for counts in (histogram.documents, histogram.tokens))
    size = tokens / np.maximum(documents, 1)
    head = np.minimum(size, length)
    seen = head**2 / 2 - head**3 / (6 * length) + (size - head) * length / 2
    return float(documents @ seen / tokens.sum())


def costs(plan: Plan, model: ModelConfig, histogram: Histogram, measured: Mapping[str, Any] | None) -> dict[str, Cost]:
    longest, tokens = plan.max_length, plan.steps * plan.tokens_per_step
    contexts = {
        "plan": plan.average_context_length,
        "concat": (longest - 1) / 2,
        "concat-masked": masked_context(histogram, longest),
    }
    hours = {}
    if measured:
        seconds = measured["seconds"]
        own = sum(steps * seconds[length] for length, steps in plan.bucket_steps.items())
        hours = {
            "plan": (plan.steps * measured["masked"] if plan.segmented else own) / 3600,
            "concat": plan.steps * seconds[longest] / 3600,
            "concat-masked": plan.steps * measured["masked"] / 3600,
        }
    return {
        name: Cost(context, tokens * model.flops_per_token(context), hours.get(name))
        for name, context in contexts.items()
    }


Measured = Mapping[str, Any] | None

_METHODS = {"plan": "This plan", "concat": "Concat-and-chunk", "concat-masked": "Concat-and-chunk, masked"}
_QUARTERS = ["1st quarter", "2nd", "3rd", "4th"]


def _model_and_costs(recipe: Recipe, plan: Plan, site: Site, measured: Measured) -> tuple[ModelConfig, dict[str, Cost]]:
    model = model_config(recipe.model, plan.tokenizer.vocab_size, plan.max_length)
    return model, costs(plan, model, Store.of(site).load(f"histograms/{plan.snapshot}.json", Histogram), measured)


def plan_summary(recipe: Recipe, plan: Plan, site: Site, measured: Measured = None) -> dict[str, Any]:
    """The report's figures, for programs."""
    model, cost = _model_and_costs(recipe, plan, site, measured)

    rates = rates_of(recipe, plan, peak_lr(recipe))

    def by_source_set(sequences: list[int], length: int) -> dict[str, int]:
        return {source_set: count * length for source_set, count in zip(plan.source_sets, sequences, strict=True)}

    return {
        "plan": plan.id,
        "snapshot": plan.snapshot,
        "steps": plan.steps,
        "tokens_per_step": plan.tokens_per_step,
        "cycles": plan.cycles,
        "parameters": model.parameters,
        "average_sequence_length": plan.average_sequence_length,
        "average_context_length": plan.average_context_length,
        "buckets": {
            b.length: {
                "steps": b.steps,
                "supply": by_source_set(b.supply, b.length),
                "budget": by_source_set(b.quotas, b.length),
            }
            for b in plan.buckets
        },
        "ledger": plan.ledger.model_dump(),
        "sources": {name: ledger.model_dump() for name, ledger in plan.sources.items()},
        "mix_through_cycle": dict(zip(plan.sources, mix_through_cycle(plan).T.tolist(), strict=True)),
        "mean_length_through_run": _mean_lengths(plan, 100),
        "cost": {name: own._asdict() for name, own in cost.items()},
        "calibration": measured,
        "lr_through_run": [rates.at(step) for step in _some_steps(plan, 100)],
        "cooldown_steps": rates.cooling,
        "warnings": warnings_on(recipe, plan, site),
    }


def plan_report(recipe: Recipe, plan: Plan, site: Site, measured: Measured = None) -> Report:
    model, cost = _model_and_costs(recipe, plan, site, measured)
    facts = {
        "Layout": plan.kind + (", masked" if plan.masked else ""),
        "Steps": plan.steps,
        "Tokens a step": plan.tokens_per_step,
        "Parameters": model.parameters,
        "Average sequence": f"{plan.average_sequence_length:,.1f}",
        "Average context": f"{plan.average_context_length:,.1f}",
        "Plan": plan.id[:12],
    }
    if origin := origin_of(recipe, site):
        facts["Branch of"] = f"{origin.parent} at step {origin.step:,}"
    sections = [
        _buckets(plan),
        *_order(plan, rates_of(recipe, plan, peak_lr(recipe))),
        ledger_section(plan),
        *_sources(plan),
        _cost(cost, measured),
    ]
    return Report(f"Plan for {recipe.name}", facts, sections, warnings_on(recipe, plan, site))


def _buckets(plan: Plan) -> Section:
    rows = []
    for bucket in plan.buckets:
        supply, budget = sum(bucket.supply) * bucket.length, sum(bucket.quotas) * bucket.length
        rows.append(
            [
                str(bucket.length),
                supply,
                budget,
                percent(budget, supply),
                bucket.steps,
                percent(bucket.steps, plan.steps),
            ]
        )
    return Section("Supply and budget", header=["Length", "Supply", "Budget", "Used", "Steps", "Mixture"], rows=rows)


def _mean_lengths(plan: Plan, parts: int) -> list[float]:
    return [float(part.mean()) for part in np.array_split(plan.lengths, min(parts, plan.steps))]


def _some_steps(plan: Plan, most: int) -> list[int]:
    return np.unique(np.linspace(0, plan.steps - 1, most).astype(int)).tolist()  # type: ignore[no-any-return]


def _order(plan: Plan, rates: Rates) -> list[Section]:
    steps, text = _some_steps(plan, 400), []

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        if plan.kind == "skyladder":
            axes.plot(steps, list(map(plan.window, steps)))
            axes.set(xlabel="step", ylabel="window")
        else:
            lengths_by_step(axes, plan.lengths)
        over = axes.twinx()
        over.plot(steps, list(map(rates.at, steps)), color=COLOURS[3])
        over.set_ylabel("learning rate", color=COLOURS[3])
        over.set_ylim(0, 1.05 * rates.peak)
        over.grid(False)

    def bars(levels: Any) -> str:
        return "".join("▁▂▃▄▅▆▇█"[round(level)] for level in levels)

    if plan.kind == "skyladder":
        text.append(f"From {plan.window(0)} tokens to {plan.window(steps[-1])}.")
    elif len(plan.bucket_steps) > 1:
        shortest, cycles = min(plan.bucket_steps), f"{plan.cycles} cycle{'s' * (plan.cycles > 1)}"
        levels = np.interp(np.log2(_mean_lengths(plan, 72)), np.log2([shortest, plan.max_length]), [0, 7])
        text += [f"{cycles}, from {shortest} (▁) to {plan.max_length} (█):", bars(levels)]
    falling = {None: "falls by a cosine", 0: "stays"}.get(
        rates.cooling, f"cools down over the last {rates.cooling} steps"
    )
    start = f"rises to {rates.peak:g} in {rates.rising} steps" if rates.rising else f"starts at {rates.peak:g}"
    heights = [7 * rates.at(step) / rates.peak for step in _some_steps(plan, 72)]
    text += [f"The learning rate {start}, and {falling}:", bars(heights)]
    return [Section("Attention window" if plan.kind == "skyladder" else "Order of lengths", text, draw)]


def ledger_section(plan: Plan) -> Section:
    ledgers = (plan.sources if len(plan.sources) > 1 else {}) | {"All": plan.ledger}
    total = ledgers["All"].model_dump()
    columns = [name for name in Ledger.model_fields if total[name] or name not in ("repeated", "padding", "ancestors")]
    beside = " The last column stands beside that sum: what this branch's ancestors trained on."
    return Section(
        "Ledger",
        ["Tokens read = trained + held out + too short + unused." + beside * bool(total["ancestors"])],
        header=["Source", *(name.replace("_", " ").capitalize() for name in columns)],
        rows=[[name, *(getattr(ledger, column) for column in columns)] for name, ledger in ledgers.items()],
    )


def _sources(plan: Plan) -> list[Section]:
    if len(plan.sources) == 1:
        return []
    names, corpus = list(plan.sources), corpus_mix(plan)
    order = np.argsort(-corpus, kind="stable").tolist()
    header, table = ["Source", "Corpus", "Trained"], np.stack([corpus, trained_mix(plan)], 1)
    if plan.kind != "decompose":
        return [Section("Mix of sources", header=header, rows=[[names[s], *map(percent, table[s])] for s in order])]
    used = [number for number, bucket in enumerate(plan.buckets) if bucket.steps]
    lengths = [str(length) for length in plan.bucket_steps]
    by_bucket, through = mix_by_bucket(plan)[used].T, mix_through_cycle(plan).T
    panels = {"": (header[1:], table), "bucket": (lengths, by_bucket), "part of a cycle": (list("1234"), through)}
    amounts = [
        [
            names[s],
            *(f"{short(b.quotas[s] * b.length)} / {short(b.supply[s] * b.length)}" for b in plan.buckets if b.steps),
        ]
        for s in order
    ]
    return [
        Section(
            "Mix of sources",
            ["Each source's share of the corpus, of the trained tokens, and of each quarter of a cycle."],
            functools.partial(_draw_mix, panels, {names[s]: s for s in order}),
            [*header, *_QUARTERS],
            [[names[s], *map(percent, [*table[s], *through[s]])] for s in order],
        ),
        Section(
            "Share of each bucket",
            header=["Source", *lengths],
            rows=[[names[s], *map(percent, by_bucket[s])] for s in order],
        ),
        Section("Budget / supply, in tokens", header=["Source", *lengths], rows=amounts),
    ]


def _draw_mix(panels: Mapping[str, Any], sources: dict[str, int], figure: Any) -> None:
    widths = [2.6, max(2, len(panels["bucket"][0])), 3]
    for axes, (title, (labels, shares)) in zip(
        figure.subplots(1, 3, sharey=True, width_ratios=widths), panels.items(), strict=True
    ):
        stacked_bars(axes, labels, {name: shares[number] for name, number in sources.items()})
        axes.set(xlabel=title, ylim=(0, 1))
        axes.yaxis.set_major_formatter(lambda share, _: f"{share:.0%}")
    legend(figure, axes)


def _cost(cost: dict[str, Cost], measured: Measured) -> Section:
    header = [
        "Method",
        "Average context",
        "FLOPs",
        "Against this plan",
        *(["Time", "Against this plan"] if measured else []),
    ]
    own, rows = cost["plan"], []
    for name, (context, flops, hours) in cost.items():
        time = [duration(hours * 3600, own.hours * 3600), f"{hours / own.hours:.2f}×"] if hours and own.hours else []
        rows.append([_METHODS[name], round(context), f"{flops:.3g}", f"{flops / own.flops:.2f}×", *time])
    note = f"Step times were measured on {measured['device']}." if measured else "`ddpipe plan --calibrate` adds hours."
    return Section(
        "Cost", [f"For the same number of tokens; the masked context is an estimate. {note}"], header=header, rows=rows
    )
