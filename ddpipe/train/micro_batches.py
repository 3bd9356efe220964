"""Divides a rank's rows of a step into micro-batches."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ddpipe.model.attention import Segments, to_device
from ddpipe.model.config import divisors
from ddpipe.model.loss import PADDING
from ddpipe.ranks.world import World
from ddpipe.train.loader import Batch


class MicroBatch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    segments: Segments | None
    positions: Tensor


def of_rows(batch: Batch, rows: int, columns: slice, device: torch.device) -> list[MicroBatch]:
    """Each has these columns of so many rows. The last may have fewer."""
    count, length = batch.inputs.shape
    inputs, targets = to_device(batch.inputs, device), to_device(batch.targets, device)
    positions = torch.arange(length, device=device).expand(count, -1)
    positions = positions if batch.position_ids is None else to_device(batch.position_ids, device)

    def segments(start: int, end: int) -> Segments | None:
        if batch.cu_seqlens is None:
            return None
        edges = batch.cu_seqlens.numpy()
        return Segments(edges[(start <= edges) & (edges <= end)] - start, device)

    return [
        MicroBatch(
            inputs[start : start + rows, columns],
            targets[start : start + rows, columns],
            segments(start * length, (start + rows) * length),
            positions[start : start + rows, columns],
        )
        for start in range(0, count, rows)
    ]


def unpacked(batch: Batch, rows: int, world: World) -> list[MicroBatch]:
    """For a model that cannot mask: each segment gets a row of its own, padded on the right.

    Every micro-batch has the tokens of `rows` packed rows, so compiled graphs meet no new shape. FSDP needs as many on
    each rank, so a rank may end with some that are all padding.
    """
    size = min(rows, len(batch.inputs)) * batch.inputs.size(1)
    places = list(_places(batch, size))
    missing = max(1, *world.all_gather(len(places))) - len(places)
    places += [torch.full_like(batch.inputs[:rows], -1)] * missing
    inputs, targets = F.pad(batch.inputs.flatten(), (0, 1)), F.pad(batch.targets.flatten(), (0, 1), value=PADDING)
    assert batch.position_ids is not None
    positions = F.pad(batch.position_ids.flatten(), (0, 1))
    return [
        MicroBatch(
            to_device(inputs[table], world.device),
            to_device(targets[table], world.device),
            None,
            to_device(positions[table], world.device),
        )
        for table in places
    ]


def _places(batch: Batch, size: int) -> Iterator[Tensor]:
    """Tables of `size` places in the flattened rows, with -1 for padding. The longest segments come first."""
    assert batch.cu_seqlens is not None
    edges = batch.cu_seqlens.numpy().astype(np.int64)
    has_targets = np.logical_or.reduceat((batch.targets != PADDING).flatten().numpy(), edges[:-1])
    starts, lengths = edges[:-1][has_targets], np.diff(edges)[has_targets]
    order, widths = np.argsort(-lengths, kind="stable"), divisors(size)
    while len(order):
        width = widths[bisect.bisect_left(widths, lengths[order[0]])]
        taken, order = np.split(order, [size // width])
        table, columns = np.full((size // width, width), -1), np.arange(width)
        table[: len(taken)] = np.where(columns < lengths[taken, None], starts[taken, None] + columns, -1)
        yield torch.from_numpy(table)
