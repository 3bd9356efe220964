"""Reads and writes weights, in safetensors only: a checkpoint's, or those of a pretrained model."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.model import hub
from ddpipe.model.config import Base
from ddpipe.model.export import check_replaceable, export, regrouped
from ddpipe.model.huggingface import BY_HEAD, their_parts
from ddpipe.model.transformer import Transformer
from ddpipe.runs.manifest import TOKENIZER, is_checkpoint, read_manifest
from ddpipe.store.files import FORMAT, file_id, replacing


def write_part(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes one rank's shards atomically."""
    with replacing(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode  # safetensors would make the file private to its owner
        try:
            save_file(tensors, scratch, {"ddpipe_format": str(FORMAT)})
        except Exception as error:  # safetensors reports a full disk with an exception type of its own
            raise OSError(str(error)) from error
        scratch.chmod(mode)


def read_parts(paths: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    """Yields unsharded tensors, one at a time, from the files of all ranks' shards."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in paths]
        for name in files[0].keys():  # noqa: SIM118 (not a dict)
            yield name, torch.cat([file.get_tensor(name) for file in files])


def _checked(folder: Path, prefix: str) -> list[Path]:
    manifest = read_manifest(folder)
    for name in manifest.named(prefix):
        if file_id(folder / name) != manifest.files[name]:
            raise UserError(f"{folder / name} is missing or damaged. Use another checkpoint.")
    return [folder / name for name in manifest.named(prefix)]


def load_weights(folder: Path) -> dict[str, Tensor]:
    return dict(read_parts(_checked(folder, "weights")))


def load_model(folder: Path) -> tuple[Transformer, TokenizerSpec, bytes]:
    """Loads a checkpoint's model on the CPU in fp32, with its tokenizer's special tokens and original file."""
    manifest = read_manifest(folder)
    with torch.device("meta"):
        model = Transformer(manifest.config)
    model.load_state_dict(load_weights(folder), assign=True)
    return model.eval(), manifest.tokenizer, _checked(folder, TOKENIZER)[0].read_bytes()


# Older models saved their rotary frequencies and masks, and a router with one expert has nothing to choose.
_WITHOUT_EFFECT = ("rotary_emb.inv_freq", "attention.bias", "attention.masked_bias", "mlp.gate.weight")


def pretrained_weights(name: str) -> dict[str, Tensor]:
    """The weights of a hub model, a folder or a checkpoint, under our names and in the precision stored."""
    if is_checkpoint(name):
        return load_weights(Path(name))
    config = hub.hub_config(name)
    stored: dict[str, Tensor] = {}
    for path in hub.weight_files(name):
        try:
            stored |= load_file(path)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}); copy or download it again") from None
    [head_name], [table_name] = (their_parts(config, f"{ours}.weight", 0) for ours in ("head", "embedding"))
    if "lm_head.weight" in stored:  # transformers also accepts this name for GPT-NeoX's output head
        stored[head_name] = stored.pop("lm_head.weight")
    if config.tied and head_name in stored:
        head = stored.pop(head_name)
        if not torch.equal(head, stored.setdefault(table_name, head)):
            raise UserError(f"{name} has a head of its own; set tie_word_embeddings to false in its config.json")

    def take(part: str, shape: tuple[int, ...]) -> Tensor:
        if part not in stored or stored[part].shape != shape:
            raise UserError(f"{name} has no weight {part} of the shape {shape}, which its config.json requires")
        weight = stored.pop(part)
        return regrouped(weight, config.heads, 3) if BY_HEAD in part else weight

    with torch.device("meta"):
        shapes = {ours: weight.shape for ours, weight in Transformer(config).state_dict().items()}
    weights = {
        ours: torch.cat([take(part, (rows, *shape[1:])) for part, rows in their_parts(config, ours, shape[0]).items()])
        for ours, shape in shapes.items()
    }
    if unused := [part for part in stored if not part.endswith(_WITHOUT_EFFECT)]:
        raise UserError(f"{name} has the weight {unused[0]}, which its config.json does not account for")
    return weights


def check_tokenizer(name: str, tokenizer_json: bytes) -> None:
    """Refuses token ids other than the model's. With those it would train without an error, as if from scratch."""
    expected = _vocabulary(hub.read_json(hub.need_file(name, "tokenizer.json")))
    if not expected.items() <= _vocabulary(json.loads(tokenizer_json)).items():
        raise UserError(
            f"the corpus was tokenized with another vocabulary than that of {name}. "
            "Remove data.tokenizer, so that the model's own is used."
        )


def _vocabulary(tokenizer: dict[str, Any]) -> dict[str, int]:
    pieces = tokenizer["model"]["vocab"]
    if isinstance(pieces, list):  # a unigram model lists its pieces with their scores
        pieces = {piece: number for number, (piece, _) in enumerate(pieces)}
    return dict(pieces) | {token["content"]: token["id"] for token in tokenizer.get("added_tokens", [])}


def export_checkpoint(
    checkpoint: Path, folder: Path, dtype: str = "float32", card: str | None = None, base: Base | None = None
) -> dict[str, Any]:
    """Exports a checkpoint. `base` is for a continued model whose checkpoint does not record its base model."""
    check_replaceable(folder)
    model, spec, tokenizer_json = load_model(checkpoint)
    model.config = model.config.model_copy(update={"base": model.config.base or base})
    return export(model, spec, tokenizer_json, folder, dtype, card)
