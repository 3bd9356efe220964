"""The dataset report's sections on filters: what each dropped, examples of that, and how repetitive the buckets are."""

from typing import Any

import numpy as np

from ddpipe.data.exclusions import SETTINGS
from ddpipe.data.filtering import Filtering
from ddpipe.data.histogram import BINS
from ddpipe.data.near_duplicates import NearDuplicates
from ddpipe.data.repetitive import LEVELS, WORST, RepetitionProfile
from ddpipe.data.shard import Place, read_columns, read_document, read_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import load_tokenizer
from ddpipe.layout.layout import Layout
from ddpipe.report.figures import Figure, bars_axis
from ddpipe.report.numbers import percent, short
from ddpipe.report.page import Section
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

_TOKENS, _BEFORE, _CHARACTERS = 160, 20, 260  # of an excerpt
_THRESHOLDS = 3, 4, 5, 6, 7, 8, 9  # in tenths


class _Quoter:
    """Names stored documents, and quotes from them."""

    def __init__(self, store: Store, snapshot: Snapshot) -> None:
        self.store, self.spec, self.tokenizer = store, snapshot.tokenizer, load_tokenizer(store, snapshot.tokenizer)
        self.sources = {shard.id: f"{name}/" for name, shards in snapshot.sources.items() for shard in shards}

    def ids(self, place: Place) -> Array:
        where = (int(array[place.row]) for array in read_documents(self.store, place.shard))
        return read_document(self.store, place.shard, self.spec, *where)

    def name(self, place: Place) -> str:
        columns = read_columns(self.store, place.shard, "length", "file", "place")
        length, file, record = (column[place.row].as_py() for column in columns.columns)
        return f"{self.sources.get(place.shard.id, '')}{file}:{place.shard.records_before + record}, {length:,} tokens"

    def quote(self, place: Place, start: int) -> str:
        ids = self.ids(place)[start:-1]
        text = " ".join(self.tokenizer.decode(ids[:_TOKENS]).strip("\ufffd").split())
        is_cut = len(ids) > _TOKENS or len(text) > _CHARACTERS
        return f"{self.name(place)}: {'…' * bool(start)}{text[:_CHARACTERS]}{'…' * is_cut}"

    def first_difference(self, first: Place, second: Place) -> int:
        ours, theirs = self.ids(first), self.ids(second)
        return int(np.append(ours[: len(theirs)] != theirs[: len(ours)], True).argmax())


def filter_sections(store: Store, snapshot: Snapshot, layout: Layout, filtering: Filtering) -> list[Section]:
    quoter = _Quoter(store, snapshot)
    return [*_dropped(quoter, snapshot, layout, filtering), *_repetition(quoter, snapshot, layout, filtering)]


def _dropped(quoter: _Quoter, snapshot: Snapshot, layout: Layout, filtering: Filtering) -> list[Section]:
    counts, examples = [], []
    for excluded in (excluded for excluded in filtering.exclusions if excluded.shards):
        tokens = sum(tally.excluded.get(excluded.reason, 0) for tally in layout.sources.values())
        setting = SETTINGS[excluded.reason]
        counts.append([excluded.reason, setting, excluded.documents, tokens, percent(tokens, snapshot.tokens)])
        for dropped, kept in filtering.examples(quoter.store, snapshot.shards, excluded):
            is_near = isinstance(excluded, NearDuplicates)
            start = max(0, quoter.first_difference(dropped, kept) - _BEFORE) if kept and is_near else 0
            elsewhere = "The same text, in an earlier file" if excluded.reason == "duplicate" else None
            examples.append(
                [excluded.reason, quoter.quote(dropped, start), quoter.quote(kept, start) if kept else elsewhere]
            )
    if not counts:
        return []
    counted = "A document may be found by several filters. Its tokens count for the first, as in the ledger."
    paired = (
        "A near-duplicate stands beside the document that was preferred to it, from just before they first differ. A "
        "document that is no copy stands beside the kept one of the same files that is closest in length."
    )
    return [
        Section("Filters", [counted], header=["Filter", "Setting", "Documents", "Tokens", "Share"], rows=counts),
        Section("What the filters dropped", [paired], header=["Filter", "Dropped", "Kept"], rows=examples, prose=True),
    ]


def _by_bucket(profile: RepetitionProfile, lengths: list[int]) -> dict[int, list[int]]:
    """The length bins of the documents whose longest piece is in each bucket, for the buckets that have any."""
    bins: dict[int, list[int]] = {}
    for bin in (bin for bin in range(BINS) if any(profile.tokens[bin])):
        bins.setdefault(min(max(2**bin, lengths[0]), lengths[-1]), []).append(bin)
    return bins


def _repetition(quoter: _Quoter, snapshot: Snapshot, layout: Layout, filtering: Filtering) -> list[Section]:
    profile, shards = filtering.repetition, snapshot.shards
    if not (buckets := _by_bucket(profile, layout.lengths)):
        return []
    tokens = {length: np.array(profile.tokens)[bins].sum(0) for length, bins in buckets.items()}

    def draw(axes: Any) -> None:
        import matplotlib

        shares = np.array([counts / counts.sum() for counts in tokens.values()])
        for level, colour in enumerate(matplotlib.colormaps["magma_r"](np.linspace(0.08, 0.95, LEVELS - 1)), 1):
            label = f"{level / LEVELS:.1f} to {(level + 1) / LEVELS:.1f}"
            above = shares[:, level + 1 :].sum(1)
            axes.bar(range(len(tokens)), shares[:, level], bottom=above, color=colour, label=label)
        bars_axis(axes, list(tokens))
        axes.set(xlabel="bucket", ylabel="share of tokens", ylim=(0, None))
        axes.yaxis.set_major_formatter(lambda share, _: f"{short(100 * share)}%")

    most = filtering.max_repetition
    text = (
        "The share of each bucket's tokens that `data.max_repetition` would drop at each value. "
        + ("It is not set. " if most is None else f"It is {most:g}. ")
        + "A document counts for the bucket of its longest piece."
        + f" This is from a sample of one document in {1 / profile.fraction:,.0f}." * (profile.fraction < 1)
    )
    header = ["Bucket", *(f"{level / LEVELS:g}" for level in _THRESHOLDS)]
    rows = [[str(n), *(percent(row[level:].sum(), row.sum()) for level in _THRESHOLDS)] for n, row in tokens.items()]
    worst = []
    for length, bins in reversed(buckets.items()):
        found = sorted((one for bin in bins for one in profile.worst[bin] if one[0] > 1 / LEVELS), reverse=True)
        for share, number, row in found[: WORST if length == max(buckets) else 1]:
            place = Place(shards[number], row)
            middle = quoter.quote(place, max(0, len(quoter.ids(place)) - _TOKENS) // 2)
            worst.append([str(length), f"{share:.2f} in {middle}"])
    quoted = Section(
        "The most repetitive documents", header=["Bucket", "Repetition, and a passage"], rows=worst, prose=True
    )
    figure = Figure([draw], "Repetition of the document") if worst else None
    return [Section("Repetition", [text], figure, header, rows), *[quoted] * bool(worst)]
