"""Batches of prompts of nearly one length."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Size(NamedTuple):
    shared: int
    """The tokens that can be read once, into the cache, before anything is scored or written."""
    rows: int
    length: int


def batches(sizes: Sequence[Size], tokens: int, spread: int) -> Iterator[list[int]]:
    """The places of the items in each batch, the longest first, so that a lack of memory shows at once.

    A batch holds at most `tokens`, padding included, unless it is a single item. Its cache is filled
    only as far as its shortest item allows, so their shared parts differ by at most `spread`.
    """
    batch: list[int] = []
    rows = length = 0
    for place in sorted(range(len(sizes)), key=lambda place: (-sizes[place].shared, -sizes[place].length)):
        size = sizes[place]
        rows, length = rows + size.rows, max(length, size.length)
        if batch and (rows * length > tokens or sizes[batch[0]].shared - size.shared > spread):
            yield batch
            batch, rows, length = [], size.rows, size.length
        batch.append(place)
    if batch:
        yield batch
