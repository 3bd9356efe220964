"""A recipe's batches, for people who keep their own trainer."""

import logging
import traceback
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import torch.distributed
from filelock import FileLock
from torch.utils.data import IterableDataset, get_worker_info

from ddpipe.data.tokenizer import TokenizerSpec, load_tokenizer, tokenizer_json
from ddpipe.errors import UserError
from ddpipe.eval.held_out import in_batches, padded_rows, with_targets
from ddpipe.jobs.pipeline import pipeline
from ddpipe.layout.holdout import held_out_documents
from ddpipe.recipe import Recipe, Site
from ddpipe.recipe.files import recipe_of
from ddpipe.runs.branches import with_parents_defaults
from ddpipe.runs.migration import migrate
from ddpipe.runs.pins import Pin, data_key, last_served, pin
from ddpipe.runs.settings import for_corpus
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import FORMAT, Store, check_format
from ddpipe.train.loader import Batch, Loader

log = logging.getLogger(__name__)

_PREPARED = (
    "accelerate has prepared a DataLoader of ddpipe's batches. These are whole batches that are already split by rank, "
    "so on several processes it would split them again and drop data. In place of transformers' Trainer, use "
    "ddpipe.integrations.transformers.Trainer(model=model, args=args, recipe=recipe). In your own loop, leave the "
    "DataLoader out of accelerator.prepare(), and move each batch's tensors to accelerator.device."
)


def batches(
    recipe: str | Path | Mapping[str, Any] | Recipe,
    workspace: str | Path | None = None,
    rank: int = 0,
    world_size: int = 1,
    start_step: int = 0,
) -> Iterator[Batch]:
    """One rank's batch of every step from `start_step` on. The corpus is prepared first if need be.

    With a `start_step`, this resumes the plan that the recipe was last served from, whatever has been
    added to the corpus since.
    """
    return iter(Dataset(recipe, workspace, rank, world_size, start_step))


class Tokenizer:
    """The tokenizer that a dataset's tokens come from."""

    def __init__(self, store: Store, spec: TokenizerSpec) -> None:
        self.vocab_size, self.eos, self.start = spec.vocab_size, spec.eos, spec.start
        self.json = tokenizer_json(store, spec)
        """Its original tokenizer.json."""
        self._loaded = load_tokenizer(store, spec)

    def encode(self, text: str) -> list[int]:
        """Adds no BOS or EOS token."""
        return list(self._loaded.encode([text])[0].tolist())

    def decode(self, ids: Any) -> str:
        """Takes a list, an array or a tensor. Padding is left out."""
        return self._loaded.decode([id for id in torch.as_tensor(ids).tolist() if id >= 0])


