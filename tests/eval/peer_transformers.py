"""Run where transformers imports, once for all of test_transformers_model.py. Prints what it finds, as JSON."""

import json
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

from benchmarks.scoring import differences
from ddpipe.data.tokenizer import BUILTIN
from ddpipe.errors import UserError
from ddpipe.eval import generation, loading
from ddpipe.eval.evaluate import score_examples
from ddpipe.eval.examples import Example
from ddpipe.eval.transformers_model import language_model
from ddpipe.runs.weights import export_checkpoint as export
from tests.eval.helpers import END, SENTENCES, TOKENIZER, AttentionCalls, checkpoint_in, encode, slow_line

SMALL = {"vocab_size": 4096, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.3}
SMALL |= {"bos_token_id": END, "eos_token_id": END}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32, "head_dim": 16}
CONFIGS = {
    "gpt2": transformers.GPT2Config(**SMALL, num_attention_heads=2),
    "gemma2": transformers.Gemma2Config(**SMALL, **HEADS, sliding_window=8, final_logit_softcapping=2.0),
    "mamba": transformers.MambaConfig(**SMALL, state_size=4),
}
EXAMPLES = [Example(0, [(SENTENCES[n], " if not so"), (SENTENCES[n], " or")]) for n in range(6)]
EXAMPLES += [Example(0, [(SENTENCES[7], " the <|endoftext|> token")])]

folder, found, cpu = Path(sys.argv[1]), {}, torch.device("cpu")
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(BUILTIN), eos_token="<|endoftext|>")
torch.manual_seed(0)
for name, config in CONFIGS.items():
    network = transformers.AutoModelForCausalLM.from_config(config).eval()
    network.save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / name)

    def logits_of(ids, network=network):
        return network(torch.tensor([ids]), use_cache=False).logits[0]

    model = loading.load(str(folder / name), cpu)
    results = score_examples(model, EXAMPLES, 4096)
    differing, gap = differences(results, EXAMPLES, logits_of, encode, [])
    prompts = model.encode([sentence[: 30 + 5 * n] for n, sentence in enumerate(SENTENCES[:3])])
    lines = [slow_line(prompt.tolist(), logits_of, TOKENIZER.decode, END, 6) for prompt in prompts]
    with AttentionCalls() as calls:
        found[name] = {"differing": differing, "gap": gap, "lines": [generation.first_lines(model, prompts, 6), lines]}
    found[name]["shapes"] = [len(calls.shapes), len(calls.open_to_cudnn)]

checkpoint = checkpoint_in(folder / "checkpoint", 256)
export(checkpoint, folder / "export")
found["export"] = [
    [result["losses"] for result in score_examples(loading.load(str(path), cpu), EXAMPLES[:6], 4096)]
    for path in (checkpoint, folder / "export")
]

# As Llama 2's: it puts a space before every text, and markers at both ends.
pieces = {piece: number for number, piece in enumerate(["<s>", "</s>", "▁", "a", "b", "▁a", "▁b"])}
spaced = tokenizers.Tokenizer(tokenizers.models.BPE(pieces, [("▁", "a"), ("▁", "b")]))
normalizers = tokenizers.normalizers
spaced.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
markers = [("<s>", 0), ("</s>", 1)]
spaced.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", special_tokens=markers)
model = language_model(network, transformers.PreTrainedTokenizerFast(tokenizer_object=spaced), "spaced")
found["spaced"] = [model.bos_ids, model.encode_continuations([" b"])[0].tolist()]

bert = transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, num_attention_heads=2))
bert.save_pretrained(folder / "bert")
tokenizer.save_pretrained(folder / "bert")
try:
    loading.load(str(folder / "bert"), cpu)
except UserError as error:
    found["bert"] = str(error)
print(json.dumps(found))
