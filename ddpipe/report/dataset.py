"""The dataset report: how long the documents are, where their tokens land, and what was rejected."""

import functools
from typing import Any

import numpy as np

from ddpipe.data.contamination import Contamination
from ddpipe.data.exclusions import HELD_OUT, Exclusions
from ddpipe.data.filtering import Filtering
from ddpipe.data.histogram import Histogram
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.task_patterns import SHORTEST
from ddpipe.data.tokenize import Rejects
from ddpipe.layout.layout import Layout
from ddpipe.recipe import Site
from ddpipe.report.figures import Figure, bars_axis, stacked_bars
from ddpipe.report.filters import filter_sections
from ddpipe.report.numbers import binary, percent, short
from ddpipe.report.page import Report, Section
from ddpipe.store.files import Store

_LISTED = 50


def dataset_report(
    site: Site,
    snapshot: Snapshot,
    layout: Layout,
    histogram: Histogram,
    duplicates: Exclusions | None = None,
    contamination: Contamination | None = None,
    filtering: Filtering | None = None,
) -> Report:
    rejects = Rejects.find(Store.of(site), snapshot.id) or Rejects()
    names = sorted(layout.sources, key=lambda name: -layout.sources[name].read)
    facts = {
        "Documents": snapshot.documents,
        "Tokens": snapshot.tokens,
        "Rejected records": sum(rejects.counts.values()),
        "Snapshot": snapshot.id[:12],
    }
    if duplicates:
        facts["Duplicates"] = f"{percent(duplicates.tokens, snapshot.tokens)} of tokens"
    revisions = [f"{name} was read from the hub at commit {commit}." for name, commit in snapshot.revisions.items()]
    sections = [
        _buckets(layout, names),
        _document_lengths(histogram, names),
        _sources(snapshot, layout, names, revisions),
        *grouping_sections(snapshot, histogram, layout.lengths[-1]),
        *([_duplicates(snapshot, layout, duplicates)] if duplicates and duplicates.shards else []),
        *(_contamination(snapshot, contamination) if contamination else []),
        *(filter_sections(Store.of(site), snapshot, layout, filtering) if filtering else []),
    ]
    if not layout.packed and len(names) > 1:
        tokens = dict(zip(layout.source_sets, layout.tokens().tolist(), strict=True))
        rows = [[name, *tokens[name]] for name in names]
        sections.append(Section("Tokens by source and bucket", header=["Source", *map(str, layout.lengths)], rows=rows))
    return Report("Dataset", facts, sections + _rejected(rejects), rejects.warnings)


def _buckets(layout: Layout, names: list[str]) -> Section:
    buckets = layout.buckets()
    total = sum(bucket["tokens"] for bucket in buckets.values())
    tokens = dict(zip(layout.source_sets, layout.tokens(), strict=True))

    def draw(axes: Any) -> None:
        stacked_bars(axes, layout.lengths, {name: tokens[name] for name in names})
        axes.set(xlabel="sequence length", ylabel="tokens")

    return Section(
        "Buckets",
        figure=None if layout.packed else Figure([draw]),
        header=["Length", "Sequences", "Tokens", "Share"],
        rows=[[str(n), b["sequences"], b["tokens"], percent(b["tokens"], total)] for n, b in buckets.items()],
    )


def _document_lengths(histogram: Histogram, names: list[str]) -> Section:
    def draw(what: str, axes: Any) -> None:
        used = np.flatnonzero(np.sum(list(histogram.documents.values()), 0))
        bins = range(used[0], used[-1] + 1)
        counts = {name: getattr(histogram, what)[name][bins.start : bins.stop] for name in names}
        stacked_bars(axes, [binary(2**n) for n in bins], counts)
        axes.set(xlabel="document length in tokens, from", ylabel=what)

    panels = [functools.partial(draw, what) for what in ("documents", "tokens")]
    return Section("Document lengths", figure=Figure(panels))


