"""Finds the files of a pretrained model, in a folder or on the Hugging Face hub. Does not import torch.

A hub name may end in `@REVISION`.
"""

import base64
import json
import logging
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddpipe.errors import UserError
from ddpipe.model.config import Base, ModelConfig
from ddpipe.model.huggingface import from_transformers

log = logging.getLogger(__name__)


def find_file(name: str, file: str, on_unknown: Callable[[str], None] = lambda file: None) -> Path | None:
    """Returns the path of a model's file, downloading it if needed, or None if the model has no such file.

    `on_unknown` is called if the hub is unreachable and the cache cannot tell whether the file exists.
    """
    if Path(name).is_dir():
        return Path(name) / file if (Path(name) / file).is_file() else None
    if Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?", name):
        raise UserError(f"{name} is not a folder; give a checkpoint's or a model's folder, or a hub name")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repository, file, revision=revision or None))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # HTTP, offline and naming errors share no base class
        # Offline, a model that was downloaded before is taken to consist of its cached files.
        offline = isinstance(error, errors.LocalEntryNotFoundError)
        if offline and try_to_load_from_cache(repository, "config.json", revision=revision or None):
            if not try_to_load_from_cache(repository, file, revision=revision or None):  # it caches absences too
                on_unknown(file)
            return None
        cause = (str(error).strip() or repr(error)).splitlines()[0]
        raise UserError(
            f"{name} is not a folder, and its {file} cannot be downloaded from the Hugging Face hub "
            f"({cause}). Check the name; a gated model needs `hf auth login`."
        ) from None


def need_file(name: str, file: str) -> Path:
    if path := find_file(name, file):
        return path
    raise UserError(f"{name} has no {file}; give a ddpipe checkpoint or a whole Hugging Face model")


def read_json(path: Path | None) -> dict[str, Any]:
    """Reads a JSON object. An optional file that is absent (None) gives an empty one."""
    try:
        values = json.loads(path.read_bytes()) if path else {}
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise UserError(f"{path} is damaged: it is not a JSON object. Copy or download it again.")
    return values


def hub_config(name: str) -> ModelConfig:
    return from_transformers(read_json(need_file(name, "config.json")), name)


def pinned(name: str) -> str:
    """Pins a hub name to its current commit, as `NAME@COMMIT`. A folder's path is returned unchanged."""
    return name if Path(name).exists() else f"{name.partition('@')[0]}@{need_file(name, 'config.json').parent.name}"


SIDE_FILES = (
    *("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "tokenizer.model", "vocab.json", "merges.txt"),
)


def base_of(name: str) -> Base:
    unknown: list[str] = []
    found = {file: path.read_bytes() for file in SIDE_FILES if (path := find_file(name, file, unknown.append))}
    if unknown:
        log.warning(f"The hub did not say whether {name} has {', '.join(unknown)}. Exports will not include them.")
    return as_base(found, Path(name).name if Path(name).exists() else name)


def as_base(files: dict[str, bytes], name: str = "") -> Base:
    packed = {file: base64.b64encode(zlib.compress(content)).decode() for file, content in files.items()}
    return Base(name=name, files=packed)


def files_of(base: Base) -> dict[str, bytes]:
    return {file: zlib.decompress(base64.b64decode(packed)) for file, packed in base.files.items()}


def check_weights(name: str) -> None:
    """Checks that the model has safetensors weights, without downloading them.

    If the hub does not answer, missing weights are reported when training starts.
    """
    if not Path(name).exists():
        from huggingface_hub import file_exists

        repository, _, revision = name.partition("@")
        files = "model.safetensors", "model.safetensors.index.json"
        try:
            if any(file_exists(repository, file, revision=revision or None) for file in files):
                return
        except Exception:  # as in `find_file`
            return
    weight_files(name)


def weight_files(name: str) -> list[Path]:
    if single := find_file(name, "model.safetensors"):
        return [single]
    if files := read_json(find_file(name, "model.safetensors.index.json")).get("weight_map"):
        return [need_file(name, Path(file).name) for file in sorted(set(files.values()))]
    raise UserError(
        f"{name} has no safetensors weights, and ddpipe reads no pickles. "
        "Load it in transformers and write it with `save_pretrained`."
    )
