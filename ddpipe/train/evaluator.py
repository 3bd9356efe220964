"""Evaluation during training: held-out loss at intervals, and a few text samples at the end."""

import functools
import itertools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson

from ddpipe.data.tokenizer import Tokenizer, load_tokenizer
from ddpipe.eval import loading
from ddpipe.eval.checkpoint_scorer import checkpoint_scorer
from ddpipe.eval.generation import continuation, decode_until_eos, whole_characters
from ddpipe.eval.held_out import score_held_out, score_texts
from ddpipe.eval.texts import Texts, run_texts
from ddpipe.model.context_length import switch_length
from ddpipe.ranks import context_parallel
from ddpipe.ranks.world import World
from ddpipe.recipe import Site
from ddpipe.runs import metrics
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.models import longest_trained
from ddpipe.runs.run import Run
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store
from ddpipe.train.train_step import TrainStep

log = logging.getLogger(__name__)

SAMPLES, PROMPT_TOKENS, SAMPLE_TOKENS, TEMPERATURE = 3, 16, 48, 0.8


class Evaluator:
    """A failure here never loses a checkpoint."""

    def __init__(self, train_step: TrainStep, run: Run, plan: Plan, site: Site) -> None:
        self.train_step, self.run, self.plan, self.store = train_step, run, plan, Store.of(site)
        self.folder = run.folder(site)
        self.every = run.recipe.eval.every or -(-plan.steps // 10)

    def due(self, step: int) -> bool:
        has_texts = self.run.recipe.data.holdout or self.run.validation
        return bool(has_texts) and (step % self.every == 0 or step == self.plan.steps)

    def catch_up(self, step: int) -> None:
        """Scores `step` if the run stopped after saving its checkpoint and before scoring it, or if it is the last
        and the texts have changed."""
        world, path = self.train_step.world, self.folder / metrics.HELD_OUT
        if self.run.stale_scores and step == self.plan.steps:
            world.on_rank_0(lambda: metrics.cut(path, step))
        scored = world.on_rank_0(lambda: [line["step"] for line in metrics.read(path)])
        if step and self.due(step) and step not in scored:
            self.score(step)

    def score(self, step: int) -> None:
        train_step, world = self.train_step, self.train_step.world

        def work(texts: Texts, tokenizer: Tokenizer, longest: int) -> dict[str, Any] | None:
            score = functools.partial(
                score_held_out,
                functools.partial(context_parallel.token_losses, train_step.model),
                bos_id=self.plan.tokenizer.start,
                decode=tokenizer.decode,
                max_length=longest,
                batch_tokens=train_step.setup.micro_batch,
                device=world.device,
                world=world,
                cp_size_at=train_step.setup.ranks_at,
                switch=switch_length(train_step.work.model.rope_scaling),
            )
            return score_texts(texts, score)

        self._attempt(f"Held-out scoring failed after step {step}", work, functools.partial(_keep, self.folder, step))

    def sample(self) -> None:
        """Continues the beginnings of held-out documents. All ranks generate equally many tokens, as FSDP requires."""
        spec, network, config = self.plan.tokenizer, self.train_step.model, self.train_step.work.model

        def work(texts: Texts, tokenizer: Tokenizer, _: int) -> list[dict[str, str]]:
            model = loading.language_model(network, config, tokenizer, [spec.start], [spec.eos])
            documents = [document for document in texts.held_out if document.loss_mask is None]
            documents = documents[:: len(documents) // SAMPLES or 1]
            starts = [whole_characters(model, document.tokens[:-1][:PROMPT_TOKENS]) for document in documents]
            samples = []
            for seed, start in enumerate((starts + [*model.encode([""])] * SAMPLES)[:SAMPLES]):
                tokens = list(itertools.islice(continuation(model, start, TEMPERATURE, seed), SAMPLE_TOKENS))
                samples.append({"prompt": model.decode(start.tolist()), "text": decode_until_eos(model, start, tokens)})
            return samples

        def keep(samples: list[dict[str, str]]) -> None:
            Store(str(self.folder)).write(metrics.SAMPLES, orjson.dumps(samples))
            self.store.upload(f"{self.run.key}/{metrics.SAMPLES}", self.folder / metrics.SAMPLES)

        self._attempt("Writing samples failed", work, keep)

    def _attempt(self, failure: str, work: Callable[[Texts, Tokenizer, int], Any], keep: Callable[[Any], None]) -> None:
        world, in_model = self.train_step.world, False
        try:
            # Reading may fail on just one rank, which must not leave the others waiting in the model's collectives.
            world.on_all(lambda: len(self._inputs))
            in_model = True
            with self.train_step.evaluating():
                result = work(*self._inputs)
            in_model = False
            if result and world.rank == 0:
                keep(result)
        except Exception as error:
            if in_model and world.size > 1:  # the other ranks wait for this one inside a collective
                raise
            log.warning("%s, and training continues: %s", failure, error)

    @functools.cached_property
    def _inputs(self) -> tuple[Texts, Tokenizer, int]:
        store, run = self.store, self.run
        return run_texts(store, run), load_tokenizer(store, self.plan.tokenizer), longest_trained(store, run)


def score_again(run: Run, site: Site, world: World, steps: int) -> None:
    """Replaces a finished run's last held-out scores, as `ddpipe eval` would give them. It sets up no trainer."""
    checkpoints = Checkpoints(run, site)
    log.info(f"{run.name} has already been trained. It is scored again, since the texts to score have changed.")
    score = checkpoint_scorer(run, steps, longest_trained(checkpoints.store, run), site, world)
    record = score_texts(run_texts(checkpoints.store, run), score)

    def replace_last() -> None:
        metrics.cut(checkpoints.run_dir / metrics.HELD_OUT, steps)
        if record:
            _keep(checkpoints.run_dir, steps, record)
        checkpoints.store.upload(f"{run.key}/{metrics.HELD_OUT}", checkpoints.run_dir / metrics.HELD_OUT)
        run.finish(checkpoints.store)

    world.on_rank_0(replace_last)


def _keep(folder: Path, step: int, record: dict[str, Any]) -> None:
    metrics.append(folder / metrics.HELD_OUT, {"step": step} | record)
    if "loss" in record:
        log.info("Held-out loss after step %d: %.4f", step, record["loss"])
    for name, figures in record.get("validation", {}).items():
        log.info("Loss on %s after step %d: %.4f", name, step, figures["loss"])
