"""Measures step times on this machine, for the cost estimate of `ddpipe plan --calibrate`."""

import statistics
import time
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
from ddpipe.ranks.world import World
from ddpipe.recipe import Recipe, Site
from ddpipe.train.loader import Batch
from ddpipe.train.memory_probe import fit, probe_batch
from ddpipe.train.precision import fastest_dtype, measured_dtype
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep

ROUNDS, MOST_ROUNDS, SECONDS = 3, 15, 4
"""Quick steps are timed for more rounds, up to so many seconds."""


def mixture_edges(steps: Mapping[int, float], tokens: int, seed: int = 0) -> NDArray[np.int64]:
    """Document boundaries in `tokens` tokens that give each length its share of the mixture, in a random order."""
    sizes: list[int] = []
    owed = 0.0
    for length in sorted(steps, reverse=True):
        owed += tokens * steps[length] / sum(steps.values())
        count = min(round(owed / length), (tokens - sum(sizes)) // length)
        sizes += [length] * count
        owed -= count * length
    return np.cumsum([0, *np.random.default_rng(seed).permutation(sizes)], dtype=np.int64)


def step_seconds(train_step: TrainStep, batch: Batch) -> float:
    """The time of a whole step, extrapolated from a smaller batch. Only the update's time does not grow with it."""
    device = train_step.world.device
    start = clock(device)
    loss = train_step.accumulate(batch)
    middle = clock(device)
    train_step.update(loss, lr=0.0)
    return (middle - start) * train_step.work.tokens / batch.step_targets + clock(device) - middle


def _choose_dtype(recipe: Recipe, work: Work, site: Site, world: World) -> torch.dtype:
    """Chooses as the trainer would. There may be no plan to take a batch from, so the probe uses a fixed text."""
    dtype, name = fastest_dtype(recipe.train.precision, world), recipe.model.from_pretrained
    if dtype == torch.float32 or not name:
        return dtype
    [ids] = Tokenizer(find_tokenizer(recipe.data)[1]).encode([probe_text()])
    tokens = torch.tensor(ids[None, : work.longest + 1].astype(np.int64))
    rows = Batch(0, tokens[:, :-1], tokens[:, 1:], tokens.size(1) - 1, tokens.size(1) - 1)
    return measured_dtype(recipe, work, site, world, rows, lambda probe: probe.load_pretrained(name, recipe.seed))


def calibrate(recipe: Recipe, work: Work, site: Site, world: World, progress: Progress) -> dict[str, Any]:
    """Measures the seconds for a step on these ranks: on plain rows of each length, and on masked rows of the longest.

    `work` has the plan's steps, and the masked rows' average context if those are to be timed.
    """
    train_step = TrainStep.for_recipe(recipe, work, site, world, _choose_dtype(recipe, work, site, world))
    lengths = sorted(work.steps)
    train_step.initialize(recipe.seed)
    if work.distill:
        train_step.keep_as_teacher(work.model)
    progress("calibrate", 0, ROUNDS)

    def sample(length: int, masked: bool) -> Batch:
        rows = train_step.setup.rows_at(length) * (4 if world.device.type == "cuda" else 1)
        most = work.tokens // world.size // train_step.setup.local_length(length)
        rows = min(most, max(rows, 4) if masked else rows)  # enough to hold the mixture
        return probe_batch(train_step, length, rows, mixture_edges(work.steps, rows * length) if masked else None)

    fit(train_step, site.attention)
    samples = [(train_step.backend, sample(length, masked=False)) for length in lengths]
    if work.masked_context is not None:
        fit(train_step, site.attention, [documents := sample(work.longest, masked=True)])
        samples.append((train_step.backend, documents))

    # The samples alternate, so that a spell of load on the machine does not fall on just one of them.
    times: list[list[float]] = [[] for _ in samples]
    started = time.perf_counter()
    for done in range(MOST_ROUNDS):
        if done >= ROUNDS and world.any(time.perf_counter() - started > SECONDS):
            break
        for seconds, (backend, batch) in zip(times, samples, strict=True):
            train_step.backend = backend
            seconds.append(step_seconds(train_step, batch))
        if done < ROUNDS:
            progress("calibrate", done + 1, ROUNDS)
    medians = list(map(statistics.median, times))
    unmasked = replace(train_step.estimate, work=replace(work, masked_context=None))
    longest_masked = replace(train_step.estimate, work=replace(work, steps={work.longest: 1}))
    return {
        "device": world.device_name,
        "ranks": world.size,
        "precision": train_step.precision,
        "seconds": dict(zip(lengths, medians, strict=False)),
        "masked": None if work.masked_context is None else medians[-1],
        "estimated": {
            "seconds": {length: unmasked.seconds_at(length) for length in lengths},
            "masked": longest_masked.seconds_at(work.longest),
        },
    }
