"""`ddpipe export`: writes a checkpoint as a Hugging Face model, and says where other runtimes would differ from it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.model import hub
from ddpipe.model.config import Base, ModelConfig
from ddpipe.model.context_length import original_length, switch_length, uncovered
from ddpipe.model.huggingface import from_transformers
from ddpipe.model.llama_cpp import obstacles, only_declare_bos
from ddpipe.model.side_files import config_of, default_dtype, new_files
from ddpipe.ranks.launch import Job, on_ranks
from ddpipe.recipe import Site
from ddpipe.report.card import model_card
from ddpipe.runs.manifest import TOKENIZER, Manifest, read_manifest
from ddpipe.runs.models import model_folder
from ddpipe.runs.run import StoredRun, find_run
from ddpipe.runs.tokenizers import kept_settings
from ddpipe.store.files import file_id

log = logging.getLogger(__name__)


class Export(NamedTuple):
    path: Path
    architecture: str
    dtype: str
    warnings: list[str]


def export_run(
    model: str, folder: Path, site: Site, dtype: str | None = None, llama_cpp: bool = False, adapter: bool = False
) -> Export:
    """`model` is a run, or one of its checkpoints."""
    if adapter and llama_cpp:
        raise UserError(
            "--llama-cpp changes the tokenizer, which an adapter does not hold. Leave out one of the flags."
        )
    source, folder = Path(model_folder(model, site, hub=False)), folder.resolve()
    return export_adapter(source, folder, dtype) if adapter else export_model(source, folder, site, dtype, llama_cpp)


def export_model(
    checkpoint: Path, folder: Path, site: Site, dtype: str | None = None, llama_cpp: bool | None = False
) -> Export:
    """`dtype` defaults to the base model's. `llama_cpp` writes the tokenizer for llama.cpp's converter. With
    None, nothing is said of llama.cpp, as suits the export that every run makes unasked."""
    manifest, found = read_manifest(checkpoint), find_run(str(checkpoint), None, site)
    config = manifest.config
    base = config.base or (_base_in_record(found, config) if config.pretrained else None)
    dtype, files = dtype or default_dtype(base), base or _files_of_new_model(checkpoint, manifest, found)
    arguments = checkpoint, folder, dtype, model_card(checkpoint, base, found, site), files
    job = Job("ddpipe.runs.weights:export_checkpoint", arguments, ("ddpipe", "export"), alone=True)
    architecture = on_ranks(job, 1, silent)["architectures"][0]
    if llama_cpp:
        only_declare_bos(folder, manifest.tokenizer)
    warnings = [
        *_on_context(config, base),
        *([] if llama_cpp is None else obstacles(config, manifest.tokenizer, folder)),
    ]
    if switch := switch_length(config.rope_scaling):
        warnings.append(
            f"With LongRoPE, transformers' KV cache goes stale if generating crosses {switch:,} tokens, and vLLM uses "
            "the long frequencies for short texts too."
        )
    for warning in warnings:
        log.warning(warning)
    return Export(folder, architecture, dtype, warnings)


def export_adapter(checkpoint: Path, folder: Path, dtype: str | None = None) -> Export:
    """Writes a LoRA checkpoint as an adapter for peft, which keeps adapters in float32 by default."""
    arguments = checkpoint, folder, (dtype := dtype or "float32")
    job = Job("ddpipe.runs.weights:export_adapter", arguments, ("ddpipe", "export"), alone=True)
    for warning in (warnings := on_ranks(job, 1, silent)):
        log.warning(warning)
    return Export(folder, "PeftModelForCausalLM", dtype, warnings)


def _files_of_new_model(checkpoint: Path, manifest: Manifest, found: StoredRun | None) -> Base | None:
    """They stand in for a base model's, if the run kept its tokenizer's settings. The export reports any damage."""
    settings, path = found and kept_settings(*found), checkpoint / TOKENIZER
    if not settings or file_id(path) != manifest.files[TOKENIZER]:
        return None
    return hub.as_base(new_files(manifest.config, manifest.tokenizer, path.read_bytes(), settings))


def _base_in_record(found: StoredRun | None, config: ModelConfig) -> Base | None:
    """Checkpoints of format 1 do not hold their base model's files."""
    source = found and found.run.lineage(found.store)[-1].source
    with suppress(UserError):
        free = {"max_length", "rope_base", "rope_scaling", "chat_template"}
        if source and hub.hub_config(source).model_dump(exclude=free) == config.model_dump(exclude=free):
            return hub.base_of(source)
    log.warning(
        "The base model is out of reach. Copy its tokenizer_config.json and generation_config.json into the export."
    )
    return None


def _on_context(config: ModelConfig, base: Base | None) -> Iterator[str]:
    if base:
        old = from_transformers(config_of(base), base.name)
    elif config.rope_scaling:
        old = config.model_copy(update={"max_length": original_length(config), "rope_scaling": None})
    else:
        return
    is_unchanged = (old.max_length, old.rope_scaling) == (config.max_length, config.rope_scaling)
    if not is_unchanged and (short := uncovered(old, config, config.max_length)):
        yield (
            f"The export states the {config.max_length} positions that the model was trained on, but its RoPE covers "
            f"only {short[0]}, and a runtime may stop there. To cover them, train with {short[1]}."
        )
