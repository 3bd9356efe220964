"""Held-out loss during and after training. A failure here never costs a checkpoint."""

import functools
import logging

from ddpipe.data.holdout import HeldOut, held_out_documents
from ddpipe.data.tokenizer import Tokenizer, load_tokenizer
from ddpipe.eval.held_out import score_held_out
from ddpipe.recipe import Site
from ddpipe.runs import Run
from ddpipe.schedule.plan import Plan
from ddpipe.storage import Store
from ddpipe.train import journal
from ddpipe.train.stepper import Stepper

log = logging.getLogger(__name__)


class Scorer:
    def __init__(self, stepper: Stepper, run: Run, plan: Plan, site: Site) -> None:
        self.stepper, self.run, self.plan, self.store = stepper, run, plan, Store.of(site)
        self.path = run.folder(site) / journal.HELD_OUT
        self.every = run.recipe.eval.every or -(-plan.steps // 10)

    def due(self, step: int) -> bool:
        return bool(self.run.recipe.data.holdout) and (step % self.every == 0 or step == self.plan.steps)

    def catch_up(self, step: int) -> None:
        """A checkpoint is saved before its step is scored, so a resumed run may still owe that score."""
        scored = self.stepper.world.first(lambda: [line["step"] for line in journal.read(self.path)])
        if step and self.due(step) and step not in scored:
            self.score(step)

    def score(self, step: int) -> None:
        stepper, world = self.stepper, self.stepper.world
        in_model = False
        try:
            # Reading may fail on one rank alone, which must not leave the others inside the model.
            world.each(lambda: len(self._inputs))
            documents, tokenizer = self._inputs
            in_model = True
            with stepper.scoring():
                record = score_held_out(
                    stepper.model.token_losses,
                    documents,
                    start=self.plan.tokenizer.start,
                    decode=tokenizer.decode,
                    max_length=self.plan.max_length,
                    batch_tokens=stepper.micro_batch,
                    device=world.device,
                )
            in_model = False
            if record and world.rank == 0:
                journal.append(self.path, {"step": step} | record)
                log.info("Held-out loss after step %d: %.4f", step, record["loss"])
        except Exception as error:
            if in_model and world.size > 1:  # the other ranks wait for this one inside a collective
                raise
            log.warning("Held-out scoring failed after step %d, and the run goes on: %s", step, error)

    @functools.cached_property
    def _inputs(self) -> tuple[list[HeldOut], Tokenizer]:
        recipe = self.run.recipe
        documents = held_out_documents(self.store, self.run.corpus, recipe.data.holdout, recipe.eval.held_out_tokens)
        return documents, load_tokenizer(self.store, self.plan.tokenizer)
