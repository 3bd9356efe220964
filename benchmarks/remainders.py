"""Keeping remainders, beside dropping them and masked concat: held-out loss and the loss on EOS, on one thread.

python benchmarks/remainders.py CORPUS [--seeds 3]
"""

import argparse
import tempfile

import numpy as np
from common import describe_machine

from ddpipe.jobs.pipeline import choose_run
from ddpipe.recipe import Site, override, parse_recipe
from ddpipe.report.results import Results
from ddpipe.train.launch import launch

LAYOUTS = {
    "Remainders kept": {},
    "Remainders dropped": {"layout.remainder": "drop"},
    "Masked concat": {"layout.kind": "concat", "layout.mask": True},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    recipe = {
        "data": {"tokenizer": "builtin-4k", "holdout": 0.015, "sources": [{"path": arguments.corpus}]},
        "layout": {"min_length": 128, "max_length": 1024},
        "schedule": {"tokens_per_step": 2048, "steps": 400},
        "model": {"preset": "tiny", "heads": 1},
        "eval": {"every": 400},
    }
    print(describe_machine())
    print("| Layout | Held-out loss, by seed | Loss on EOS | CPU s |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        site = Site(workspace=folder, compile=True)
        for name, changes in LAYOUTS.items():
            results = []
            for seed in range(arguments.seeds):
                launch(run := choose_run(override(parse_recipe(recipe), changes | {"seed": seed}), site), site)
                results.append(Results.load(run, site))
            losses, ends = ([result.final[key] for result in results] for key in ("loss", "eos_loss"))
            seconds = np.mean([result.steps["cpu_seconds"].sum() for result in results])
            by_seed = [
                ", ".join(f"{value:.{digits}f}" for value in values) for values, digits in ((losses, 3), (ends, 2))
            ]
            print(f"| {name} | {by_seed[0]} | {by_seed[1]} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
