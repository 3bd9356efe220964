"""One rank's whole run."""

import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack

import orjson
import torch
from torch import Tensor

from ddpipe.data.tokenizer import tokenizer_json
from ddpipe.errors import UserError
from ddpipe.model.from_recipe import model_config
from ddpipe.model.pretrained import check_tokenizer, pretrained_weights
from ddpipe.model.saved import load_weights
from ddpipe.model.transformer import first_weights
from ddpipe.progress import Progress, silent
from ddpipe.ranks.stopping import Stopped, stop_requests
from ddpipe.ranks.world import World
from ddpipe.recipe import Site
from ddpipe.runs import Run
from ddpipe.schedule.plan import Plan
from ddpipe.storage import FORMAT, Store
from ddpipe.train import journal
from ddpipe.train.checkpoints import Checkpoints
from ddpipe.train.claim import Claim
from ddpipe.train.fitting import fit
from ddpipe.train.launch import TrainResult, finished_result
from ddpipe.train.loader import Loader
from ddpipe.train.meter import Meter
from ddpipe.train.optimizer import learning_rate, peak_lr, weight_decay
from ddpipe.train.parallel import fill
from ddpipe.train.saving import Saver, restore
from ddpipe.train.scoring import Scorer
from ddpipe.train.stepper import Stepper

log = logging.getLogger(__name__)


def train(run: Run, site: Site, world: World, progress: Progress = silent) -> TrainResult:
    """Train from the newest whole checkpoint to the plan's end."""
    store, recipe, settings = Store.of(site), run.recipe, run.recipe.train
    plan, checkpoints, claim = Plan.load(store, run.plan), Checkpoints(run, site), Claim(run, site)
    plan.check_world_size(world.size)
    with ExitStack() as stack:
        stack.callback(claim.release)
        world.first(claim.take)
        if result := world.first(lambda: finished_result(run, site)):
            return result

        # A pretrained model's files may have changed or gone since the run started from them.
        saved = world.first(lambda: next(filter(None, map(checkpoints.manifest, checkpoints.steps())), None))
        config = saved.config if saved else model_config(recipe.model, plan.tokenizer.vocab_size, plan.max_length)
        stepper = Stepper.for_recipe(recipe, config, site, world)
        done = restore(stepper, checkpoints)
        if not done and run.finished:
            raise UserError(
                f"{run.name} has been trained, but none of its checkpoints is left whole. "
                f"Restore them, or delete {store.path(run.key)} to train it again."
            )
        if not done:
            fill(stepper.weights(), _starting_weights(stepper, run, plan, site), world)

        loader = stack.enter_context(Loader(plan, site, world.rank, world.size))
        # From all through the run, since SkyLadder's windows grow.
        masked = [loader.batch(plan.steps * eighth // 8) for eighth in (1, 3, 5, 7) if plan.segmented]
        fit(stepper, site, plan.bucket_steps, plan.tokens_per_step // world.size, masked)
        world.first(lambda: _open_journals(checkpoints, stepper, run, site, done))

        saver = Saver(stepper, checkpoints, plan.tokenizer, settings.keep_checkpoints, claim.check)
        scorer = Scorer(stepper, run, plan, site)
        scorer.catch_up(done)
        batches = iter(loader.iterate(done, pin=world.device.type == "cuda"))
        stop_requested = stack.enter_context(stop_requests(claim.announce_leaving))
        stack.callback(saver.wait)  # whatever goes wrong, a checkpoint under way is finished
        meter = Meter(checkpoints.run_dir / journal.METRICS, config, world)

        while done < plan.steps:
            asked = time.perf_counter()
            batch = next(batches)
            data_wait = time.perf_counter() - asked
            lr = learning_rate(done, plan.steps, peak_lr(recipe), settings.warmup)
            meter.record(batch, stepper.step(batch, lr), lr, data_wait)
            done += 1
            if world.rank == 0:
                progress("train", done, plan.steps)

            saver.poll()
            stopping = world.any(stop_requested()) and done < plan.steps
            saving = stopping or done % settings.checkpoint_every == 0 or done == plan.steps
            if saving or scorer.due(done):
                meter.flush()  # no step is saved before its loss is known to be finite
                if saving:
                    saver.save(done, resumable=done < plan.steps)
                if stopping or done == plan.steps:
                    saver.wait()
                if stopping:
                    raise Stopped(f"Stopped, with a checkpoint at step {done} of {plan.steps}.")
                if scorer.due(done):
                    scorer.score(done)
                meter.restart()

        return world.first(lambda: _finish(checkpoints, run, done))


def _starting_weights(stepper: Stepper, run: Run, plan: Plan, site: Site) -> Iterable[tuple[str, Tensor]]:
    world, store = stepper.world, Store.of(site)
    if run.continues:
        earlier = Checkpoints(Run.load(store, run.continues), site)
        last = max(earlier.steps(marked=True), default=0)
        if not all(world.each(lambda: world.rank != world.neighbours[0] or earlier.model(last))):
            raise UserError(
                f"{run.name} continues {run.continues}, whose last checkpoint is missing or damaged. "
                "Restore it, or train from the start with --fresh."
            )
        log.info("Continuing from the last weights of %s.", run.continues)
        return load_weights(earlier.folder(last)).items()
    if name := run.recipe.model.from_pretrained:
        check_tokenizer(name, tokenizer_json(store, plan.tokenizer))
        log.info("Starting from the weights of %s.", name)
        return pretrained_weights(name).items()
    return first_weights(stepper.model, run.recipe.seed, world.device)


def _open_journals(checkpoints: Checkpoints, stepper: Stepper, run: Run, site: Site, done: int) -> None:
    """Forget what came after the checkpoint, and say how this trainer is set up."""
    checkpoints.fetch_journals()
    journal.cut(checkpoints.run_dir / journal.METRICS, done)
    journal.cut(checkpoints.run_dir / journal.HELD_OUT, done + 1)
    setup = {
        "format": FORMAT,
        "device": stepper.world.device_name,
        "ranks": stepper.world.size,
        "precision": stepper.precision,
        "attention": stepper.model.backend.name,
        "micro_batch": stepper.micro_batch,
        "compile": stepper.compiled,
        "mix_order_off": stepper.mix_order_off,
        "recompute": site.recompute,
        "parameters": stepper.model.config.parameters,
        "lr": peak_lr(run.recipe),
        "weight_decay": weight_decay(run.recipe),
        "resumed_from": done,
        "torch": str(torch.__version__),
    }
    Store(str(checkpoints.run_dir)).write(journal.TRAINER, orjson.dumps(setup, option=orjson.OPT_INDENT_2))
    where = "the CPU, as no GPU was found" if setup["device"] == "cpu" else setup["device"]
    emulated = " (emulated, which is slow)" if stepper.fp8 and setup["device"] == "cpu" else ""
    log.info(
        f"Training {setup['parameters']:,} parameters on {where}. Ranks: {setup['ranks']}; "
        f"{stepper.precision}{emulated}{', compiled' if stepper.compiled else ''}; attention: {setup['attention']}; "
        f"micro-batch: {stepper.micro_batch:,} tokens."
    )


def _finish(checkpoints: Checkpoints, run: Run, steps: int) -> TrainResult:
    checkpoints.secure_journals()
    if checkpoints.store.remote:
        checkpoints.model(steps)  # brings the other machines' parts here
    run.finish(checkpoints.store)
    return TrainResult(checkpoints.run_dir, steps, checkpoints.folder(steps))
