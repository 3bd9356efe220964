"""Step times on the machine at hand, for the planner's hours."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ddpipe.model.config import model_config
from ddpipe.model.transformer import first_weights
from ddpipe.progress import Progress
from ddpipe.recipe import Recipe, Site
from ddpipe.schedule.plan import Plan
from ddpipe.train.fitting import fit, made_up_batch
from ddpipe.train.loader import Batch
from ddpipe.train.parallel import fill
from ddpipe.train.stepper import Stepper
from ddpipe.train.world import World, local_device


def mixture_edges(steps: Mapping[int, int], tokens: int, seed: int = 0) -> NDArray[np.int64]:
    """Cuts through `tokens` tokens, which give each length its share of them, in a random order."""
    sizes: list[int] = []
    owed = 0.0
    for length in sorted(steps, reverse=True):
        owed += tokens * steps[length] / sum(steps.values())
        count = min(round(owed / length), (tokens - sum(sizes)) // length)
        sizes += [length] * count
        owed -= count * length
    return np.cumsum([0, *np.random.default_rng(seed).permutation(sizes)], dtype=np.int64)


def step_seconds(stepper: Stepper, batch: Batch, tokens: int, at_least: float = 0.5) -> float:
    """The time of a step of `tokens` tokens, from a smaller batch: its passes scale, its update does not."""

    def now() -> float:
        if stepper.world.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    passes: list[float] = []
    updates: list[float] = []
    while len(passes) < 2 or sum(passes) < at_least:
        start = now()
        loss = stepper.accumulate(batch)
        middle = now()
        stepper.update(loss, lr=0.0)
        passes.append(middle - start)
        updates.append(now() - middle)
    # The first round may have had to warm something up.
    return float(np.median(passes[1:]) * tokens / batch.inputs.numel() + np.median(updates[1:]))


def calibrate(recipe: Recipe, plan: Plan, site: Site, progress: Progress) -> dict[str, Any]:
    """Seconds for a whole step on one device: of plain rows by length, and of masked full-length rows."""
    world, longest, tokens = World(local_device()), recipe.layout.max_length, plan.tokens_per_step
    config = model_config(recipe.model, plan.tokenizer.vocab_size, longest)
    stepper = Stepper(config, site, world, clip=recipe.train.clip, z_loss=recipe.train.z_loss)
    fill(stepper.weights(), first_weights(stepper.model, recipe.seed, world.device), world)
    steps = plan.bucket_steps
    lengths = {longest: 0} | steps
    progress("calibrate", 0, len(lengths) + 1)

    def measure(length: int, masked: bool) -> float:
        micro_batches = 4 if world.device.type == "cuda" else 1
        rows = min(tokens // length, micro_batches * stepper.rows_at(length))
        if masked:  # enough rows to hold the mixture
            rows = max(rows, min(tokens // length, 4))
        edges = mixture_edges(steps, rows * length) if masked else None
        return step_seconds(stepper, made_up_batch(rows, length, config.vocab_size, edges), tokens)

    fit(stepper, site, lengths, tokens, masked=False)
    seconds = {}
    for length in sorted(lengths):
        seconds[length] = measure(length, masked=False)
        progress("calibrate", len(seconds), len(lengths) + 1)
    fit(stepper, site.model_copy(update={"micro_batch": stepper.micro_batch}), {longest: 1}, tokens, True)
    masked = measure(longest, masked=True)
    progress("calibrate", len(lengths) + 1, len(lengths) + 1)
    return {"device": world.device_name, "seconds": seconds, "masked": masked}
