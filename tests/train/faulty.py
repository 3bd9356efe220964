"""Jobs whose second rank fails."""

import os
import time

import torch

from ddpipe.model.transformer import Transformer
from ddpipe.train import evaluator, loop


def fail(*_):
    raise torch.OutOfMemoryError("no room on this rank")


def train(where, run, site, world, progress):
    if world.rank == 1:
        setattr(*{"reading": (evaluator, "run_texts"), "model": (Transformer, "token_losses")}[where], fail)
    return loop.train(run, site, world, progress)


def fail_on_the_second(world, report):
    """The first rank then fails too, for want of its peer."""
    report(world.all_gather(os.getpid()))
    if world.rank == 1:
        time.sleep(1)
        fail()
    world.any(False)
