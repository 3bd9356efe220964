import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from ddpipe.data.tokenizer import find_tokenizer
from ddpipe.errors import UserError
from ddpipe.eval import loading
from ddpipe.jobs.init import Wishes, suggest_recipe
from ddpipe.jobs.pipeline import choose_run, plan_recipe
from ddpipe.model import hub
from ddpipe.model.transformer import Transformer
from ddpipe.recipe import load_recipe, override, parse_recipe
from ddpipe.recipe.data import Data
from ddpipe.recipe.training import ModelSettings
from ddpipe.runs.branches import warnings_on
from ddpipe.runs.manifest import read_manifest
from ddpipe.runs.models import model_config, starting_model
from ddpipe.runs.settings import resolved
from ddpipe.runs.weights import check_tokenizer, load_model, load_weights, pretrained_weights
from ddpipe.runs.weights import export_checkpoint as export
from ddpipe.store.files import Store
from ddpipe.train.launch import launch
from tests.eval.helpers import END, TOKENIZER, checkpoint_in, encode, plain_logits, slow_line
from tests.helpers import ddpipe, ddpipe_json, recipe_for, write
from tests.train.runs import small_recipe

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def found(folder, peers, corpus):
    command = [sys.executable, "-m", "tests.model.peer_huggingface", folder, corpus]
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


LLAMAS = ["tied", "linear", "yarn", "llama3"]


@pytest.mark.parametrize(
    "name", [*LLAMAS, "mistral", "qwen2", "qwen3", "smollm3", "olmo2", "gpt_neox", "sequential-neox"]
)
def test_each_family_has_the_logits_of_transformers_on_import_and_after_training(name, found, folder):
    assert found[f"import {name}"] < 1e-4 and found[f"export {name}"] < 1e-4 and found[f"moved {name}"]
    assert len(set(found[f"count {name}"])) == 1
    before, after = (json.loads((folder / model / "config.json").read_text()) for model in (name, f"{name}-export"))
    assert all(after[key] == before[key] for key in ("model_type", "architectures", "bos_token_id", "eos_token_id"))


def test_an_export_keeps_its_bases_tokenizer_and_generation_settings(found, folder):
    before, after = folder / "qwen2", folder / "qwen2-export"
    for name in ("tokenizer.json", "generation_config.json", "chat_template.jinja"):
        assert (after / name).read_bytes() == (before / name).read_bytes()
    settings = (before / "tokenizer_config.json").read_text()
    assert (after / "tokenizer_config.json").read_text() == settings.replace(": 256", ": 512") != settings


def test_a_continued_model_is_prompted_as_its_base_and_so_is_its_export(found, folder, llama):
    names = [llama, found["checkpoint tied"], folder / "tied-export", folder / "paper", folder / "paper-export"]
    assert [loading.load(str(name), torch.device("cpu")).bos_ids for name in names] == [[], [], [], [END], [END]]


def test_a_start_marker_that_only_the_tokenizers_settings_add_is_used_in_training_and_scoring(llama, corpus):
    data = Data(tokenizer=str(llama), sources=[{"path": str(corpus)}])
    assert find_tokenizer(data)[0].start == END  # it names a bos_token, but does not add it
    settings = llama / "tokenizer_config.json"
    write(settings, json.dumps(json.loads(settings.read_text()) | {"add_bos_token": True}))
    assert [find_tokenizer(data)[0].start] == loading.load(str(llama), torch.device("cpu")).bos_ids == encode("a")


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "mistral"},
        {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1},
        {"model_type": "qwen3", "layer_types": ["full_attention", "sliding_attention"]},
        {"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 4096},
    ],
    ids=lambda changes: changes["model_type"],
)
def test_a_sliding_window_is_refused_once_rows_outgrow_it(changes, llama):
    assert config_of(configured(llama, **changes), 4096).window == 4096
    with pytest.raises(UserError, match="sliding_window of 4096"):
        config_of(llama, 8192)


def test_a_model_without_safetensors_is_refused_before_the_corpus_is_tokenized(llama, corpus, site):
    (llama / "model.safetensors").rename(llama / "pytorch_model.bin")
    recipe = parse_recipe({"data": {"sources": [{"path": str(corpus)}]}, "model": {"from_pretrained": str(llama)}})
    with pytest.raises(UserError, match="no safetensors weights"):
        choose_run(recipe, site)
    assert not (site.workspace / "shards").exists()


@pytest.mark.parametrize(
    ("positions", "warned"),
    [({}, True), ({"rope_base": 20_000}, True), ({"rope_base": 45_000}, False)]
    + [({"rope_scaling": {"rope_type": "yarn", "factor": factor}}, factor < 4) for factor in (2, 4)],
)
def test_plan_warns_of_rows_that_outgrow_the_positions(positions, warned, llama, corpus, site):
    recipe = recipe_for(corpus, layout__max_length=1024, model__preset=None, model__from_pretrained=str(llama))
    recipe = override(recipe, {f"model.{key}": value for key, value in positions.items()})
    warnings = warnings_on(recipe, plan_recipe(recipe, site), site)
    assert any("outgrow the" in warning for warning in warnings) == warned


