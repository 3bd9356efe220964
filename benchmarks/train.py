"""The trainer on one CPU thread: against a plain loop by length, and decomposition against the baselines.

    python benchmarks/train.py CORPUS [--repeats 3]

Times are CPU time, the loader's thread included. The contenders alternate step by step, so that a busy
machine slows them alike.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import torch

from ddpipe.jobs.pipeline import plan_recipe
from ddpipe.model.config import ModelConfig
from ddpipe.ranks.device import local_device
from ddpipe.ranks.world import World
from ddpipe.recipe import Site, parse_recipe
from ddpipe.train.loader import Loader
from ddpipe.train.metrics_logger import MetricsLogger
from ddpipe.train.plain_loop import PlainLoop
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep

TOKENS = 8192
LENGTHS = [64 << bit for bit in range(8)]
CONFIG = ModelConfig.preset("tiny", 4096, TOKENS)
BASELINES = {
    "concat 8k": {"kind": "concat"},
    "concat 8k, masked": {"kind": "concat", "mask": True},
    "SkyLadder 8k": {"kind": "skyladder"},
}


def steps_of(corpus, site, stack, layout, **schedule):
    """Each `next` is a whole step of the trainer: loading, both passes, the update and the metrics."""
    data = {"tokenizer": "builtin-4k", "holdout": 0, "sources": [{"path": str(corpus.resolve())}]}
    schedule |= {"tokens_per_step": TOKENS}
    plan = plan_recipe(parse_recipe({"data": data, "layout": layout, "schedule": schedule}), site)
    world = World(torch.device("cpu"))
    train_step, metrics_logger = (
        TrainStep(Work(CONFIG, TOKENS, plan.bucket_steps), site, world),
        MetricsLogger(site.workspace / "metrics.jsonl", CONFIG.flops_per_token, world),
    )
    train_step.load_weights(train_step.model.initial_weights(0, world.device))
    batches = stack.enter_context(Loader(plan, site)).iterate()
    return (metrics_logger.record(batch, train_step.step(batch, 1e-4), 1e-4, 0) or batch for batch in batches)


def timed(function, *arguments):
    start = time.process_time()
    result = function(*arguments)
    return result, time.process_time() - start


def by_length(corpus, site, stack, repeats):
    schedule = {"mixture": "equal", "curriculum": "uniform", "steps": repeats * len(LENGTHS)}
    steps = steps_of(corpus, site, stack, {"min_length": 64}, **schedule)
    # A plain loop would take the step whole. The second shows what is left once it uses gradient accumulation too.
    loops = [PlainLoop(CONFIG, torch.device("cpu"), size) for size in (TOKENS, 2048)]
    times = defaultdict(list)
    for _ in range(schedule["steps"]):
        batch, ours = timed(next, steps)
        plain = [timed(loop.step, batch.inputs, batch.targets)[1] for loop in loops]
        times[batch.inputs.size(1)].append((ours, *plain))
    print("| Length | ddpipe, ms | Plain loop, ms | Plain loop in micro-batches, ms | Against the faster |")
    print("|--:|--:|--:|--:|--:|")
    for length in LENGTHS:
        ours, *plain = (1000 * statistics.median(column) for column in zip(*times[length], strict=True))
        print(f"| {length} | {ours:.0f} | {plain[0]:.0f} | {plain[1]:.0f} | {min(plain) / ours:.2f}x |", flush=True)


def by_layout(corpus, site, stack, count=24):
    arms = {"decomposed": steps_of(corpus, site, stack, {"min_length": 64}, steps=count)}
    arms |= {name: steps_of(corpus, site, stack, layout, steps=count) for name, layout in BASELINES.items()}
    seconds = dict.fromkeys(arms, 0.0)
    for _ in range(count):
        for name, steps in arms.items():
            seconds[name] += timed(next, steps)[1]
    print("\n| Layout | Mean step, ms | Against decomposed |\n|---|--:|--:|")
    for name, total in seconds.items():
        print(f"| {name} | {1000 * total / count:.0f} | {total / seconds['decomposed']:.2f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--repeats", type=int, default=3, help="steps at each length")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    local_device()  # the trainer's treatment of denormal numbers, for every contender
    print(f"tiny, vocabulary 4,096, {TOKENS:,} tokens a step, fp32, torch {torch.__version__}\n")
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        site = Site(workspace=folder, workers=1)
        by_length(arguments.corpus, site, stack, arguments.repeats)
        by_layout(arguments.corpus, site, stack)


if __name__ == "__main__":
    main()
