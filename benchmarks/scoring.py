"""The three scoring rules against slow versions of them: one sequence at a time, whole logits,
no cache. Compares each example's result, and the CPU time. Needs transformers.

python benchmarks/scoring.py TASK_FOLDER [--model NAME] [--limit N]
"""

import argparse
import sys
import time

import torch

from ddpipe.eval.evaluate import BATCH_TOKENS, score_examples
from ddpipe.eval.tasks import check_tasks
from ddpipe.recipe import Site
from ddpipe.recipe.recipe import EvalSettings

TASKS = ["openbook_qa", "winogrande", "lambada_openai"]  # one for each rule


@torch.no_grad()
def slow_result(example, logits_of, encode, bos_ids):
    """`logits_of` takes a list of ids and gives the logits at all of them."""
    losses, greedy = [], []
    for context, continuation in example.candidates:
        prompt, ending = bos_ids + encode(context), encode(continuation)
        predictions = logits_of(prompt + ending[:-1])[len(prompt) - 1 :].log_softmax(-1)
        losses.append(-sum(predictions[at, token].item() for at, token in enumerate(ending)) / len(ending))
        greedy.append(predictions.argmax(-1).tolist() == ending)
    correct = greedy[0] if len(losses) == 1 else losses.index(min(losses)) == example.gold
    return correct, losses


def differences(results, examples, logits_of, encode, bos_ids):
    """How many results are not those of the slow version, and the largest difference in a loss."""
    differing, gap = 0, 0.0
    for result, example in zip(results, examples, strict=True):
        correct, losses = slow_result(example, logits_of, encode, bos_ids)
        ours = result.get("losses") or [result["loss"]]
        differing += correct != result["correct"] or ours.index(min(ours)) != losses.index(min(losses))
        gap = max(gap, *(abs(a - b) for a, b in zip(ours, losses, strict=True)))
    return differing, gap


def main():
    import transformers

    from ddpipe.eval.transformers_model import language_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--limit", type=int, default=20, help="examples of each task")
    options = parser.parse_args()
    network = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = language_model(network, tokenizer, options.model)
    slow = (
        lambda ids: network(torch.tensor([ids]), use_cache=False).logits[0],
        lambda text: tokenizer.encode(text, add_special_tokens=False),
        tokenizer.encode(""),
    )
    failed = False
    print("| Task | Examples | Right | Differing | Largest loss difference | CPU s | Slow version |")
    for ready in check_tasks(EvalSettings(tasks=TASKS, data=options.data, limit=options.limit), Site()):
        examples = ready.examples()
        began = time.process_time()
        results = score_examples(model, examples, BATCH_TOKENS["cpu"])
        between = time.process_time()
        differing, gap = differences(results, examples, *slow)
        right = sum(result["correct"] for result in results)
        print(
            f"| {ready.task.name} | {len(examples)} | {right} | {differing} | {gap:.0e} "
            f"| {between - began:.1f} | {time.process_time() - between:.1f} |",
            flush=True,
        )
        failed |= differing > 0 or gap > 1e-3
    sys.exit(failed)


if __name__ == "__main__":
    main()
