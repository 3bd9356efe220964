"""Small runs for the trainer's tests, in this process or in real ones."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from ddpipe.jobs.pipeline import choose_run
from ddpipe.model.config import ModelConfig
from ddpipe.ranks.launch import Stopped
from ddpipe.ranks.world import ALONE
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.manifest import Manifest
from ddpipe.runs.weights import load_weights
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train import loop
from tests.helpers import recipe_for

CPU = ALONE


DEFAULTS = {"model__architecture": None, "train__optimizer": None, "train__lr_schedule": "wsd"}


def small_recipe(corpus, **changes):
    """With the paper's model and optimizer, whose results are the least sensitive to rounding, unless `DEFAULTS`."""
    defaults = {"schedule__tokens_per_step": 512, "schedule__steps": 12, "schedule__mixture": "equal"}
    defaults |= {"layout__min_length": 32, "layout__max_length": 128, "schedule__cycles": 2}
    defaults |= {"schedule__max_repeats": 20, "train__precision": "fp32"}
    defaults |= {"model__architecture": "paper", "train__optimizer": "adamw", "train__lr_schedule": "cosine"}
    if not changes.keys() & {"model__from_pretrained", "train__optimizer"}:
        defaults["train__lr"] = 0.01
    if changes.get("layout__kind"):
        del defaults["schedule__mixture"], defaults["schedule__cycles"]
    return recipe_for(corpus, **defaults | changes)


def train(recipe, site):
    return loop.train(choose_run(recipe, site), site, CPU)


def as_if_trained(recipe, site, step):
    """A run with a checkpoint's record, which is all that planning a branch looks at."""
    run, store = choose_run(recipe, site), Store.of(site)
    plan = Plan.load(store, run.plan)
    manifest = Manifest(config=ModelConfig.preset("tiny", 9, 9), tokenizer=plan.tokenizer, files={"optimizer-0": ""})
    store.save(Checkpoints(run, site).key(step, "model.json"), manifest)
    return run, plan


def train_until(step, recipe, site):
    """Send this process a real SIGTERM once `step` steps are done."""

    def watch(stage, done, total):
        if done == step:
            signal.raise_signal(signal.SIGTERM)

    run = choose_run(recipe, site)
    with pytest.raises(Stopped, match=f"step {step} "):
        loop.train(run, site, CPU, watch)
    return run.folder(site)


def plain_loss(model, batch):
    """The objective and the cross-entropy, with each segment of a masked batch run alone."""
    if batch.cu_seqlens is None:
        logits = model(batch.inputs).flatten(0, 1)
    else:
        segments = batch.inputs.flatten().tensor_split(batch.cu_seqlens[1:-1].tolist())
        logits = torch.cat([model(segment[None])[0] for segment in segments])
    real = batch.targets.flatten() >= 0
    loss = torch.nn.functional.cross_entropy(logits[real], batch.targets.flatten()[real])
    return loss + 1e-4 * logits[real].logsumexp(1).square().mean(), loss


def lines(run_dir, name="metrics.jsonl"):
    path = run_dir / name
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def course(run_dir):
    """All of the metrics that the clock has no part in."""
    return [[line[key] for key in ("step", "length", "loss", "lr", "grad_norm")] for line in lines(run_dir)]


def saved_steps(run_dir):
    return sorted(int(path.parent.name[5:]) for path in run_dir.glob("checkpoints/*/model.json"))


def assert_identical(result, unbroken):
    assert course(result.run_dir) == course(unbroken.run_dir)
    assert [line["step"] for line in lines(result.run_dir)] == list(range(result.steps))
    assert lines(result.run_dir, "held_out.jsonl") == lines(unbroken.run_dir, "held_out.jsonl")
    weights = load_weights(result.checkpoint), load_weights(unbroken.checkpoint)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def assert_near(weights, reference):
    """AdamW magnifies the rounding of the odd gradient that is almost zero, on some texts to 1e-3 of a matrix's norm.
    So the median has the tight bound, which a weight decay that is off by a tenth exceeds."""
    assert weights.keys() == reference.keys()
    for name, exact in reference.items():
        error = (weights[name] - exact).abs()
        assert error.median() <= 1e-4 * exact.abs().median() and error.norm() < 3e-3 * exact.norm(), name


def recipe_path(recipe, site):
    path = site.workspace.parent / "recipe.json"
    path.write_text(recipe.model_dump_json(exclude_unset=True))
    return path


@contextmanager
def training(recipe, site, *flags, prefix=()):
    """`ddpipe train` in the background. Its stderr is in `process.log`."""
    command = [*prefix, sys.executable, "-m", "ddpipe", "train", recipe_path(recipe, site), *flags]
    log = site.workspace.parent / "train.log"
    with log.open("w") as file:
        process = psutil.Popen(
            [*command, "--workspace", site.workspace], stderr=file, stdout=subprocess.DEVNULL, cwd=log.parent
        )
    process.log = log
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()
        process.wait()


def ranks_of(process):
    ranks = [child for child in process.children(recursive=True) if "ddpipe.train" in child.cmdline()]
    return sorted(ranks, key=lambda rank: int(rank.environ()["RANK"]))


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
