"""Chooses between bf16 and fp32 for evaluation and sampling, by comparing a model's predictions on one batch."""

import logging
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import Tensor

from ddpipe.eval.language_model import LanguageModel
from ddpipe.ranks.world import World

log = logging.getLogger(__name__)

PROBE_TOKENS = 256
TOLERANCE = 0.005
"""The mean KL divergence of bf16's predictions from fp32's, in nats: about what bf16 adds to a loss."""

Loader = Callable[[torch.device, torch.dtype], LanguageModel]


def probe_text() -> str:
    """Prose and code that ship with Python. It is the same for all tasks, so a model's precision is too."""
    return " ".join(topics["function"].split())


def load_in_best_dtype(load: Loader, world: World) -> tuple[LanguageModel, torch.dtype]:
    """Loads in bf16 if the device has it and the model tolerates it. Only one copy is on the device at a time."""
    if world.fastest_dtype() == torch.bfloat16:
        true = _exact_predictions(load, world.device) if world.rank == 0 else None
        model = load(world.device, torch.bfloat16)
        off = world.all_gather(0.0 if true is None else _divergence(true, _predictions(model)))[0]
        if off <= TOLERANCE:
            return model, torch.bfloat16
        log.info(f"This model runs in fp32, since bf16 changes its predictions by {off:.3f} nats.")
        del model
    return load(world.device, torch.float32), torch.float32


def _exact_predictions(load: Loader, device: torch.device) -> Tensor:
    try:
        return _predictions(load(device, torch.float32))
    except torch.OutOfMemoryError:  # a GPU may have room for the model in bf16 only
        pass
    return _predictions(load(torch.device("cpu"), torch.float32))


@torch.no_grad()
def _predictions(model: LanguageModel) -> Tensor:
    """Log-probabilities, [tokens, vocabulary]."""
    tokens = model.padded([model.prompt(model.encode([probe_text()])[0])[: min(PROBE_TOKENS, model.max_length)]])
    return model.logits_at(tokens, torch.ones_like(tokens, dtype=torch.bool), None).float().log_softmax(1).cpu()


def _divergence(true: Tensor, found: Tensor) -> float:
    """The mean KL divergence. A model may rule tokens out with logits of minus infinity."""
    return float((true.exp() * (true - found)).where(true.isfinite(), 0).sum(1).mean())
