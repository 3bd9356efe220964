from dataclasses import replace

import pytest
import torch

from benchmarks.scoring import differences, slow_result
from ddpipe.errors import UserError
from ddpipe.eval import generation, loading, passkey
from ddpipe.eval.evaluate import score_examples, score_passkey
from ddpipe.eval.examples import Example, few_shot
from ddpipe.eval.scoring import Size, batches
from tests.eval.helpers import END, SENTENCES, TOKENIZER, AttentionCalls, encode, plain_logits, slow_line, task_file


def records(form):
    for n, sentence in enumerate(SENTENCES[:30]):
        others = [other[: 5 + 7 * k] for k, other in enumerate(SENTENCES[n + 1 : n + 3 + n % 3])]
        if form == "choice":
            yield {"query": sentence, "choices": others, "gold": n % 2}
        elif form == "schema":
            options = [f"{sentence} {other}" for other in others]
            yield {"context_options": options, "continuation": SENTENCES[n + 40][:20], "gold": n % 2}
        else:
            yield {"context": sentence, "continuation": others[1]}


@pytest.mark.parametrize("shots", [0, 3])
@pytest.mark.parametrize("form", ["choice", "schema", "completion"])
def test_each_rule_agrees_with_a_slow_unbatched_version(form, shots, model, checkpoint, tmp_path):
    logits_of = plain_logits(checkpoint)
    examples = few_shot(task_file(tmp_path / "t.jsonl", records(form)), "", shots, None)
    for batch_tokens in (1, 4096):
        results = score_examples(model, examples, batch_tokens)
        differing, gap = differences(results, examples, logits_of, encode, [END])
        assert differing == 0 and gap < 1e-4
    assert form == "completion" or 0 < sum(result["correct"] for result in results) < len(results)


def test_a_completion_is_right_only_if_every_token_is_the_likeliest(model, checkpoint):
    logits_of, examples, expected = plain_logits(checkpoint), [], []
    for sentence in SENTENCES[:60]:
        greedy = []
        for _ in range(2):
            greedy.append(logits_of([END, *encode(sentence), *greedy])[-1].argmax().item())
        text = TOKENIZER.decode(greedy)
        if text.startswith(" ") and encode(text) == greedy:
            for continuation in (text, text + " the", " the" + text):
                examples.append(Example(0, [(sentence, continuation)]))
                expected.append(continuation == text)
    assert len(examples) >= 15
    assert [result["correct"] for result in score_examples(model, examples, 4096)] == expected


def test_what_candidates_share_is_read_once(model):
    read = []
    counting = replace(
        model, logits_at=lambda tokens, *rest: read.append(tokens.numel()) or model.logits_at(tokens, *rest)
    )
    context = " ".join(SENTENCES[:8])
    score_examples(counting, [Example(0, [(context, f" {word}") for word in ("if", "or", "in", "is")])], 4096)
    assert sum(read) == len(encode(context)) + 4


