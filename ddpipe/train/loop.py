"""One rank's whole run."""

import functools
import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import orjson
import torch

from ddpipe.data.progress import Progress, silent
from ddpipe.data.tokenizer import tokenizer_json
from ddpipe.errors import UserError
from ddpipe.model.transformer import first_weights
from ddpipe.ranks.launch import Stopped, stop_requests
from ddpipe.ranks.world import World
from ddpipe.recipe import Site
from ddpipe.runs import metrics
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.lease import RunLease
from ddpipe.runs.models import peak_lr, run_config, weight_decay
from ddpipe.runs.run import Run, waiting_branches
from ddpipe.runs.weights import check_tokenizer, pretrained_weights
from ddpipe.schedule.plan import Plan
from ddpipe.schedule.rates import rates_of
from ddpipe.store.files import FORMAT, Store
from ddpipe.train.checkpointing import Saver, inherit, restore
from ddpipe.train.fitting import fit
from ddpipe.train.launch import TrainResult, finished_result
from ddpipe.train.loader import Loader
from ddpipe.train.meter import Meter
from ddpipe.train.precision import fastest_dtype, measured_dtype
from ddpipe.train.scorer import Scorer
from ddpipe.train.setup import Work
from ddpipe.train.stepper import Stepper

log = logging.getLogger(__name__)


