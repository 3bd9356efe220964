"""Spans of a shard that earlier runs have trained on, and what they leave of its documents.

A branch is laid out over the stretches that are left, as if each were a document. So whatever its seed, mixture,
weights or lengths, it cannot meet a used token, and neighbouring pieces that are unused join up again.

    a document   [------ 1024 ------][------ 1024 ------][-- 512 --][ 256 ]..
    used                                                 xxxxxxxxxxx
    left         [--------------- 2048 -----------------]           [ 256 ]..
"""

import numpy as np

from ddpipe.recipe.ids import content_id
from ddpipe.store.arrow import Array, column, deserialize, serialize, view
from ddpipe.store.files import DamagedError, Store


def write_spans(store: Store, starts: Array, ends: Array) -> str:
    """Gives the file's id."""
    data = serialize({"start": column(starts.astype(np.int64)), "end": column(ends.astype(np.int64))})
    store.write(f"used/{content_id(data)}.arrow", data)
    return content_id(data)


def read_spans(store: Store, ids: list[str]) -> Array:
    """A row of starts and a row of ends."""
    spans = [np.empty((2, 0), np.int64)]
    for id in ids:
        if content_id(data := store.read(key := f"used/{id}.arrow")) != id:
            raise DamagedError(store.path(key))
        spans.append(np.stack(list(map(view, deserialize(data, store.path(key)).columns))))
    return np.concatenate(spans, 1)


def unused_stretches(starts: Array, sizes: Array, used: Array) -> tuple[Array, Array, Array]:
    """Each stretch's document, start and size. Documents lie in order, and used spans may overlap."""
    firsts, ends = np.sort(used, 1)
    edges = np.unique(np.concatenate([starts, starts + sizes, firsts, ends]))
    left, document = edges[:-1], np.searchsorted(starts, edges[:-1], "right") - 1
    in_document = np.searchsorted(starts + sizes, left, "right") == document
    free = in_document & (np.searchsorted(firsts, left, "right") == np.searchsorted(ends, left, "right"))
    return document[free], left[free], np.diff(edges)[free]
