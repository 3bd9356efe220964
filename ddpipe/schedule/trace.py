"""From a step back to its documents."""

from contextlib import closing
from typing import NamedTuple

import numpy as np

from ddpipe.data.access import Access
from ddpipe.data.layout import Layout
from ddpipe.data.shard import read_columns, read_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.data.tokenizer import load_tokenizer
from ddpipe.recipe import Site
from ddpipe.schedule.plan import Plan
from ddpipe.schedule.rows import Rows
from ddpipe.storage import Store


class Origin(NamedTuple):
    """One span of a row. A packed row has several."""

    row: int
    source: str
    file: str
    record: int
    """Its line in JSON lines and CSV; otherwise its number, from 1."""
    offset: int
    """Of the span's first token in its document."""
    tokens: int
    text: str


def trace_step(plan: Plan, site: Site, step: int) -> list[Origin]:
    store = Store.of(site)
    snapshot, layout = Snapshot.load(store, plan.snapshot), Layout.load(store, plan.layout)
    shards, sources, tokenizer = snapshot.shards, snapshot.shard_sources, load_tokenizer(store, plan.tokenizer)
    with closing(Access(site, snapshot, layout)) as access:
        spans = Rows(plan, layout, access).spans(step)
        texts = [tokenizer.decode(ids[1:]) for ids in access.spans(spans.shard, spans.start, spans.length)]
    origins = {}
    for number in set(spans.shard.tolist()):
        shard = shards[number]
        starts, columns = read_documents(store, shard).starts, read_columns(store, shard, "file", "place")
        for at in np.flatnonzero(spans.shard == number).tolist():
            document = int(np.searchsorted(starts, spans.start[at], "right")) - 1
            origins[at] = Origin(
                row=int(spans.row[at]),
                source=sources[number],
                file=columns["file"][document].as_py(),
                record=shard.place_base + columns["place"][document].as_py(),
                offset=int(spans.start[at] - starts[document]),
                tokens=int(spans.length[at]),
                text=texts[at],
            )
    return [origins[at] for at in sorted(origins)]