def test_init_writes_an_extension_that_the_corpus_can_supply(llama, corpus, site, tmp_path):
    def suggested(path, **wishes):
        text = suggest_recipe(str(path), site, None, None, str(llama), Wishes(**wishes))
        return load_recipe(write(tmp_path / "r.yaml", text))

    adapted = resolved(suggested(corpus / "paragraphs.jsonl", length="128"))
    assert (adapted.layout.max_length, adapted.model.rope_base, adapted.model.rope_scaling) == (128, None, None)
    assert (adapted.train.weights, adapted.train.optimizer, adapted.train.parameter_groups) == (
        "all",
        "adamw",
        "uniform",
    )
    assert warnings_on(adapted, plan_recipe(adapted, site), site) == []
    assert suggested(corpus, length="512").model.rope_scaling["factor"] == 2

    recipe = suggested(corpus)
    plan = plan_recipe(recipe, site)
    assert (plan.max_length, recipe.longest_span, recipe.layout.lead, recipe.eval.before) == (
        256,
        1024,
        "previous",
        True,
    )
    assert 0.4 < plan.bucket_steps[256] / plan.steps < 0.6 and recipe.train.distill
    shares = suggested(corpus, gpus=1).schedule.shares
    assert sum(share for length, share in shares.items() if length > 256) / sum(shares.values()) == pytest.approx(1 / 3)
    assert not [text for text in warnings_on(recipe, plan, site) if "outgrow" in text or "longest held-out" in text]
    settings = llama / "tokenizer_config.json"
    write(settings, json.dumps(json.loads(settings.read_text()) | {"add_bos_token": True}))
    assert suggested(corpus).layout.lead == "start"
    with pytest.raises(UserError, match="fewer than 20 documents of 512"):
        suggested(corpus / "paragraphs.jsonl")


@pytest.mark.parametrize("optimizer, ranks", [("adamw", 1), ("muon", 2)])
def test_rotary_changes_only_the_rows_that_rope_turns(optimizer, ranks, found, folder, corpus, site):
    """The first 4 of each head's 16 features. Four heads of queries come first, then four of keys."""
    base = str(folder / "gpt_neox")
    changes = {"model__preset": None, "model__from_pretrained": base, "train__optimizer": optimizer}
    recipe = small_recipe(corpus, train__weights="rotary", **changes)
    trained = load_weights(launch(choose_run(recipe, site), site.model_copy(update={"nproc": ranks})).checkpoint)
    changed = {name: (trained[name] != old).nonzero()[:, 0].unique() for name, old in pretrained_weights(base).items()}
    turned = [16 * head + feature for head in range(8) for feature in range(4)]
    assert {name: rows.tolist() for name, rows in changed.items() if len(rows)} == {
        f"blocks.{layer}.qkv.{kind}": turned for layer in (0, 1) for kind in ("weight", "bias")
    }
    with pytest.raises(UserError, match="weight_decay would shrink"):
        override(recipe, {"train.weight_decay": 0.1})


def test_the_card_tells_of_the_run_and_names_no_path(found, folder, tmp_path):
    ddpipe_json("export", found["checkpoint olmo2"], tmp_path / "export")
    card = (tmp_path / "export/README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "transformers"
    assert "| olmo2 |" in card and "| 512 | 50.0% |" in card and re.search(r"\| corpus \| 1,0\d\d \|", card)
    assert str(folder.parent) not in card


def test_the_comparison_notices_wrong_positions(found):
    assert found["unscaled"] > 0.1


@pytest.mark.parametrize("name", ["paper", "no-qk-norm", "reshaped", "as-qwen3"])
def test_an_export_with_a_padded_vocabulary_matches_at_the_last_position(name, found):
    assert found[f"export {name}"] < 1e-4


def test_an_exports_tokenizer_adds_bos_only_if_the_model_saw_one(found, folder):
    prompt = encode("Hello, world")
    assert found["ids"] == [prompt, [END, *prompt]] and found["chat"] == "Hi!"
    assert slow_line([END, *prompt], plain_logits(folder / "paper"), TOKENIZER.decode, END, 5) in found["text"][12:]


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
    "changes",
    [
        {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
        {"model_type": "olmoe", "num_experts": 64},
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"rope_parameters": {"partial_rotary_factor": 0.5}},
        {"rope_scaling": {"type": "dynamic", "factor": 2}},
    ],
)
def test_what_we_would_compute_differently_is_left_to_transformers(changes, llama):
    assert config_of(configured(llama, **changes)).transformers
    with pytest.raises(UserError, match="its `transformers` extra"):
        pretrained_weights(str(llama))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config for awq"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "no remote code"),
        ({"hidden_size": None}, "lacks a value"),
    ],
)
def test_what_nothing_here_can_train_is_refused_by_name(changes, cause, llama):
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


