"""`ddpipe trace --text`: finds the documents that hold a phrase, and what a run and its ancestors did with each."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ddpipe.data.progress import Progress, silent
from ddpipe.data.search import Hit, search_shard
from ddpipe.data.shard import read_documents
from ddpipe.data.snapshot import Snapshot
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import Stages, pipeline, traced_run, trained_plan
from ddpipe.recipe import Recipe, Site
from ddpipe.runs.run import Run
from ddpipe.schedule.ancestry import reading_ancestors
from ddpipe.schedule.plan import Plan, lineage
from ddpipe.schedule.steps import steps_of
from ddpipe.store.files import Store

_TOKENS_PER_SECOND = 1e7


class Traced(NamedTuple):
    source: str
    file: str
    record: int
    fate: str
    """The entry of the ledger that counts it, or `trained` if any of it is."""
    steps: list[int]
    """Those that train on any part of the document."""
    run: str | None
    """Whose steps those are. None if the recipe has no run yet, or if that ancestor has been removed."""
    plan: str
    text: str
    records: list[tuple[str, int]]


class _Generation(NamedTuple):
    """A run or one of its ancestors, and how many of its steps went into the model."""

    plan: Plan
    steps: int
    recipe: Recipe
    run: Run | None


def trace_text(
    recipe: Recipe, site: Site, phrase: str, run_name: str | None = None, progress: Progress = silent
) -> tuple[Plan, list[Traced]]:
    """A document is listed for each run of the chain that trained on it, the oldest first. If none did, it is listed
    for the last that had it."""
    if not phrase.strip() or any("\ud800" <= character <= "\udfff" for character in phrase):
        raise UserError("--text needs a phrase in UTF-8, of more than white space")
    plan, store = trained_plan(recipe, site, run_name, progress), Store.of(site)
    with reading_ancestors():
        generations = list(_generations(store, plan, recipe, traced_run(recipe, store, run_name)))[::-1]
    snapshots = [Snapshot.load(store, generation.plan.snapshot) for generation in generations]
    shards = {shard.id: shard for snapshot in snapshots for shard in snapshot.shards}
    with pipeline(site, progress) as stages:
        search = functools.partial(search_shard, phrase=phrase, store=store, spec=plan.tokenizer)
        seconds = sum(shard.tokens for shard in shards.values()) / _TOKENS_PER_SECOND
        hits = dict(zip(shards, stages.executor.map(search, list(shards.values()), seconds, "search"), strict=True))
        found = [one for pair in zip(generations, snapshots, strict=True) for one in _fates(stages, *pair, hits)]
    trained = [document for document in found if document.steps]
    places = {document[:3] for document in trained}
    others = {document[:3]: document for document in found if document[:3] not in places}
    return plan, [*trained, *others.values()]


def _generations(store: Store, plan: Plan, recipe: Recipe, run: Run | None) -> Iterator[_Generation]:
    """The newest first. A removed run's filters are taken to be those of its child."""
    runs = itertools.chain(run.lineage(store)[1:] if run else (), itertools.repeat(None))
    child = _Generation(plan, plan.steps, run.recipe if run else recipe, run)
    yield child
    for (ancestor, theirs), parent in zip(reversed(lineage(store, plan.ancestors)), runs, strict=False):
        steps = (child.run and child.run.parent_step) or ancestor.steps  # the latter include those that were skipped
        yield (child := _Generation(theirs, steps, parent.recipe if parent else child.recipe, parent))


def _fates(stages: Stages, generation: _Generation, snapshot: Snapshot, hits: dict[str, list[Hit]]) -> Iterator[Traced]:
    plan, shards, sources = generation.plan, snapshot.shards, snapshot.shard_sources
    rows = {number: [hit.row for hit in hits[shard.id]] for number, shard in enumerate(shards) if hits[shard.id]}
    placed = steps_of(stages.executor, plan, rows)
    all_placed = len(placed) == sum(map(len, rows.values()))
    exclusions = [] if all_placed else stages.exclusions(generation.recipe, snapshot, plan.laid_out_after)
    layout = generation.recipe.layout
    shortest = layout.min_length if layout.remainder == "drop" and not plan.layout_kind.packed else 0
    for number in rows:
        _, lengths, hashes = read_documents(stages.store, shards[number])
        excluded = {each.reason: each.in_shard(number).read(stages.store, hashes)[0] for each in exclusions}
        for row, records, text in hits[shards[number].id]:
            steps = [step for step in placed.get((number, row), ()) if step < generation.steps]
            if (number, row) in placed:
                fate = "trained" if steps else "unused"
            else:
                reasons = (reason for reason, is_excluded in excluded.items() if is_excluded[row])
                fate = next(reasons, "too_short" if lengths[row] < shortest else "unused")
            name = generation.run.name if generation.run else None
            yield Traced(sources[number], *records[0], fate, steps, name, plan.id, text, records)
