"""The weights of a model to continue."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.model import hub
from ddpipe.model.huggingface import weight_names
from ddpipe.model.saved import load_weights

# Older Llamas saved their rotary frequencies, and a router with one expert has nothing to choose.
_WITHOUT_EFFECT = ("rotary_emb.inv_freq", "mlp.gate.weight")


def pretrained_weights(name: str) -> dict[str, Tensor]:
    """A hub model's, a folder's or a checkpoint's weights under our names, in the precision stored."""
    if hub.is_checkpoint(name):
        return load_weights(Path(name))
    config = hub.pretrained_config(name)
    stored: dict[str, Tensor] = {}
    for path in hub.weight_files(name):
        try:
            stored |= load_file(path)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}); copy or download it again") from None
    if config.tied and "lm_head.weight" in stored:
        head = stored.pop("lm_head.weight")
        if not torch.equal(head, stored.setdefault("model.embed_tokens.weight", head)):
            raise UserError(f"{name} has a head of its own; set tie_word_embeddings to false in its config.json")

    def take(part: str, shape: tuple[int, ...]) -> Tensor:
        if part not in stored or stored[part].shape != shape:
            raise UserError(f"{name} has no weight {part} of the shape {shape}, as its config.json needs")
        return stored.pop(part)

    weights = {
        ours: torch.cat([take(part, shape) for part, shape in parts.items()])
        for ours, parts in weight_names(config).items()
    }
    if unused := [part for part in stored if not part.endswith(_WITHOUT_EFFECT)]:
        raise UserError(f"{name} has the weight {unused[0]}, which its config.json has no place for")
    return weights


def check_tokenizer(name: str, tokenizer_json: bytes) -> None:
    """With other ids than it learnt, a model would train on without an error, as if from nothing."""
    own = _vocabulary(hub.read_json(hub.need_file(name, "tokenizer.json")))
    if not own.items() <= _vocabulary(json.loads(tokenizer_json)).items():
        raise UserError(
            f"the corpus was tokenized with another vocabulary than that of {name}. "
            "Remove data.tokenizer, so that the model's own is used."
        )


def _vocabulary(tokenizer: dict[str, Any]) -> dict[str, int]:
    pieces = tokenizer["model"]["vocab"]
    if isinstance(pieces, list):  # a unigram model lists its pieces with their scores
        pieces = {piece: number for number, (piece, _) in enumerate(pieces)}
    return dict(pieces) | {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}
