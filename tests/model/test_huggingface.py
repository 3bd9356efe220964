import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from ddpipe.errors import UserError
from ddpipe.model.transformer import Transformer
from ddpipe.recipe import load_recipe
from ddpipe.recipe.training import ModelSettings
from ddpipe.runs.models import model_config
from ddpipe.runs.weights import check_tokenizer, load_model, load_weights, pretrained_weights
from ddpipe.runs.weights import export_checkpoint as export
from tests.eval.helpers import END, TOKENIZER, checkpoint_in, encode, plain_logits, slow_line
from tests.helpers import ddpipe, ddpipe_json, write

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def found(folder, peers):
    command = [sys.executable, "-m", "tests.model.peer_huggingface", folder]
    done = subprocess.run(command, env=peers | {"HF_HUB_OFFLINE": "1"}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.fixture
def llama(found, folder, tmp_path):
    """A copy of a folder that transformers wrote."""
    return Path(shutil.copytree(folder / "tied", tmp_path / "llama"))


def configured(folder, **changes):
    write(folder / "config.json", json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def config_of(name, max_length=128, vocab_size=4096, **settings):
    return model_config(ModelSettings(from_pretrained=str(name), **settings), vocab_size, max_length)


@pytest.mark.parametrize("name", ["tied", "linear", "yarn", "llama3"])
def test_a_llama_has_the_logits_of_transformers_after_import_and_after_export(name, found, folder):
    assert found[f"import {name}"] < 1e-4 and found[f"export {name}"] < 1e-4
    assert json.loads((folder / f"{name}-export/config.json").read_text())["model_type"] == "llama"


def test_the_comparison_notices_wrong_positions(found):
    assert found["unscaled"] > 0.1


@pytest.mark.parametrize("name", ["paper", "no-qk-norm", "reshaped"])
def test_an_export_with_a_padded_vocabulary_matches_at_the_last_position(name, found):
    assert found[f"export {name}"] < 1e-4


def test_an_exports_tokenizer_starts_a_prompt_as_training_did(found, folder):
    prompt = [END, *encode("Hello, world")]
    assert found["ids"] == prompt and found["chat"] == "Hi!"
    assert slow_line(prompt, plain_logits(folder / "paper"), TOKENIZER.decode, END, 5) in found["text"][12:]


def test_an_export_imports_as_the_same_function(tmp_path):
    export(checkpoint_in(tmp_path / "checkpoint", 128), tmp_path / "export")
    again = Transformer(config_of(tmp_path / "export"))
    again.load_state_dict(pretrained_weights(str(tmp_path / "export")))
    tokens = torch.arange(128)[None]
    torch.testing.assert_close(again(tokens), load_model(tmp_path / "checkpoint")[0](tokens), atol=1e-4, rtol=0)


def test_a_recipe_may_lengthen_a_model_and_change_its_positions(llama):
    assert (config_of(llama).max_length, config_of(llama).rope_base) == (256, 10_000)
    longer = config_of(llama, 1024, rope_base=1e6, rope_scaling={"type": "yarn", "factor": 4})
    assert (longer.max_length, longer.rope_base) == (1024, 1e6)
    assert longer.rope_scaling == {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("scaling", "cause"),
    [
        ({"rope_type": "dynamic", "factor": 2}, "'dynamic', which is not supported"),
        ({"factor": 2}, "has factor, which rope_type default does not take"),
        ({"rope_type": "linear", "factor": 0}, "positive number for factor"),
        ({"rope_type": "llama3", "factor": 8}, "positive number for low_freq_factor"),
    ],
)
def test_bad_rope_scaling_is_refused(scaling, cause):
    with pytest.raises(UserError, match=cause):
        model_config(ModelSettings(preset="tiny", rope_scaling=scaling), 4096, 128)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "architecture GPT2LMHeadModel"),
        ({"model_type": "olmoe", "num_experts": 64}, r"\(olmoe\), which is not supported"),
        ({"attention_bias": True}, "attention_bias = True"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ({"hidden_size": None}, "lacks a value"),
        ({"vocab_size": 4000}, "the tokenizer has 4,096 ids"),
    ],
)
def test_what_we_would_compute_differently_is_refused_by_name(changes, cause, llama):
    with pytest.raises(UserError, match=cause):
        config_of(configured(llama, **changes))


