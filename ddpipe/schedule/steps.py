"""Maps documents to the steps that train on them: the inverse of `rows.py`."""

import functools
from bisect import bisect_right
from collections.abc import Mapping, Sequence

import numpy as np

from ddpipe.data.executor import Executor
from ddpipe.data.shard import Shard, read_documents
from ddpipe.layout.index import Index, read_index, unpack
from ddpipe.schedule.ancestry import Drawn, index_uses
from ddpipe.schedule.plan import Plan
from ddpipe.schedule.quotas import taken_before
from ddpipe.store.files import Store

Document = tuple[int, int]
"""Its shard's number in the snapshot, and its row."""
_Job = tuple[Index, list[Drawn], list[tuple[int, int, Shard, Sequence[int]]]]
"""An index, what is drawn from it, and each shard in question: its numbers there and in the snapshot, and its rows."""


def steps_of(executor: Executor, plan: Plan, rows: Mapping[int, Sequence[int]]) -> dict[Document, list[int]]:
    """`rows` are by shard. A document that lies in no sequence of the layout is not in the result."""
    snapshot, layout, uses = index_uses(executor.store, plan, plan.steps)
    shards, drawn = snapshot.shards, {use.group: use.drawn for use in uses}
    jobs = [
        (group.index, drawn.get(number, []), wanted)
        for number, group in enumerate(layout.groups)
        if (
            wanted := [
                (at, shard, shards[shard], rows[shard]) for at, shard in enumerate(group.shards) if shard in rows
            ]
        )
    ]
    steps = {
        bucket.length: (bucket.quotas, np.flatnonzero(plan.step_buckets == number))
        for number, bucket in enumerate(plan.buckets)
    }

    def step_of(source_set: str, length: int, draw: int) -> int:
        (quotas, in_bucket), at, size = (
            steps[length],
            plan.source_sets.index(source_set),
            plan.tokens_per_step // length,
        )
        ends = range(size, size * len(in_bucket) + 1, size)
        return int(in_bucket[bisect_right(ends, draw, key=lambda end: taken_before(end, quotas)[at])])

    by_index = executor.map(functools.partial(_draws, store=executor.store), jobs, len(jobs) / 50)
    return {
        document: sorted({step_of(*draw) for draw in draws}) for found in by_index for document, draws in found.items()
    }


def _draws(job: _Job, store: Store) -> dict[Document, list[tuple[str, int, int]]]:
    """For each time that a document is drawn: the source set, the bucket, and the rows drawn from those before."""
    index, drawn, wanted = job
    arrays, found = read_index(store, index), dict[Document, list[tuple[str, int, int]]]()
    starts = unpack(arrays["place"])[0]
    for member, number, shard, rows in wanted:
        spans = np.flatnonzero(arrays["shard"] == member) if "shard" in arrays else np.arange(len(starts))
        documents = np.searchsorted(read_documents(store, shard).starts, starts[spans], "right") - 1
        spans, documents = spans[np.isin(documents, rows)], documents[np.isin(documents, rows)]
        found |= {(number, row): [] for row in documents.tolist()}
        entries = spans - index.extra_spans
        if "row" in arrays:  # the first spans share packed rows
            entries = np.where(spans < arrays["row"][-1], np.searchsorted(arrays["row"], spans, "right") - 1, entries)
        for bucket in drawn:
            here = (bucket.entries.start <= entries) & (entries < bucket.entries.stop)
            for draws in bucket.draws(entries[here]):
                for row, parts in zip(documents[here].tolist(), draws.tolist(), strict=True):
                    found[number, row] += [(bucket.key[1], bucket.length, draw) for draw in parts if draw >= 0]
    return found
