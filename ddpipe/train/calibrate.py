"""Step times on the machine at hand, for the planner's hours."""

import statistics
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ddpipe.data.progress import Progress
from ddpipe.data.tokenizer import Tokenizer, find_tokenizer
from ddpipe.eval.precision import probe_text
from ddpipe.model.backends import clock
from ddpipe.model.transformer import first_weights
from ddpipe.ranks.world import World
from ddpipe.recipe import Recipe, Site
from ddpipe.runs.weights import pretrained_weights
from ddpipe.train.fitting import fit, trial_batch
from ddpipe.train.loader import Batch
from ddpipe.train.precision import fastest_dtype, measured_dtype
from ddpipe.train.setup import Work
from ddpipe.train.stepper import Stepper

ROUNDS = 3


def mixture_edges(steps: Mapping[int, float], tokens: int, seed: int = 0) -> NDArray[np.int64]:
    """Cuts through `tokens` tokens, which give each length its share of them, in a random order."""
    sizes: list[int] = []
    owed = 0.0
    for length in sorted(steps, reverse=True):
        owed += tokens * steps[length] / sum(steps.values())
        count = min(round(owed / length), (tokens - sum(sizes)) // length)
        sizes += [length] * count
        owed -= count * length
    return np.cumsum([0, *np.random.default_rng(seed).permutation(sizes)], dtype=np.int64)


def step_seconds(stepper: Stepper, batch: Batch) -> float:
    """The time of a whole step, from a smaller batch: its passes scale, its update does not."""
    device = stepper.world.device
    start = clock(device)
    loss = stepper.accumulate(batch)
    middle = clock(device)
    stepper.update(loss, lr=0.0)
    return (middle - start) * stepper.work.tokens / batch.step_targets + clock(device) - middle


def _choose_dtype(recipe: Recipe, work: Work, site: Site, world: World) -> torch.dtype:
    """As the trainer would. There may be no plan to take a batch from, so a pretrained model gets other text."""
    dtype, name = fastest_dtype(recipe.train.precision, world), recipe.model.from_pretrained
    if dtype == torch.float32 or not name:
        return dtype
    [ids] = Tokenizer(find_tokenizer(recipe.data)[1]).encode([probe_text()])
    tokens = torch.tensor(ids[None, : work.longest + 1].astype(np.int64))
    rows = Batch(0, tokens[:, :-1], tokens[:, 1:], tokens.size(1) - 1, tokens.size(1) - 1)
    return measured_dtype(recipe, work, site, world, rows, lambda probe: probe.fill(pretrained_weights(name).items()))


def calibrate(recipe: Recipe, work: Work, site: Site, world: World, progress: Progress) -> dict[str, Any]:
    """Seconds for a step on these ranks: of plain rows by length, and of masked full-length rows. `work` has the
    plan's steps and the masked rows' context."""
    stepper = Stepper.for_recipe(recipe, work, site, world, _choose_dtype(recipe, work, site, world))
    lengths = sorted(work.steps)
    stepper.fill(first_weights(stepper.model, recipe.seed, world.device))
    progress("calibrate", 0, ROUNDS)

    def sample(length: int, masked: bool) -> Batch:
        rows = stepper.setup.rows_at(length) * (4 if world.device.type == "cuda" else 1)
        most = work.tokens // world.size // stepper.setup.held(length)
        rows = min(most, max(rows, 4) if masked else rows)  # enough to hold the mixture
        return trial_batch(stepper, length, rows, mixture_edges(work.steps, rows * length) if masked else None)

    fit(stepper, site.attention)
    samples = [(stepper.model.backend, sample(length, masked=False)) for length in lengths]
    documents = sample(work.longest, masked=True)
    fit(stepper, site.attention, [documents])
    samples.append((stepper.model.backend, documents))

    # In turns, so that a spell of load on the machine does not fall on one of them.
    times: list[list[float]] = [[] for _ in samples]
    for done in range(ROUNDS):
        for own, (backend, batch) in zip(times, samples, strict=True):
            stepper.model.backend = backend
            own.append(step_seconds(stepper, batch))
        progress("calibrate", done + 1, ROUNDS)
    *plain, masked = map(statistics.median, times)
    unmasked = replace(stepper.estimate, work=replace(work, masked_context=None))
    return {
        "device": world.device_name,
        "ranks": world.size,
        "precision": stepper.precision,
        "seconds": dict(zip(lengths, plain, strict=True)),
        "masked": masked,
        "estimated": {
            "seconds": {length: unmasked.seconds_at(length) for length in lengths},
            "masked": stepper.estimate.seconds_at(work.longest),
        },
    }
