"""Refuses the arguments and models with which Trainer would learn something other than the plan."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import tokenizers
import torch
from transformers import Trainer, TrainingArguments

from ddpipe.api.dataset import Dataset
from ddpipe.data.tokenizer import Tokenizer
from ddpipe.errors import UserError
from ddpipe.integrations.transformers.inputs import model_inputs
from ddpipe.model.hub import find_file
from ddpipe.model.loss import PADDING
from ddpipe.model.transformers_lm.config import LENGTH_KEYS
from ddpipe.schedule.plan import Plan

log = logging.getLogger(__name__)

_MUST_BE_DEFAULT = {
    "auto_find_batch_size": "The plan fixes each step. To save memory, raise gradient_accumulation_steps",
    "data_seed": "The recipe's seed sets the order of the data",
    "dataloader_in_order": "The plan's steps must come in order",
    "ignore_data_skip": "A resumed run would repeat the plan's first steps, and skipping them costs nothing",
    "label_smoothing_factor": "transformers' label smoothing would lose each row's last target",
    "train_sampling_strategy": "The plan sets the order of the data",
}
_ROWS, _DOCUMENTS, _LENGTH = 8, 3, 4


def _is_given(args: Any, name: str) -> bool:
    return bool(getattr(args, name) != TrainingArguments.__dataclass_fields__[name].default)


def check_arguments(args: Any, options: dict[str, Any]) -> None:
    """`options` are the other arguments of `Trainer`."""
    for name, reason in _MUST_BE_DEFAULT.items():
        if _is_given(args, name):
            raise UserError(f"{name}={getattr(args, name)!r} conflicts with a recipe. {reason}. Leave it out.")
    if _is_given(args, "num_train_epochs") and args.num_train_epochs != 1:
        raise UserError(
            f"num_train_epochs={args.num_train_epochs} conflicts with a recipe, whose plan is trained once. Leave it "
            "out. The recipe's schedule.tokens sets the budget, and schedule.max_repeats allows more passes."
        )
    if options.get("train_dataset") is not None:
        raise UserError("train_dataset conflicts with a recipe. Leave it out, and name its files in data.sources.")
    if options.get("data_collator") and options.get("eval_dataset") is None:
        raise UserError("data_collator would not be used, since a recipe gives whole batches. Leave it out.")
    if options.get("compute_loss_func"):
        raise UserError(
            "compute_loss_func gets unshifted labels, which lack each row's last target. Leave it out, and set the "
            "model's loss_function, which gets the targets as shift_labels."
        )


def check_parallelism(trainer: Trainer) -> None:
    if trainer.args.n_gpu > 1:
        raise UserError(
            f"one process would split each batch over {trainer.args.n_gpu} GPUs, by DataParallel. Start a process for "
            "each GPU with torchrun or `accelerate launch`, or choose one GPU with CUDA_VISIBLE_DEVICES."
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise UserError(
            "this Trainer gives each process its own rows, so it cannot use tensor, context or sequence parallelism. "
            "Use DDP or FSDP, or `ddpipe train`, which splits long rows across GPUs."
        )


def check_steps(args: Any, plan: Plan) -> None:
    if args.max_steps > 0 and args.max_steps != plan.steps:
        raise UserError(
            f"max_steps={args.max_steps} conflicts with the plan, which has {plan.steps:,} steps. Leave it out, and "
            "set schedule.steps in the recipe, so that the curriculum spans those steps."
        )
    rows, parts = plan.tokens_per_step // plan.max_length // args.world_size, args.gradient_accumulation_steps
    share = f"each process gets {rows} row{'s' * (rows > 1)} of {plan.max_length:,} tokens in a step"
    if parts > rows:
        raise UserError(
            f"gradient_accumulation_steps={parts} is too many, since {share}. It divides a step and does not enlarge "
            f"it. Give at most {rows}, or raise schedule.tokens_per_step in the recipe."
        )
    if _is_given(args, "per_device_train_batch_size") and args.per_device_train_batch_size != -(-rows // parts):
        raise UserError(
            f"per_device_train_batch_size={args.per_device_train_batch_size} conflicts with the plan, in which {share}."
            f" Leave it out. The recipe's schedule.tokens_per_step sets the step, and gradient_accumulation_steps (now "
            f"{parts}) divides it into micro-batches."
        )


def check_vocabulary(model: Any, processor: Any, dataset: Dataset) -> None:
    """The model's tokenizer is `processor`, or else the one that lies with the files that it was loaded from."""
    ours, rows = dataset.tokenizer, model.config.get_text_config().vocab_size
    # Some models have no row for a special token, such as one for images, which no text is encoded as.
    if max(Tokenizer(ours.json).text_vocab_size, ours.eos + 1, ours.start + 1) > rows:
        raise UserError(
            f"the recipe's tokenizer has {ours.vocab_size:,} ids, and the model only {rows:,}. Set data.tokenizer to "
            f"the model's own, or give the model a vocab_size of at least {ours.vocab_size}."
        )
    theirs: dict[str, int] = {}
    if hasattr(tokenizer := getattr(processor, "tokenizer", processor), "get_vocab"):
        theirs, owner = tokenizer.get_vocab(), "processing_class"
    elif owner := model.name_or_path:
        with suppress(UserError):
            if file := find_file(owner, "tokenizer.json"):
                theirs = _vocabulary(file.read_bytes())
    if any(theirs.get(token, id) != id for token, id in _vocabulary(ours.json).items()):
        raise UserError(
            f"the recipe's tokenizer, {dataset.recipe.data.tokenizer}, gives tokens other ids than that of {owner}. "
            "Set data.tokenizer to the model's own. If the model is to learn the recipe's, pass that one as "
            "processing_class."
        )


