"""Logits against transformers, in fp32, after import and after export. Needs transformers.

python benchmarks/huggingface.py CORPUS [--lm-eval PATH_OF_LM_EVAL]

1. SmolLM2, as imported, and after a few steps of `ddpipe train` with a new RoPE base and `ddpipe export`.
2. The paper's model after training, at the last of 8,192 positions.
3. lm-evaluation-harness on that export, with a local task, against `ddpipe eval` on the checkpoint.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from ddpipe.data.tokenizer import Tokenizer
from ddpipe.model.transformer import Transformer
from ddpipe.runs.models import pretrained_config
from ddpipe.runs.weights import load_model, pretrained_weights

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-70m"
TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())


def ddpipe(*args):
    return json.loads(subprocess.check_output([sys.executable, "-m", "ddpipe", *map(str, args), "--json"]))


def imported(name):
    with torch.device("meta"):
        ours = Transformer(pretrained_config(str(name)))
    ours.load_state_dict(pretrained_weights(str(name)), assign=True)
    return ours.float()


@torch.no_grad()
def difference(ours, name, length, last=1):
    """The largest difference between our logits and those of transformers, at the last positions."""
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
    )
    assert not any(loading.values()), loading
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT[: 10 * length], verbose=False).input_ids
    tokens = torch.tensor([ids[:length]])
    assert tokens.shape[1] == length
    expected = theirs(tokens, logits_to_keep=last, use_cache=False).logits
    return (ours.logits(ours.hidden_states(tokens)[:, -last:]) - expected).abs().max().item()


def trained(folder, corpus, *flags, **sections):
    """A checkpoint and the JSON of its export, made as a user would."""
    folder.mkdir()
    data = {"sources": [{"path": str(corpus.resolve())}], "holdout": 0} | sections.pop("data", {})
    (folder / "recipe.yaml").write_text(json.dumps({"data": data, **sections}))
    checkpoint = ddpipe("train", folder / "recipe.yaml", "--workspace", folder / "workspace")["checkpoint"]
    return Path(checkpoint), ddpipe("export", checkpoint, folder / "export", "--dtype=float32", *flags)


def continued(name, folder, corpus, length=1024):
    original = imported(name)
    figures = {f"{name}, imported": difference(original, name, length, last=64)}
    checkpoint, export = trained(
        folder,
        corpus,
        model={"from_pretrained": name, "rope_base": 500_000},
        layout={"min_length": 64, "max_length": 128},
        schedule={"tokens_per_step": 128, "steps": 3},
    )
    ours = load_model(checkpoint)[0]
    change = (ours.blocks[3].down.weight - original.blocks[3].down.weight).abs().max()
    assert 0 < change < 1e-2 and ours.config.rope_base == 500_000, "training must start from the model"
    return figures | {f"{name}, trained and exported": difference(ours, export["path"], length, last=64)}


def harness(program, folder, checkpoint, export):
    """The largest difference in a choice's log-likelihood between the harness and `ddpipe eval`."""
    words = TEXT.split()
    records = [
        {"query": " ".join(words[n : n + 30]), "choices": [words[n + 30], words[n + 77]], "gold": 0}
        for n in range(0, 5000, 100)
    ]
    (folder / "local.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "local.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "query",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "local.yaml").write_text(json.dumps(task))
    command = [program, "--model", "hf", "--model_args", f"pretrained={export},dtype=float32"]
    command += ["--tasks", "local", "--include_path", folder, "--device", "cpu"]
    command += ["--log_samples", "--output_path", folder / "harness"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(folder), "PYTHONPATH": ""}
    subprocess.run(command, check=True, env=os.environ | offline, stdout=sys.stderr)
    ddpipe("eval", checkpoint, "--tasks", folder / "local.jsonl", "--out", folder / "ours", "--dtype=float32")

    [samples] = (folder / "harness").rglob("samples_local*.jsonl")
    theirs = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    ours = map(json.loads, (folder / "ours/examples/local.jsonl").read_text().splitlines())
    tokenizer = Tokenizer((checkpoint / "tokenizer.json").read_bytes())
    return max(
        abs(float(answer[0]) + loss * len(tokenizer.encode([f" {choice}"])[0]))
        for sample, result, record in zip(theirs, ours, records, strict=True)
        for answer, loss, choice in zip(sample["filtered_resps"], result["losses"], record["choices"], strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="text with some documents of 8,192 tokens")
    parser.add_argument("--lm-eval", help="the harness's program, which may be in another environment")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        checkpoint, export = trained(
            folder / "paper",
            options.corpus,
            data={"tokenizer": "builtin-4k"},
            model={"preset": "tiny"},
            schedule={"tokens_per_step": 8192, "steps": 30},
        )
        figures = {"The paper's model, position 8191": difference(load_model(checkpoint)[0], export["path"], 8192)}
        if options.lm_eval:
            figures["lm-evaluation-harness"] = harness(options.lm_eval, folder / "paper", checkpoint, export["path"])
        for name in REAL:
            figures |= continued(name, folder / Path(name).name, options.corpus)
    for name, figure in figures.items():
        print(f"| {name} | {figure:.1e} |")
    sys.exit(not all(figure < 1e-4 for figure in figures.values()))


if __name__ == "__main__":
    main()
