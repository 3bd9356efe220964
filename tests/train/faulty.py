"""Jobs whose second rank fails, or has bad gradients."""

import os
import time

import torch

from ddpipe.model.transformer import Transformer
from ddpipe.ranks.fsdp import local_shard
from ddpipe.train import evaluator, loop
from ddpipe.train.train_step import TrainStep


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


def spoiling(factors):
    """A `TrainStep.accumulate` that multiplies the last rank's gradient of these steps."""
    accumulate = TrainStep.accumulate

    def spoiled(self, batch):
        loss = accumulate(self, batch)
        if batch.step in factors and self.world.rank == self.world.size - 1:
            for weight in self.trainable.values():
                local_shard(weight.grad).mul_(factors[batch.step])
        return loss

    return spoiled


def train_spoiled(factors, run, site, world, progress):
    TrainStep.accumulate = spoiling(factors)
    return loop.train(run, site, world, progress)
