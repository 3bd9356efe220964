"""transformers' Trainer, with a recipe's plan in place of a dataset."""

import copy
import functools
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import gather_object, send_to_device
from torch.utils.data import DataLoader
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import get_last_checkpoint

from ddpipe.api.dataset import Dataset
from ddpipe.errors import UserError
from ddpipe.integrations.transformers import checks
from ddpipe.integrations.transformers.inputs import WEIGHT, HeldOut, MicroBatches
from ddpipe.model.hub import read_json
from ddpipe.recipe import Recipe
from ddpipe.recipe.files import recipe_of

_HELD_OUT = object()
"""Stands for the recipe's held-out documents as the `eval_dataset`, until they are needed."""


class DdpipePlan(transformers.TrainerCallback, ExportableState):  # type: ignore[misc]
    """Names the plan in each checkpoint's trainer_state.json, which files the state under this class's name."""

    def __init__(self, dataset_state: dict[str, Any]) -> None:
        self.dataset_state = dataset_state

    def state(self) -> dict[str, Any]:
        return {"args": {"dataset_state": self.dataset_state}, "attributes": {}}


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Trains once on a recipe's plan. A step of the plan is one optimizer step, on any valid number of processes.

    The recipe gives the data, the size of a step and the number of steps. `args` gives the optimizer, the learning rate
    and the rest, and its `gradient_accumulation_steps` divides a step into micro-batches. Without an `eval_dataset`,
    the recipe's held-out documents are evaluated. Other keywords are those of transformers' Trainer.
    """

    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *,
        recipe: str | Path | Mapping[str, Any] | Recipe,
        workspace: str | Path | None = None,
        **options: Any,
    ) -> None:
        self.recipe, self.workspace = recipe_of(recipe), workspace
        args = copy.copy(args or transformers.TrainingArguments())
        checks.check_arguments(args, options)
        args.num_train_epochs = 1
        if options.get("eval_dataset") is None:
            options["eval_dataset"] = _HELD_OUT
        super().__init__(model, args, **options)
        checks.check_parallelism(self)

    @functools.cached_property
    def dataset(self) -> Dataset:
        """The corpus is prepared when this is first needed, which in a resumed run is never."""
        return self._open(None)

    def _open(self, state: Mapping[str, Any] | None) -> Dataset:
        return Dataset(self.recipe, self.workspace, self.args.process_index, self.args.world_size, state=state)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None, *arguments: Any, **options: Any) -> Any:
        """A checkpoint resumes the plan that it was trained on, whatever has been added to the corpus since."""
        checkpoint = resume_from_checkpoint
        if folder := get_last_checkpoint(self.args.output_dir) if checkpoint is True else checkpoint:
            self.dataset, checkpoint = self._open(_saved_state(Path(folder))), str(folder)
        self._check_plan()
        self.remove_callback(DdpipePlan)
        self.add_callback(DdpipePlan(self.dataset.state_dict()))
        flatten = "flash" in str(self.model.config.get_text_config()._attn_implementation)
        self._micro_batches = MicroBatches(self.dataset, self.args.gradient_accumulation_steps, flatten)
        self._outputs_checked = False
        try:
            return super().train(checkpoint, *arguments, **options)
        finally:
            self._micro_batches.close()

    def _check_plan(self) -> None:
        plan = self.dataset.plan
        if len(set(gather_object([plan.id]))) > 1:
            raise UserError(
                "the processes made different plans, so their recipes or their corpora differ. Give them the same, "
                "and add no files while they start."
            )
        checks.check_steps(self.args, plan)
        checks.check_vocabulary(self.model, self.processing_class, self.dataset)
        checks.check_context(self.model, plan)
        if self.args.eval_strategy != "no" and self.eval_dataset is _HELD_OUT:
            self.get_eval_dataloader()  # which fails now if nothing is held out

    def get_train_dataloader(self) -> DataLoader[Any]:
        """accelerate does not prepare it, since it would split this rank's rows again."""
        return self._loader_of(self._micro_batches, self.args.dataloader_num_workers)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if (self.eval_dataset if eval_dataset is None else eval_dataset) is not _HELD_OUT:
            return super().get_eval_dataloader(eval_dataset)
        return self._loader_of(self._held_out, 0)

    @functools.cached_property
    def _held_out(self) -> HeldOut:
        micro_batches = self.args.world_size * self.args.gradient_accumulation_steps
        if not (documents := HeldOut(self.dataset, self.dataset.plan.tokens_per_step // micro_batches)):
            raise UserError(
                "the recipe holds out no document to evaluate. Raise data.holdout, or give an eval_dataset."
            )
        return documents

    def _loader_of(self, batches: MicroBatches | HeldOut, workers: int) -> DataLoader[Any]:
        return DataLoader(
            batches,
            batch_size=1,  # with None, accelerate would resume by reading all the earlier batches
            collate_fn=operator.itemgetter(0),
            num_workers=workers,
            pin_memory=self.args.dataloader_pin_memory,
            prefetch_factor=self.args.dataloader_prefetch_factor if workers else None,
            multiprocessing_context=self.args.dataloader_multiprocessing_context if workers else None,
        )

    def num_examples(self, dataloader: DataLoader[Any]) -> int:
        """A plan's examples are its rows."""
        if not isinstance(dataloader.dataset, MicroBatches):
            return int(super().num_examples(dataloader))
        plan = self.dataset.plan
        return sum(steps * plan.tokens_per_step // length for length, steps in plan.bucket_steps.items())

    def training_step(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Any:
        if not self._outputs_checked:  # not before now is a sharded model able to run
            self._check_outputs(model)
            self._outputs_checked = True
        return super().training_step(model, inputs, num_items_in_batch)

    def _check_outputs(self, model: Any) -> None:
        def run(inputs: dict[str, Any]) -> Any:
            return model(**send_to_device(inputs, self.args.device))

        name = f"the model ({self.model.config.model_type})"
        model.eval()
        # Some models draw random numbers even in eval mode, and a resumed run must draw those of an unbroken one.
        with torch.random.fork_rng(devices=[]), torch.compiler.set_stance("force_eager"):
            checks.check_outputs(run, name, self.dataset, self._micro_batches.flatten)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Weights the model's mean loss, with any router loss, by the micro-batch's share of the step's targets."""
        if WEIGHT not in inputs:  # a batch of the user's eval_dataset
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        outputs = model(**{name: value for name, value in inputs.items() if name != WEIGHT})
        loss = outputs.loss * inputs[WEIGHT]
        return (loss, outputs) if return_outputs else loss


def _saved_state(checkpoint: Path) -> dict[str, Any]:
    if not (file := checkpoint / TRAINER_STATE_NAME).is_file():
        raise UserError(f"{checkpoint} has no {file.name}. Give a whole checkpoint-N folder that Trainer wrote.")
    match read_json(file).get("stateful_callbacks", {}).get(DdpipePlan.__name__):
        case {"args": {"dataset_state": dict(state)}}:
            return state
    raise UserError(
        f"{checkpoint} was not trained on a recipe's plan, so its step means nothing here. To go on from its weights, "
        "load them with from_pretrained, and call train() without a checkpoint."
    )