def train(run: Run, site: Site, world: World, progress: Progress = silent) -> TrainResult:
    """Train from the newest whole checkpoint to the plan's end."""
    store, recipe, settings = Store.of(site), run.recipe, run.recipe.train
    plan, checkpoints, lease = Plan.load(store, run.plan), Checkpoints(run, site), RunLease(run, site)
    rates, milestones = rates_of(recipe, plan, peak_lr(recipe)), {*settings.milestones, plan.steps}
    with ExitStack() as stack:
        stack.callback(lease.release)
        world.first(lease.take)
        if result := world.first(lambda: finished_result(run, site)):
            return result

        config = world.first(lambda: run_config(run, site))
        work = replace(Work.planned(recipe, config, plan), compile_as=run.compile_as)
        stepper = Stepper.for_recipe(recipe, work, site, world, _choose_dtype(run, plan, work, site, world))
        done, inherited, origin = _load(stepper, run, plan, site)
        if origin:
            log.info(origin)

        loader = stack.enter_context(Loader(plan, site, world.rank, world.size, stepper.setup))
        # From all through the run, since SkyLadder's windows grow.
        masked = [loader.batch(plan.steps * eighth // 8) for eighth in (1, 3, 5, 7) if plan.segmented]
        fit(stepper, site.attention, masked)
        world.first(lambda: _open_metrics(checkpoints, stepper, run, site, done))

        saver = Saver(stepper, checkpoints, plan.tokenizer, functools.partial(_prune, checkpoints, run), lease.check)
        scorer = Scorer(stepper, run, plan, site)
        scorer.catch_up(done)
        batches = iter(loader.iterate(done, pin=world.device.type == "cuda"))
        stop_requested = stack.enter_context(stop_requests(lease.announce_leaving))
        stack.callback(saver.wait)  # whatever goes wrong, a checkpoint under way is finished
        meter = Meter(checkpoints.run_dir / metrics.METRICS, config, world)

        while done < plan.steps:
            asked = time.perf_counter()
            batch = next(batches)
            data_wait = time.perf_counter() - asked
            lr = rates.at(done)
            meter.record(batch, stepper.step(batch, lr), lr, data_wait)
            done += 1
            if world.rank == 0:
                progress("train", done, plan.steps)

            saver.poll()
            stopping = world.any(stop_requested()) and done < plan.steps
            saving = stopping or done % settings.checkpoint_every == 0 or done in milestones
            if saving or scorer.due(done):
                meter.flush()  # no step is saved before its loss is known to be finite
                if saving:
                    saver.save(done, inherited + done, settings.keeps_state(done, plan.steps))
                if stopping or done == plan.steps:
                    saver.wait()
                if stopping:
                    raise Stopped(f"Stopped, with a checkpoint at step {done} of {plan.steps}.")
                if scorer.due(done):
                    scorer.score(done)
                meter.restart()

        scorer.sample()
        return world.first(lambda: _finish(checkpoints, run, done))


def _choose_dtype(run: Run, plan: Plan, work: Work, site: Site, world: World) -> torch.dtype:
    """A run that resumes on the same kind of device goes on in the precision that it had. A model from scratch starts
    with no outliers for bf16 to lose, and any other is measured."""
    if (dtype := fastest_dtype(run.recipe.train.precision, world)) == torch.float32:
        return dtype
    earlier = world.first(Checkpoints(run, site).trained_with)
    if world.first(lambda: earlier.get("device") == world.device_name):
        return torch.float32 if earlier["precision"] == "float32" else dtype
    if not (run.source or run.continues):
        return dtype
    with Loader(plan, site) as loader:
        rows = world.first(lambda: loader.batch(int(plan.lengths.argmax())))
    return measured_dtype(run.recipe, work, site, world, rows, lambda stepper: _load(stepper, run, plan, site))


class _Start(NamedTuple):
    done: int = 0
    inherited: int = 0
    """The updates that the optimizer's state has from the run's ancestors."""
    origin: str | None = None
    """Where the weights are from, for the log."""


def _load(stepper: Stepper, run: Run, plan: Plan, site: Site) -> _Start:
    """Fill the weights and the optimizer's state, from the newest whole checkpoint or else for step 0."""
    world, store = stepper.world, Store.of(site)
    if restored := restore(stepper, Checkpoints(run, site)):
        done = restored[0]
        return _Start(done, restored[1] - done, f"Resuming from the checkpoint at step {done}.")
    if run.finished:
        raise UserError(
            f"{run.name} has been trained, but none of its checkpoints is left whole. "
            f"Restore them, or delete {store.path(run.key)} to train it again."
        )
    if run.continues:
        parent = store.find(f"runs/{run.continues}/run.json", Run)
        updates = inherit(stepper, Checkpoints(parent, site), run.parent_step) if parent else None
        if updates is None:
            which = f"checkpoint at step {run.parent_step}" if run.recipe.train.branch else "last checkpoint"
            remedy = "branch from another step" if run.recipe.train.branch else "train from the start with --fresh"
            raise UserError(
                f"{run.name} continues {run.continues}, whose {which} is missing or damaged. Restore it, or {remedy}."
            )
        state = " and optimizer state" * bool(updates)
        return _Start(0, updates, f"Continuing from the weights{state} of {run.continues}.")
    if name := run.source:
        check_tokenizer(name, tokenizer_json(store, plan.tokenizer))
        stepper.fill(pretrained_weights(name).items())
        return _Start(origin=f"Starting from the weights of {name}.")
    stepper.fill(first_weights(stepper.model, run.recipe.seed, world.device))
    return _Start()


def _prune(checkpoints: Checkpoints, run: Run) -> None:
    needed = [branch.parent_step for branch in waiting_branches(checkpoints.store, run)]
    checkpoints.prune(run.recipe.train.keep_checkpoints, {*run.recipe.train.milestones, *filter(None, needed)})


def _open_metrics(checkpoints: Checkpoints, stepper: Stepper, run: Run, site: Site, done: int) -> None:
    """Forget what came after the checkpoint, and say how this trainer is set up."""
    checkpoints.fetch_metrics()
    metrics.cut(checkpoints.run_dir / metrics.METRICS, done)
    metrics.cut(checkpoints.run_dir / metrics.HELD_OUT, done + 1)
    chosen, longest = stepper.setup, stepper.work.longest
    setup = {
        "format": FORMAT,
        "device": stepper.world.device_name,
        "ranks": stepper.world.size,
        "precision": stepper.precision,
        "attention": stepper.model.backend.name,
        "micro_batch": chosen.micro_batch,
        "ranks_per_row": chosen.ranks_at(longest),
        "shard_group": chosen.shard_group,
        "compile": chosen.compiled,
        "mix_order_off": stepper.mix_order_off,
        "recompute": bool(chosen.recompute),
        "estimated_memory": stepper.estimate.memory,
        "parameters": stepper.model.config.parameters,
        "optimizer": run.recipe.train.optimizer,
        "lr": peak_lr(run.recipe),
        "weight_decay": weight_decay(run.recipe),
        "resumed_from": done,
        "torch": str(torch.__version__),
    }
    Store(str(checkpoints.run_dir)).write(metrics.TRAINER, orjson.dumps(setup, option=orjson.OPT_INDENT_2))
    where = "the CPU, as no GPU was found" if setup["device"] == "cpu" else setup["device"]
    emulated = " (emulated, which is slow)" if stepper.work.fp8 and setup["device"] == "cpu" else ""
    log.info(
        f"Training {setup['parameters']:,} parameters on {where}. Ranks: {setup['ranks']}; "
        f"{stepper.precision}{emulated}{', compiled' if chosen.compiled else ''}; attention: {setup['attention']}; "
        f"micro-batch: {chosen.micro_batch:,} tokens." + "".join(f" {fact}" for fact in chosen.facts(stepper.work))
    )


def _finish(checkpoints: Checkpoints, run: Run, steps: int) -> TrainResult:
    checkpoints.secure_metrics()
    if checkpoints.store.remote:
        checkpoints.model(steps)  # brings the other machines' parts here
    run.finish(checkpoints.store)
    return TrainResult(checkpoints.run_dir, steps, checkpoints.folder(steps))
