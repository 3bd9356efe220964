"""From a recipe's settings to the shape of its model. Needs no torch."""

from typing import Any

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.hub import pretrained_config
from ddpipe.model.huggingface import checked_scaling
from ddpipe.recipe.training import DEFAULT_PRESET, ModelSettings


def model_config(settings: ModelSettings, vocab_size: int, max_length: int) -> ModelConfig:
    """The model that a recipe asks for. A pretrained one keeps its vocabulary, and never gets shorter."""
    if name := settings.from_pretrained:
        config = pretrained_config(name)
        if vocab_size > config.vocab_size:
            raise UserError(
                f"the tokenizer has {vocab_size:,} ids, and {name} only {config.vocab_size:,}. "
                "Remove data.tokenizer, so that the model's own is used."
            )
    else:
        config = ModelConfig.preset(settings.preset or DEFAULT_PRESET, vocab_size, max_length)
        config = config.resized(settings.width or config.width, settings.layers or config.layers)
    changes: dict[str, Any] = {
        "max_length": max(config.max_length, max_length),
        "rope_base": settings.rope_base or config.rope_base,
    }
    if settings.rope_scaling is not None:
        changes["rope_scaling"] = checked_scaling(settings.rope_scaling, config.max_length, "model.rope_scaling")
    return config.model_copy(update=changes)