def _vocabulary(json: bytes) -> dict[str, int]:
    tokenizer: Any = tokenizers.Tokenizer.from_str(json.decode("utf-8-sig"))
    return dict(tokenizer.get_vocab())


def check_context(model: Any, plan: Plan) -> None:
    config = model.config.get_text_config()
    context = next(filter(None, (getattr(config, key, None) for key in LENGTH_KEYS)), plan.max_length)
    if context < plan.max_length:
        problem = f"model has {context:,} positions, and the plan has rows of {plan.max_length:,} tokens"
        if not getattr(config, "rope_parameters", None):
            raise UserError(f"the {problem}. Lower layout.max_length in the recipe.")
        log.warning(f"The {problem}. To extend its context, raise max_position_embeddings and scale its RoPE.")


@torch.no_grad()
def check_outputs(run: Callable[[dict[str, Any]], Any], name: str, dataset: Dataset, flatten: bool) -> None:
    """Runs the model on a few tokens, since what it does with an argument depends on its class and on its kernels.

    The rows hold three documents each, and differ only in the second. Under a document mask, the third's logits then
    differ no more than the first's, which show the rounding. No fixed tolerance would do: in a model with small random
    weights, one document changes the next one's logits by as little as 0.01%.
    """
    masked, generator = bool(dataset.plan.masked_contexts), torch.Generator().manual_seed(0)
    tokens = torch.randint(max(2, dataset.vocab_size // 2), (_ROWS, _DOCUMENTS, _LENGTH), generator=generator)
    tokens[:, ::2] = tokens[0, ::2].clone()
    positions = torch.arange(_LENGTH).repeat(_ROWS, _DOCUMENTS) if masked else None
    arguments = model_inputs(tokens.flatten(1), tokens.flatten(1).flip(1), positions, flatten)
    try:
        loss = run(arguments).loss
        without_labels = run(arguments | {"labels": torch.full_like(arguments["labels"], PADDING)}).loss
        logits = run({key: value for key, value in arguments.items() if "labels" not in key}).logits
    except TypeError as error:
        raise UserError(f"{name} does not take the arguments of a causal language model: {error}") from None
    if not torch.isclose(without_labels, loss, rtol=0.1):
        raise UserError(
            f"{name} computes its loss without shift_labels, so it would lose each row's last target. Train it in a "
            "loop of your own over ddpipe.batches."
        )
    first, _, third = logits.reshape(_ROWS, _DOCUMENTS, -1).float().diff(dim=0).norm(dim=-1).T
    if masked and third.median() > 2 * first.max():
        raise UserError(
            f"{name} lets a token see earlier documents in its row, but the plan packs documents under a document "
            "mask. Use `ddpipe train`, which keeps documents apart in any model. Or set layout.remainder: drop "
            "with layout.kind: decompose, which packs nothing but conversations."
        )