def test_weights_that_do_not_fit_the_configuration_are_refused(llama):
    file = llama / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(file).items()}
    for changed, cause in [
        (weights | {"model.layers.0.self_attn.q_proj.bias": torch.ones(96)}, "q_proj.bias"),
        (weights | {"model.norm.weight": torch.ones(3)}, "no weight model.norm.weight of the shape"),
        (weights | {"lm_head.weight": weights["model.embed_tokens.weight"] + 1}, "a head of its own"),
    ]:
        save_file(changed, file)
        with pytest.raises(UserError, match=cause):
            pretrained_weights(str(llama))
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged"):
        pretrained_weights(str(llama))
    file.unlink()
    with pytest.raises(UserError, match="no safetensors weights"):
        pretrained_weights(str(llama))


def test_another_vocabulary_of_the_same_size_is_refused(llama):
    tokenizer = json.loads((llama / "tokenizer.json").read_text())
    check_tokenizer(str(llama), json.dumps(tokenizer).encode())
    pieces = tokenizer["model"]["vocab"]
    pieces["a"], pieces["b"] = pieces["b"], pieces["a"]
    with pytest.raises(UserError, match="another vocabulary"):
        check_tokenizer(str(llama), json.dumps(tokenizer).encode())


def test_an_export_replaces_only_an_earlier_export(tmp_path):
    checkpoint = checkpoint_in(tmp_path / "checkpoint", 128)
    export(checkpoint, tmp_path / "export")
    assert ddpipe_json("export", checkpoint, tmp_path / "export", "--dtype", "bfloat16")["path"]
    assert load_file(tmp_path / "export/model.safetensors")["lm_head.weight"].dtype == torch.bfloat16
    notes = write(tmp_path / "export/README.md", "mine")
    for target in (tmp_path / "export", checkpoint, notes):
        with pytest.raises(UserError, match="give a new or empty folder"):
            export(checkpoint, target)
    assert notes.read_text() == "mine" and load_weights(checkpoint)
    done = ddpipe("export", tmp_path / "export", tmp_path / "other")
    assert done.returncode == 2 and "not a whole ddpipe checkpoint" in done.stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "export"]


@pytest.mark.parametrize("start", ["llama", pytest.param("checkpoint", marks=pytest.mark.slow)])
def test_the_context_extension_recipe_continues_a_model(start, llama, corpus, tmp_path):
    name = llama if start == "llama" else checkpoint_in(tmp_path / "checkpoint", 256)
    recipe = ROOT / "ddpipe/recipe/packaged/context-extension.yaml"
    changes = [f"model.from_pretrained={name}", f"data.sources.0.path={corpus}", "schedule.steps=4"]
    changes += ["layout.min_length=256", "layout.max_length=512", "schedule.tokens_per_step=512"]
    assert load_recipe(recipe, changes).data.tokenizer == str(name)
    flags = [flag for change in changes for flag in ("--set", change)]
    checkpoint = Path(ddpipe_json("train", recipe, *flags, "--workspace", tmp_path / "workspace")["checkpoint"])

    before, after = pretrained_weights(str(name)), load_weights(checkpoint)
    assert 0 < max((after[key] - before[key]).abs().max() for key in before) < 1e-3
    config = export(checkpoint, tmp_path / "export")
    assert (config["max_position_embeddings"], config["rope_theta"]) == (512, 1e6)
    assert config["model_type"] == ("llama" if start == "llama" else "olmoe")


@pytest.mark.slow
def test_smollm2_has_the_logits_of_transformers_after_import_and_after_training(corpus, peers, tmp_path):
    code = (
        "import sys, pathlib; from benchmarks.huggingface import smol;"
        "print(max(smol(*map(pathlib.Path, sys.argv[1:]), length=64).values()))"
    )
    command = [sys.executable, "-c", code, tmp_path / "smol", corpus]
    done = subprocess.run(command, env=peers, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1e-4
