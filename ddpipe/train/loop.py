"""One rank's whole run."""

import functools
import logging
import time
from collections.abc import Iterable
from contextlib import ExitStack

import orjson
import torch
from torch import Tensor

from ddpipe.data.progress import Progress, silent
from ddpipe.data.tokenizer import Tokenizer, load_tokenizer, tokenizer_json
from ddpipe.errors import UserError
from ddpipe.eval.held_out import score_held_out
from ddpipe.layout.holdout import HeldOut, held_out_documents
from ddpipe.model.transformer import first_weights
from ddpipe.ranks.launch import Stopped, stop_requests
from ddpipe.ranks.parallel import fill
from ddpipe.ranks.world import World
from ddpipe.recipe import Site
from ddpipe.runs import metrics
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.lease import RunLease
from ddpipe.runs.models import longest_trained, run_config
from ddpipe.runs.run import Run
from ddpipe.runs.weights import check_tokenizer, load_weights, pretrained_weights
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import FORMAT, Store
from ddpipe.train.checkpointing import Saver, restore
from ddpipe.train.fitting import fit
from ddpipe.train.launch import TrainResult, finished_result
from ddpipe.train.loader import Loader
from ddpipe.train.meter import Meter
from ddpipe.train.optimizer import learning_rate, peak_lr, weight_decay
from ddpipe.train.stepper import Stepper

log = logging.getLogger(__name__)


def train(run: Run, site: Site, world: World, progress: Progress = silent) -> TrainResult:
    """Train from the newest whole checkpoint to the plan's end."""
    store, recipe, settings = Store.of(site), run.recipe, run.recipe.train
    plan, checkpoints, lease = Plan.load(store, run.plan), Checkpoints(run, site), RunLease(run, site)
    plan.check_world_size(world.size)
    with ExitStack() as stack:
        stack.callback(lease.release)
        world.first(lease.take)
        if result := world.first(lambda: finished_result(run, site)):
            return result

        config = world.first(lambda: run_config(run, site))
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
        world.first(lambda: _open_metrics(checkpoints, stepper, run, site, done))

        saver = Saver(stepper, checkpoints, plan.tokenizer, settings.keep_checkpoints, lease.check)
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


def _open_metrics(checkpoints: Checkpoints, stepper: Stepper, run: Run, site: Site, done: int) -> None:
    """Forget what came after the checkpoint, and say how this trainer is set up."""
    checkpoints.fetch_metrics()
    metrics.cut(checkpoints.run_dir / metrics.METRICS, done)
    metrics.cut(checkpoints.run_dir / metrics.HELD_OUT, done + 1)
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
    Store(str(checkpoints.run_dir)).write(metrics.TRAINER, orjson.dumps(setup, option=orjson.OPT_INDENT_2))
    where = "the CPU, as no GPU was found" if setup["device"] == "cpu" else setup["device"]
    emulated = " (emulated, which is slow)" if stepper.fp8 and setup["device"] == "cpu" else ""
    log.info(
        f"Training {setup['parameters']:,} parameters on {where}. Ranks: {setup['ranks']}; "
        f"{stepper.precision}{emulated}{', compiled' if stepper.compiled else ''}; attention: {setup['attention']}; "
        f"micro-batch: {stepper.micro_batch:,} tokens."
    )


def _finish(checkpoints: Checkpoints, run: Run, steps: int) -> TrainResult:
    checkpoints.secure_metrics()
    if checkpoints.store.remote:
        checkpoints.model(steps)  # brings the other machines' parts here
    run.finish(checkpoints.store)
    return TrainResult(checkpoints.run_dir, steps, checkpoints.folder(steps))


class Scorer:
    """Held-out loss during and after training. A failure here never costs a checkpoint."""

    def __init__(self, stepper: Stepper, run: Run, plan: Plan, site: Site) -> None:
        self.stepper, self.run, self.plan, self.store = stepper, run, plan, Store.of(site)
        self.path = run.folder(site) / metrics.HELD_OUT
        self.every = run.recipe.eval.every or -(-plan.steps // 10)

    def due(self, step: int) -> bool:
        return bool(self.run.recipe.data.holdout) and (step % self.every == 0 or step == self.plan.steps)

    def catch_up(self, step: int) -> None:
        """A checkpoint is saved before its step is scored, so a resumed run may still owe that score."""
        scored = self.stepper.world.first(lambda: [line["step"] for line in metrics.read(self.path)])
        if step and self.due(step) and step not in scored:
            self.score(step)

    def score(self, step: int) -> None:
        stepper, world = self.stepper, self.stepper.world
        in_model = False
        try:
            # Reading may fail on one rank alone, which must not leave the others inside the model.
            world.each(lambda: len(self._inputs))
            documents, tokenizer, longest = self._inputs
            in_model = True
            with stepper.scoring():
                record = score_held_out(
                    stepper.model.token_losses,
                    documents,
                    start=self.plan.tokenizer.start,
                    decode=tokenizer.decode,
                    max_length=longest,
                    batch_tokens=stepper.micro_batch,
                    device=world.device,
                    world=world,
                )
            in_model = False
            if record and world.rank == 0:
                metrics.append(self.path, {"step": step} | record)
                log.info("Held-out loss after step %d: %.4f", step, record["loss"])
        except Exception as error:
            if in_model and world.size > 1:  # the other ranks wait for this one inside a collective
                raise
            log.warning("Held-out scoring failed after step %d, and the run goes on: %s", step, error)

    @functools.cached_property
    def _inputs(self) -> tuple[list[HeldOut], Tokenizer, int]:
        recipe = self.run.recipe
        documents = held_out_documents(self.store, self.run.corpus, recipe.data.holdout, recipe.eval.held_out_tokens)
        return documents, load_tokenizer(self.store, self.plan.tokenizer), longest_trained(self.store, self.run)
