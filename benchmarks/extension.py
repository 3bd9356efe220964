"""Extends a model's context by `init`'s recipe, beside masked concat with the same training time.

    python benchmarks/extension.py MODEL CORPUS LONG_TEXT SHORT_TEXT --length 8192

LONG_TEXT and SHORT_TEXT are JSON lines that the corpus lacks. The long loss is on the last 1,024 tokens of a row
from the middle of each long document, and the short loss on the first 512 tokens of each short one.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import yaml
from torch.nn.functional import cross_entropy

from ddpipe.eval import loading
from ddpipe.jobs.init import Wishes, suggest_recipe
from ddpipe.jobs.pipeline import choose_run
from ddpipe.ranks.device import local_device
from ddpipe.ranks.world import World
from ddpipe.recipe import Site, parse_recipe
from ddpipe.report.differences import paired
from ddpipe.runs import metrics
from ddpipe.train.loop import train

SCORED, SHORT = 1024, 512


def trained(values, site, steps):
    """Returns the checkpoint, and the CPU seconds of its steps."""
    values = values | {"schedule": values["schedule"] | {"steps": steps}, "data": values["data"] | {"holdout": 0}}
    result = train(choose_run(parse_recipe(values), site), site, World(local_device()))
    return str(result.checkpoint), sum(line["cpu_seconds"] for line in metrics.read(result.run_dir / metrics.METRICS))


def as_masked_concat(values, length, lr):
    """It gets the same frequencies, which suit it better than YaRN's, and the attention factor that suits long rows."""
    rope = values["model"]["rope_scaling"] | {"attention_factor": 1.1}
    return values | {
        "layout": {"kind": "concat", "mask": True, "max_length": length},
        "schedule": {"tokens_per_step": length},
        "model": {"from_pretrained": values["model"]["from_pretrained"], "rope_scaling": rope},
        "train": values["train"] | {"distill": 0, "lr": lr},
    }


@torch.no_grad()
def nats(model, rows, scored):
    """For each row: the summed loss on its last `scored` targets, and their number."""
    found = []
    for row in rows:
        tokens = model.padded([row])
        at = torch.arange(len(row) - 1)[None] >= len(row) - 1 - scored
        logits = model.logits_at(tokens[:, :-1], at, None)
        found.append((cross_entropy(logits, tokens[:, 1:][at], reduction="sum").item(), len(logits)))
    return np.array(found).T


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "corpus", "long", "short"):
        parser.add_argument(name)
    parser.add_argument("--length", type=int, default=8192)
    parser.add_argument("--baseline-steps", type=int, default=8)
    parser.add_argument("--baseline-lr", type=float, default=5e-4)
    options = parser.parse_args()
    torch.set_num_threads(1)
    device, length = local_device(), options.length
    original = loading.load(options.model, device)
    long, short = (
        original.encode([json.loads(line)["text"] for line in Path(path).read_bytes().splitlines()])
        for path in (options.long, options.short)
    )
    long = [ids[(len(ids) - length - 1) // 2 :][: length + 1] for ids in long if len(ids) > length]
    short = [np.append(original.ends[0], ids[:SHORT]) for ids in short]
    before, tokens = nats(original, short, SHORT)
    print(f"{len(long)} long and {len(short)} short documents. Original short loss: {before.sum() / tokens.sum():.3f}")
    print(
        "| Method | Steps | CPU seconds | Long loss | Less masked concat's | Short loss, less the original's |",
        flush=True,
    )
    losses = []

    def report(name, steps, checkpoint, seconds):
        model = loading.load(checkpoint, device)
        losses.append(nats(model, long, SCORED)[0] / SCORED)
        changes = paired(losses[-1], losses[0]), paired(nats(model, short, SHORT)[0], before, tokens)
        print("", name, steps, f"{seconds:.0f}", f"{losses[-1].mean():.3f}", *changes, "", sep=" | ", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        site = Site(workspace=folder, workers=1)
        text = suggest_recipe(options.corpus, site, None, None, options.model, Wishes(length=str(length)))
        values, steps = yaml.safe_load(text), options.baseline_steps
        checkpoint, budget = trained(as_masked_concat(values, length, options.baseline_lr), site, steps)
        report("Masked concat", steps, checkpoint, budget)
        per_step = trained(values, site, 8)[1] / 8
        for name, share in (("ddpipe", 1), ("ddpipe, in half the time", 0.5)):
            steps = int(share * budget / per_step)
            report(name, steps, *trained(values, site, steps))


if __name__ == "__main__":
    main()
