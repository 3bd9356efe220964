"""Writing a model as a folder that stock transformers loads.

transformers has no model with the paper's gain-only LayerNorms, but they need none. A LayerNorm ignores
its input's mean, so that mean can be taken out of every weight that feeds one. What then reaches the norm
has mean zero, where LayerNorm and RMSNorm are the same function. The head needs the embedding as it
was, so such a model is written untied.
"""

import json
import shutil
import uuid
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
from ddpipe.model.huggingface import to_transformers, weight_names
from ddpipe.model.transformer import Transformer
from ddpipe.store.files import FORMAT, PARTIAL

FILES = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
_MARK = "ddpipe_format"


def export(model: Transformer, spec: TokenizerSpec, tokenizer_json: bytes, folder: Path, dtype: str) -> dict[str, Any]:
    """Write the folder and give its config.json. No file shows until all are written."""
    markers = {"bos_token_id": spec.start, "eos_token_id": spec.eos}
    # A padding id in the model's own configuration would freeze that token's embedding.
    config = to_transformers(_as_written(model.config)) | markers | {"pad_token_id": None, _MARK: FORMAT}
    config |= {"dtype": dtype, "torch_dtype": dtype}
    documents = {
        "config.json": config,
        "generation_config.json": markers | {"pad_token_id": spec.eos},
        **_tokenizer_files(model, spec, tokenizer_json),
    }
    weights = {name: weight.to(getattr(torch, dtype), copy=True) for name, weight in _weights(model).items()}

    target = folder.resolve()
    # A folder that exists may be a mount or the working folder, so it is filled, not replaced.
    scratch = (target if target.exists() else target.parent) / f".{uuid.uuid4().hex}{PARTIAL}"
    try:
        scratch.mkdir(parents=True)
        for name, document in documents.items():
            (scratch / name).write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2))
        save_file(weights, scratch / "model.safetensors", {"format": "pt"})
        shutil.copymode(scratch / "config.json", scratch / "model.safetensors")  # else only its owner reads it
        if scratch.parent == target:
            for name in sorted(FILES):
                (scratch / name).replace(target / name)
        else:
            scratch.rename(target)
    except (OSError, SafetensorError) as error:
        raise UserError(f"cannot write {folder}: {error}. Mend that and export again.") from None
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    return config


def check_replaceable(folder: Path) -> None:
    if not folder.exists():
        return
    if folder.is_dir():
        names, config = {path.name for path in folder.iterdir() if path.suffix != PARTIAL}, folder / "config.json"
        if not names or (names <= FILES and config.exists() and _MARK.encode() in config.read_bytes()):
            return
    raise UserError(f"{folder} holds something other than an earlier export; give a new or empty folder")


def _as_written(config: ModelConfig) -> ModelConfig:
    return config.model_copy(update={"tied": config.tied and config.norm == "rms"})


def _weights(model: Transformer) -> dict[str, Tensor]:
    config, ours = _as_written(model.config), model.state_dict()
    if config.tied != model.config.tied:
        ours["head.weight"] = ours["embedding.weight"].clone()
    weights: dict[str, Tensor] = {}
    for name, parts in weight_names(config).items():
        weights |= dict(zip(parts, ours[name].split([shape[0] for shape in parts.values()]), strict=True))
    if config.norm == "layer":
        centred = ("o_proj", "down_proj", *(("q_proj", "k_proj") if config.qk_norm else ()))
        for name, weight in weights.items():
            if (module := name.split(".")[-2]) in ("embed_tokens", *centred):
                weight -= weight.mean(1 if module == "embed_tokens" else 0, keepdim=True)
    if config.qk_norm:
        for layer in range(config.layers):
            weights[f"model.layers.{layer}.mlp.gate.weight"] = torch.zeros(1, config.width)
    return weights


def _tokenizer_files(model: Transformer, spec: TokenizerSpec, tokenizer_json: bytes) -> dict[str, Any]:
    """The tokenizer, made to put the start marker first, so that prompts start as the training text did."""
    tokenizer = Tokenizer(tokenizer_json)
    start, end = tokenizer.token_of(spec.start), tokenizer.token_of(spec.eos)
    marker = {"SpecialToken": {"id": start, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    template = {
        "type": "TemplateProcessing",
        "single": [marker, first],
        "pair": [marker, first, second],
        "special_tokens": {start: {"id": start, "ids": [spec.start], "tokens": [start]}},
    }
    changes = {"post_processor": template, "truncation": None, "padding": None}
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": start,
        "eos_token": end,
        "pad_token": end,
        "model_max_length": model.config.max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if model.config.chat_template:
        settings["chat_template"] = model.config.chat_template
    return {"tokenizer.json": json.loads(tokenizer_json) | changes, "tokenizer_config.json": settings}
