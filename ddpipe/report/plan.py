"""The plan report: what would be trained, in what order, and at what cost beside concat-and-chunk."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ddpipe.data.histogram import Histogram
from ddpipe.model.config import ModelConfig
from ddpipe.recipe import Recipe, Site
from ddpipe.report.page import Report, Section, duration, legend, lengths_by_step, percent, short, stacked_bars
from ddpipe.runs.models import model_config
from ddpipe.schedule.advice import corpus_mix, mix_by_bucket, mix_through_cycle, trained_mix
from ddpipe.schedule.plan import Ledger, Plan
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
        "warnings": plan.warnings,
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
    sections = [_buckets(plan), *_order(plan), ledger_section(plan), *_sources(plan), _cost(cost, measured)]
    return Report(f"Plan for {recipe.name}", facts, sections, plan.warnings)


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


def _order(plan: Plan) -> list[Section]:
    if plan.kind == "skyladder":
        steps = np.linspace(0, plan.steps - 1, 200).astype(int).tolist()

        def draw(figure: Any) -> None:
            figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "window"}).plot(
                steps, list(map(plan.window, steps))
            )

        return [Section("Attention window", [f"From {plan.window(0)} tokens to {plan.window(steps[-1])}."], draw)]
    if len(plan.bucket_steps) == 1:
        return []
    levels = np.interp(np.log2(_mean_lengths(plan, 72)), np.log2([min(plan.bucket_steps), plan.max_length]), [0, 7])
    line = "".join("▁▂▃▄▅▆▇█"[round(level)] for level in levels)
    text = [
        f"{plan.cycles} cycle{'s' * (plan.cycles > 1)}, from {min(plan.bucket_steps)} (▁) to {plan.max_length} (█):",
        line,
    ]
    return [Section("Order of lengths", text, lambda figure: lengths_by_step(figure.subplots(), plan.lengths))]


def ledger_section(plan: Plan) -> Section:
    ledgers = (plan.sources if len(plan.sources) > 1 else {}) | {"All": plan.ledger}
    total = ledgers["All"].model_dump()
    columns = [name for name in Ledger.model_fields if total[name] or name not in ("repeated", "padding")]
    return Section(
        "Ledger",
        ["Tokens read = trained + held out + too short + unused."],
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
