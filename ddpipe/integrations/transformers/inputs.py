"""A plan's steps and its held-out documents, as the micro-batches that a transformers model takes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ddpipe.api.dataset import Dataset
from ddpipe.model.loss import PADDING
from ddpipe.train.loader import Batch, Loader

WEIGHT = "loss_weight"
"""The key of the factor on a micro-batch's mean loss. It is no input of the model."""


def model_inputs(inputs: Tensor, targets: Tensor, positions: Tensor | None, flatten: bool) -> dict[str, Any]:
    """The arguments with which a causal language model returns its mean loss on the targets.

    transformers shifts `labels`, which would lose each row's last target. So the targets go in as `shift_labels`, and
    `labels` only asks for a loss. It infers the document mask from `position_ids`, provided that there is no cache and
    no `attention_mask`. FlashAttention does so only within one row, and needs the rows to be flattened.
    """
    boundaries: dict[str, Any] = {} if positions is None else {"position_ids": positions}
    if positions is not None and flatten:
        inputs, targets, positions = (rows.reshape(1, -1) for rows in (inputs, targets, positions))
        edges = F.pad(torch.nonzero(positions[0] == 0)[:, 0], (0, 1), value=positions.numel()).int()
        longest = int(edges.diff().max())
        boundaries = {"position_ids": positions, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges}
        boundaries |= {"max_length_q": longest, "max_length_k": longest}
    return {
        "input_ids": inputs,
        "labels": F.pad(targets[:, :-1], (1, 0), value=PADDING),
        "shift_labels": targets,
        "num_items_in_batch": (targets != PADDING).sum().clamp(min=1),  # rows may hold only prompts and padding
        "use_cache": False,
        **boundaries,
    }


def _weighted(batch: Batch, rows: slice, per_target: float, flatten: bool) -> dict[str, Any]:
    positions = None if batch.position_ids is None else batch.position_ids[rows]
    inputs = model_inputs(batch.inputs[rows], batch.targets[rows], positions, flatten)
    return inputs | {WEIGHT: per_target * int((batch.targets[rows] != PADDING).sum())}


class MicroBatches(torch.utils.data.Dataset[dict[str, Any]]):
    """One rank's micro-batches, `per_step` for each step. They have indexes, so resuming reads no earlier step.

    Their weighted losses add up, over a step and averaged over the ranks, to the mean over the step's targets.
    """

    def __init__(self, dataset: Dataset, per_step: int, flatten: bool) -> None:
        self.dataset, self.per_step, self.flatten = dataset, per_step, flatten
        self._loader: Loader | None = None  # each DataLoader worker opens its own
        self._batch: Batch | None = None

    def __len__(self) -> int:
        return self.dataset.plan.steps * self.per_step

    def __getitem__(self, index: int) -> dict[str, Any]:
        step, part = divmod(index, self.per_step)
        if not self._batch or self._batch.step != step:
            self._loader = self._loader or self.dataset.loader()
            self._batch = self._loader.batch(step)
        count, per_target = len(self._batch.inputs), self.dataset.world_size / max(1, self._batch.step_targets)
        rows = slice(count * part // self.per_step, count * (part + 1) // self.per_step)
        return _weighted(self._batch, rows, per_target, self.flatten)

    def close(self) -> None:
        if self._loader:
            self._loader.access.close()


class HeldOut(torch.utils.data.Dataset[dict[str, Any]]):
    """The held-out documents, alike on every rank. The mean of their weighted losses is the mean over all targets."""

    def __init__(self, dataset: Dataset, batch_tokens: int) -> None:
        self.batches = list(dataset.held_out(batch_tokens))
        self.targets = sum(batch.step_targets for batch in self.batches)

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return _weighted(self.batches[index], slice(None), len(self) / self.targets, flatten=False)
