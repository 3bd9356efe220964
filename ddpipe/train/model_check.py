"""Before step 0: checks a model that brings its own code, since no test can cover every architecture."""

import logging

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ddpipe.errors import UserError
from ddpipe.model.attention import Segments
from ddpipe.model.loss import PADDING
from ddpipe.train.train_step import TrainStep

log = logging.getLogger(__name__)

TOKENS, FIRST = 512, 4
"""The length of the row, and how many of its first targets show a leak. Those depend the most on their context."""
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.01}
"""Relative to the loss."""


def check_model_code(train_step: TrainStep, text: Tensor) -> None:
    """Refuses a model whose own loss differs from ours, or that sees later tokens. One whose packed documents affect
    each other gets them in separate rows. `text` is token ids, the same on every rank."""
    model, world, name = train_step.model, train_step.world, train_step.work.model.model_type
    inputs = text[None, :TOKENS].to(world.device)
    length = inputs.size(1)
    if length < 2 * FIRST:
        return
    targets, places = F.pad(inputs[:, 1:], (0, 1), value=PADDING), torch.arange(length, device=world.device)[None]

    def loss(inputs: Tensor, targets: Tensor, cut: int | None = None) -> tuple[float, float]:
        segments = Segments(np.array([0, cut, length]), world.device) if cut else None
        positions = places.where(places < cut, places - cut) if cut else places
        sums = model.loss(inputs, targets, 0.0, segments, positions)
        objective, entropy = (float(part / (targets != PADDING).sum()) for part in sums)
        return objective, entropy

    def differ(found: float, expected: float) -> bool:
        return world.any(not abs(found - expected) <= TOLERANCE[train_step.dtype] * max(1, expected))

    with train_step.evaluating():
        reference = model.reference_loss(inputs, targets)
        assert reference is not None
        if differ(ours := loss(inputs, targets)[0], own := float(reference)):
            raise UserError(
                f"on one batch, ddpipe's loss for this {name} model is {ours:.4f} and the model's own is {own:.4f}. "
                "It computes something that ddpipe does not reproduce, so nothing was trained."
            )
        first = targets.where(places < FIRST, PADDING)
        expected = loss(inputs, first)[1]
        if differ(loss(inputs.where(places < FIRST, inputs.flip(1)), first)[1], expected):
            raise UserError(f"this {name} model looks at later tokens, so it is not a causal language model")
        if model.can_mask:
            cut = length // 2
            model.can_mask = not differ(loss(inputs.roll(cut, 1), first.roll(cut, 1), cut)[1], expected)
    log.info(f"On one batch, ddpipe's loss is {ours:.4f} and the model's own is {own:.4f}.")
    if not model.can_mask and train_step.work.masked_context is not None:
        log.info(f"{name} cannot mask documents, so each packed piece is trained in a padded row of its own.")
