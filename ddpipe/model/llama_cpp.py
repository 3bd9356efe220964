"""What llama.cpp and its converter would refuse in an export, or compute differently, each with its remedy."""

import math
from collections.abc import Iterator
from pathlib import Path

from ddpipe.data.special_tokens import with_bos, without_post_processor
from ddpipe.data.tokenizer import Tokenizer, TokenizerSpec
from ddpipe.model.config import ModelConfig
from ddpipe.model.context_length import original_length
from ddpipe.model.hub import read_json
from ddpipe.store.files import Store

_TOKENIZER, _LLAMAS = "tokenizer.json", ("llama", "mistral")
_DEFAULT_BASE = 10_000
_SMALLEST_KNOWN_VOCABULARY = 30_000
"""The converter lists published models' tokenizers. A smaller one, such as `builtin-4k`, is somebody's own."""


def only_declare_bos(folder: Path, spec: TokenizerSpec) -> None:
    """The converter knows a tokenizer by the ids that transformers gives a text, BOS included. So a BOS token that an
    export adds is taken out of tokenizer.json. llama.cpp still adds it, since tokenizer_config.json declares it."""
    if _export_adds_bos(json := (folder / _TOKENIZER).read_bytes(), spec):
        Store(str(folder.resolve())).write(_TOKENIZER, without_post_processor(json))


def _export_adds_bos(json: bytes, spec: TokenizerSpec) -> bool:
    """This export may have added it, or the one that its model was continued from."""
    return json == with_bos(json, Tokenizer(json).token_of(spec.start) or "", spec.start)


def obstacles(config: ModelConfig, spec: TokenizerSpec, folder: Path) -> Iterator[str]:
    json = (folder / _TOKENIZER).read_bytes()
    if read_json(folder / _TOKENIZER)["model"].get("byte_fallback"):  # such a tokenizer comes from SentencePiece
        if config.model_type not in _LLAMAS and not (folder / "tokenizer.model").exists():
            yield (
                "llama.cpp's converter reads this tokenizer only from its tokenizer.model, and only for some "
                "architectures, among them qwen3. Copy that file into the export."
            )
    elif spec.vocab_size < _SMALLEST_KNOWN_VOCABULARY:
        yield (
            "If you will use llama.cpp: its converter accepts only the published tokenizers that it lists. Train with "
            "one of those, such as EleutherAI/pythia-70m. Or, for builtin-4k and others that split text as GPT-2 "
            'does, make the converter\'s get_vocab_base_pre return "gpt-2".'
        )
    elif _export_adds_bos(json, spec):
        yield (
            "llama.cpp's converter will not recognize this tokenizer, since it now adds the model's BOS token. "
            "To convert to GGUF, export with --llama-cpp."
        )
    if config.transformers:  # how llama.cpp runs the other architectures has not been studied
        return
    if config.model_type == "olmoe" and config.kv_heads * config.head_size != config.width:
        yield (
            "llama.cpp cannot load the paper's architecture with fewer model.kv_heads than heads. "
            "Train with `model.architecture: qwen3`."
        )
    if config.model_type == "gpt_neox":
        yield "llama.cpp's converter misses GPT-NeoX's rotary_pct under transformers 5. Run it with transformers 4."
    yield from _on_rope(config)


def _on_rope(config: ModelConfig) -> Iterator[str]:
    scaling, family = config.rope_scaling or {}, config.model_type
    kind, retrain = scaling.get("rope_type"), "Train with model.rope_base, or with plain yarn or linear scaling."
    if family == "gpt_neox":
        flags = [f"--rope-freq-base {config.rope_base:.0f}"] * (config.rope_base != _DEFAULT_BASE)
        if kind in ("linear", "yarn"):
            flags += [f"--rope-scaling {kind} --rope-scale {scaling['factor']:g}"]
            flags += [f"--yarn-orig-ctx {original_length(config)}"] * (kind == "yarn")
        if flags:
            yield f"llama.cpp's converter drops GPT-NeoX's RoPE settings. Run llama.cpp with {' '.join(flags)}."
    if kind == "longrope":
        yield f"llama.cpp applies LongRoPE's factors only for some architectures. {retrain}"
    if kind == "llama3" and family not in _LLAMAS:
        yield f"llama.cpp applies llama3 RoPE scaling only to Llama and Mistral, and not to {family}. {retrain}"
    if kind == "yarn":
        plain: dict[str, float] = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0}
        plain |= {"attention_factor": 1 + 0.1 * math.log(max(1, scaling["factor"]))}
        if ignored := [key for key, value in plain.items() if abs(scaling.get(key, value) - value) > 1e-3]:
            yield f"llama.cpp does not apply YaRN's {', '.join(ignored)} from a model's file. {retrain}"
    if config.no_rope != (tuple(range(3, config.layers, 4)) if family == "smollm3" else ()):
        yield "llama.cpp leaves RoPE out of every fourth layer of SmolLM3, unlike this model. Use transformers for it."
