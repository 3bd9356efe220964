"""Makes a plan from a layout's table of counts, with a ledger for each source and the average lengths."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ddpipe.data.exclusions import SETTINGS, USED
from ddpipe.data.snapshot import Snapshot
from ddpipe.errors import UserError
from ddpipe.layout.index import read_index
from ddpipe.layout.kinds import is_masked, window_of
from ddpipe.layout.layout import Group, Layout
from ddpipe.layout.shuffling import permute
from ddpipe.recipe.ids import make_id
from ddpipe.recipe.schedule import MOST_STEPS, PlanSettings
from ddpipe.schedule.advice import warnings_for
from ddpipe.schedule.curriculum import odds_of, order_steps
from ddpipe.schedule.mixture import Supply, fit_budget
from ddpipe.schedule.plan import Ancestor, Bucket, Ledger, Plan, shuffle_key
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store

DEFAULT_CYCLES = 8


class BudgetError(UserError):
    """The corpus cannot fill the steps that were asked for, or even one."""


def _piece_lengths(settings: PlanSettings, layout: Layout) -> dict[int, int]:
    """For each length that is served, the layout's bucket that serves it."""
    served = {length: length for length in layout.lengths}
    if transform := settings.layout.transform:
        served[transform.to_length] = served.pop(transform.from_length)
    return served


