"""Trains through Trainer, and by a plain loop. As a script, it is one of torchrun's processes."""

import itertools
import json
import sys
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, IterableDataset

import ddpipe
from ddpipe.integrations.transformers import Trainer
from ddpipe.recipe import Site
from tests.with_transformers.models import MODELS, SIZES

LEARNING_RATE = 0.1


def network(kind="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(MODELS.get(kind, SIZES))) | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def trainer(model, recipe, site, options=None, **arguments):
    """SGD without clipping, under which a wrong scale of the loss shows in the weights."""
    workspace = site.workspace
    plain = {"optim": "sgd", "learning_rate": LEARNING_RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"use_cpu": True, "logging_steps": 1, "disable_tqdm": True, "save_strategy": "no"}
    args = transformers.TrainingArguments(str(workspace.parent / "out"), **plain | quiet | arguments)
    return Trainer(model=model, args=args, recipe=recipe, workspace=workspace, **options or {})


def losses_of(trainer):
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def summed_loss(model, batch):
    """Each document is a row of its own, so this needs neither a document mask nor transformers' loss."""
    if batch.cu_seqlens is None:
        rows = [(batch.inputs, batch.targets)]
    else:
        spans = (slice(*edges) for edges in itertools.pairwise(batch.cu_seqlens.tolist()))
        rows = [(batch.inputs.view(1, -1)[:, span], batch.targets.view(1, -1)[:, span]) for span in spans]
    return sum(cross_entropy(model(ids).logits.flatten(0, 1), to.flatten(), reduction="sum") for ids, to in rows)


def plain_loop(model, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), LEARNING_RATE), []
    for batch in batches:
        loss = summed_loss(model, batch) / (batch.targets >= 0).sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


class Wrapped(IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (batch.inputs.flatten() for batch in self.dataset)


def with_accelerate(accelerator, recipe, workspace):
    model, dataset, losses = network(), ddpipe.Dataset(recipe, workspace), []
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), LEARNING_RATE))
    for batch in dataset:
        logits = model(input_ids=batch.inputs, position_ids=batch.position_ids, use_cache=False).logits
        loss = cross_entropy(logits.flatten(0, 1), batch.targets.flatten(), reduction="sum") / batch.step_targets
        accelerator.backward(loss * accelerator.num_processes)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach()).item())
    return losses


def main(recipe, workspace):
    site = Site(workspace=workspace)
    too_early = ddpipe.Dataset(recipe, workspace)
    accelerator = accelerate.Accelerator(cpu=True)
    with pytest.raises(ddpipe.UserError, match="all 2 ranks would train on the same rows"):
        next(iter(too_early))
    dataset, options = ddpipe.Dataset(recipe, workspace), {"num_processes": 2, "put_on_device": True}
    for source, dispatch in ((dataset, True), (dataset, False), (Wrapped(dataset), False)):
        with pytest.raises(ddpipe.UserError, match="leave the DataLoader out"):
            next(
                iter(
                    accelerate.data_loader.prepare_data_loader(DataLoader(source), dispatch_batches=dispatch, **options)
                )
            )
    found = {"accelerate": with_accelerate(accelerator, recipe, workspace)}

    whole = trainer(network(), recipe, site, gradient_accumulation_steps=2, save_strategy="steps", save_steps=5)
    whole.train()
    resumed = trainer(network(), recipe, site)
    resumed.train(workspace.parent / "out" / "checkpoint-5")
    found |= {"whole": losses_of(whole), "resumed": losses_of(resumed), "held_out": resumed.evaluate()["eval_loss"]}
    if accelerator.is_main_process:
        (workspace.parent / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
