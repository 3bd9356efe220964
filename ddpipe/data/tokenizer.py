"""Finds the tokenizer that a recipe names, and wraps tokenizers 1.0 and 0.23 in one interface.

Text is never encoded as a special token, even if it spells one.
"""

import functools
import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import orjson
import tokenizers
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from ddpipe.data.special_tokens import (
    WELL_KNOWN_EOS,
    chat_markers,
    content_of,
    end_of_document,
    special_in,
    with_added_tokens,
)
from ddpipe.errors import UserError
from ddpipe.recipe.data import Data
from ddpipe.recipe.ids import content_id
from ddpipe.store.artifacts import Blobs
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

Ids = NDArray[np.integer[Any]]

LIBRARY_VERSION: str = tokenizers.__version__
ENCODING_VERSION = "1.0.0" if LIBRARY_VERSION.startswith(("0.23.", "1.0.")) else LIBRARY_VERSION
"""Text is tokenized again when this changes. 0.23, which transformers needs, shares its tokens with 1.0."""
FAST = hasattr(tokenizers, "CompiledTokenizer")

# Decompressing and encoding push each other's tables out of the CPU's cache, so each gets long turns.
BATCH_CHARACTERS = 2**22 if FAST else 2**19
# The library needs 50 to 100 bytes for each character, so a long text is encoded in parts.
PART = 2**20
LONGEST_PART = 2**22
_CONTEXT = 512
_WORD_END = re.compile(r"(?<=\w)(?: (?=\w)|\n)")


TOKENIZERS = Blobs("tokenizers", ".json")


class TokenizerSpec(BaseModel):
    """A stored tokenizer, with its EOS and BOS tokens."""

    model_config = ConfigDict(frozen=True)

    id: str
    eos: int
    bos: int | None
    vocab_size: int

    @property
    def key(self) -> str:
        return TOKENIZERS.key_for(self.id)

    @property
    def start(self) -> int:
        """The input token before a document's first token: BOS if there is one, and otherwise EOS."""
        return self.eos if self.bos is None else self.bos

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")


