"""A plan's batches, for one rank."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from ddpipe.data.snapshot import Snapshot
from ddpipe.eval.held_out import mask_conversation
from ddpipe.layout.access import Access
from ddpipe.layout.layout import Layout
from ddpipe.model.loss import PADDING
from ddpipe.recipe import Site
from ddpipe.schedule.plan import Plan
from ddpipe.schedule.rows import Rows, Spans
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store
from ddpipe.train.setup import Setup

PREFETCH = 4


@dataclass(frozen=True)
class Batch:
    """One rank's rows of one step. The targets are already shifted: input `i` predicts target `i`."""

    step: int
    inputs: torch.Tensor
    targets: torch.Tensor
    step_targets: int
    """The targets of all ranks, without padding and prompts, which are -100: what to divide a summed loss by."""
    max_seqlen: int
    cu_seqlens: torch.Tensor | None = None
    """If the rows have a document mask: the segments' edges in the flattened rows, as int32."""
    position_ids: torch.Tensor | None = None
    sources: tuple[str, ...] = ()
    """The name of each row's source. Of a packed row that mixes several, that of its longest span."""
    cp_size: int = 1
    """The context-parallel size: how many ranks got these rows, to take a slice of each. Only ddpipe's own trainer
    splits rows."""

    def pin_memory(self) -> Self:
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **{name: tensor.pin_memory() for name, tensor in tensors.items()})  # type: ignore[arg-type]


class Loader:
    def __init__(self, plan: Plan, site: Site, rank: int = 0, world_size: int = 1, setup: Setup | None = None) -> None:
        """Without a `setup`, no two ranks get the same row."""
        if not setup:
            plan.check_rank(rank, world_size)
        self.plan, self.rank, self.world_size, self.setup = plan, rank, world_size, setup
        store = Store.of(site)
        layout = Layout.load(store, plan.layout)
        snapshot = Snapshot.load(store, plan.snapshot)
        self.access, self._sources = Access(site, snapshot, layout), np.array(snapshot.shard_sources, object)
        self.rows = Rows(plan, layout, self.access)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.access.close()

    def batch(self, step: int) -> Batch:
        plan = self.plan
        plan.check_step(step)
        length = int(plan.lengths[step])
        cp_size = self.setup.ranks_at(length) if self.setup else 1
        spans = self.rows.spans(step, self.rank // cp_size, self.world_size // cp_size)
        if plan.is_packed(length):
            longest_first = np.lexsort((-spans.length, spans.row))
            leading = longest_first[np.flatnonzero(np.diff(spans.row, prepend=-1))]
            return replace(
                self._packed(step, spans, length, cp_size), sources=tuple(self._sources[spans.shard[leading]])
            )
        read, at = self.rows.tokens(spans)
        inputs, targets = _shifted(read, at, int(spans.length[0]))
        inputs[spans.first | (plan.lead == "start"), 0] = plan.tokenizer.start
        sources = self._sources[spans.shard[:: length // inputs.shape[1]]].tolist()
        tensors = _tensor(inputs, length), _tensor(targets, length)
        return Batch(step, *tensors, plan.tokens_per_step, length, sources=tuple(sources), cp_size=cp_size)

    def _packed(self, step: int, spans: Spans, length: int, cp_size: int) -> Batch:
        plan = self.plan
        size = plan.tokens_per_step // self.world_size * cp_size
        before = np.cumsum(spans.length) - spans.length
        edges = spans.row * length + before - before[np.searchsorted(spans.row, spans.row)]
        inputs, targets = np.full(size, plan.tokenizer.eos, np.int64), np.full(size, PADDING, np.int64)
        tokens, leads = self.rows.tokens(spans)
        for at, lead, count in zip(edges.tolist(), leads.tolist(), spans.length.tolist(), strict=True):
            inputs[at : at + count] = tokens[lead : lead + count]
            targets[at : at + count] = tokens[lead + 1 : lead + 1 + count]
        inputs[edges[spans.first | (plan.lead == "start")]] = plan.tokenizer.start
        is_chat = np.array([loss_mask is not None for loss_mask in spans.loss_mask])
        for number in np.flatnonzero(is_chat):
            span = slice(edges[number], edges[number] + spans.length[number])
            mask_conversation(inputs[span], targets[span], spans.loss_mask[number], spans.first[number])
        count = int((targets != PADDING).sum()) if size == plan.tokens_per_step else self._targets(step)
        batch = Batch(step, _tensor(inputs, length), _tensor(targets, length), count, length, cp_size=cp_size)
        if length not in plan.masked_contexts:
            return batch

        by_document = is_chat | plan.masked | (not plan.layout_kind.packed)
        windows = np.unique(spans.row[~is_chat])[:, None] * length + np.arange(0, length, plan.window(step))
        cuts = np.union1d(np.append(windows, np.arange(0, size + 1, length)), (edges + spans.length)[by_document])
        sizes = np.diff(cuts)
        return replace(
            batch,
            max_seqlen=int(sizes.max()),
            cu_seqlens=torch.from_numpy(cuts.astype(np.int32)),
            position_ids=_tensor(np.arange(size) - np.repeat(cuts[:-1], sizes), length),
        )

    def _targets(self, step: int) -> int:
        """Over all ranks."""
        padded = self.plan.layout_kind.padded or any(bucket.packed_context is not None for bucket in self.plan.buckets)
        return self.rows.targets(step) if padded else self.plan.tokens_per_step

    def iterate(self, start_step: int = 0, pin: bool = False, stride: int = 1) -> Iterator[Batch]:
        """The batches from a step on, made a few ahead by a thread."""
        self.plan.check_start(start_step)
        device = torch.cuda.current_device() if pin else None

        def make(step: int) -> Batch:
            if device is None:
                return self.batch(step)
            with torch.cuda.device(device):  # or every rank's thread would open a context on GPU 0
                return self.batch(step).pin_memory()

        with ThreadPoolExecutor(1, "ddpipe-loader") as thread:
            ahead: deque[Future[Batch]] = deque()
            for step in range(start_step, self.plan.steps, stride):
                ahead.append(thread.submit(make, step))
                if len(ahead) > PREFETCH:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()


def _shifted(tokens: Array, leads: Array, length: int) -> tuple[Array, ...]:
    """The inputs and the targets of spans of one length."""
    if length >= 2048:  # so few rows that a loop costs less than gathering them first
        rows = [tokens[lead : lead + length + 1] for lead in leads.tolist()]
        return tuple(np.array([row[at : at + length] for row in rows], np.int64) for at in (0, 1))
    gathered = sliding_window_view(tokens, length + 1)[leads]
    return gathered[:, :-1].astype(np.int64), gathered[:, 1:].astype(np.int64)


def _tensor(tokens: Array, length: int) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(tokens, np.int64).reshape(-1, length))
