"""Keeps the data that was new to a rejected or diverged run out of later runs, for as long as it is unchanged.

A run's new documents are withheld together, since nothing proves which of them did the harm. Once any of them is edited
or removed, the rest count as new again. So they are never lost, and they never block the data that arrives after them.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ddpipe.data.snapshot import Snapshot, new_documents
from ddpipe.jobs.stages import StageRunner
from ddpipe.runs.run import Run
from ddpipe.store.artifacts import is_complete


class Usable(NamedTuple):
    corpus: Snapshot
    """Without the withheld documents, so that they are neither trained on nor held out."""
    withheld: dict[str, int]
    """The tokens left out, by the run that they were new to."""

    @property
    def note(self) -> str:
        if not (names := list(self.withheld)):
            return ""
        runs = ", ".join(names[-3:]) + f" and {len(names) - 3:,} earlier runs" * (len(names) > 3)
        return f"{sum(self.withheld.values()):,} tokens are left out, since training on them went wrong in {runs}."


def without_data_of(stages: StageRunner, runs: Iterable[str], corpus: Snapshot) -> Usable:
    """Documents are matched by content, so those of a file that has moved or grown are still found."""
    store, executor, usable, withheld = stages.store, stages.executor, corpus, {}
    for name in runs:
        run = Run.find(store, name)
        batch = Snapshot.find(store, run.new_data) if run and run.new_data else None
        if batch and is_complete(store, batch) and not new_documents(executor, batch, corpus.id, True).tokens:
            rest = new_documents(executor, usable, batch.id, True)
            if rest.tokens < usable.tokens:
                usable, withheld[name] = rest, usable.tokens - rest.tokens
    return Usable(usable, withheld)