def test_a_prompt_longer_than_the_context_loses_its_oldest_tokens_and_is_counted(model, checkpoint):
    context = " ".join(SENTENCES[:4])
    example, ids = Example(0, [(context, " if")]), encode(context)
    assert not score_examples(replace(model, max_length=len(ids) + 1), [example], 4096)[0]["truncated"]
    [result] = score_examples(replace(model, max_length=len(ids)), [example], 4096)
    expected = -plain_logits(checkpoint)([END, *ids[1:]])[-1].log_softmax(-1)[encode(" if")[0]]
    assert result["truncated"] and result["loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_nothing_is_read_beyond_the_context(model):
    widths = []
    watching = replace(
        model,
        max_length=16,
        logits_at=lambda tokens, at, cache: widths.append(tokens.shape[1]) or model.logits_at(tokens, at, cache),
    )
    long = " ".join(SENTENCES[:4])
    for example in (Example(0, [(long, f" {long}")]), Example(0, [(long, f" {long}"), (long, " if")])):
        widths.clear()
        assert score_examples(watching, [example], 4096)[0]["truncated"] and sum(widths) <= 16
    widths.clear()
    assert score_examples(watching, [Example(0, [(long, "")], answers=["x"])], 4096)[0]["truncated"]
    assert sum(widths) <= 16


def test_an_empty_context_follows_an_end_of_text_when_the_model_has_no_start(model, checkpoint):
    example = Example(0, [("", " if so"), ("", " or not")])
    [result] = score_examples(replace(model, bos_ids=[]), [example], 4096)
    assert result["losses"] == pytest.approx(slow_result(example, plain_logits(checkpoint), encode, [END])[1])


def test_logits_that_are_not_finite_are_no_score(model):
    broken = replace(model, logits_at=lambda *inputs: model.logits_at(*inputs) * torch.nan)
    with pytest.raises(UserError, match="not finite"):
        score_examples(broken, [Example(0, [("a", " b"), ("a", " c")])], 4096)


def test_batched_generation_writes_what_a_slow_version_does(model, checkpoint):
    logits_of = plain_logits(checkpoint)
    prompts = [model.prompt(ids) for ids in model.encode(SENTENCES[:24])]
    lines = generation.first_lines(model, prompts, 20)
    assert lines == [slow_line(prompt.tolist(), logits_of, TOKENIZER.decode, END, 20) for prompt in prompts]
    unstopped = [slow_line(prompt.tolist(), logits_of, TOKENIZER.decode, None, 20) for prompt in prompts]
    assert lines != unstopped, "no row met the end of its text"


def test_the_many_shapes_of_generation_never_meet_cudnn(model):
    with AttentionCalls() as calls:
        generation.first_lines(model, model.encode(SENTENCES[:6]), 12)
    assert len(calls.shapes) > 20 and not calls.open_to_cudnn


def test_generation_takes_the_first_line_that_is_not_empty(model):
    script = iter(encode("\n \n the list\nand more"))

    def read(tokens, at, cache):
        return torch.eye(4096)[next(script)][None]

    example = Example(0, [("Answer:", "")], answers=["A List!"])
    [result] = score_examples(replace(model, logits_at=read), [example], 4096)
    assert result["output"] == "the list" and result["correct"] and next(script)


def test_batches_hold_each_item_once_within_the_budget():
    sizes = [Size(n * 7 % 90, 1 + n % 4, 100 + n % 13) for n in range(200)] + [Size(50, 4, 900)]
    found = list(batches(sizes, 1000, 8))
    assert sorted(place for batch in found for place in batch) == list(range(201)) and len(found) < 80
    for batch in found:
        shared, rows, lengths = zip(*(sizes[place] for place in batch), strict=True)
        assert max(shared) - min(shared) <= 8 and (sum(rows) * max(lengths) <= 1000 or len(batch) == 1)


def test_a_passkey_probe_has_its_length_and_its_key_at_its_depth(model):
    text = model.encode([" ".join(SENTENCES[:9])])[0]
    probes = passkey.probes(500, 2)
    assert {probe.length for probe in probes} == {128, 256, 500} and len(probes) == 3 * 5 * 2
    for probe in probes:
        encoded = passkey.encode(model, probe, text)
        [(prompt, answer)] = encoded.pairs
        assert len(prompt) + len(answer) - 1 == probe.length and prompt[0] == END and not encoded.truncated
        before, after = TOKENIZER.decode(prompt[1:]).split(f"\nThe pass key is{TOKENIZER.decode(answer)}.")
        after = after.removeprefix(" Remember it.\n").removesuffix("\nWhat is the pass key? The pass key is")
        share = len(encode(before)) / len(encode(before) + encode(after))
        assert share == pytest.approx(probe.depth, abs=0.03)


def test_a_model_that_copies_from_its_last_100_tokens_passes_only_the_probes_within_reach(model):
    def read(tokens, at, cache):
        predictions = []
        for row, place in at.nonzero().tolist():
            seen = tokens[row, : place + 1].tolist()[-100:]
            followers = [seen[n + 3] for n in range(len(seen) - 3) if seen[n : n + 3] == seen[-3:]]
            predictions.append(followers[0] if followers else 0)
        return torch.nn.functional.one_hot(torch.tensor(predictions), 4096).float()

    text = model.encode([" ".join(SENTENCES[:40])])[0]
    results = score_passkey(replace(model, logits_at=read), text, 1, 4096)
    assert [result["depth"] for result in results if result["length"] == 512 and result["correct"]] == [1.0]


def test_a_new_rope_base_changes_the_model(model, checkpoint):
    example = [Example(0, [(SENTENCES[0], " if")])]
    same, other = (loading.load(str(checkpoint), model.device, rope_base=base) for base in (100_000, 10))
    assert score_examples(same, example, 99) == score_examples(model, example, 99)
    assert score_examples(other, example, 99) != score_examples(model, example, 99)
