"""The files of a pretrained model, in a folder or on the Hugging Face hub. Needs no torch."""

import json
import re
from pathlib import Path
from typing import Any

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.huggingface import from_transformers


def find_file(name: str, file: str) -> Path | None:
    """A file of the model, downloaded if need be. None if the model has no such file."""
    if Path(name).is_dir():
        return Path(name) / file if (Path(name) / file).is_file() else None
    if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"{name} is not a folder; give a checkpoint's or a model's folder, or a hub name")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # HTTP, offline and naming errors share no base class
        # Offline, a model that was downloaded is what the cache holds of it.
        if isinstance(error, errors.LocalEntryNotFoundError) and try_to_load_from_cache(name, "config.json"):
            return None
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise UserError(
            f"{name} is no folder, and its {file} cannot be had from the Hugging Face hub "
            f"({cause}). Check the name; a gated model needs `hf auth login`."
        ) from None


def need_file(name: str, file: str) -> Path:
    if path := find_file(name, file):
        return path
    raise UserError(f"{name} has no {file}; give a ddpipe checkpoint or a whole Hugging Face model")


def read_json(path: Path | None) -> dict[str, Any]:
    """Nothing, for a file that a model does without."""
    try:
        values = json.loads(path.read_bytes()) if path else {}
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise UserError(f"{path} is damaged: it is not a JSON object. Copy or download it again.")
    return values


def hub_config(name: str) -> ModelConfig:
    config = from_transformers(read_json(need_file(name, "config.json")), name)
    return config.model_copy(update={"chat_template": _chat_template(name)})


def _chat_template(name: str) -> str | None:
    template = read_json(find_file(name, "tokenizer_config.json")).get("chat_template")
    if isinstance(template, str):
        return template
    path = find_file(name, "chat_template.jinja")
    return path.read_text(encoding="utf-8") if path else None


def weight_files(name: str) -> list[Path]:
    if single := find_file(name, "model.safetensors"):
        return [single]
    if files := read_json(find_file(name, "model.safetensors.index.json")).get("weight_map"):
        return [need_file(name, Path(file).name) for file in sorted(set(files.values()))]
    raise UserError(
        f"{name} has no safetensors weights, and ddpipe reads no pickles. "
        "Load it in transformers and write it with `save_pretrained`."
    )
