"""The paper's optimizer and learning rates."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from ddpipe.model.config import PRESETS
from ddpipe.ranks.parallel import local
from ddpipe.recipe import Recipe
from ddpipe.recipe.training import DEFAULT_PRESET

FINAL_LR = 3e-5
PRETRAINED_LR, PRETRAINED_DECAY = 3e-5, 0.1


def peak_lr(recipe: Recipe) -> float:
    default = PRETRAINED_LR if recipe.model.from_pretrained else PRESETS[recipe.model.preset or DEFAULT_PRESET].lr
    return recipe.train.lr or default


def weight_decay(recipe: Recipe) -> float:
    if recipe.train.weight_decay is not None:
        return recipe.train.weight_decay
    preset = PRESETS[recipe.model.preset or DEFAULT_PRESET]
    return PRETRAINED_DECAY if recipe.model.from_pretrained else preset.weight_decay


def learning_rate(step: int, steps: int, peak: float, warmup: float) -> float:
    """A linear rise, then one cosine over all cycles to 3e-5, or to a tenth of a lower peak."""
    rising = round(warmup * steps if warmup < 1 else warmup)
    if step < rising:
        return peak * (step + 1) / rising
    final = min(FINAL_LR, peak / 10)
    return final + (peak - final) * (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2


class AdamW:
    """torch's fused kernel on this rank's rows. Called directly, it clips in the same pass, and its
    state is plain tensors that exist before step 0, when memory is measured."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self.parameters, self.decay = parameters, decay
        self.means = {name: torch.zeros_like(local(weight)) for name, weight in parameters.items()}
        self.squares = {name: torch.zeros_like(mean) for name, mean in self.means.items()}
        self.counts = {name: mean.new_zeros(()) for name, mean in self.means.items()}

    def moments(self) -> dict[str, Tensor]:
        kinds = {"mean": self.means, "square": self.squares}
        return {f"{name}.{kind}": value for kind, values in kinds.items() for name, value in values.items()}

    def seek(self, step: int) -> None:
        for count in self.counts.values():
            count.fill_(step)

    def update(self, lr: float, divisor: Tensor | None) -> None:
        """Take a step along the gradient over `divisor`. The norms' gains do not decay."""
        for axes, decay in ((2, self.decay), (1, 0.0)):
            names = [name for name, mean in self.means.items() if mean.ndim == axes]
            adamw(
                [local(self.parameters[name]) for name in names],
                [local(self.parameters[name].grad) for name in names],
                [self.means[name] for name in names],
                [self.squares[name] for name in names],
                [],
                [self.counts[name] for name in names],
                fused=True,
                grad_scale=divisor,
                lr=lr,
                beta1=0.9,
                beta2=0.95,
                eps=1e-8,
                weight_decay=decay,
                amsgrad=False,
                maximize=False,
            )