def supply_of(settings: PlanSettings, layout: Layout) -> Supply:
    served, pieces = _piece_lengths(settings, layout), layout.supply()
    if not layout.packed and (absent := sorted(set(settings.schedule.shares or ()) - set(served))):
        raise UserError(f"schedule.mixture asks for length {absent[0]}, which layout.transform turns into another.")
    sequences = np.stack(
        [pieces[:, layout.lengths.index(piece)] * piece // length for length, piece in served.items()], 1
    )
    by_source = settings.weights
    weights = np.array([by_source[source_set] for source_set in layout.source_sets]) if by_source else None
    if weights is not None:
        return Supply(layout.source_sets, list(served), sequences, weights / weights.sum(), None, not layout.packed)
    if layout.packed or not settings.schedule.keep_source_shares:
        return Supply(layout.source_sets, list(served), sequences, None, None, not layout.packed)
    sizes = np.array(
        [tally.placed + tally.left_over + tally.excluded.get(USED, 0) for tally in layout.sources.values()]
    )
    return Supply(layout.source_sets, list(served), sequences, None, sizes / max(1, sizes.sum()))


def make_plan(
    store: Store,
    settings: PlanSettings,
    layout: Layout,
    ancestors: Sequence[Ancestor] = (),
    left: Layout | None = None,
    held_out_elsewhere: bool = False,
) -> Plan:
    """Returns the stored plan if there is one, so that a run's order never changes.

    For a branch that may repeat its ancestors' tokens, `layout` has all tokens and `left` has the unused ones.
    `held_out_elsewhere` says that the layout is of a corpus's new documents, and that the corpus has held-out ones.
    """
    schedule, masked = settings.schedule, is_masked(settings.layout)
    unused = {"mixture", "curriculum", "cycles", "scale_odds", "keep_source_shares"} if layout.packed else set()
    id = make_id(
        layout.id,
        schedule.model_dump(mode="json", exclude={"steps", "tokens", *unused}),
        schedule.budget,
        settings.layout.model_dump(
            mode="json", include={"kind", "transform", "lead", *["window"] * bool(settings.layout.window)}
        ),
        masked,
        settings.weights,
        settings.seed,
        *(ancestor.model_dump() for ancestor in ancestors),
    )
    if stored := Plan.find(store, id):
        return stored

    supply = supply_of(settings, layout)
    try:
        quotas = fit_budget(supply, schedule)
    except UserError as error:
        raise BudgetError("\n".join([*heavy_filters(layout), str(error), *_on_ancestors(layout)])) from None
    buckets = [
        Bucket(
            length=length,
            piece_length=piece_length,
            steps=int(quota.sum()) * length // schedule.tokens_per_step,
            supply=held.tolist(),
            quotas=quota.tolist(),
        )
        for (length, piece_length), held, quota in zip(
            _piece_lengths(settings, layout).items(), supply.sequences.T, quotas.T, strict=True
        )
    ]
    used = np.flatnonzero([bucket.steps for bucket in buckets])
    steps = np.array([buckets[number].steps for number in used])
    if steps.sum() > MOST_STEPS:
        raise BudgetError(f"a plan may have {MOST_STEPS:,} steps, not {steps.sum():,}. Raise schedule.tokens_per_step.")
    cycles = 1 if layout.packed else min(schedule.cycles or min(DEFAULT_CYCLES, steps.min()), steps.max())
    if layout.packed:
        order = np.repeat(np.arange(len(steps)), steps)
    else:
        odds = odds_of(schedule.curriculum, [supply.lengths[number] for number in used])
        order = order_steps(steps, odds * steps if schedule.scale_odds else odds, cycles, settings.seed)

    snapshot = Snapshot.load(store, layout.snapshot)
    if layout.packed:
        usage = packed_usage(settings, store, snapshot, layout, buckets)
    else:
        usage = decomposed_usage(settings.seed, store, snapshot, layout, buckets)
    for number, context in usage.packed_contexts.items():
        buckets[number].packed_context = context
    plan = Plan(
        id=id,
        layout=layout.id,
        snapshot=layout.snapshot,
        tokenizer=snapshot.tokenizer,
        seed=settings.seed,
        kind=settings.layout.kind,
        masked=masked,
        given_window=settings.layout.window,
        lead=settings.layout.lead,
        tokens_per_step=schedule.tokens_per_step,
        cycles=int(cycles),
        source_sets=layout.source_sets,
        buckets=buckets,
        order=Plan.encode_order(used[order]),
        sources=usage.ledgers(layout),
        average_sequence_length=usage.sequence_length,
        average_context_length=usage.context_length,
        ancestors=list(ancestors),
    )
    if ancestors:
        plan.passes_before = Plan.load(store, ancestors[-1].plan).passes_by(ancestors[-1].steps)
        plan.replays = bool(left)
        for name, tally in (left or layout).sources.items():
            plan.sources[name].ancestors = tally.excluded.get(USED, 0)
    plan.warnings = list(warnings_for(plan, settings, layout, held_out_elsewhere))
    if left and plan.ledger.ancestors:
        plan.warnings.append("This branch may train again on its ancestors' tokens, as schedule.max_repeats allows.")
    plan.save(store)
    return plan


def heavy_filters(layout: Layout) -> Iterator[str]:
    """Names the settings that left out most of a source, which adding text might not mend."""
    for name, tally in layout.sources.items():
        dropped = {SETTINGS[reason]: tokens for reason, tokens in tally.excluded.items() if reason in SETTINGS}
        if 2 * sum(dropped.values()) >= tally.read > 0:
            parts = " and ".join(f"{setting} leaves out {tokens:,}" for setting, tokens in dropped.items())
            yield f"Source {name!r} has {tally.read:,} tokens, of which {parts}. Change that setting, or the source."


def _on_ancestors(layout: Layout) -> Iterator[str]:
    if taken := sum(tally.excluded.get(USED, 0) for tally in layout.sources.values()):
        yield (
            f"This branch leaves out the {taken:,} tokens that its ancestors trained on. Add sources, or let "
            "schedule.max_repeats allow one pass more than they made."
        )


@dataclass
class Usage:
    """Tokens by source."""

    distinct: Array
    targets: Array
    padding: Array
    context_only: Array
    sequence_length: float
    context_length: float
    packed_contexts: dict[int, float] = field(default_factory=dict)
    """By the number of each bucket that has packed remainders or conversations."""

    def ledgers(self, layout: Layout) -> dict[str, Ledger]:
        ledgers, chats = {}, {group.source_set for group in layout.groups if group.index.conversations}
        for number, (name, tally) in enumerate(layout.sources.items()):
            too_short = 0 if layout.packed or number in chats else tally.left_over
            trained, context_only = int(self.distinct[number]), int(self.context_only[number])
            excluded = {reason: tokens for reason, tokens in tally.excluded.items() if reason != USED}
            ledgers[name] = Ledger(
                read=tally.read,
                trained=trained,
                context_only=context_only,
                too_short=too_short,
                unused=tally.read - too_short - trained - context_only - sum(excluded.values()),
                excluded=excluded,
                repeated=int(self.targets[number]) - trained,
                padding=int(self.padding[number]),
            )
        return ledgers


def decomposed_usage(seed: int, store: Store, snapshot: Snapshot, layout: Layout, buckets: list[Bucket]) -> Usage:
    """The ledger is exact. In the averages, a drawn row of the shortest bucket counts as its source's average one."""
    lengths = np.array([bucket.length for bucket in buckets])
    quotas, supply = np.array([b.quotas for b in buckets]).T, np.array([b.supply for b in buckets]).T
    chats = [group for group in layout.groups if group.index.conversations]
    for table in (quotas, supply):  # conversations are counted from their indexes
        table[[group.source_set for group in chats]] = 0
    spans, pairs = quotas.astype(float), quotas * (lengths * (lengths - 1) / 2)
    distinct, padding, contexts = np.minimum(quotas, supply) @ lengths, np.zeros(len(quotas), np.int64), {}
    if layout.has_remainders:
        stored = np.zeros((2, len(quotas)))
        for group in layout.groups:
            if group.index.remainders:
                stored[:, group.source_set] += group.index.remainders.spans, group.index.remainders.pairs
        spans[:, 0], pairs[:, 0] = stored * quotas[:, 0] / supply[:, 0].clip(1)
        first_time, padding = _drawn_padding(seed, layout, buckets[0])
        distinct = distinct - first_time
        contexts[0] = float(stored[1].sum() / max(1, supply[:, 0].sum() * lengths[0]))
    totals = np.stack([distinct, quotas @ lengths - padding, padding, np.zeros_like(padding)]).astype(float)
    tokens, segments, pairs = totals[1].sum(), spans.sum(), pairs.sum(0)
    for number, bucket in enumerate(buckets if chats else ()):
        counted, by_length, _ = _indexed_usage(seed, store, snapshot, layout, bucket, chats)
        sizes = np.arange(len(by_length))
        totals, tokens, segments = totals + counted, tokens + by_length @ sizes, segments + by_length.sum()
        pairs[number] += by_length @ (sizes * (sizes - 1) / 2)
        if by_length.any():
            contexts[number] = float(pairs[number] / (sum(bucket.quotas) * bucket.length))
    return Usage(totals[0], totals[1], totals[2], totals[3], tokens / segments, pairs.sum() / tokens, contexts)


def _drawn_padding(seed: int, layout: Layout, bucket: Bucket) -> tuple[Array, Array]:
    """By source: the padding of the rows that are drawn from the shortest bucket, once each and with their repeats."""
    found, rows_before = np.zeros((2, len(layout.source_sets)), np.int64), [0] * len(layout.source_sets)
    for group in layout.groups:
        source_set, packed = group.source_set, group.index.remainders
        if packed and packed.padding and bucket.quotas[source_set]:
            padding = np.repeat(packed.padding, packed.padded_rows)
            uses = _uses(seed, layout, bucket, source_set, rows_before[source_set] + np.arange(len(padding)))
            found[:, source_set] += padding @ (uses > 0), padding @ uses
        rows_before[source_set] += group.index.sequences[0]
    return found[0], found[1]


def _uses(seed: int, layout: Layout, bucket: Bucket, source_set: int, rows: Array) -> Array:
    """How often the plan draws each of these rows of a source set."""
    passes, rest = divmod(bucket.quotas[source_set], bucket.supply[source_set])
    key = shuffle_key(seed, layout.source_sets[source_set], bucket.length, passes)
    return np.asarray(passes + (permute(rows, bucket.supply[source_set], key, inverse=True) < rest))


def _indexed_usage(
    seed: int, store: Store, snapshot: Snapshot, layout: Layout, bucket: Bucket, groups: list[Group]
) -> tuple[Array, Array, Array]:
    """Packed rows differ in their sources, padding and targets, so this reads the groups' indexes, one at a time.

    Returns the four counts of `Usage` by source, and the drawn spans by length: of conversations, and of text.
    """
    names = {name: number for number, name in enumerate(layout.sources)}
    source_of = np.array([names[name] for name in snapshot.shard_sources])
    totals, by_length = np.zeros((4, len(names))), np.zeros((2, bucket.length + 1))
    rows_before, column = [0] * len(layout.source_sets), layout.lengths.index(bucket.length)
    for group in groups:
        source_set, rows = group.source_set, group.index.sequences[column]
        if not rows:
            continue
        index = read_index(store, group.index)
        row_uses = _uses(seed, layout, bucket, source_set, rows_before[source_set] + np.arange(rows))
        rows_before[source_set] += rows
        edges = index["row"][sum(group.index.sequences[:column]) :][: rows + 1]
        spans, firsts, uses = slice(edges[0], edges[-1]), edges[:-1] - edges[0], np.repeat(row_uses, np.diff(edges))
        length, targets = (index.get(name, index["length"])[spans].astype(np.int64) for name in ("length", "targets"))
        source = source_of[group.shards][index["shard"][spans] if layout.packed else np.zeros_like(length)]
        padding = (bucket.length - np.add.reduceat(length, firsts)) * row_uses
        totals[0] += np.bincount(source, targets * (uses > 0), len(names))
        totals[1] += np.bincount(source, targets * uses, len(names))
        totals[2] += np.bincount(source[firsts], padding, len(names))
        totals[3] += np.bincount(source, (length - targets) * (uses > 0), len(names))
        by_length[0 if group.index.conversations else 1] += np.bincount(length, uses, bucket.length + 1)
    return totals, by_length[0], by_length[1]


def packed_usage(
    settings: PlanSettings, store: Store, snapshot: Snapshot, layout: Layout, buckets: list[Bucket]
) -> Usage:
    longest, masked, windows = buckets[-1], is_masked(settings.layout), [buckets[-1].length]
    if window := window_of(settings.layout):
        steps = np.linspace(0, longest.steps - 1, min(longest.steps, 200)).astype(int)
        windows = [window.at(step, longest.steps, longest.length) for step in steps.tolist()]
    totals, spans, contexts = np.zeros((4, len(layout.sources))), np.zeros(longest.length + 1), {}
    for number, bucket in enumerate(buckets):
        if not bucket.steps:
            continue
        counted, chats, texts = _indexed_usage(settings.seed, store, snapshot, layout, bucket, layout.groups)
        if not masked:
            sizes = np.arange(bucket.length + 1)
            texts = (sizes == bucket.length) * (texts @ sizes / bucket.length)
        totals += counted
        spans[: bucket.length + 1] += chats + texts
        if chats.any() or (masked and len(buckets) > 1):
            contexts[number] = _averages(chats + texts, windows)[1]
    return Usage(totals[0], totals[1], totals[2], totals[3], *_averages(spans, windows), contexts)


def _averages(spans_by_length: Array, windows: list[int]) -> tuple[float, float]:
    """Returns the average sequence and context lengths of spans that are cut at a window. With both a mask and a window
    it is an estimate, since windows start with the row and not with the span."""
    lengths = np.flatnonzero(spans_by_length)
    counts, segments, pairs = spans_by_length[lengths], 0.0, 0.0
    for window in windows:
        whole, rest = np.divmod(lengths, window)
        segments += counts @ (whole + (rest > 0))
        pairs += counts @ (whole * window * (window - 1) + rest * (rest - 1)) / 2
    tokens = len(windows) * counts @ lengths
    return float(tokens / segments), float(pairs / tokens)
