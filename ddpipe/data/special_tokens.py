"""What the files beside a tokenizer.json say about its special and added tokens.

`settings` is the content of a tokenizer_config.json.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

import orjson

WELL_KNOWN_EOS = (
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "<EOS_TOKEN>"),
    *("<｜end▁of▁sentence｜>", "[EOS]", "</s>"),
)
"""The tokens that end a document in pre-training. `</s>` is last, since some vocabularies have it as an HTML tag."""
_END_OF_TURN = re.compile(r"\W+(im_end|eo[tm](_id)?|end|return|(end_?of_?)?turn(_token)?)\W+", re.IGNORECASE)
_MARKUP = re.compile(r"[<\[](?!\W*(s|unk|pad|padding|mask|bos|cls|sep)\W*$).+", re.IGNORECASE)


def content_of(token: Any) -> Any:
    token = token[0] if isinstance(token, list) and len(token) == 1 else token
    return token.get("content") if isinstance(token, dict) else token


def special_in(settings: dict[str, Any]) -> list[Any]:
    """All the special tokens that the settings name."""
    lists = (settings.get(key) or [] for key in ("additional_special_tokens", "extra_special_tokens"))
    named = [value for key, value in settings.items() if key.endswith("_token")]
    return [content_of(token) for tokens in (named, *lists) for token in tokens]


def ends_turn(token: str) -> bool:
    """Whether a special token is named like the end of a chat turn."""
    return bool(_END_OF_TURN.fullmatch(token))


def end_of_document(eos: str, settings: dict[str, Any], has_token: Callable[[str], bool]) -> str:
    """An instruct model declares the token that ends a chat turn as its EOS. Ending documents with that would teach it
    to run on past its answers, so they end as they did in pre-training."""
    for_chat = ends_turn(eos) or eos in str(settings.get("chat_template") or "")
    return next(filter(has_token, WELL_KNOWN_EOS), eos) if for_chat and eos not in WELL_KNOWN_EOS else eos


def chat_markers(special: Collection[str]) -> list[str]:
    """Those of a tokenizer's special tokens that give a text structure, such as `<|im_start|>`."""
    return [token for token in special if token not in WELL_KNOWN_EOS and _MARKUP.fullmatch(token)]


def with_added_tokens(json: bytes, settings: dict[str, Any], needed: Collection[object]) -> bytes:
    """Adds the tokens that only `added_tokens_decoder` lists, with the ids that transformers gives them.

    Text is never encoded as a special token. So if the file lacks only such tokens, none of them `needed`, it is
    returned as it is and keeps its id.
    """
    if not (listed := settings.get("added_tokens_decoder")):
        return json
    config = _parsed(json)
    added, pieces = config.setdefault("added_tokens", []), config["model"]["vocab"]
    ids = {piece: id for id, (piece, _) in enumerate(pieces)} if isinstance(pieces, list) else dict(pieces)
    present = {token["content"] for token in added}
    missing = [listed[id] for id in sorted(listed, key=int) if listed[id]["content"] not in present]
    while missing and missing[-1].get("special") and ((last := missing[-1]["content"]) in ids or last not in needed):
        missing.pop()
    next_id = max([*ids.values(), *(token["id"] for token in added)]) + 1
    for token in missing:
        flags = {flag: bool(token.get(flag)) for flag in ("single_word", "lstrip", "rstrip", "special")}
        flags["normalized"] = token.get("normalized", not flags["special"])
        added.append({"id": ids.get(token["content"], next_id), "content": token["content"], **flags})
        next_id += token["content"] not in ids
    return orjson.dumps(config) if missing else json


def with_bos(json: bytes, token: str, id: int) -> bytes:
    """A tokenizer.json whose post-processor puts this token before every text, and adds no other."""
    config = _parsed(json)
    bos, first, second = (
        {kind: {"id": name, "type_id": 0}}
        for kind, name in (("SpecialToken", token), ("Sequence", "A"), ("Sequence", "B"))
    )
    template: dict[str, Any] = {"type": "TemplateProcessing", "single": [bos, first], "pair": [bos, first, bos, second]}
    template["special_tokens"] = {token: {"id": token, "ids": [id], "tokens": [token]}}
    old = config.get("post_processor") or {}
    offsets = [step for step in old.get("processors", [old]) if step.get("type") == "ByteLevel"]
    processor = {"type": "Sequence", "processors": [*offsets, template]} if offsets else template
    return orjson.dumps(config | {"post_processor": processor})


def without_post_processor(json: bytes) -> bytes:
    return orjson.dumps(_parsed(json) | {"post_processor": None})


def _parsed(json: bytes) -> dict[str, Any]:
    return dict(orjson.loads(json.removeprefix(b"\xef\xbb\xbf")))
