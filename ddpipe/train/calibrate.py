"""Step times on the machine at hand, for the planner's hours."""

import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ddpipe.data.progress import Progress
from ddpipe.model.backends import clock
from ddpipe.model.transformer import first_weights
from ddpipe.ranks.parallel import fill
from ddpipe.ranks.world import World, local_device
from ddpipe.recipe import Recipe, Site
from ddpipe.runs.models import model_config
from ddpipe.schedule.plan import Plan
from ddpipe.train.fitting import fit, made_up_batch
from ddpipe.train.loader import Batch
from ddpipe.train.stepper import Stepper

ROUNDS = 3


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


def step_seconds(stepper: Stepper, batch: Batch, tokens: int) -> float:
    """The time of a step of `tokens` tokens, from a smaller batch: its passes scale, its update does not."""
    device = stepper.world.device
    start = clock(device)
    loss = stepper.accumulate(batch)
    middle = clock(device)
    stepper.update(loss, lr=0.0)
    return (middle - start) * tokens / batch.inputs.numel() + clock(device) - middle


def calibrate(recipe: Recipe, plan: Plan, site: Site, progress: Progress) -> dict[str, Any]:
    """Seconds for a whole step on one device: of plain rows by length, and of masked full-length rows."""
    world, longest, tokens = World(local_device()), recipe.layout.max_length, plan.tokens_per_step
    config = model_config(recipe.model, plan.tokenizer.vocab_size, longest)
    stepper = Stepper.for_recipe(recipe, config, site, world)
    fill(stepper.weights(), first_weights(stepper.model, recipe.seed, world.device), world)
    steps = {longest: 0} | plan.bucket_steps
    progress("calibrate", 0, ROUNDS)

    def sample(length: int, masked: bool) -> Batch:
        rows = stepper.rows_at(length) * (4 if world.device.type == "cuda" else 1)
        rows = min(tokens // length, max(rows, 4) if masked else rows)  # enough to hold the mixture
        return made_up_batch(rows, length, config.vocab_size, mixture_edges(steps, rows * length) if masked else None)

    fit(stepper, site, steps, tokens)
    samples = [(stepper.model.backend, sample(length, masked=False)) for length in sorted(steps)]
    documents = sample(longest, masked=True)
    fit(stepper, site.model_copy(update={"micro_batch": stepper.micro_batch}), {longest: 1}, tokens, [documents])
    samples.append((stepper.model.backend, documents))

    # In turns, so that a spell of load on the machine does not fall on one of them.
    times: list[list[float]] = [[] for _ in samples]
    for done in range(ROUNDS):
        for own, (backend, batch) in zip(times, samples, strict=True):
            stepper.model.backend = backend
            own.append(step_seconds(stepper, batch, tokens))
        progress("calibrate", done + 1, ROUNDS)
    *plain, masked = map(statistics.median, times)
    return {"device": world.device_name, "seconds": dict(zip(sorted(steps), plain, strict=True)), "masked": masked}
