"""The model that a run starts from: a preset, a checkpoint, a Hugging Face model, or the run before. Needs no torch."""

import logging
from pathlib import Path
from typing import Any

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.hub import hub_config
from ddpipe.model.huggingface import checked_scaling
from ddpipe.recipe import Site
from ddpipe.recipe.training import DEFAULT_PRESET, ModelSettings
from ddpipe.runs.checkpoints import Checkpoints, is_checkpoint, read_manifest
from ddpipe.runs.run import Run, run_id
from ddpipe.schedule.plan import Plan
from ddpipe.store.files import Store

log = logging.getLogger(__name__)


def model_config(settings: ModelSettings, vocab_size: int, max_length: int) -> ModelConfig:
    """The model that a recipe asks for. A pretrained one keeps its vocabulary, and never gets shorter."""
    if name := settings.from_pretrained:
        config = pretrained_config(name)
        if vocab_size > config.vocab_size:
            raise UserError(
                f"the tokenizer has {vocab_size:,} ids, and {name} only {config.vocab_size:,}. "
                "Remove data.tokenizer, so that the model's own is used."
            )
    else:
        config = ModelConfig.preset(settings.preset or DEFAULT_PRESET, vocab_size, max_length)
        config = config.resized(settings.width or config.width, settings.layers or config.layers)
    changes: dict[str, Any] = {
        "max_length": max(config.max_length, max_length),
        "rope_base": settings.rope_base or config.rope_base,
    }
    if settings.rope_scaling is not None:
        changes["rope_scaling"] = checked_scaling(settings.rope_scaling, config.max_length, "model.rope_scaling")
    return config.model_copy(update=changes)


def model_folder(model: str, site: Site) -> str:
    """A run, by its name or its folder, stands for its newest whole checkpoint. Anything else is left as it is."""
    store, path = Store.of(site), Path(model).absolute()
    folder = path.parent if path.name == "checkpoints" else path
    if (folder / "run.json").is_file():
        site = Site(workspace=folder.resolve().parents[1])
        model = folder.resolve().name
    elif folder.parent == site.workspace / "runs" and folder.is_dir():  # a remote store's copy
        model = folder.name
    elif path.exists() or "/" in model or not store.exists(f"runs/{model}/run.json"):
        return model
    checkpoints = Checkpoints(Run.named(Store.of(site), model), site)
    if not (newest := next(filter(None, map(checkpoints.model, checkpoints.steps(marked=True))), None)):
        raise UserError(f"the run {model} has no whole checkpoint. Train it until it has saved one.")
    log.info(f"Using the checkpoint {newest}.")
    return str(newest)


def pretrained_config(name: str) -> ModelConfig:
    return read_manifest(Path(name)).config if is_checkpoint(name) else hub_config(name)


def longest_trained(store: Store, run: Run) -> int:
    """New documents may all be short, and that takes away no context that earlier runs trained."""
    plans = (store.find(f"plans/{own.plan}.json", Plan) for own in run.lineage(store))
    return max(plan.max_length for plan in plans if plan)


def run_config(run: Run, site: Site) -> ModelConfig:
    """A checkpoint's word comes first, since a pretrained model's files may have changed or gone."""
    store = Store.of(site)
    longest = longest_trained(store, run)
    for own in run.lineage(store)[:2]:
        checkpoints = Checkpoints(own, site)
        if saved := next(filter(None, map(checkpoints.manifest, checkpoints.steps())), None):
            return saved.config.model_copy(update={"max_length": max(saved.config.max_length, longest)})
    return model_config(run.recipe.model, Plan.load(store, run.plan).tokenizer.vocab_size, longest)


def starts_as_before(store: Store, run: Run) -> bool:
    """Whether the `from_pretrained` folder still holds the model that this run, or its first ancestor, took.
    A folder that is gone holds no other."""
    first, source = run.lineage(store)[-1], run.recipe.model.from_pretrained
    return not (source and Path(source).is_dir()) or first.id == run_id(first.recipe, first.plan, first.continues)
