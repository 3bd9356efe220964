"""A registered model's output, with and without ddpipe, against transformers run one token at a time."""

import functools
import shutil
import sys
from types import SimpleNamespace

import mlflow
import pytest
import torch
import transformers

from ddpipe.eval import loading
from ddpipe.runs.weights import export_checkpoint
from ddpipe.tracking.pyfunc import save_flavor
from tests.train.runs import DEFAULTS, small_recipe, train
from tests.with_transformers.models import MODELS, SIZES

PROMPTS = ["The if statement", "A class is"]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant: {% endif %}"


@torch.no_grad()
def greedy(network, tokenizer, ids):
    start = len(ids)
    while len(ids) < start + 6 and (token := int(network(torch.tensor([ids])).logits[0, -1].argmax())) != 0:
        ids = [*ids, token]
    return tokenizer.decode(ids[start:])


@pytest.mark.parametrize(("base", "weights"), [(None, "all"), ("qwen3", "lora"), ("qwen3_moe", "all")])
def test_pyfunc_writes_what_transformers_does(base, weights, saved, corpus, site, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "qwen3", SIZES | {"head_dim": 16})  # a family that the built-in transformer runs
    model = {"model__from_pretrained": str(saved(base)), "train__weights": weights} if base else DEFAULTS
    recipe = small_recipe(corpus, schedule__steps=3, schedule__cycles=1, data__holdout=0, **model)
    folder, flavor = tmp_path / "model", tmp_path / "flavor"
    export_checkpoint(train(recipe, site).checkpoint, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    save_flavor(flavor, SimpleNamespace(artifact_location=None, source_run_id=None, model_id=None), folder)
    shutil.copytree(flavor, folder, dirs_exist_ok=True)

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    reference = functools.partial(greedy, transformers.AutoModelForCausalLM.from_pretrained(folder), tokenizer)
    expected = [reference(tokenizer(prompt)["input_ids"]) for prompt in PROMPTS]
    chat = [{"role": "user", "content": PROMPTS[0]}]
    answer = reference(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False))
    assert all(expected) and answer

    def check():
        loaded = mlflow.pyfunc.load_model(str(folder))
        assert loaded.predict(PROMPTS, params={"max_new_tokens": 6}) == expected
        assert loaded.predict(PROMPTS[0], params={"max_new_tokens": 6, "chat": True}) == [answer]
        draws = [loaded.predict("A", params={"max_new_tokens": 6, "temperature": 1, "seed": n}) for n in (1, 1, 2)]
        assert draws[0] == draws[1] != draws[2]

    check()
    if base != "qwen3_moe":
        monkeypatch.setattr(loading, "find_spec", lambda name: None)  # as if transformers were not installed
        check()
    monkeypatch.setitem(sys.modules, "ddpipe.eval.text_generator", None)  # as if ddpipe were not
    check()
