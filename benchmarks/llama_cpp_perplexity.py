"""Perplexity of exports in llama.cpp, against that of their checkpoints in ddpipe. Needs transformers.

python benchmarks/llama_cpp_perplexity.py CORPUS "python convert_hf_to_gguf.py" LLAMA_CPP_BIN [--only NAME ...]

Pythia needs a converter that runs on transformers 4, and builtin-4k one that knows it, so they run only if named.
Each model is trained briefly, exported, converted in fp32, and scored on Python's help topics. ddpipe scores as
`llama-perplexity` does: the second half of each chunk, whose first token is replaced by BOS if the model has one.
The manual's figure is from llama.cpp's build 9222, with the converter of its commit 7d442abf.
"""

import argparse
import json
import math
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from huggingface import TEXT, trained

from ddpipe.data.tokenizer import Tokenizer
from ddpipe.runs.weights import load_model

LENGTH, CHUNKS = 512, 4


def recipe(steps, tokenizer=None, length=128, **model):
    return {
        "data": {"tokenizer": tokenizer} if tokenizer else {},
        "model": model,
        "layout": {"min_length": length, "max_length": length},
        "schedule": {"tokens_per_step": length, "steps": steps},
    }


PYTHIA, SMOLLM = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M"
YARN = {"rope_type": "yarn", "factor": 4}
MODELS = {
    "default": recipe(100, PYTHIA, LENGTH, preset="tiny"),
    "paper": recipe(100, PYTHIA, LENGTH, preset="tiny", architecture="paper"),
    "builtin-4k": recipe(100, "builtin-4k", LENGTH, preset="tiny"),
    "smollm2": recipe(8, from_pretrained=SMOLLM, rope_base=500_000),
    "smollm2-yarn": recipe(8, from_pretrained=SMOLLM, rope_scaling=YARN),
    "pythia": recipe(8, from_pretrained=PYTHIA, rope_base=100_000),
    "pythia-yarn": recipe(8, from_pretrained=PYTHIA, rope_scaling=YARN),
}


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout + done.stderr


@torch.no_grad()
def ours(checkpoint, text):
    """The perplexity, and the text's ids."""
    model, spec, tokenizer_json = load_model(checkpoint)
    bos = [spec.start] if spec.bos is not None or not model.config.pretrained else []
    ids, losses = [*bos, *map(int, Tokenizer(tokenizer_json).encode([text])[0])], []
    for chunk in torch.tensor(ids[: CHUNKS * LENGTH]).view(CHUNKS, LENGTH):
        inputs = torch.tensor([[*bos, *chunk[len(bos) :]]])
        logits = model.logits(model.hidden_states(inputs)[0, LENGTH // 2 : -1])
        losses.append(torch.nn.functional.cross_entropy(logits, chunk[LENGTH // 2 + 1 :]).item())
    return math.exp(sum(losses) / CHUNKS), ids


def theirs(programs, gguf, text_file, *flags):
    given = "-m", gguf, "-f", text_file, "--no-escape"
    in_fp32 = "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    sizes = "-c", LENGTH, "-b", LENGTH, "--chunks", CHUNKS, "-t", torch.get_num_threads()
    scores = output_of(programs / "llama-perplexity", *given, *in_fp32, *sizes, *flags)
    ids = output_of(programs / "llama-tokenize", *given, "--ids", "--log-disable")
    return float(re.search(r"Final estimate: PPL = ([\d.]+)", scores)[1]), json.loads(ids.splitlines()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("converter", type=shlex.split, help="the command that runs llama.cpp's converter")
    parser.add_argument("programs", type=Path, help="the folder of llama-perplexity and llama-tokenize")
    parser.add_argument("--only", nargs="+", choices=MODELS, default=["default", "paper", "smollm2", "smollm2-yarn"])
    parser.add_argument("--keep", type=Path, help="a folder to keep the models in")
    options, text = parser.parse_args(), TEXT[: 8 * CHUNKS * LENGTH].strip()
    with tempfile.TemporaryDirectory() as scratch:
        (text_file := (folder := options.keep or Path(scratch)) / "text.txt").write_text(text)
        for name in options.only:
            checkpoint, export = trained(folder / name, options.corpus, "--llama-cpp", **MODELS[name])
            gguf = folder / f"{name}.gguf"
            output_of(*options.converter, export["path"], "--outtype", "f32", "--outfile", gguf)
            expected, ids = ours(checkpoint, text)
            advised = re.findall(r"Run llama\.cpp with (.*?)\.(?:\n|$)", "\n".join(export["warnings"]))
            for flags in ["", *advised]:
                found, their_ids = theirs(options.programs, gguf, text_file, *flags.split())
                same = "the same ids" if ids == their_ids else "other ids"
                print(f"| {name} {flags} | {expected:.4f} | {found:.4f} | {same} |", flush=True)


if __name__ == "__main__":
    main()
