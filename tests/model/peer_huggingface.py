"""Run where transformers imports, once for all of test_huggingface.py. Prints what it finds, as JSON."""

import json
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.huggingface import difference, imported
from ddpipe.data.tokenizer import BUILTIN
from ddpipe.model.rope import Rope
from ddpipe.runs.weights import export_checkpoint as export
from ddpipe.runs.weights import load_model
from tests.eval.helpers import checkpoint_in

ORIGINAL = {"original_max_position_embeddings": 64}
LLAMAS = {
    "tied": {"tie_word_embeddings": True, "head_dim": 24},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 5e4}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, **ORIGINAL}},
    "llama3": {
        "rope_parameters": {"rope_type": "llama3", "factor": 8.0, "rope_theta": 5e5, **ORIGINAL}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
}
RESHAPED = {"heads": 8, "kv_heads": 2, "head_size": 8, "tied": True}
SHAPE = {"vocab_size": 4096, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}

folder, found = Path(sys.argv[1]), {}
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(BUILTIN), eos_token="<|endoftext|>")
tokenizer.chat_template = "{{ messages[0].content }}!"
torch.manual_seed(0)
for name, options in LLAMAS.items():
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, **options, initializer_range=0.15))
    llama.bfloat16().save_pretrained(folder / name, max_shard_size="1GB" if name == "tied" else "600KB")
    tokenizer.save_pretrained(folder / name)
    ours = imported(folder / name)
    found[f"import {name}"] = difference(ours, folder / name, 256, last=256)
    checkpoint = checkpoint_in(folder / f"{name}-checkpoint", **ours.config.model_dump())
    export(checkpoint, folder / f"{name}-export")
    found[f"export {name}"] = difference(load_model(checkpoint)[0], folder / f"{name}-export", 256, last=256)

for name, length, changes in [
    ("paper", 8192, {}),
    ("no-qk-norm", 256, {"qk_norm": False}),
    ("reshaped", 256, RESHAPED),
]:
    checkpoint = checkpoint_in(folder / name, length, vocab_size=4100, **changes)
    export(checkpoint, folder / f"{name}-export")
    found[f"export {name}"] = difference(load_model(checkpoint)[0], folder / f"{name}-export", length)

unscaled = imported(folder / "linear")
unscaled.rope = Rope(unscaled.config.model_copy(update={"rope_scaling": None}))
found["unscaled"] = difference(unscaled, folder / "linear", 256)

exported = transformers.AutoTokenizer.from_pretrained(folder / "tied-export")
found["ids"] = exported("Hello, world").input_ids
found["chat"] = exported.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
paper = transformers.pipeline("text-generation", str(folder / "paper-export"))
found["text"] = paper("Hello, world", max_new_tokens=5, do_sample=False)[0]["generated_text"]
print(json.dumps(found))
