"""Works out the defaults that depend on other settings, so that a run can store their values."""

from ddpipe.model.config import PRESETS
from ddpipe.recipe import Recipe
from ddpipe.recipe.defaults import left_out, with_defaults
from ddpipe.recipe.training import DEFAULT_PRESET

PRETRAINED_LR, PRETRAINED_WEIGHT_DECAY = 3e-5, 0.1
FEWEST_STEPS = 200


def resolved(recipe: Recipe) -> Recipe:
    """With its preset, learning rate and weight decay. Those that it left out still count as left out."""
    defaults = {
        "model.preset": recipe.model.preset or (None if recipe.model.from_pretrained else DEFAULT_PRESET),
        "train.lr": peak_lr(recipe),
        "train.weight_decay": weight_decay(recipe),
    }
    return with_defaults(recipe, defaults)


def for_corpus(recipe: Recipe, tokens: int) -> Recipe:
    """If it gives neither a step size nor a budget: with steps that a corpus of so many tokens fills often enough."""
    if recipe.schedule.budget or "schedule.tokens_per_step" not in left_out(recipe):
        return recipe
    fitting = max(recipe.layout.max_length, 1 << (tokens // FEWEST_STEPS).bit_length() >> 1)
    return with_defaults(recipe, {"schedule.tokens_per_step": min(recipe.schedule.tokens_per_step, fitting)})


def peak_lr(recipe: Recipe) -> float:
    default = PRETRAINED_LR if recipe.model.from_pretrained else PRESETS[recipe.model.preset or DEFAULT_PRESET].lr
    return recipe.train.lr or default


def weight_decay(recipe: Recipe) -> float:
    if recipe.train.weight_decay is not None or recipe.train.weights == "rotary":
        return recipe.train.weight_decay or 0.0
    preset = PRESETS[recipe.model.preset or DEFAULT_PRESET]
    return PRETRAINED_WEIGHT_DECAY if recipe.model.from_pretrained else preset.weight_decay
