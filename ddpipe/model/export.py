"""Writes a model as a folder that stock transformers loads.

transformers has no model with the paper's bias-free LayerNorms, so they are exported as RMSNorms. A LayerNorm ignores
its input's mean, so that mean can be subtracted from every weight that feeds one. The norm's input then has mean zero,
where LayerNorm and RMSNorm are the same function. The output head needs the embedding with its mean, so a model with
tied embeddings is written untied.
"""

import json
import logging
import re
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from ddpipe.data.tokenizer import Tokenizer, TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.hub import SIDE_FILES, files_of, read_json
from ddpipe.model.huggingface import BY_HEAD, their_parts, to_transformers
from ddpipe.model.transformer import Transformer
from ddpipe.store.files import FORMAT, PARTIAL, file_id

log = logging.getLogger(__name__)

CARD, _ALWAYS = "README.md", ("model.safetensors", "tokenizer.json")
_MARK, _WRITTEN = "ddpipe_format", "ddpipe_files"


def export(
    model: Transformer, spec: TokenizerSpec, tokenizer_json: bytes, folder: Path, dtype: str, card: str | None = None
) -> dict[str, Any]:
    """Writes the folder and returns its config.json. No file appears until all are written.

    tokenizer.json is never changed, since converters such as llama.cpp's identify a tokenizer by its output.
    """
    base = model.config.base
    files = (files_of(base) if base else _side_files(model, spec, tokenizer_json)) | {"tokenizer.json": tokenizer_json}
    settings = json.loads(files.pop("config.json"))
    config = to_transformers(model.config, settings) if base else to_transformers(_as_written(model.config)) | settings
    if base and (described := files.get("tokenizer_config.json")):
        files["tokenizer_config.json"] = _with_max_length(described, model.config.max_length)
    files |= {CARD: card.encode()} if card else {}
    # Files that the user added or edited are kept. An export that has no record of its files wrote no model card.
    earlier = _config_in(folder).get(_WRITTEN)
    existing = {name for name in (CARD, *SIDE_FILES[1:]) if (folder / name).is_file()}
    if earlier is None:
        edited = existing & {CARD}
    else:
        edited = {name for name in existing if file_id(folder / name) != earlier.get(name)}
    if kept := sorted(edited & files.keys()):
        log.warning(f"Kept your own {', '.join(kept)} in {folder}. Delete a file to have the export write it again.")
    files = {name: content for name, content in files.items() if name not in edited}
    config |= {"dtype": dtype, "torch_dtype": dtype, _MARK: FORMAT}
    weights = {name: weight.to(getattr(torch, dtype), copy=True) for name, weight in _weights(model).items()}

    target = folder.resolve()
    # A folder that exists may be a mount or the working folder, so it is filled, not replaced.
    scratch = (target if target.exists() else target.parent) / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        scratch.mkdir(parents=True)
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        save_file(weights, scratch / "model.safetensors", {"format": "pt"})
        config[_WRITTEN] = {path.name: file_id(path) for path in sorted(scratch.iterdir())}
        (scratch / "config.json").write_bytes(orjson.dumps(config, option=orjson.OPT_INDENT_2))
        shutil.copymode(scratch / "config.json", scratch / "model.safetensors")  # else only its owner reads it
        if scratch.parent == target:
            for path in sorted(scratch.iterdir()):
                path.replace(target / path.name)
            for name in existing - edited - files.keys() - {CARD}:  # left by the export of another model
                (target / name).unlink(missing_ok=True)
        else:
            scratch.rename(target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {folder}: {error}. Fix that and export again.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return config


def check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if folder.is_dir():
        names, config = {path.name for path in folder.iterdir() if path.suffix != PARTIAL}, _config_in(folder)
        # The keys alone prove nothing: transformers keeps them when it saves a model fine-tuned from an export.
        weights = config.get(_WRITTEN, {}).get("model.safetensors")
        ours = file_id(folder / "model.safetensors") == weights if weights else names <= {*SIDE_FILES, *_ALWAYS, CARD}
        if not names or (_MARK in config and ours):
            return
    raise UserError(f"{folder} holds something other than an earlier export; give a new or empty folder")


def _config_in(folder: Path) -> dict[str, Any]:
    with suppress(UserError, OSError):
        return read_json(folder / "config.json")
    return {}


def _centred(config: ModelConfig) -> bool:
    return config.norm == "layer" and not config.family


def _as_written(config: ModelConfig) -> ModelConfig:
    return config.model_copy(update={"tied": config.tied and not _centred(config)})


def _weights(model: Transformer) -> dict[str, Tensor]:
    config, ours = _as_written(model.config), model.state_dict()
    if config.tied != model.config.tied:
        ours["head.weight"] = ours["embedding.weight"].clone()
    weights: dict[str, Tensor] = {}
    for name, weight in ours.items():
        parts = their_parts(config, name, len(weight))
        for part, rows in zip(parts, weight.split(list(parts.values())), strict=True):
            weights[part] = regrouped(rows, 3, config.heads) if BY_HEAD in part else rows
    if _centred(config):
        centred = ("o_proj", "down_proj", *(("q_proj", "k_proj") if config.qk_norm else ()))
        for name, weight in weights.items():
            if (module := name.split(".")[-2]) in ("embed_tokens", *centred):
                weight -= weight.mean(1 if module == "embed_tokens" else 0, keepdim=True)
    if config.model_type == "olmoe":
        for layer in range(config.layers):
            weights[f"model.layers.{layer}.mlp.gate.weight"] = torch.zeros(1, config.width)
    return weights


def regrouped(weight: Tensor, outer: int, inner: int) -> Tensor:
    """Reorders rows from `outer` groups of `inner` slices to `inner` groups of `outer` slices."""
    return torch.unflatten(weight, 0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)


def _side_files(model: Transformer, spec: TokenizerSpec, tokenizer_json: bytes) -> dict[str, bytes]:
    """The configuration and tokenizer settings of a model that has no base model to copy them from."""
    tokenizer, special_ids = Tokenizer(tokenizer_json), {"bos_token_id": spec.start, "eos_token_id": spec.eos}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.token_of(spec.start),
        "add_bos_token": spec.bos is not None or not model.config.pretrained,
        "eos_token": tokenizer.token_of(spec.eos),
        "pad_token": tokenizer.token_of(spec.eos),
        "model_max_length": model.config.max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if model.config.chat_template:
        settings["chat_template"] = model.config.chat_template
    documents = {
        # A padding id in the model's own configuration would freeze that token's embedding.
        "config.json": special_ids | {"pad_token_id": None},
        "generation_config.json": special_ids | {"pad_token_id": spec.eos},
        "tokenizer_config.json": settings,
    }
    return {name: orjson.dumps(document, option=orjson.OPT_INDENT_2) for name, document in documents.items()}


def _with_max_length(tokenizer_config: bytes, length: int) -> bytes:
    """Raises `model_max_length`, since otherwise `truncation=True` would cut texts at the old context length."""
    pattern = rb'("model_max_length"\s*:\s*)(\d+)(?=\s*[,}])'
    return re.sub(pattern, lambda found: b"%s%d" % (found[1], max(length, int(found[2]))), tokenizer_config)
