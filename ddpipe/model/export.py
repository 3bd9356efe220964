"""Writes a model as a folder that stock transformers loads.

transformers has no model with the paper's bias-free LayerNorms, so they are exported as RMSNorms. A LayerNorm ignores
its input's mean, so that mean can be subtracted from every weight that feeds one. The norm's input then has mean zero,
where LayerNorm and RMSNorm are the same function. The output head needs the embedding with its mean, so a model with
tied embeddings is written untied.
"""

import json
import logging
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

from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.model.hub import SIDE_FILES, read_json
from ddpipe.model.huggingface import BY_HEAD, as_exported, is_centred, their_parts
from ddpipe.model.protocol import TrainableModel
from ddpipe.model.side_files import side_files
from ddpipe.store.files import FORMAT, PARTIAL, file_id

log = logging.getLogger(__name__)

CARD, _ALWAYS = "README.md", ("model.safetensors", "tokenizer.json")
_MARK, _WRITTEN = "ddpipe_format", "ddpipe_files"


def export(
    model: TrainableModel, spec: TokenizerSpec, tokenizer_json: bytes, folder: Path, dtype: str, card: str | None = None
) -> dict[str, Any]:
    """Writes the folder and returns its config.json. No file appears until all are written."""
    files = side_files(model.config, spec, tokenizer_json)
    config: dict[str, Any] = json.loads(files.pop("config.json"))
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

    target = folder.resolve()
    # A folder that exists may be a mount or the working folder, so it is filled, not replaced.
    scratch = (target if target.exists() else target.parent) / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        scratch.mkdir(parents=True)
        for name, content in files.items():
            (scratch / name).write_bytes(content)
        _save_weights(model, getattr(torch, dtype), scratch / "model.safetensors")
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


def _save_weights(model: TrainableModel, dtype: torch.dtype, path: Path) -> None:
    if model.config.transformers:
        from ddpipe.model.transformers_lm.network import save_weights, stock_model

        save_weights(stock_model(model.config, model.state_dict(), dtype), path)
    else:
        save_file(
            {name: weight.to(dtype, copy=True) for name, weight in _weights(model).items()}, path, {"format": "pt"}
        )


def _weights(model: TrainableModel) -> dict[str, Tensor]:
    config, ours = as_exported(model.config), model.state_dict()
    if config.tied != model.config.tied:
        ours["head.weight"] = ours["embedding.weight"].clone()
    weights: dict[str, Tensor] = {}
    for name, weight in ours.items():
        parts = their_parts(config, name, len(weight))
        for part, rows in zip(parts, weight.split(list(parts.values())), strict=True):
            weights[part] = regrouped(rows, 3, config.heads) if BY_HEAD in part else rows
    if is_centred(config):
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
