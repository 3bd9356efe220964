"""Training steps on a CPU, beside those of another checkout of ddpipe, with the share of the machine's matmul peak.

    git worktree add /tmp/before 68f1b32
    python benchmarks/step.py CORPUS /tmp/before [--cases tiny,smol] [--threads 1]

Both sides run `ddpipe train` on one recipe at the same time, so that a drifting machine slows them alike. With more
threads than half the cores they take turns. Times are the CPU seconds in `metrics.jsonl`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import yaml
from common import describe_machine

from ddpipe.runs.manifest import read_manifest

HERE = Path(__file__).resolve().parent.parent
AS_BEFORE = ["layout.remainder=drop", "data.deduplicate=false", "schedule.keep_source_shares=false"]
AS_BEFORE += ["train.parameter_groups=uniform", "train.warmup=0.05", "train.cooldown=0.2"]
"""The defaults of 68f1b32, so that both sides train the same run."""
SMOL = "HuggingFaceTB/SmolLM2-135M"


def recipes(corpus, other):
    """`tiny` is what the other checkout's `ddpipe init` writes for the corpus."""
    command, env = [sys.executable, "-m", "ddpipe", "init", corpus.resolve()], os.environ | {"PYTHONPATH": str(other)}
    tiny = yaml.safe_load(subprocess.check_output(command, cwd=other, env=env))
    data = {key: tiny["data"][key] for key in ("sources", "holdout")}
    layout = {"kind": "concat", "mask": True, "max_length": tiny["layout"]["max_length"]}
    smol = {
        "data": data,
        "layout": {"min_length": 256, "max_length": 2048},
        "schedule": {"tokens_per_step": 2048, "steps": 12, "mixture": "equal"},
        "model": {"from_pretrained": SMOL},
        "train": {"z_loss": 0},
        "eval": {"held_out_tokens": 8192, "every": 12},
    }
    schedule = {key: tiny["schedule"][key] for key in ("tokens_per_step", "steps")}
    return {"tiny": tiny, "masked": tiny | {"layout": layout, "schedule": schedule}, "smol": smol}


def matmul_peak(dtype):
    """FLOPs per CPU second on one thread: the best of a few square sizes."""
    torch.set_num_threads(1)
    rates = []
    for size in (512, 1024, 2048):
        matrix = torch.randn(size, size, dtype=dtype)
        for _ in range(8):
            start = time.perf_counter()
            matrix @ matrix.T.clone()
            rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def train(checkout, recipe, workspace, threads):
    command = [sys.executable, "-m", "ddpipe", "train", recipe, "--workspace", workspace, "--json"]
    command += [f"--set={setting}" for setting in AS_BEFORE] * (checkout == HERE)
    command += ["--set=train.lr=0.01", "--set=train.weight_decay=0.033"] * (checkout == HERE and recipe.stem != "smol")
    command += ["--set=train.lr_schedule=cosine"] * (recipe.stem == "smol")
    env, start = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": str(threads)}, time.perf_counter()
    done = subprocess.run(command, cwd=checkout, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout), time.perf_counter() - start


def row(case, side, result, wall, tokens, peaks):
    folder, config = Path(result["run_dir"]), read_manifest(Path(result["checkpoint"])).config
    trainer = json.loads((folder / "trainer.json").read_text())
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    cpu, seconds = (sum(step[key] for step in steps) for key in ("cpu_seconds", "seconds"))
    flops = sum(tokens * config.flops_per_token((step["length"] - 1) / 2) for step in steps)
    share = "" if case == "masked" else f"{flops / cpu / peaks[trainer['precision']]:.0%}"
    path = trainer["precision"] + ", compiled" * trainer["compile"]
    print(
        f"| {case} | {side} | {path} | {1000 * cpu / len(steps):,.0f} "
        f"| {tokens * len(steps) / seconds:,.0f} | {share} | {result['held_out_loss']:.4f} | {wall:.0f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--cases", default="tiny,masked,smol")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    peaks = {name: matmul_peak(getattr(torch, name)) for name in ("float32", "bfloat16")}
    print(f"{describe_machine()}, torch {torch.__version__}, threads for each side: {arguments.threads}")
    print(
        f"Matmul peak of a thread: {', '.join(f'{rate / 1e9:.0f} GFLOP/s in {name}' for name, rate in peaks.items())}"
    )
    print(
        "\n| Case | Code | Path | CPU ms a step | Tokens/s | Of that path's peak | Held-out loss | Whole command, s |"
    )
    print("|---|---|---|--:|--:|--:|--:|--:|")
    sides, known = (
        {"other": arguments.other.resolve(), "this": HERE},
        recipes(arguments.corpus, arguments.other.resolve()),
    )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count() // arguments.threads) as pool:
        for case in arguments.cases.split(","):
            (recipe := Path(folder, f"{case}.yaml")).write_text(yaml.safe_dump(known[case]))
            runs = {
                side: pool.submit(train, checkout, recipe, Path(folder, side), arguments.threads)
                for side, checkout in sides.items()
            }
            for side, run in runs.items():
                row(case, side, *run.result(), known[case]["schedule"]["tokens_per_step"], peaks)


if __name__ == "__main__":
    main()
