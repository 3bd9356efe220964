"""Builds, loads and saves a causal language model of transformers. No remote code is run, and no pickle is read."""

import functools
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig, TransformersSpec
from ddpipe.model.hub import files_of
from ddpipe.model.transformers_lm.config import PREFIX, settings_of

transformers.logging.disable_progress_bar()


@contextmanager
def explained(name: str, action: str = "load") -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # each architecture validates its settings in its own way
        cause = " ".join((str(error).strip() or repr(error)).split())[:300]
        raise UserError(f"transformers cannot {action} {name} as a causal language model: {cause}") from None


def _parsed(settings: Mapping[str, Any]) -> Any:
    """Through a file, since only then does transformers decode infinities and rename old architectures."""
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(settings))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def empty_network(settings: Mapping[str, Any]) -> Any:
    """A model whose parameters are on the meta device. Its buffers, such as RoPE's frequencies, have their values."""

    def on_meta(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"), weight.requires_grad)

    with torch.device("cpu"), register_module_parameter_registration_hook(on_meta):
        return transformers.AutoModelForCausalLM.from_config(
            _parsed(settings), dtype=torch.float32, trust_remote_code=False
        )


def blocks_of(network: nn.Module) -> nn.ModuleList:
    lists = (module for module in network.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=_size)


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@functools.cache
def specify(config_json: str, name: str) -> TransformersSpec:
    """The complete settings of a config.json's text model, and its sizes."""
    values = json.loads(config_json)
    if values["model_type"] not in transformers.CONFIG_MAPPING:
        remedy = "ddpipe runs no remote code" if "auto_map" in values else "a newer transformers may have it"
        raise UserError(
            f"{name} has the architecture {values['model_type']}, which transformers {transformers.__version__} lacks; "
            f"{remedy}"
        )
    with explained(name):
        settings = json.loads(_parsed(values).get_text_config().to_json_string(use_diff=False))
        for key in ("quantization_config", "auto_map", "_name_or_path"):
            settings.pop(key, None)
        network = empty_network(settings)
    settings["architectures"] = [type(network).__name__]
    blocks, routed = blocks_of(network), settings.get("num_experts_per_tok") or 0
    active = sum(
        weight[0].numel() * routed if routed and weight.ndim == 3 and "experts" in part else weight.numel()
        for part, weight in blocks.named_parameters()
    )
    return TransformersSpec(
        settings=settings, parameters=_size(network), block_parameters=_size(blocks), active_parameters=active
    )


def located(name: str) -> dict[str, Any]:
    """The arguments of any `from_pretrained`, for a folder or a hub model."""
    model, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    return {"pretrained_model_name_or_path": model, "revision": revision or None, "trust_remote_code": False}


def load_pretrained(name: str, dtype: torch.dtype | str = "auto", auto_class: Any = None, **options: Any) -> Any:
    """Loads a model on the CPU."""
    with explained(name):
        network, loading = (auto_class or transformers.AutoModelForCausalLM).from_pretrained(
            **located(name), dtype=dtype, output_loading_info=True, **options
        )
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"{name} lacks the weight {missing[0]}, which transformers would fill with random values")
    return network


def text_weights(name: str, values: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Tensor]:
    """The state dict of a pretrained model's text model, whose `settings` are part of the config.json's `values`."""
    if quantized := values.get("quantization_config"):
        values = values | {"quantization_config": quantized | {"dequantize": True}}
    config = _parsed(values)
    multimodal = "text_config" in values and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto_class = transformers.AutoModelForImageTextToText if multimodal else None
    whole = load_pretrained(name, auto_class=auto_class, config=config, use_safetensors=True)
    if not multimodal:
        return dict(whole.state_dict())
    text, weights = empty_network(settings), dict[str, Tensor]()
    paths = {module: path for path, module in text.named_modules()}
    for part in ("get_decoder", "get_output_embeddings"):
        weights |= getattr(whole, part)().state_dict(prefix=f"{paths[getattr(text, part)()]}.")
    return weights


def stock_model(config: ModelConfig, weights: Mapping[str, Tensor], dtype: torch.dtype) -> Any:
    """The unchanged transformers model. `weights` have our names, and lack a tied output head."""
    network = empty_network(settings_of(config))
    theirs = {name.removeprefix(PREFIX): weight.to(dtype) for name, weight in weights.items()}
    network.load_state_dict(theirs, strict=False, assign=True)
    network.tie_weights()
    assert not any(weight.is_meta for weight in network.parameters())
    return network.eval()


def save_weights(network: Any, path: Path) -> None:
    """Writes one safetensors file, with the names and the layout that the architecture is published in."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        network.generation_config = transformers.GenerationConfig()  # it is validated on saving, and is not kept
        network.save_pretrained(folder, max_shard_size=2**62)
        (Path(folder) / "model.safetensors").rename(path)


def names_in_base(config: ModelConfig, name: str) -> list[str]:
    """The names of one of our weights in what `AutoModelForCausalLM` loads for the base model, which may be
    multimodal. A tied embedding has two."""
    assert config.transformers and config.base
    text, base = _networks(json.dumps(config.transformers.settings), files_of(config.base)["config.json"])
    name, ours = name.removeprefix(PREFIX), _decoder_path(text)
    weight = base.get_parameter(_decoder_path(base) + name.removeprefix(ours) if name.startswith(ours) else name)
    return [theirs for theirs, other in base.named_parameters(remove_duplicate=False) if other is weight]


@functools.cache
def _networks(*configs: str | bytes) -> list[Any]:
    return [empty_network(json.loads(config)) for config in configs]


def _decoder_path(network: Any) -> str:
    return next(f"{path}." for path, module in network.named_modules() if module is network.get_decoder())