def test_an_export_replaces_only_what_an_earlier_export_wrote(tmp_path):
    checkpoint, card = checkpoint_in(tmp_path / "checkpoint", 128), tmp_path / "export/README.md"
    export(checkpoint, tmp_path / "export", card="first")
    notes = write(tmp_path / "export/LICENSE", "mine")
    assert ddpipe_json("export", checkpoint, tmp_path / "export", "--dtype", "bfloat16")["path"]
    assert load_file(tmp_path / "export/model.safetensors")["lm_head.weight"].dtype == torch.bfloat16
    assert "ddpipe" in card.read_text()
    write(card, "edited")
    settings = write(tmp_path / "export/generation_config.json", "{}")
    for _ in range(2):
        export(checkpoint, tmp_path / "export", card="third")
    assert settings.read_text() == "{}"
    save_file({"tuned": torch.ones(1)}, tmp_path / "export/model.safetensors")
    for target in (tmp_path, checkpoint, notes, tmp_path / "export"):
        with pytest.raises(UserError, match="give a new or empty folder"):
            export(checkpoint, target)
    assert (notes.read_text(), card.read_text()) == ("mine", "edited") and load_weights(checkpoint)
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
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-14m"])
def test_a_real_model_has_the_logits_of_transformers_and_keeps_its_revision_and_files(name, corpus, peers, tmp_path):
    code = (
        "import sys, pathlib; from benchmarks.huggingface import continued;"
        "print(max(continued(sys.argv[1], *map(pathlib.Path, sys.argv[2:]), length=64).values()))"
    )
    command = [sys.executable, "-c", code, name, tmp_path / "real", corpus]
    done = subprocess.run(command, env=peers, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) < 1e-4
    original = hub.need_file(name, "config.json").parent
    [record] = tmp_path.glob("real/workspace/runs/*/run.json")
    assert f"{name}@{original.name}" in record.read_text()
    for file in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
        assert (tmp_path / "real/export" / file).read_bytes() == hub.need_file(name, file).read_bytes()
    assert find_tokenizer(Data.model_construct(tokenizer=name))[0].eos == 0  # <|endoftext|>, and not <|im_end|>
    assert f"base_model: {name}" in (tmp_path / "real/export/README.md").read_text()


def test_a_starting_model_that_was_replaced_or_removed_is_not_scored_as_before(llama, corpus, site):
    run = choose_run(recipe_for(corpus, model__preset=None, model__from_pretrained=str(llama)), site)
    assert starting_model(run, site) == str(llama)
    configured(llama, rms_norm_eps=0.1)
    assert starting_model(run, site) is None
    shutil.rmtree(llama)
    assert starting_model(run, site) is None


def test_a_continued_checkpoint_without_its_bases_files_gets_them_from_its_runs_record(found, folder, tmp_path):
    """As one of format 1, and in a run's folder that was copied without its plan."""
    run_dir = Path(found["checkpoint tied"]).parents[1]
    checkpoint = Path(shutil.copytree(run_dir, tmp_path / "runs" / run_dir.name), "checkpoints/step-00000002")
    manifest = read_manifest(checkpoint)
    manifest.config = manifest.config.model_copy(update={"base": None})
    Store(str(checkpoint)).save("model.json", manifest)
    ddpipe_json("export", checkpoint, tmp_path / "export", "--workspace", tmp_path / "other")
    assert json.loads((tmp_path / "export/generation_config.json").read_text())["temperature"] == 0.6


def test_a_run_from_a_pretrained_model_says_what_it_changed_unasked(llama, corpus, tmp_path):
    recipe = {"data": {"holdout": 0.2, "sources": [{"path": str(corpus)}]}, "train": {"lr": 0.003, "precision": "fp32"}}
    recipe |= {"model": {"from_pretrained": str(llama)}, "layout": {"min_length": 128, "max_length": 128}}
    recipe |= {"schedule": {"tokens_per_step": 512, "steps": 12}}
    one = write(tmp_path / "one.txt", "A single document has no standard error.")
    recipe["eval"] = {"held_out_tokens": 4096, "every": 12, "validation": {"one": str(one)}}
    done = ddpipe("train", write(tmp_path / "r.json", json.dumps(recipe)), "--workspace", tmp_path / "workspace")
    said = " ".join(done.stdout.split())
    assert "Loss on held-out text fell (-" in said and "Loss on one shows no clear change" in said, done.stderr