class Tokenizer:
    def __init__(self, json: bytes, special_ids: Iterable[int] = ()) -> None:
        """Text is never encoded as one of `special_ids`, even if the file does not mark them as special."""
        config = orjson.loads(json.removeprefix(b"\xef\xbb\xbf"))
        config |= {"truncation": None, "padding": None}
        if config["model"].get("dropout"):
            config["model"]["dropout"] = None
        special_ids = set(special_ids)
        for token in config.get("added_tokens", ()):
            token["special"] = token["special"] or token["id"] in special_ids
        self.special = {token["content"]: token["id"] for token in config.get("added_tokens", ()) if token["special"]}
        loaded: Any = tokenizers.Tokenizer.from_str(orjson.dumps(config).decode())
        if FAST:
            loaded = loaded.compile()
        else:
            loaded.encode_special_tokens = True
        self._library = loaded

    @functools.cached_property
    def vocab_size(self) -> int:
        """One more than the largest id: a vocabulary may have gaps."""
        return int(max(self._library.get_vocab().values())) + 1

    @functools.cached_property
    def text_vocab_size(self) -> int:
        """One more than the largest id that a text can be encoded as."""
        return int(max(set(self._library.get_vocab().values()) - set(self.special.values()), default=0)) + 1

    @functools.cached_property
    def _chat_markers(self) -> dict[str, re.Pattern[str]]:
        """By their first two characters, which are found many times faster than a pattern."""
        markers = chat_markers(self.special)
        return {
            start: re.compile("|".join(re.escape(marker) for marker in markers if marker.startswith(start)))
            for start in sorted({marker[:2] for marker in markers})
        }

    def chat_marker_in(self, text: str) -> str | None:
        """A special token such as `<|im_start|>` that the text spells."""
        for start, pattern in self._chat_markers.items():
            if start[:1] in text and start in text and (found := pattern.search(text)):
                return found[0]
        return None

    @functools.cached_property
    def prefix(self) -> list[int]:
        """The ids that the tokenizer itself puts before a text."""
        marked, bare = list(self._library.encode("a").ids), self.encode(["a"])[0].tolist()
        starts = [at for at in range(len(marked)) if marked[at : at + len(bare)] == bare]
        return marked[: starts[0]] if starts else []

    def id_of(self, token: str) -> int | None:
        return self._library.token_to_id(token)  # type: ignore[no-any-return]

    def token_of(self, id: int) -> str | None:
        return self._library.id_to_token(id)  # type: ignore[no-any-return]

    def decode(self, ids: Ids | Sequence[int]) -> str:
        return str(self._library.decode(np.asarray(ids).tolist(), skip_special_tokens=False))

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Returns each text's ids, without BOS or EOS."""
        short = iter(self._encode([text for text in texts if len(text) <= PART]))
        return [next(short) if len(text) <= PART else self._encode_long(text) for text in texts]

    def encode_documents(self, texts: Sequence[str], eos: int) -> list[Ids]:
        """Like `encode`, but no id in the result is `eos`."""
        spelling = self.token_of(eos) or ""
        initial = spelling[:1]  # most texts lack it, and one character is found many times faster than several
        return [
            self.encode_without(eos, text) if initial in text and spelling in text and eos in ids else ids
            for text, ids in zip(texts, self.encode(texts), strict=True)
        ]

    def encode_without(self, token_id: int, text: str) -> Ids:
        """Encodes a text that spells a special token which is also an ordinary piece, as in Unigram models."""
        spelling = self.token_of(token_id) or ""
        inside = f"(?<={re.escape(spelling[:1])})(?={re.escape(spelling[1:])})"
        return np.concatenate(self.encode(re.split(inside, text) if len(spelling) > 1 else [text]))

    def _encode(self, texts: list[str]) -> list[Ids]:
        if FAST:
            found = self._library.encode_batch(texts, add_special_tokens=False, encode_special_tokens=True)
            return [cast(Ids, np.from_dlpack(encoding.ids_dlpack)) for encoding in found]
        found = self._library.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in found]

    def _encode_long(self, text: str) -> Ids:
        """Encodes in parts that are cut at the ends of words. Each part is encoded after some of the preceding text,
        whose ids are then dropped, so that a tokenizer which marks the start of a text does not mark each part.
        A text with no end of a word before `LONGEST_PART` is cut anyway, which may change a few ids there."""
        parts, start = [], 0
        while start < len(text):
            word_end = _WORD_END.search(text, start + PART, start + LONGEST_PART)
            end = word_end.start() if word_end else start + LONGEST_PART
            before = text[max(0, start - _CONTEXT) : start]
            context, ids = self._encode([before, before + text[start:end]])
            if np.array_equal(ids[: len(context)], context):
                parts.append(ids[len(context) :].astype(np.uint32))
            else:
                parts.append(self._encode([text[start:end]])[0].astype(np.uint32))
            start = end
        return np.concatenate(parts)


def tokenizer_json(store: Store, spec: TokenizerSpec) -> bytes:
    """The tokenizer's original file, with any tokens that only its settings added. One that 1.0 saves again would
    not load in 0.23."""
    return TOKENIZERS.read(store, spec.id)


@functools.lru_cache(maxsize=2)
def load_tokenizer(store: Store, spec: TokenizerSpec) -> Tokenizer:
    return Tokenizer(tokenizer_json(store, spec), {spec.eos, spec.start})


def use_one_thread() -> None:
    """Limits the library to one thread, since there is a worker for each core."""
    if FAST and tokenizers.get_max_threads() != 1:
        tokenizers.set_max_threads(1)


BUILTIN = Path(__file__).with_name("builtin-4k.json")


class TokenizerFiles(NamedTuple):
    json: bytes
    settings: dict[str, Any]
    """Its tokenizer_config.json, with the chat template and the added tokens that have files of their own."""
    declared: dict[str, Any]
    """EOS and BOS: as the settings spell them, or the ids that a ddpipe checkpoint was trained with."""


def find_tokenizer(data: Data, earlier: TokenizerSpec | None = None) -> tuple[TokenizerSpec, bytes]:
    """`earlier` is the tokenizer of a run that is continued. It is kept if it is these files taken literally: with the
    EOS that they declare, and only the tokens of tokenizer.json. Runs that began that way must go on that way."""
    name, (json, settings, declared) = data.tokenizer, tokenizer_files(data.tokenizer)
    if not isinstance(eos := _first(data.eos, declared["eos"]), int | str | None):
        raise UserError(
            f"{name}'s tokenizer_config.json gives eos_token as {eos!r:.100}, which is not one token. "
            "Set data.eos to the EOS token, which ends a text."
        )
    bos = _first(data.bos, declared["bos"])
    with suppress(UserError):
        if earlier and earlier == _describe(name, json, eos, bos):
            return earlier, json
    _parse(name, json)
    try:
        json = with_added_tokens(json, settings, (eos, bos))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"data.tokenizer: the added tokens that {name} lists are not readable: {error!r}") from None
    if data.eos is None and isinstance(eos, str):
        eos = end_of_document(eos, settings, lambda token: _parse(name, json).id_of(token) is not None)
    return _describe(name, json, eos, bos), json


