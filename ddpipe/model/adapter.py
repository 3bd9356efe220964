"""Writes what LoRA trained as an adapter that peft loads."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.export import regrouped
from ddpipe.model.huggingface import BY_HEAD, is_centred, their_parts
from ddpipe.model.lora import FACTORS, is_factor
from ddpipe.model.transformers_lm.config import need_transformers
from ddpipe.store.files import FORMAT, PARTIAL, Store

WEIGHTS, CONFIG, MODEL_CONFIG = "adapter_model.safetensors", "adapter_config.json", "model_config.json"
_MARK = "ddpipe_format"


def _in_transformers(config: ModelConfig, name: str, rows: Tensor) -> dict[str, Tensor]:
    """Maps a tensor with a row for each output of our parameter `name` to the transformers parameters that it is."""
    if config.transformers:
        need_transformers(config.model_type)
        from ddpipe.model.transformers_lm.network import names_in_base

        return dict.fromkeys(names_in_base(config, name), rows)
    if config.model_type == "olmoe" or is_centred(config):
        raise UserError(
            "transformers has no model whose layers are those of the paper's architecture, so peft could not load an "
            "adapter for it. Leave out --adapter, to export the merged model."
        )
    parts = their_parts(config, name, len(rows))
    theirs = dict(zip(parts, rows.split(list(parts.values())), strict=True))
    if config.tied and name == "embedding.weight":
        theirs |= dict.fromkeys(their_parts(config, "head.weight", len(rows)), rows)
    return {part: regrouped(piece, 3, config.heads) if BY_HEAD in part else piece for part, piece in theirs.items()}


def to_peft(config: ModelConfig, trained: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Returns the tensors under peft's names, and the settings that name their modules.

    The projections that are fused in one of our layers each get its `lora_A`, and their own rows of its `lora_B`.
    """
    tensors: dict[str, Tensor] = {}
    adapted, whole = set(), set()
    for name, tensor in trained.items():
        layer, _, kind = name.rpartition(".")
        if kind == "lora_B":
            for part, rows in _in_transformers(config, f"{layer}.weight", tensor).items():
                adapted.add(module := part.removesuffix(".weight"))
                factors = zip(FACTORS, (trained[f"{layer}.lora_A"], rows), strict=True)
                tensors |= {f"{module}.{factor}.weight": value for factor, value in factors}
        elif not is_factor(name):
            tensors |= (parts := _in_transformers(config, name, tensor))
            whole |= {part.rpartition(".")[0] for part in parts}
    modules = {"target_modules": sorted(adapted), "modules_to_save": sorted(whole) or None}
    return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}, modules


def check_replaceable(folder: Path) -> None:
    if not folder.exists() or (folder.is_dir() and all(path.suffix == PARTIAL for path in folder.iterdir())):
        return
    with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, "pt") as file:
        if _MARK in (file.metadata() or {}):
            return
    raise UserError(f"{folder} holds something other than an earlier adapter; give a new or empty folder")


def write_adapter(
    folder: Path,
    tensors: Mapping[str, Tensor],
    settings: dict[str, Any],
    model_config: dict[str, Any] | None,
    dtype: str,
) -> None:
    """`model_config` is a config.json that the base must be loaded with, since an adapter cannot change RoPE."""
    copies = {name: tensor.to(getattr(torch, dtype), copy=True) for name, tensor in tensors.items()}
    store = Store(str(folder.resolve()))
    try:
        store.delete(CONFIG)  # it is written last, so peft never loads half of an adapter
        store.write(WEIGHTS, save(copies, {"format": "pt", _MARK: str(FORMAT)}))
        if model_config:
            store.write(MODEL_CONFIG, orjson.dumps(model_config, option=orjson.OPT_INDENT_2))
        else:
            store.delete(MODEL_CONFIG)
        store.write(CONFIG, orjson.dumps(settings, option=orjson.OPT_INDENT_2))
    except OSError as error:
        raise UserError(f"cannot write {folder}: {error}. Fix that and export again.") from None
