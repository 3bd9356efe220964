"""Reads and writes weights, in safetensors only: a checkpoint's, or those of a pretrained model."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.errors import UserError
from ddpipe.model import adapter, hub
from ddpipe.model.config import Base, ModelConfig
from ddpipe.model.export import check_replaceable, export, regrouped
from ddpipe.model.factory import build_model
from ddpipe.model.huggingface import BY_HEAD, their_parts, to_transformers
from ddpipe.model.lora import merged
from ddpipe.model.protocol import TrainableModel
from ddpipe.model.side_files import config_of
from ddpipe.model.transformer import Transformer
from ddpipe.model.transformers_lm.config import need_transformers
from ddpipe.runs.base_weights import check_base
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


def trained_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yields what a checkpoint itself holds."""
    return read_parts(_checked(folder, "weights"))


def _checkpoint_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    if not (lora := read_manifest(folder).lora):
        return trained_weights(folder)
    check_base(lora.base)
    return merged(stream_weights(lora.base.name), dict(trained_weights(folder)), lora.alpha, lora.transposed)


def load_weights(folder: Path) -> dict[str, Tensor]:
    """All weights of a checkpoint's model. LoRA adapters are merged into their base."""
    return dict(_checkpoint_weights(folder))


def load_model(folder: Path) -> tuple[TrainableModel, TokenizerSpec, bytes]:
    """Loads a checkpoint's model on the CPU in fp32, with its tokenizer's special tokens and original file."""
    manifest = read_manifest(folder)
    with torch.device("meta"):
        model = build_model(manifest.config)
    model.load_state_dict(load_weights(folder), assign=True)
    return model.eval(), manifest.tokenizer, tokenizer_file(folder)


def tokenizer_file(folder: Path) -> bytes:
    return _checked(folder, TOKENIZER)[0].read_bytes()


# Older models saved their rotary frequencies and masks, and a router with one expert has nothing to choose.
_WITHOUT_EFFECT = ("rotary_emb.inv_freq", "attention.bias", "attention.masked_bias", "mlp.gate.weight")


def pretrained_weights(name: str) -> dict[str, Tensor]:
    return dict(stream_weights(name))


def stream_weights(name: str) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights of a hub model, a folder or a checkpoint, under our names and in the precision stored.

    Nothing is read until the first is asked for, and only one is in memory at a time, unless transformers loads them.
    """
    if is_checkpoint(name):
        yield from _checkpoint_weights(Path(name))
    elif (config := hub.hub_config(name)).transformers:
        need_transformers(name)
        from ddpipe.model.transformers_lm.model import loaded_weights

        yield from loaded_weights(name, config).items()
    else:
        yield from _built_in_weights(name, config)


def _stored_tensors(name: str) -> dict[str, Callable[[], Tensor]]:
    """A reader for each tensor. It maps the file anew, so that the pages of earlier tensors do not stay resident."""

    def read(path: Path, part: str) -> Tensor:
        with safe_open(path, "pt") as file:
            return cast(Tensor, file.get_tensor(part))

    stored: dict[str, Callable[[], Tensor]] = {}
    for path in hub.weight_files(name):
        try:
            with safe_open(path, "pt") as file:
                stored |= {part: partial(read, path, part) for part in file.keys()}  # noqa: SIM118 (not a dict)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({error}); copy or download it again") from None
    return stored


def _built_in_weights(name: str, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    stored = _stored_tensors(name)
    [head_name], [table_name] = (their_parts(config, f"{ours}.weight", 0) for ours in ("head", "embedding"))
    if "lm_head.weight" in stored:  # transformers also accepts this name for GPT-NeoX's output head
        stored[head_name] = stored.pop("lm_head.weight")
    if config.tied and head_name in stored:
        head = stored.pop(head_name)
        if not torch.equal(head(), stored.setdefault(table_name, head)()):
            raise UserError(f"{name} has a head of its own; set tie_word_embeddings to false in its config.json")

    def take(part: str, shape: tuple[int, ...]) -> Tensor:
        if part not in stored or (weight := stored.pop(part)()).shape != shape:
            raise UserError(f"{name} has no weight {part} of the shape {shape}, which its config.json requires")
        return regrouped(weight, config.heads, 3) if BY_HEAD in part else weight

    with torch.device("meta"):
        shapes = {ours: weight.shape for ours, weight in Transformer(config).state_dict().items()}
    for ours, shape in shapes.items():
        parts = their_parts(config, ours, shape[0])
        yield ours, torch.cat([take(part, (rows, *shape[1:])) for part, rows in parts.items()])
    if unused := [part for part in stored if not part.endswith(_WITHOUT_EFFECT)]:
        raise UserError(f"{name} has the weight {unused[0]}, which its config.json does not account for")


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


def export_adapter(checkpoint: Path, folder: Path, dtype: str = "float32") -> list[str]:
    """Exports a LoRA checkpoint for peft, and returns warnings. The base's weights are not read."""
    manifest = read_manifest(checkpoint)
    if not (lora := manifest.lora):
        raise UserError(f"{checkpoint} was not trained with `train.weights: lora`, so it has no adapter to export")
    adapter.check_replaceable(folder)
    config, (base, _, revision) = manifest.config, lora.base.name.partition("@")
    if Path(lora.base.name).is_absolute():
        base, revision = lora.base.name, ""
    tensors, modules = adapter.to_peft(config, dict(trained_weights(checkpoint)))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "fan_in_fan_out": bool(lora.transposed),
        **modules,
    }
    model_config, warnings = None, []
    if lora.extends_context:
        model_config = to_transformers(config, original := config_of(config.base) if config.base else {})
        if "text_config" in original:  # the adapter is loaded on the whole multimodal model
            model_config = original | {"text_config": model_config}
        warnings.append(
            "The adapter was trained with another context length or RoPE settings, which peft does not apply. Load its "
            f'base with `config=AutoConfig.from_pretrained("{folder / adapter.MODEL_CONFIG}")`.'
        )
    if is_checkpoint(base):
        warnings.append(f"The adapter's base is a ddpipe checkpoint. Export {base} too, and load the adapter on that.")
    adapter.write_adapter(folder, tensors, settings, model_config, dtype)
    return warnings