def resolve_tokenizer(data: Data, store: Store, earlier: TokenizerSpec | None = None) -> TokenizerSpec:
    """Fetch the recipe's tokenizer and keep it in the store, where workers and later runs find it."""
    spec, json = find_tokenizer(data, earlier)
    if not store.exists(spec.key) or store.read(spec.key) != json:
        store.write(spec.key, json)
    _warn_if_slow()
    return spec


def _first(given: int | str | None, declared: int | str | None) -> int | str | None:
    return declared if given is None else given


@functools.cache
def _warn_if_slow() -> None:
    if not FAST:
        log.warning(
            f"tokenizers {LIBRARY_VERSION} is slow. Version 1.0 is many times faster, but transformers does not work "
            "with it. For a large corpus, run `ddpipe prepare` in an environment that has 1.0. Its tokens are reused."
        )


@functools.lru_cache(maxsize=1)
def _parse(name: str, json: bytes) -> Tokenizer:
    try:
        return Tokenizer(json)
    except Exception as error:  # the library raises no narrower kind
        raise UserError(f"data.tokenizer: {name} is not a readable tokenizer.json: {error}") from None


@functools.lru_cache(maxsize=4)
def _describe(name: str, json: bytes, eos: int | str | None, bos: int | str | None) -> TokenizerSpec:
    tokenizer = _parse(name, json)

    def id_for(setting: str, token: int | str) -> int:
        found = tokenizer.id_of(token) if isinstance(token, str) else token
        if found is None or not 0 <= found < tokenizer.vocab_size:
            raise UserError(f"data.{setting}: {name} has no token {token!r:.80}. Give one of its tokens or ids.")
        return found

    if eos is None:
        known = [token for token in WELL_KNOWN_EOS if tokenizer.id_of(token) is not None]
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
        eos=id_for("eos", eos),
        bos=None if bos is None else id_for("bos", bos),
        vocab_size=tokenizer.vocab_size,
    )


def tokenizer_files(name: str) -> TokenizerFiles:
    file = BUILTIN if name == "builtin-4k" else Path(name)
    if file.is_dir():
        file /= "tokenizer.json"
    elif not file.is_absolute() and not file.exists():
        file = _download(name)
    if not file.is_file():
        raise UserError(f"data.tokenizer: there is no {file}. Give a tokenizer.json, a hub name or builtin-4k.")
    if file.name != "tokenizer.json":
        return TokenizerFiles(file.read_bytes(), {}, declared_special_tokens({}))
    settings = _config(file.with_name("tokenizer_config.json"))
    if (template := file.with_name("chat_template.jinja")).is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8", errors="replace")
    if "added_tokens_decoder" not in settings:
        special = special_in(settings | _config(file.with_name("special_tokens_map.json")))
        added = _config(file.with_name("added_tokens.json")).items()
        settings["added_tokens_decoder"] = {
            str(id): {"content": text, "special": text in special} for text, id in added
        }
    declared = declared_special_tokens(settings)
    match _config(file.with_name("model.json")):
        case {"record": {"tokenizer": dict(stored)}}:  # a ddpipe checkpoint's
            declared |= stored
    return TokenizerFiles(file.read_bytes(), settings, declared)


def declared_special_tokens(settings: dict[str, Any]) -> dict[str, Any]:
    """Reads EOS and BOS from a tokenizer_config.json. Many name a `bos_token` that they never add, which is ignored."""
    added = settings.get("add_bos_token", str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"))
    return {
        "eos": content_of(settings.get("eos_token")),
        "bos": content_of(settings.get("bos_token")) if added else None,
    }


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

    repository, _, revision = name.partition("@")
    try:
        file = Path(hf_hub_download(repository, "tokenizer.json", revision=revision or None))
    except Exception as error:  # HTTP, offline and naming errors share no base class
        raise UserError(
            f"data.tokenizer: cannot get {name}'s tokenizer.json from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). Check the name, or give a local file or builtin-4k."
        ) from None
    for beside in ("tokenizer_config.json", "chat_template.jinja", "added_tokens.json", "special_tokens_map.json"):
        with suppress(EntryNotFoundError):
            hf_hub_download(repository, beside, revision=file.parent.name)  # the same commit, and so the same folder
    return file