def _sources(snapshot: Snapshot, layout: Layout, names: list[str], text: list[str]) -> Section:
    rows, total = [], snapshot.tokens
    for name in names:
        tally, documents = layout.sources[name], sum(shard.documents for shard in snapshot.sources[name])
        held_out, rest = tally.excluded.get(HELD_OUT, 0), tally.left_over
        rows.append([name, documents, tally.read, percent(tally.read, total), tally.read // documents, held_out, rest])
    header = ["Source", "Documents", "Tokens", "Share", "Mean length", "Held out"]
    return Section("Sources", text, header=[*header, "Left over" if layout.packed else "Too short"], rows=rows)


def grouping_figures(snapshot: Snapshot, histogram: Histogram, longest: int) -> dict[str, dict[str, Any]]:
    """For each source with `group_by`, before and after."""

    def figures(counts: list[int], tokens: list[int]) -> dict[str, Any]:
        long = sum(tokens[longest.bit_length() - 1 :]) / sum(tokens)
        return {"count": sum(counts), "mean_length": sum(tokens) / sum(counts), "share_reaching_max_length": long}

    return {
        name: {"records": figures(*before), "documents": figures(histogram.documents[name], histogram.tokens[name])}
        for name, before in snapshot.records.items()
    }


def grouping_sections(snapshot: Snapshot, histogram: Histogram, longest: int) -> list[Section]:
    def draw(axes: Any) -> None:
        before, after = zip(
            *((histograms[1], histogram.tokens[name]) for name, histograms in snapshot.records.items()), strict=True
        )
        tokens = np.sum([before, after], 1)
        bins = np.arange(*np.flatnonzero(tokens.sum(0))[[0, -1]] + [0, 1])
        for side, label, counts in zip((-0.2, 0.2), ("records", "joined"), tokens, strict=True):
            axes.bar(bins - bins[0] + side, counts[bins], 0.4, label=label)
        bars_axis(axes, [binary(2**n) for n in bins.tolist()])
        axes.set(xlabel="length in tokens, from", ylabel="tokens")
        axes.yaxis.set_major_formatter(short)

    rows = [
        [
            f"{name}, {kind}",
            figures["count"],
            round(figures["mean_length"]),
            percent(figures["share_reaching_max_length"]),
        ]
        for name, both in grouping_figures(snapshot, histogram, longest).items()
        for kind, figures in both.items()
    ]
    text = ["Records, and the documents that they were joined into. A record's length is estimated from its bytes."]
    header = ["Source", "Count", "Mean length", f"Tokens in those of {longest:,} or more"]
    return [Section("Grouping", text, Figure([draw]), header, rows)] if rows else []


def _duplicates(snapshot: Snapshot, layout: Layout, duplicates: Exclusions) -> Section:
    sources, by_source = snapshot.shard_sources, {name: Exclusions(reason=duplicates.reason) for name in layout.sources}
    for number, lists in duplicates.shards.items():
        by_source[sources[number]].shards[number] = lists
    rows = [
        [name, found.documents, found.tokens, percent(found.tokens, layout.sources[name].read)]
        for name, found in by_source.items()
        if found.shards
    ]
    gone = all(
        layout.sources[name].excluded.get(duplicates.reason, 0) >= found.tokens for name, found in by_source.items()
    )
    text = "They are left out." if gone else "`data.deduplicate: true` leaves them out, and tokenizes nothing again."
    header = ["Source", "Documents", "Tokens", "Of the source"]
    return Section("Duplicates", [f"Exact copies of an earlier document. {text}"], header=header, rows=rows)


def _contamination(snapshot: Snapshot, found: Contamination) -> list[Section]:
    text = (
        f"{found.documents:,} documents hold an example, and are left out: {percent(found.tokens, snapshot.tokens)} of "
        f"the tokens. An example of under {SHORTEST} letters cannot be told from other text, and is not looked for."
    )
    rows = [[task, count, *found.examples[task]] for task, count in found.tasks.items()]
    matches = [f"{m.task}, example {m.example}, in {m.source}/{m.file}:{m.record}: …{m.text}…" for m in found.matches]
    return [
        Section("Contamination", [text], header=["Task", "Documents", "Examples looked for", "Of"], rows=rows),
        *[Section("Some matches", matches)] * bool(matches),
    ]


def _rejected(rejects: Rejects) -> list[Section]:
    sections = []
    if rejects.counts:
        counts = ", ".join(f"{count:,} {reason}" for reason, count in rejects.counts.items())
        rows = [
            [f"{r.source}/{r.file}", r.reason, r.records, _some(r.record_numbers, 5, r.records)]
            for r in rejects.records[:_LISTED]
        ]
        header = ["File", "Reason", "Records", "Lines"]
        sections.append(Section("Rejected records", [f"In all: {counts}."], header=header, rows=rows))
    text = []
    if rejects.files:
        text.append(f"Not data, so not read: {_some(rejects.files, _LISTED, len(rejects.files))}")
        text.append("To train on text that lies among shards, give it a source of its own.")
    if tests := rejects.test_files:
        text.append(f"Test or validation data beside a train split, so not read: {_some(tests, _LISTED, len(tests))}")
    if other := rejects.unlisted_files:
        text.append(f"Not in the dataset card's configuration, so not read: {_some(other, _LISTED, len(other))}")
    if text:
        sections.append(Section("Files left out", text))
    return sections


def _some(items: list[Any], most: int, of: int) -> str:
    return ", ".join(map(str, items[:most])) + (f" and {of - most:,} more" if of > most else "")
