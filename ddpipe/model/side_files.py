"""An export's configuration and tokenizer files: all that it holds but the weights. Does not import torch."""

import json
import re
from typing import Any

from ddpipe.data.special_tokens import content_of, with_bos
from ddpipe.data.tokenizer import Tokenizer, TokenizerSpec, declared_special_tokens
from ddpipe.model.config import Base, ModelConfig
from ddpipe.model.hub import files_of
from ddpipe.model.huggingface import as_exported, to_transformers

_SETTINGS = "tokenizer_config.json"
_DTYPES = "float32", "bfloat16", "float16"


def side_files(config: ModelConfig, spec: TokenizerSpec, tokenizer_json: bytes) -> dict[str, bytes]:
    """The base model's files or new ones, with the model's context length, RoPE settings and BOS token."""
    files = files_of(config.base) if config.base else new_files(config, spec, tokenizer_json, {})
    files["config.json"] = _dumped(to_transformers(config, json.loads(files["config.json"])))
    if _SETTINGS in files:
        files[_SETTINGS] = _with_max_length(files[_SETTINGS], config.max_length)
    tokenizer, settings = Tokenizer(tokenizer_json), json.loads(files.get(_SETTINGS, "{}"))
    declared = declared_special_tokens(settings)["bos"]
    bos = declared if spec.bos is None else tokenizer.token_of(spec.bos)
    # transformers heeds only the post-processor, and llama.cpp needs the setting where there is none.
    if bos and (id := tokenizer.id_of(bos)) is not None and tokenizer.prefix[:1] != [id]:
        tokenizer_json = with_bos(tokenizer_json, bos, id)
        if bos != declared:
            files[_SETTINGS] = _dumped(settings | {"bos_token": bos, "add_bos_token": True})
    return files | {"tokenizer.json": tokenizer_json}


def new_files(
    config: ModelConfig, spec: TokenizerSpec, tokenizer_json: bytes, given: dict[str, Any]
) -> dict[str, bytes]:
    """For a model that has no base model to copy them from. `given` is its tokenizer's own tokenizer_config.json."""
    tokenizer, special_ids = Tokenizer(tokenizer_json), {"bos_token_id": spec.start, "eos_token_id": spec.eos}
    named = {key: content_of(value) for key, value in given.items() if key.endswith("_token")}
    found = {key: tokenizer.id_of(token) for key, token in named.items() if isinstance(token, str)}
    ids = {"pad_token": spec.eos} | {key: id for key, id in found.items() if id is not None}
    settings: dict[str, Any] = {key: tokenizer.token_of(id) for key, id in ids.items()} | {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizer.token_of(spec.start),
        "add_bos_token": spec.bos is not None or not config.pretrained,
        "eos_token": tokenizer.token_of(spec.eos),
        "model_max_length": config.max_length,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    if template := given.get("chat_template") or config.chat_template:
        settings["chat_template"] = template
    chat_stop = ids.get("eos_token", spec.eos)
    stops = {"eos_token_id": [spec.eos, chat_stop]} if template and chat_stop != spec.eos else {}
    documents: dict[str, dict[str, Any]] = {
        # A padding id in the model's own configuration would freeze that token's embedding.
        "config.json": to_transformers(as_exported(config)) | special_ids | {"pad_token_id": None},
        "generation_config.json": special_ids | stops | {"pad_token_id": ids["pad_token"]},
        _SETTINGS: settings,
    }
    return {name: _dumped(document) for name, document in documents.items()}


def config_of(base: Base) -> dict[str, Any]:
    return dict(json.loads(files_of(base)["config.json"]))


def default_dtype(base: Base | None) -> str:
    """The precision that the base model was published in."""
    stated = config_of(base) if base else {}
    return next((stated[key] for key in ("dtype", "torch_dtype") if stated.get(key) in _DTYPES), "float32")


def _dumped(document: dict[str, Any]) -> bytes:
    return json.dumps(document, indent=2, ensure_ascii=False).encode()


def _with_max_length(tokenizer_config: bytes, length: int) -> bytes:
    """Raises `model_max_length`, since otherwise `truncation=True` would cut texts at the old context length."""
    pattern = rb'("model_max_length"\s*:\s*)(\d+)(?=\s*[,}])'
    return re.sub(pattern, lambda found: b"%s%d" % (found[1], max(length, int(found[2]))), tokenizer_config)
