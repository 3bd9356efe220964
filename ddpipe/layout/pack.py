"""Packs documents into rows of one length, for the baselines."""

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
    starts = np.cumsum(sizes) - sizes
    total = int(sizes.sum()) // length * length
    edges = np.union1d(starts[starts < total], np.arange(0, total + 1, length))
    document = np.searchsorted(starts, edges[:-1], "right") - 1
    return Packing(edges[:-1] // length, document, edges[:-1] - starts[document], np.diff(edges))


def best_fit(sizes: Array, length: int) -> Packing:
    """Cut only documents over `length`, and pack by best-fit decreasing (arXiv 2404.10830)."""
    counts = -(-sizes // length)
    document = np.repeat(np.arange(len(sizes)), counts)
    offset = length * (np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))
    chunks = np.minimum(sizes[document] - offset, length)
    largest_first = np.argsort(-chunks, kind="stable")
    row = np.array(_fit(chunks[largest_first].tolist(), length), np.int64)
    by_row = np.argsort(row, kind="stable")
    order = largest_first[by_row]
    return Packing(row[by_row], document[order], offset[order], chunks[order])


def _fit(chunks: list[int], length: int) -> list[int]:
    """Each chunk's row: the fullest that has room for it, else a new one."""
    rows_with_room: dict[int, list[int]] = {}
    rooms = 0  # bit n is set while some row has room for exactly n tokens
    placed, opened = [], 0
    for size in chunks:
        if enough := rooms >> size:
            room = size + (enough & -enough).bit_length() - 1
            row = rows_with_room[room].pop()
            if not rows_with_room[room]:
                rooms ^= 1 << room
        else:
            room, row, opened = length, opened, opened + 1
        if room > size:
            rows_with_room.setdefault(room - size, []).append(row)
            rooms |= 1 << (room - size)
        placed.append(row)
    return placed
