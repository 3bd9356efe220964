"""Loads a run's checkpoint to compute its loss on held-out documents."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ddpipe.eval import loading
from ddpipe.eval.evaluate import BATCH_TOKENS
from ddpipe.eval.held_out import held_out_loss
from ddpipe.eval.precision import load_in_best_dtype
from ddpipe.layout.holdout import HeldOut
from ddpipe.ranks.world import World
from ddpipe.recipe import Site
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.run import Run

Scorer = Callable[[list[HeldOut]], dict[str, Any] | None]


def checkpoint_scorer(run: Run, step: int, max_length: int, site: Site, world: World) -> Scorer:
    """The scorer reads the first `max_length` tokens of each document. All ranks must call both it and this."""
    checkpoints = Checkpoints(run, site)
    world.on_all(lambda: checkpoints.model(step))  # fetches it to each machine
    load = functools.partial(loading.load, str(checkpoints.folder(step)))
    model = load(world.device) if run.recipe.train.precision == "fp32" else load_in_best_dtype(load, world)[0]
    model, batch_tokens = replace(model, max_length=max_length), site.micro_batch or BATCH_TOKENS[world.device.type]
    return functools.partial(held_out_loss, model, world=world, max_local_length=batch_tokens)
