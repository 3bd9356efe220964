"""The dataset report: how long the documents are, where their tokens land, and what was rejected."""

import functools
from typing import Any

import numpy as np

from ddpipe.data.histogram import Histogram
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenize import Rejects
from ddpipe.layout.layout import Layout
from ddpipe.recipe import Site
from ddpipe.report.page import Report, Section, binary, legend, percent, stacked_bars
from ddpipe.store.files import Store

_LISTED = 50


def dataset_report(site: Site, snapshot: Snapshot, layout: Layout, histogram: Histogram) -> Report:
    rejects = Rejects.load(Store.of(site), snapshot.id)
    names = sorted(layout.sources, key=lambda name: -layout.sources[name].read)
    facts = {
        "Documents": snapshot.documents,
        "Tokens": snapshot.tokens,
        "Rejected records": sum(rejects.counts.values()),
        "Snapshot": snapshot.id[:12],
    }
    sections = [
        _buckets(layout, names),
        Section("Document lengths", figure=functools.partial(_draw_lengths, histogram, names)),
        _sources(snapshot, layout, names),
    ]
    if not layout.packed and len(names) > 1:
        tokens = dict(zip(layout.source_sets, (layout.supply() * layout.lengths).tolist(), strict=True))
        rows = [[name, *tokens[name]] for name in names]
        sections.append(Section("Tokens by source and bucket", header=["Source", *map(str, layout.lengths)], rows=rows))
    return Report("Dataset", facts, sections + _rejected(rejects), rejects.warnings)


def _buckets(layout: Layout, names: list[str]) -> Section:
    buckets = layout.buckets()
    total = sum(bucket["tokens"] for bucket in buckets.values())
    tokens = dict(zip(layout.source_sets, layout.supply() * layout.lengths, strict=True))

    def draw(figure: Any) -> None:
        axes = figure.subplots()
        stacked_bars(axes, layout.lengths, {name: tokens[name] for name in names})
        axes.set(xlabel="sequence length", ylabel="tokens")
        legend(figure, axes)

    return Section(
        "Buckets",
        figure=None if layout.packed else draw,
        header=["Length", "Sequences", "Tokens", "Share"],
        rows=[[str(n), b["sequences"], b["tokens"], percent(b["tokens"], total)] for n, b in buckets.items()],
    )


def _draw_lengths(histogram: Histogram, names: list[str], figure: Any) -> None:
    used = np.flatnonzero(np.sum(list(histogram.documents.values()), 0))
    bins = range(used[0], used[-1] + 1)
    labels = [binary(2**n) for n in bins]
    for axes, what in zip(figure.subplots(1, 2), ("documents", "tokens"), strict=True):
        stacked_bars(axes, labels, {name: getattr(histogram, what)[name][bins.start : bins.stop] for name in names})
        axes.set(xlabel="document length in tokens, from", ylabel=what)
    legend(figure, axes)


def _sources(snapshot: Snapshot, layout: Layout, names: list[str]) -> Section:
    rows, total = [], snapshot.tokens
    for name in names:
        tally, documents = layout.sources[name], sum(shard.documents for shard in snapshot.sources[name])
        rest = tally.read - tally.held_out - tally.placed - tally.used
        rows.append(
            [name, documents, tally.read, percent(tally.read, total), tally.read // documents, tally.held_out, rest]
        )
    header = ["Source", "Documents", "Tokens", "Share", "Mean length", "Held out"]
    return Section("Sources", header=[*header, "Left over" if layout.packed else "Too short"], rows=rows)


def _rejected(rejects: Rejects) -> list[Section]:
    sections = []
    if rejects.records:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in rejects.counts.items())
        rows = [
            [f"{r.source}/{r.file}", r.reason, r.records, _some(r.record_numbers, 5, r.records)]
            for r in rejects.records[:_LISTED]
        ]
        header = ["File", "Reason", "Records", "Lines"]
        sections.append(Section("Rejected records", [f"In all: {counts}."], header=header, rows=rows))
    if rejects.files:
        text = [f"Not data, so not read: {_some(rejects.files, _LISTED, len(rejects.files))}"]
        text.append("To train on text that lies among shards, give it a source of its own.")
        sections.append(Section("Files left out", text))
    return sections


def _some(items: list[Any], most: int, of: int) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {of - most:,} more" if of > most else "")
