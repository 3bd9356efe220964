"""The model that a run starts from: a preset, a checkpoint, a Hugging Face model, or its parent. Needs no torch."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ddpipe.data.tokenizer import Tokenizer, find_tokenizer
from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.context_length import original_length, switch_length, with_longrope_factors
from ddpipe.model.hub import base_of, check_weights, hub_config, need_file
from ddpipe.model.huggingface import checked_scaling
from ddpipe.model.transformers_lm.config import check_positions, need_transformers
from ddpipe.recipe import Recipe, Site
from ddpipe.recipe.training import DEFAULT_PRESET, ModelSettings
from ddpipe.runs.checkpoints import Checkpoints
from ddpipe.runs.manifest import is_checkpoint, read_manifest
from ddpipe.runs.run import Run, all_runs, initial_weights_id
from ddpipe.runs.verdicts import caveat_on
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store

log = logging.getLogger(__name__)


def model_config(settings: ModelSettings, vocab_size: int, max_length: int) -> ModelConfig:
    """The model that a recipe asks for. A pretrained one keeps its vocabulary, and never gets shorter."""
    if name := settings.from_pretrained:
        config = pretrained_config(name)
    else:
        config = ModelConfig.preset(settings.preset or DEFAULT_PRESET, vocab_size, max_length)
        size = settings.width or config.width, settings.layers or config.layers
        config = config.resized(*size, settings.heads, settings.kv_heads, settings.tied)
        config = config if settings.architecture == "paper" else config.as_qwen3()
    return with_positions(config, settings, max_length)


def with_positions(config: ModelConfig, settings: ModelSettings, max_length: int) -> ModelConfig:
    max_length = max(max_length, settings.context_length or 0)
    if config.window and max_length > config.window:
        raise UserError(
            f"the model attends through a sliding_window of {config.window} tokens, which ddpipe cannot apply to "
            f"rows of {max_length}. Use rows of at most {config.window}. Or, to lengthen its attention, give a copy of "
            "the model whose config.json has `sliding_window: null`."
        )
    check_positions(config, max_length, bool(settings.rope_base or settings.rope_scaling))
    changes: dict[str, Any] = {
        "max_length": max(config.max_length, max_length),
        "rope_base": settings.rope_base or config.rope_base,
    }
    if settings.rope_scaling is not None:
        changes["rope_scaling"] = checked_scaling(settings.rope_scaling, original_length(config), "model.rope_scaling")
    config = config.model_copy(update=changes)
    if config.rope_scaling and settings.rope_scaling and switch_length(config.rope_scaling):
        return config.model_copy(update={"rope_scaling": with_longrope_factors(config, config.rope_scaling)})
    return config


def model_folder(model: str, site: Site, hub: bool = True) -> str:
    """Resolves a run, given by its name or folder, to its newest complete checkpoint. Any other folder, or a model on
    the `hub`, is returned unchanged."""
    store, path = Store.of(site), Path(model).absolute()
    folder = path.parent if path.name == "checkpoints" else path
    if (folder / "run.json").is_file():
        site = Site(workspace=folder.resolve().parents[1])
        model = folder.resolve().name
    elif folder.parent == site.workspace / "runs" and folder.is_dir():  # a remote store's copy
        model = folder.name
    elif "/" in model or is_checkpoint(model) or (path / "config.json").is_file():
        return model
    # Any other folder may only share the name, as a corpus does with the recipe that `init` wrote for it.
    elif path.exists() or (hub and not re.search("-[0-9a-f]{12}$", model)):  # as a run's name ends
        runs = all_runs(store)
        if not any(model in (run.name, run.id, run.recipe.name) for run in runs):
            if path.exists():
                return model
            try:
                need_file(model, "config.json")
            except UserError as error:
                known = ", ".join(run.name for run in runs[-10:]) or "none"
                raise UserError(f"{error} Nor is it a run of {store.address}. Its newest runs: {known}.") from None
            return model
    checkpoints = Checkpoints(run := Run.named(Store.of(site), model), site)
    if caveat := caveat_on(checkpoints.store, run):
        log.warning(caveat)
    if not (newest := next(filter(None, map(checkpoints.model, checkpoints.steps(marked=True))), None)):
        raise UserError(f"the run {model} has no whole checkpoint. Train it until it has saved one.")
    log.info(f"Using the checkpoint {newest}.")
    return str(newest)


def pretrained_config(name: str) -> ModelConfig:
    return read_manifest(Path(name)).config if is_checkpoint(name) else hub_config(name)


def longest_trained(store: Store, run: Run) -> int:
    """The most positions that a row of the run or of an ancestor spanned. Short new documents must not shorten the
    model's context."""
    plan = Plan.load(store, run.plan)
    longest = plan.max_length
    while plan.ancestors and (parent := Plan.find(store, plan.ancestors[-1].plan)):
        plan, longest = parent, max(longest, parent.max_length)
    # In format 1, the plan of a run that continued another did not say so.
    plans = (Plan.find(store, earlier.plan) for earlier in run.lineage(store))
    spans = (earlier.recipe.model.context_length or 0 for earlier in run.lineage(store))
    return max([longest, *spans, *(plan.max_length for plan in plans if plan)])


