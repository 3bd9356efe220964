"""Packs spans into rows: whole documents for the baselines, decomposition's remainders, and conversations."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from ddpipe.store.arrow import Array


class Packing(NamedTuple):
    """Spans of documents, in order of row."""

    row: Array
    document: Array
    offset: Array
    length: Array


def concat_and_chunk(sizes: Array, length: int) -> Packing:
    """Join the documents and cut at every `length` tokens. The last, unfilled row is dropped."""
    return _cut_at(sizes, np.arange(0, int(sizes.sum()) + 1, length))


def concat_in_two_stages(sizes: Array, short: int, long: int, short_share: float) -> Packing:
    """Joins the documents, and cuts the first `short_share` of the tokens into short rows and the rest into long."""
    total = int(sizes.sum())
    switch = int(total * short_share) // short * short
    return _cut_at(sizes, np.append(np.arange(0, switch, short), np.arange(switch, total + 1, long)))


def _cut_at(sizes: Array, row_edges: Array) -> Packing:
    """Joins the documents, and cuts them into rows with these edges, for as long as both last."""
    ends = np.cumsum(sizes)
    edges = np.union1d(ends, row_edges)
    edges = edges[edges <= min(sizes.sum(), row_edges[-1])]
    row, document = np.searchsorted(row_edges, edges[:-1], "right") - 1, np.searchsorted(ends, edges[:-1], "right")
    return Packing(row, document, edges[:-1] - (ends - sizes)[document], np.diff(edges))


def best_fit(sizes: Array, length: int) -> Packing:
    """Cut only documents over `length`, and pack by best-fit decreasing (arXiv 2404.10830)."""
    return pack_whole(*chunks_of(sizes, length), [length])


def chunks_of(sizes: Array, length: int) -> tuple[Array, Array, Array]:
    """Cuts documents at every `length` tokens. Returns each chunk's document, offset and length."""
    counts = -(-sizes // length)
    document = np.repeat(np.arange(len(sizes)), counts)
    offset = length * (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))
    return document, offset, np.minimum(sizes[document] - offset, length)


def pack_whole(document: Array, offset: Array, sizes: Array, lengths: list[int]) -> Packing:
    """Packs spans by best-fit decreasing, into rows of the shortest of `lengths` that holds their longest span. The
    rows are numbered from the shortest, and each has its longest span first."""
    order, row = best_fit_decreasing(sizes, *lengths)
    bucket = np.searchsorted(lengths, sizes[order][np.unique(row, return_index=True)[1]])
    row = np.argsort(np.argsort(bucket, kind="stable"))[row]
    by_row = np.argsort(row, kind="stable")
    order = order[by_row]
    return Packing(row[by_row], document[order], offset[order], sizes[order])


def pack_remainders(sizes: Array, may_cut: Array, length: int, most_padding: int) -> Packing:
    """Packs spans of under `length` tokens by best-fit decreasing, and numbers the rows from the emptiest.

    Where that leaves over `most_padding`, the emptiest rows of spans that `may_cut` are poured into the others' gaps.
    """
    order, row = best_fit_decreasing(sizes, length)
    spans = Packing(row, order, np.zeros_like(order), sizes[order])
    gaps = length - np.bincount(row, spans.length).astype(np.int64)
    if (spare_rows := min(-(-(gaps.sum() - most_padding) // length), gaps.sum() // length)) > 0:
        emptiest = _stable_order(length - gaps)
        poured = emptiest[np.bincount(row, ~may_cut[order])[emptiest] == 0][:spare_rows]
        spans = _poured(spans, poured, emptiest[~np.isin(emptiest, poured)], gaps)
    fills = np.bincount(spans.row, spans.length)
    number = np.empty(len(fills), np.int64)
    number[_stable_order(fills)] = np.arange(len(fills)) - np.count_nonzero(fills == 0)
    by_row = _stable_order(row := number[spans.row])
    return Packing(row[by_row], *(array[by_row] for array in spans[1:]))


def _poured(spans: Packing, out_of: Array, into: Array, gaps: Array) -> Packing:
    """Moves the spans of some rows into the gaps of others, in order, and cuts a span where a gap is full."""
    moving = np.isin(spans.row, out_of)
    gap, span, offset, length = _cut_at(spans.length[moving], np.append(0, np.cumsum(gaps[into])))
    moved = into[gap], spans.document[moving][span], offset, length
    return Packing(*(np.concatenate([array[~moving], more]) for array, more in zip(spans, moved, strict=True)))


def best_fit_decreasing(sizes: Array, *lengths: int) -> tuple[Array, Array]:
    """The spans' numbers, largest first, and each one's row: the fullest that has room for it, or else a new one
    of the shortest of `lengths` that does.

    The row that takes a span is still the best for the next of that size, so spans of one size are placed together.
    """
    rows_with_room: dict[int, list[int]] = {}
    rooms = opened = 0  # bit n of `rooms` is set while some row has room for exactly n tokens
    placed: list[int] = []
    runs: list[tuple[int, int]] = []  # so many rows of `placed` take so many spans each
    counts = np.bincount(sizes)
    present = np.flatnonzero(counts)[::-1]
    for size, left in zip(present.tolist(), counts[present].tolist(), strict=True):
        while left:
            enough = rooms >> size
            room = size + (enough & -enough).bit_length() - 1 if enough else lengths[bisect_left(lengths, size)]
            each = min(room // size, left)
            if enough:
                waiting = rows_with_room[room]
                rows = waiting[: -1 - left // each : -1]
                del waiting[-len(rows) :]
                rooms ^= (not waiting) << room
            else:
                rows = list(range(opened, opened := opened + left // each))
            if room := room - each * size:
                rows_with_room.setdefault(room, []).extend(rows)
                rooms |= 1 << room
            placed += rows
            runs.append((len(rows), each))
            left -= len(rows) * each
    run_lengths, spans = np.array(runs, np.int64).reshape(-1, 2).T
    return _stable_order(lengths[-1] - sizes), np.repeat(np.array(placed, np.int64), np.repeat(spans, run_lengths))


def _stable_order(keys: Array) -> Array:
    """For whole numbers from 0. numpy sorts narrow ones by radix, several times as fast."""
    return np.argsort(keys.astype(np.min_scalar_type(int(keys.max(initial=0)))), kind="stable")
