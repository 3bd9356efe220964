"""Finding the tokenizer that a recipe names, and its start and end markers."""

import functools
import logging
import os
from pathlib import Path
from typing import Any

import orjson

from ddpipe.data.tokenizer import FAST, LIBRARY_VERSION, Tokenizer, TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.ids import content_id
from ddpipe.recipe.data import Data
from ddpipe.storage import Store

log = logging.getLogger(__name__)

BUILTIN = Path(__file__).with_name("builtin-4k.json")
WELL_KNOWN_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<｜end▁of▁sentence｜>")


def resolve_tokenizer(data: Data, store: Store) -> TokenizerSpec:
    """Fetch the recipe's tokenizer and keep it in the store, where workers and later runs find it."""
    json, declared = _fetch(data.tokenizer)
    spec = _describe(data.tokenizer, json, _first(data.eos, declared["eos"]), _first(data.bos, declared["bos"]))
    if not store.exists(spec.key) or store.read(spec.key) != json:
        store.write(spec.key, json)
    _warn_if_slow()
    return spec


def _first(given: int | str | None, declared: int | str | None) -> int | str | None:
    return declared if given is None else given


@functools.cache
def _warn_if_slow() -> None:
    if not FAST:
        log.warning(f"tokenizers {LIBRARY_VERSION} is slow. Version 1.0 gives the same ids many times faster.")


@functools.lru_cache(maxsize=4)
def _describe(name: str, json: bytes, eos: int | str | None, bos: int | str | None) -> TokenizerSpec:
    try:
        tokenizer = Tokenizer(json)
    except Exception as error:  # the library raises no narrower kind
        raise UserError(f"data.tokenizer: {name} is not a readable tokenizer.json: {error}") from None

    def marker(setting: str, token: int | str) -> int:
        found = tokenizer.id_of(token) if isinstance(token, str) else token
        if found is None or not 0 <= found < tokenizer.vocab_size:
            raise UserError(f"data.{setting}: {name} has no token {token!r}. Give one of its tokens or ids.")
        return found

    if eos is None:
        known = [token for token in WELL_KNOWN_ENDS if tokenizer.id_of(token) is not None]
        if len(known) != 1:
            raise UserError(
                f"{name} does not say which token ends a text{f' ({known} may)' if known else ''}. "
                "Set data.eos to that token or its id."
            )
        eos = known[0]
    if bos is None and tokenizer.prefix:
        bos = tokenizer.prefix[0]
    return TokenizerSpec(
        id=content_id(json),
        eos=marker("eos", eos),
        bos=None if bos is None else marker("bos", bos),
        vocab_size=tokenizer.vocab_size,
    )


def _fetch(name: str) -> tuple[bytes, dict[str, Any]]:
    """The tokenizer's file, and the markers that the files beside it declare."""
    file = BUILTIN if name == "builtin-4k" else Path(name)
    if file.is_dir():
        file /= "tokenizer.json"
    elif not file.is_absolute() and not file.exists():
        file = _download(name)
    if not file.is_file():
        raise UserError(f"data.tokenizer: there is no {file}. Give a tokenizer.json, a hub name or builtin-4k.")
    declared = {"eos": None, "bos": None}
    if file.name == "tokenizer.json":
        end = _config(file.with_name("tokenizer_config.json")).get("eos_token")
        declared["eos"] = end.get("content") if isinstance(end, dict) else end
        declared |= (
            _config(file.with_name("model.json")).get("record", {}).get("tokenizer", {})
        )  # a ddpipe checkpoint's
    return file.read_bytes(), declared


def _config(file: Path) -> dict[str, Any]:
    try:
        return dict(orjson.loads(file.read_bytes().removeprefix(b"\xef\xbb\xbf")))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{file} is not a JSON object: {error}") from None


def _download(name: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        file = Path(hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # HTTP, offline and naming errors share no base class
        raise UserError(
            f"data.tokenizer: cannot get {name}'s tokenizer.json from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). Check the name, or give a local file or builtin-4k."
        ) from None
    try:
        # The same commit, so that it lands beside the tokenizer.
        hf_hub_download(name, "tokenizer_config.json", revision=file.parent.name)
    except EntryNotFoundError:
        log.debug(f"{name} has no tokenizer_config.json")
    return file
