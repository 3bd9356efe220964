"""A trainer whose second rank cannot score."""

import torch

from ddpipe.model.transformer import Transformer
from ddpipe.train import loop, scorer


def fail(*_):
    raise torch.OutOfMemoryError("no room on this rank")


def train(where, run, site, world, progress):
    if world.rank == 1:
        setattr(*{"reading": (scorer, "run_texts"), "model": (Transformer, "token_losses")}[where], fail)
    return loop.train(run, site, world, progress)
