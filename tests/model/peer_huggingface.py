"""Run where transformers imports, once for all of test_huggingface.py. Prints what it finds, as JSON."""

import json
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.huggingface import difference, imported
from ddpipe.data.tokenizer import BUILTIN
from ddpipe.model.rope import Rope
from ddpipe.recipe import Site, parse_recipe
from ddpipe.runs.weights import export_checkpoint as export
from ddpipe.runs.weights import load_model
from tests.eval.helpers import checkpoint_in
from tests.train.runs import train

ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, **ORIGINAL}
MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True, "head_dim": 24}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e4}}),
    "yarn": ("llama", {"rope_parameters": YARN}),
    "llama3": (
        "llama",
        {"rope_parameters": YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "mistral": ("mistral", {"sliding_window": 512, "head_dim": 24}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "sliding_window": 8}),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2, "pad_token_id": None}),
    "olmo2": ("olmo2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "sequential-neox": (
        "gpt_neox",
        {"use_parallel_residual": False, "rope_parameters": YARN | {"partial_rotary_factor": 0.5}},
    ),
}
RESHAPED = {"heads": 8, "kv_heads": 2, "head_size": 8, "tied": True}
SHAPE = {"vocab_size": 4096, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}

folder, found = Path(sys.argv[1]), {}
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_file=str(BUILTIN), eos_token="<|endoftext|>", bos_token="a", model_max_length=256
)
tokenizer.chat_template = "{{ messages[0].content }}!"
torch.manual_seed(0)
site = Site(workspace=folder / "workspace")
for name, (kind, options) in MODELS.items():
    shape = {key: value for key, value in SHAPE.items() if kind != "gpt_neox" or key != "num_key_value_heads"}
    config = transformers.AutoConfig.for_model(kind, **shape, **options, initializer_range=0.15, eos_token_id=[0, 2])
    theirs = transformers.AutoModelForCausalLM.from_config(config)
    for weight in theirs.parameters():  # gains of 1 and biases of 0 would hide a mix-up
        weight.data += 0.2 * torch.randn_like(weight) * (weight.ndim == 1)
    theirs.generation_config.update(do_sample=True, temperature=0.6)
    theirs.bfloat16().save_pretrained(folder / name, max_shard_size="1GB" if name == "tied" else "600KB")
    tokenizer.save_pretrained(folder / name)
    ours = imported(folder / name)
    found[f"import {name}"] = difference(ours, folder / name, 256, last=256)
    found[f"count {name}"] = [ours.config.parameters, theirs.num_parameters()]
    recipe = {
        "data": {"sources": [{"path": sys.argv[2]}], "holdout": 0},
        "model": {"from_pretrained": str(folder / name), "rope_base": 70_000},
        "layout": {"min_length": 256, "max_length": 512},
        "schedule": {"tokens_per_step": 512, "steps": 2, "mixture": "equal"},
        "train": {"lr": 0.01, "optimizer": "muon" if "neox" in name else "adamw"},
    }
    checkpoint = found[f"checkpoint {name}"] = train(parse_recipe(recipe), site).checkpoint
    export(checkpoint, folder / f"{name}-export")
    trained = load_model(checkpoint)[0]
    found[f"export {name}"] = difference(trained, folder / f"{name}-export", 512, last=512)
    found[f"moved {name}"] = all((a != b).any() for a, b in zip(ours.parameters(), trained.parameters(), strict=True))

for name, length, changes in [
    ("paper", 8192, {}),
    ("no-qk-norm", 256, {"qk_norm": False}),
    ("reshaped", 256, RESHAPED),
    ("as-qwen3", 256, RESHAPED | {"family": "qwen3", "norm": "rms", "per_head_norm": True}),
]:
    checkpoint = checkpoint_in(folder / name, length, vocab_size=4100, **changes)
    export(checkpoint, folder / f"{name}-export")
    found[f"export {name}"] = difference(load_model(checkpoint)[0], folder / f"{name}-export", length)

unscaled = imported(folder / "linear")
unscaled.rope = Rope(unscaled.config.model_copy(update={"rope_scaling": None}))
found["unscaled"] = difference(unscaled, folder / "linear", 256)

exported = transformers.AutoTokenizer.from_pretrained(folder / "tied-export")
found["ids"] = [
    transformers.AutoTokenizer.from_pretrained(folder / f"{name}-export")("Hello, world").input_ids
    for name in ("tied", "paper")
]
found["chat"] = exported.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
paper = transformers.pipeline("text-generation", str(folder / "paper-export"))
found["text"] = paper("Hello, world", max_new_tokens=5, do_sample=False)[0]["generated_text"]
print(json.dumps(found, default=str))
