"""ddpipe's subclass of transformers' Trainer beside the plain one: one model, corpus, step size and longest length.

    PYTHONPATH=.venv/peers python benchmarks/trainer_integration.py CORPUS --length 4096

The model is a random Llama of width 128 and 2 layers, in fp32 with SDPA. Plain Trainer gets concatenated rows with no
document mask, which is its fastest packing. Times are the CPU time of one thread, without the first step.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import transformers

import ddpipe
from ddpipe.integrations.transformers import Trainer


def speed(trainer_class, folder, length, targets, **options):
    """Targets a second. `targets` has each step's."""
    ends = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.process_time())

    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=4096, max_position_embeddings=length, **sizes)
    settings = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(folder, use_cpu=True, **settings)
    trainer_class(transformers.LlamaForCausalLM(config), args, callbacks=[Clock()], **options).train()
    return sum(targets[1:]) / (ends[-1] - ends[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--length", type=int, default=4096, help="the longest, and the tokens of a step")
    parser.add_argument("--steps", type=int, default=32, help="on the decomposed plan. Packed steps are all alike")
    options = parser.parse_args()
    torch.set_num_threads(1)

    def recipe(kind, steps):
        return {
            "data": {"tokenizer": "builtin-4k", "holdout": 0, "sources": [options.corpus]},
            "layout": {"kind": kind, "min_length": 256, "max_length": options.length},
            "schedule": {"tokens_per_step": options.length, "steps": steps},
        }

    with tempfile.TemporaryDirectory() as folder:
        packed, decomposed = recipe("concat", 12), recipe("decompose", options.steps)
        rows = [{"input_ids": batch.inputs[0], "labels": batch.inputs[0]} for batch in ddpipe.batches(packed, folder)]
        targets = [options.length - 1] * len(rows)
        found = {"Plain, packed": speed(transformers.Trainer, folder, options.length, targets, train_dataset=rows)}
        for name, chosen in (("ddpipe's, packed", packed), ("ddpipe's, decomposed", decomposed)):
            targets = [batch.step_targets for batch in ddpipe.batches(chosen, folder)]
            found[name] = speed(Trainer, folder, options.length, targets, recipe=chosen, workspace=folder)
    print("| Trainer | Targets/s |\n|---|--:|", *(f"| {name} | {n:,.0f} |" for name, n in found.items()), sep="\n")


if __name__ == "__main__":
    main()
