"""`context_gain`, `copy` and `ruler`: against slow versions, and on a model whose attention is cut short."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ddpipe.errors import UserError
from ddpipe.eval import loading, ruler
from ddpipe.eval.evaluate import score_by_length, score_ruler, summary
from ddpipe.jobs.pipeline import plan_recipe
from ddpipe.model.attention import SDPA
from ddpipe.model.execution import Execution
from ddpipe.recipe.data import Source
from ddpipe.report.scores import scores_report
from ddpipe.runs.branches import warnings_on
from tests.eval.helpers import END, TOKENIZER, encode, plain_logits
from tests.helpers import ddpipe, ddpipe_json, jsonl, recipe_for, write

TEXTS = sorted(set(topics.values()), key=len, reverse=True)[:4]
FILLER = np.array(encode(TEXTS[0]))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return Source(path=str(write(tmp_path_factory.mktemp("text") / "t.jsonl", jsonl([*TEXTS, "Too short."]))))


def slow_loss(logits_of, context, scored):
    logits = logits_of([END, *context, *scored[:-1]])[-len(scored) :]
    return F.cross_entropy(logits, torch.tensor(scored)).item()


def test_context_gain_scores_the_same_last_tokens_behind_each_context(model, checkpoint, text):
    found = score_by_length(replace(model, max_length=1500), "context_gain", text, None, 1024)
    assert list(found["by_length"]) == ["512", "1024", "1500"] and found["documents"] == 4
    slow = {
        length: np.array(
            [slow_loss(plain_logits(checkpoint), ids[-length:-256], ids[-256:]) for ids in map(encode, TEXTS)]
        )
        for length in (512, 1024, 1500)
    }
    for length, losses in slow.items():
        gains = slow[512] - losses
        expected = [losses.mean(), losses.std(ddof=1) / 2, gains.mean(), gains.std(ddof=1) / 2]
        row = found["by_length"][str(length)]
        assert [row[key] for key in ("loss", "stderr", "gain", "gain_stderr")] == pytest.approx(expected, abs=1e-5)


def test_copy_scores_a_passage_that_began_so_many_tokens_earlier(model, checkpoint, text):
    found = score_by_length(replace(model, max_length=512), "copy", text, None, 1024)
    scores = {"model": "", "dtype": "", "max_length": 512, "tasks": {}, "means": {}, "copy": found}
    assert scores_report(scores).sections[0].rows[0][:2] == ["no copy", f"{found['unseen']:.4f}"]
    assert list(found["by_length"]) == ["128", "256", "447"]
    for distance, row in found["by_length"].items():
        rests = [ids[len(ids) // 2 :] for ids in map(encode, TEXTS)]
        slow = [slow_loss(plain_logits(checkpoint), rest[: int(distance)], rest[:64]) for rest in rests]
        assert row["losses"] == pytest.approx(slow, abs=1e-5)


def test_a_model_with_a_short_context_still_has_two_lengths_to_compare(model, text):
    found = score_by_length(replace(model, max_length=512), "context_gain", text, None, 1024)
    assert list(found["by_length"]) == ["256", "512"] and found["by_length"]["512"]["gain"] != 0


def test_context_gain_stops_where_the_documents_do(model, tmp_path, caplog):
    short = Source(path=str(write(tmp_path / "t.jsonl", jsonl([text[:2500] for text in TEXTS]))))
    found = score_by_length(replace(model, max_length=4096), "context_gain", short, None, 1024)
    assert list(found["by_length"]) == ["512"] and "stops at 512" in caplog.text
    with pytest.raises(UserError, match="needs documents of over 256 tokens"):
        score_by_length(model, "context_gain", Source(path=str(write(tmp_path / "a.txt", "Short."))), None, 1024)


def solved(prompt):
    """The answer, by reading the prompt."""
    body, question = prompt.rsplit("\n", 1)
    if asked := re.search("codes? for (.*) (is|are)$", question):
        return ", ".join(code for key in asked[1].split(", ") for code in re.findall(rf"for {key} is (\S+)\.", body))
    if value := re.search(r"value (\d+)", question):
        chain = [value[1]]
        while step := re.search(rf"VAR (\w+) = {chain[-1]}", body):
            chain.append(step[1])
        return " ".join(chain[1:])
    counted = [word for word, _ in Counter(body.split()).most_common()]
    return " ".join(sorted(counted[:10]) if "ten" in question else counted[:3])


@pytest.mark.parametrize("length", [512, 4096])
@pytest.mark.parametrize("task", ruler.TASKS)
def test_a_ruler_prompt_has_its_length_and_holds_its_answer(task, length, model):
    for trial in range(3):
        encoded = ruler.encode(replace(model, max_length=length), ruler.Probe(task, length, trial), FILLER)
        [(prompt, answer)] = encoded.pairs
        assert len(prompt) + len(answer) - 1 == length and not encoded.truncated
        assert f" {solved(TOKENIZER.decode(prompt[1:]))}" == TOKENIZER.decode(answer)


def test_ruler_gives_the_answers_log_probability(model, checkpoint):
    model = replace(model, max_length=512)
    results = score_ruler(model, FILLER, 2, 1024)
    for result, probe in zip(results, ruler.probes(512, 2), strict=True):
        prompt, answer = (ids.tolist() for ids in ruler.encode(model, probe, FILLER).pairs[0])
        slow = -len(answer) * slow_loss(plain_logits(checkpoint), prompt[1:], answer)
        assert result["log_probability"] == pytest.approx(slow, rel=1e-5)
    first, second = (result["log_probability"] for result in results[:2])
    part = summary(results)["parts"][0]
    assert (part["task"], part["length"], part["score"]) == ("niah_single_1", 512, 0)
    assert [part["log_probability"], part["log_probability_stderr"]] == pytest.approx(
        [(first + second) / 2, abs(first - second) / 2]
    )


def within_16(q, k, v):
    near = torch.ones(q.size(1), q.size(1), dtype=torch.bool).tril().triu(-15)
    return F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)), near).transpose(1, 2)


@pytest.mark.slow
def test_each_fails_for_a_real_model_whose_attention_is_cut_short(tmp_path):
    """Each text ends on a passage that stood some 600 tokens earlier."""
    text = Source(path=str(write(tmp_path / "t.jsonl", jsonl([body[:6000] + body[3800:4800] for body in TEXTS]))))
    model = replace(loading.load("EleutherAI/pythia-14m", torch.device("cpu")), max_length=1024)

    def measured(model):
        gain, copy = (score_by_length(model, name, text, None, 1024) for name in ("context_gain", "copy"))
        parts = summary(score_ruler(replace(model, max_length=512), model.encode(TEXTS[:1])[0], 2, 1024))["parts"]
        needles = np.mean([part["log_probability"] for part in parts if part["task"].startswith("niah_single")])
        return gain["by_length"]["1024"]["gain"], copy["by_length"]["512"]["gain"], needles

    windowed = partial(model.network.logits_at, execution=Execution(SDPA._replace(rows=within_16)))
    whole, short = measured(model), measured(replace(model, logits_at=windowed))
    assert whole[0] > 0.5 > 1000 * abs(short[0])
    assert whole[1] > 1 > 3 * abs(short[1])
    assert whole[2] > short[2] + 10


def test_any_model_is_scored_on_files_with_new_positions_and_no_run(checkpoint, text, site):
    flags = ["--text", text.path, "--workspace", site.workspace, "--max-length", 2 * 4096]
    done = ddpipe("eval", checkpoint, "--tasks", "copy", *flags, "--rope-scaling", "{rope_type: yarn}")
    assert done.returncode == 2 and "positive number for factor" in done.stderr
    flags[-1:] = [1024, "--rope-scaling", "{rope_type: linear, factor: 4}", "--limit", 2, "--dtype=float32"]
    found = ddpipe_json("eval", checkpoint, "--tasks", "held_out,context_gain", *flags)
    assert found["held_out"]["tokens"] == 4 * 1024 + len(encode("Too short.")) + 1
    plain, scaled = (
        score_by_length(replace(model, max_length=1024), "context_gain", text, 2, 1024)["by_length"]["1024"]["loss"]
        for scaling in (None, {"rope_type": "linear", "factor": 4})
        for model in [loading.load(str(checkpoint), torch.device("cpu"), rope_scaling=scaling)]
    )
    assert found["context_gain"]["by_length"]["1024"]["loss"] == pytest.approx(scaled, abs=1e-5) != plain


def test_plan_warns_when_no_held_out_document_reaches_the_longest_length(corpus, site):
    def warned(length):
        recipe = recipe_for(
            corpus / "paragraphs.jsonl", layout__kind="concat", layout__max_length=length, data__holdout=0.1
        )
        return any("longest held-out" in text for text in warnings_on(recipe, plan_recipe(recipe, site), site))

    assert warned(1024) and not warned(64)