class Dataset(IterableDataset[Batch]):
    """Whole batches, for `DataLoader(dataset, batch_size=None)` with any number of workers.

    `rank` and `world_size` default to those of `torch.distributed`. With a `state`, it resumes as after
    `load_state_dict`, and never looks at the corpus.
    """

    def __init__(
        self,
        recipe: str | Path | Mapping[str, Any] | Recipe,
        workspace: str | Path | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        start_step: int = 0,
        state: Mapping[str, Any] | None = None,
    ) -> None:
        group_rank, group_size = _process_group()
        self.rank = group_rank if rank is None else rank
        self.world_size = group_size if world_size is None else world_size
        self._follows_group = world_size is None
        self.recipe = recipe_of(recipe)
        self.site = Site.load(workspace=workspace)
        self._in_workers = torch.zeros((), dtype=torch.bool).share_memory_()
        migrate(self.site)
        if state:
            self.load_state_dict(state)
        elif start_step > 0 and (served := last_served(Store.of(self.site), self.recipe)):
            self._open(served)
            self._seek(start_step)
        else:
            if start_step > 0:
                log.warning("This workspace has not served these settings before, so start_step counts in a new plan.")
            self.recipe, self.plan = _prepare(with_parents_defaults(self.recipe, self.site), self.site)
            self._seek(start_step)

    def _open(self, served: Pin) -> None:
        self.recipe, self.plan = served.defaults_for(self.recipe), Plan.load(Store.of(self.site), served.plan)

    def _seek(self, step: int) -> None:
        self.plan.check_rank(self.rank, self.world_size)
        self.plan.check_start(step)
        self._start = self._next = step
        self._resumed_in_worker = False

    @property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(Store.of(self.site), self.plan.tokenizer)

    @property
    def vocab_size(self) -> int:
        """One more than the largest id."""
        return self.plan.tokenizer.vocab_size

    def held_out(self, batch_tokens: int | None = None) -> Iterator[Batch]:
        """The documents that ddpipe's own trainer scores, a padded row each, and the same on every rank. A batch has
        up to `batch_tokens`, by default a rank's share of a step, and `step` counts the batches."""
        plan, recipe = self.plan, self.recipe
        size = recipe.eval.held_out_tokens, recipe.layout.max_length
        documents = held_out_documents(Store.of(self.site), plan.snapshot, recipe.data.holdout, *size)
        tokens = batch_tokens or plan.tokens_per_step // self.world_size
        groups = in_batches(
            with_targets(documents, plan.max_length), plan.max_length, lambda length: max(1, tokens // length)
        )
        for number, (length, group) in enumerate(groups):
            inputs, targets = padded_rows(group, len(group), length, plan.tokenizer.start)
            yield Batch(
                number,
                inputs,
                targets,
                int((targets >= 0).sum()),
                length,
                sources=tuple(document.source for document in group),
            )

    def __len__(self) -> int:
        return self.plan.steps - self._start

    def set_epoch(self, epoch: int) -> None:
        """A plan is one pass, so this changes nothing. accelerate calls it on every rank before the first batch."""
        if _called_by_accelerate():
            raise UserError(_PREPARED)

    def __iter__(self) -> Iterator[Batch]:
        if self._follows_group and (size := _process_group()[1]) > self.world_size:
            raise UserError(
                f"this dataset was created before the process group, so all {size} ranks would train on the same rows. "
                "Create it after Accelerator() or init_process_group(), or give it rank and world_size."
            )
        worker = get_worker_info()
        # A DataLoader takes a batch from each worker in turn, so worker k makes every n-th from the k-th.
        offset, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        self._in_workers.fill_(worker is not None)
        self._next = self._start + (0 if self._resumed_in_worker else offset)
        return self._serve(min(self._next, self.plan.steps), stride)

    def _serve(self, start: int, stride: int) -> Iterator[Batch]:
        # Through a dataset of the user's that wraps this one. A worker that is spawned, not forked, cannot see that.
        if self.world_size > 1 and _called_by_accelerate():
            raise UserError(_PREPARED)
        with self.loader() as loader:
            for batch in loader.iterate(start, stride=stride):
                self._next = min(batch.step + stride, self.plan.steps)
                yield batch

    def loader(self) -> Loader:
        """Opens this rank's batches for random access, and records that the recipe was served from this plan."""
        pin(Store.of(self.site), self.recipe, self.plan, datetime.now(UTC))
        return Loader(self.plan, self.site, self.rank, self.world_size)

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Returns the position to resume from. With DataLoader workers, pass the last batch that was trained on: the
        workers run ahead on copies of the dataset, so this copy does not know it."""
        if after is None and self._in_workers and not get_worker_info():
            raise UserError("DataLoader workers served this dataset, so call state_dict(after=last_batch)")
        step = self._next if after is None else after.step + 1
        return {"format": FORMAT, "recipe": data_key(self.recipe), "plan": self.plan.id, "step": step}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resumes the saved plan, on any valid number of ranks and workers. Call it before iterating."""
        check_format(state["format"], "the dataset's state")
        served = Pin.of_state(Store.of(self.site), state["plan"], state["recipe"])
        if not served.is_meant_by(self.recipe):
            raise UserError(
                "the state was saved with other data, layout, schedule or seed settings, so it is of another run"
            )
        self._open(served)
        self._seek(min(state["step"], self.plan.steps))
        self._resumed_in_worker = get_worker_info() is not None  # as torchdata's StatefulDataLoader does it


def _process_group() -> tuple[int, int]:
    """This process's rank, and the world size."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _called_by_accelerate() -> bool:
    """accelerate shards every iterable dataset. It has no way to opt out, and leaves no mark on the dataset."""
    return any(frame.f_globals.get("__name__") == "accelerate.data_loader" for frame, _ in traceback.walk_stack(None))


def _prepare(recipe: Recipe, site: Site) -> tuple[Recipe, Plan]:
    """One rank prepares while the others wait."""
    with pipeline(site) as stages, FileLock(site.workspace / ".batches.lock"):
        snapshot = stages.tokenize(recipe).snapshot
        plan = stages.plan(recipe := for_corpus(recipe, snapshot.tokens), snapshot)
        pin(stages.store, recipe, plan, None)
    return recipe, plan
