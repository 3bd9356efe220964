"""Run where peft imports, once for all of test_adapter.py. Prints how far its logits are from ours, as JSON."""

import json
import sys
from pathlib import Path

import peft
import torch
import transformers

from ddpipe.data.tokenizer import BUILTIN
from ddpipe.recipe import Site, parse_recipe
from ddpipe.runs.weights import export_adapter, export_checkpoint, load_model
from tests.train.runs import train

YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 2}}
CASES = {
    "llama": ("llama", {"num_key_value_heads": 2}, {}),
    "tied": ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True}, YARN),
    "qwen2": ("qwen2", {"num_key_value_heads": 2}, {"rope_base": 70_000}),
    "qwen3": ("qwen3", {"num_key_value_heads": 2, "head_dim": 32}, YARN),
    "gpt_neox": ("gpt_neox", {}, {"rope_base": 70_000}),
}
SHAPE = {"vocab_size": 4096, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "max_position_embeddings": 64, "initializer_range": 0.15}

folder, found, load = Path(sys.argv[1]), {}, transformers.AutoModelForCausalLM.from_pretrained
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(BUILTIN), eos_token="<|endoftext|>")
torch.manual_seed(0)
for name, (kind, options, positions) in CASES.items():
    base, adapter, merged, length = folder / name, folder / "adapter", folder / "merged", 128 if positions else 64
    config = transformers.AutoConfig.for_model(kind, **SHAPE, **options, eos_token_id=0)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(base)
    tokenizer.save_pretrained(base)
    recipe = {
        "data": {"sources": [{"path": sys.argv[2]}], "holdout": 0},
        "model": {"from_pretrained": str(base), **positions},
        "layout": {"min_length": 64, "max_length": length},
        "schedule": {"tokens_per_step": 256, "steps": 3, "mixture": "equal"},
        "train": {"weights": "lora", "lora_rank": 4, "lr": 0.02, "precision": "fp32"},
    }
    checkpoint = train(parse_recipe(recipe), Site(workspace=folder / "workspace")).checkpoint
    export_adapter(checkpoint, adapter)
    export_checkpoint(checkpoint, merged)
    changed = {"config": transformers.AutoConfig.from_pretrained(adapter / "model_config.json")} if positions else {}
    models = {
        "base": load(base, dtype=torch.float32),
        "merged": load(merged),
        "adapter": peft.PeftModel.from_pretrained(load(base, dtype=torch.float32, **changed), adapter),
        "merged by peft": peft.PeftModel.from_pretrained(
            load(base, dtype=torch.float32, **changed), adapter
        ).merge_and_unload(),
    }
    with torch.no_grad():
        ours = load_model(checkpoint)[0](ids := torch.randint(4096, (2, length)))
        found[name] = {key: float((model(ids).logits - ours).abs().max()) for key, model in models.items()}
print(json.dumps(found))