def run_config(run: Run, site: Site) -> ModelConfig:
    """Prefers the config in a checkpoint, since a pretrained model's files may have changed or gone."""
    store = Store.of(site)
    longest = longest_trained(store, run)
    for holder in run.lineage(store)[:2]:
        checkpoints = Checkpoints(holder, site)
        if saved := next(filter(None, map(checkpoints.manifest, checkpoints.steps())), None):
            # A branch may change its RoPE settings, as for longer rows.
            moved = {key: value for key, value in run.recipe.model if value != getattr(holder.recipe.model, key)}
            return with_positions(saved.config, ModelSettings.model_construct(**moved), longest)
    settings = run.recipe.model.model_copy(update={"from_pretrained": run.source})
    config = model_config(settings, Plan.load(store, run.plan).tokenizer.vocab_size, longest)
    return (
        config.model_copy(update={"base": base_of(run.source)})
        if run.source and not is_checkpoint(run.source)
        else config
    )


def settings_used(run: Run, site: Site) -> dict[str, Any]:
    """The recipe, with the values that were worked out in place of the defaults that it left empty."""
    recipe, plan = run.recipe, Plan.load(Store.of(site), run.plan)
    worked_out: dict[str, dict[str, Any]] = {
        "data": {"eos": plan.tokenizer.eos, "bos": plan.tokenizer.bos},
        "layout": {"mask": plan.masked},
        "schedule": {"steps": plan.steps, "tokens": plan.steps * plan.tokens_per_step, "cycles": plan.cycles},
        "model": {},
        "eval": {"every": -(-plan.steps // 10)},
    }
    with suppress(UserError):  # a pretrained model may be out of reach from here
        shape = {"width", "layers", "heads", "kv_heads", "rope_base", "rope_scaling"}
        worked_out["model"] |= run_config(run, site).model_dump(include=shape)
    settings = recipe.model_dump(mode="json")
    for section, values in worked_out.items():
        settings[section] |= {key: value for key, value in values.items() if settings[section][key] is None}
    return settings


def starting_model(run: Run, site: Site) -> str | None:
    """Returns the model that the run was initialized from, unless it began with random weights or the model is gone."""
    if not run.continues:
        gone = bool(run.source and Path(run.source).is_absolute() and not Path(run.source).is_dir())
        return None if gone or not starts_as_before(Store.of(site), run) else run.source
    if not (parents := run.lineage(Store.of(site))[1:]):
        return None
    checkpoints = Checkpoints(parents[0], site)
    folder = checkpoints.model(run.parent_step or max(checkpoints.steps(marked=True), default=0))
    return str(folder) if folder else None


def check_model(recipe: Recipe) -> ModelConfig:
    """Checks all that the model's configuration and tokenizer can tell, before the corpus is tokenized."""
    config = model_config(recipe.model, 1, recipe.layout.max_length)
    if config.transformers and recipe.train.weights == "rotary":
        raise UserError(f"{config.model_type} runs on transformers, so train.weights must be `all` or `lora`")
    if config.transformers and recipe.train.distill:
        raise UserError(f"{config.model_type} runs on transformers, so it cannot use train.distill")
    if config.transformers and config.parameters:
        from ddpipe.model.factory import build_model

        build_model(config)  # which takes no memory for the weights
    if name := recipe.model.from_pretrained:
        _check_vocabulary(recipe, name, config.vocab_size)
    return config


def check_runs_here(settings: ModelSettings) -> None:
    """For commands that train in the environment that prepares. A model that is out of reach is reported later."""
    name, needed = settings.from_pretrained, False
    with suppress(UserError):
        needed = bool(name and pretrained_config(name).transformers)
    if needed:
        need_transformers(str(name))


def _check_vocabulary(recipe: Recipe, name: str, rows: int) -> None:
    spec, json = find_tokenizer(recipe.data)
    # Some models have no row for a special token, such as one for images, which no text is encoded as.
    if spec.vocab_size <= rows or max(Tokenizer(json).text_vocab_size, spec.eos + 1, spec.start + 1) <= rows:
        return
    if recipe.data.tokenizer == name:
        raise UserError(
            f"{name}'s own tokenizer has {spec.vocab_size:,} ids, and outgrows its embedding of {rows:,} rows. Resize "
            "that with transformers' `resize_token_embeddings`, and give the model that `save_pretrained` then writes."
        )
    raise UserError(
        f"the tokenizer has {spec.vocab_size:,} ids, and {name} only {rows:,}. "
        "Remove data.tokenizer, so that the model's own is used."
    )


def check_pretrained_weights(settings: ModelSettings) -> None:
    """Training needs them, while a plan and its cost estimate do not."""
    if (name := settings.from_pretrained) and not is_checkpoint(name):
        check_weights(name)


def starts_as_before(store: Store, run: Run) -> bool:
    """Whether the `from_pretrained` folder still holds the model that this run, or its first ancestor, started from. It
    is also true if the folder is gone."""
    first, source = run.lineage(store)[-1], run.recipe.model.from_pretrained
    if run.recipe.train.branch or not (source and Path(source).is_dir()):
        return True
    return first.initial_weights is None or first.initial_weights == initial_weights_id(source)
