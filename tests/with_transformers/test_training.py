"""Whole runs from models that transformers supplies."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ddpipe.data.progress import silent
from ddpipe.errors import UserError
from ddpipe.eval import loading
from ddpipe.jobs.evaluation import before_and_after
from ddpipe.jobs.export import export_model
from ddpipe.jobs.init import Wishes, suggest_recipe
from ddpipe.jobs.pipeline import choose_run, plan_recipe
from ddpipe.model.hub import hub_config
from ddpipe.recipe import Site, load_recipe
from ddpipe.report.cost import CostEstimate, Rental
from ddpipe.runs.models import check_model
from ddpipe.runs.weights import export_adapter, export_checkpoint, load_model, load_weights, pretrained_weights
from ddpipe.train.gpus import GPUS
from ddpipe.train.launch import launch
from ddpipe.train.loader import Loader
from tests.helpers import ddpipe, ddpipe_json, write
from tests.train.runs import assert_identical, assert_near, course, lines, recipe_path, small_recipe, train, train_until
from tests.with_transformers.models import MODELS, load, save

TOKENS = torch.randint(1, 4096, (2, 40), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site(workspace=tmp_path_factory.mktemp("runs") / "workspace")


def recipe_from(folder, corpus, **changes):
    """Its three steps have rows of 32, which are packed, and of 64 and 128."""
    settings = {"model__from_pretrained": str(folder), "schedule__steps": 3, "schedule__tokens_per_step": 256}
    settings |= {"train__lr": 0.003, "schedule__cycles": 1, "layout__long_documents": "spread"}
    return small_recipe(corpus, **settings | changes)


def first_loss(network, recipe, site):
    """By transformers, with each packed piece run alone."""
    with Loader(plan_recipe(recipe, site), site) as loader:
        batch = loader.batch(0)
    pieces = batch.inputs.flatten().tensor_split(batch.cu_seqlens[1:-1].tolist())
    assert len(pieces) > len(batch.inputs)
    logits = torch.cat([network(piece[None]).logits[0] for piece in pieces])
    return torch.nn.functional.cross_entropy(logits, batch.targets.flatten()).item()


def packed(folder, corpus):
    return recipe_from(folder, corpus / "paragraphs.jsonl", layout__min_length=256, layout__max_length=256)


@pytest.mark.parametrize("kind", MODELS)
def test_a_run_starts_at_transformers_loss_and_exports_what_it_trained(saved, kind, corpus, site, tmp_path):
    recipe, before = packed(saved(kind), corpus), load(saved(kind))
    result = train(recipe, site)
    assert lines(result.run_dir)[0]["loss"] == pytest.approx(first_loss(before, recipe, site), abs=1e-4)
    assert len(json.loads((result.run_dir / "samples.json").read_text())) == 3

    export_checkpoint(result.checkpoint, tmp_path / "model")
    exported, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", attn_implementation="eager", output_loading_info=True
    )
    assert not any(loading_info.values())
    logits = exported(TOKENS).logits
    assert (load_model(result.checkpoint)[0](TOKENS) - logits).abs().max() < 1e-4
    assert (before(TOKENS).logits - logits).abs().max() > 0.01
    torch.testing.assert_close(pretrained_weights(str(tmp_path / "model")), load_weights(result.checkpoint))


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5"])
def test_a_stopped_run_resumes_exactly(saved, kind, corpus, site, tmp_path):
    recipe = recipe_from(saved(kind), corpus, data__holdout=0.1, eval__held_out_tokens=512, eval__every=3)
    train_until(1, recipe, site)
    assert_identical(train(recipe, site), train(recipe, Site(workspace=tmp_path)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5"])
def test_two_ranks_that_recompute_train_as_one_does(saved, kind, corpus, site, tmp_path):
    recipe, two = recipe_from(saved(kind), corpus), Site(workspace=tmp_path, nproc=2, shard_group=2, recompute=True)
    found, alone = launch(choose_run(recipe, two), two), train(recipe, site)
    torch.testing.assert_close(course(found.run_dir), course(alone.run_dir), rtol=1e-4, atol=0)
    assert_near(load_weights(found.checkpoint), load_weights(alone.checkpoint))


@pytest.mark.slow
def test_compiled_bf16_follows_eager_fp32(saved, corpus, site, tmp_path):
    recipe = recipe_from(saved("gemma2"), corpus, train__precision="auto")
    found = train(recipe, Site(workspace=tmp_path, compile=True))
    exact = train(recipe_from(saved("gemma2"), corpus), site)
    torch.testing.assert_close(course(found.run_dir), course(exact.run_dir), rtol=0.03, atol=0)


def test_an_extended_model_is_branched_scored_and_exported_with_its_new_rope(saved, corpus, site, tmp_path):
    longer = {"layout__max_length": 512, "schedule__tokens_per_step": 512, "model__rope_base": 3e6}
    longer |= {"data__holdout": 0.1, "eval__held_out_tokens": 2048, "eval__every": 5, "schedule__steps": 5}
    longer |= {"train__milestones": [2]}
    parent = train(recipe_from(saved("gemma3"), corpus, **longer), site)
    branch = {"train__branch": {"run": parent.run_dir.name, "step": 2}}
    result = train(recipe_from(saved("gemma3"), corpus, **longer | branch), site)
    export_model(result.checkpoint, tmp_path / "model", site)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "model")
    bases = {layer: rope["rope_theta"] for layer, rope in config.rope_parameters.items()}
    assert (config.max_position_embeddings, bases) == (512, {"sliding_attention": 10_000, "full_attention": 3e6})
    scores = ddpipe_json("eval", result.checkpoint, "--tasks", "held_out", "--dtype", "float32")
    trained = lines(result.run_dir, "held_out.jsonl")[-1]
    assert scores["held_out"]["loss"] == pytest.approx(trained["loss"], abs=1e-4)
    greedy = [loading.sample(str(model), "The", 8, 0, 0) for model in (result.checkpoint, tmp_path / "model")]
    assert greedy[0] == greedy[1]


@pytest.mark.parametrize(("kind", "changes"), [("gpt2", {}), ("gemma3", {"model__rope_base": 3e6}), ("qwen3_5", {})])
def test_peft_loads_an_adapter_to_the_logits_of_the_merged_model(saved, kind, changes, corpus, site, tmp_path):
    import peft

    result = train(recipe_from(saved(kind), corpus, train__weights="lora", train__lora_rank=2, **changes), site)
    export_adapter(result.checkpoint, tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path / "model_config.json" if changes else saved(kind))
    base = transformers.AutoModelForCausalLM.from_pretrained(saved(kind), config=config)
    untrained, merged = base(TOKENS).logits, load_model(result.checkpoint)[0](TOKENS)
    assert (peft.PeftModel.from_pretrained(base, tmp_path)(TOKENS).logits - merged).abs().max() < 1e-4
    assert (untrained - merged).abs().max() > 0.01


def test_a_model_whose_loss_ddpipe_does_not_reproduce_is_refused(saved, corpus, site, monkeypatch):
    forward = transformers.GraniteForCausalLM.forward

    def with_odd_logits(self, input_ids, labels=None, **options):
        output = forward(self, input_ids, **options)
        output.logits = output.logits + 3 * output.logits.square()
        if labels is not None:
            output["loss"] = self.loss_function(output.logits, labels, self.config.vocab_size)
        return output

    monkeypatch.setattr(transformers.GraniteForCausalLM, "forward", with_odd_logits)
    with pytest.raises(UserError, match=r"the model's own is .* nothing was trained"):
        train(recipe_from(saved("granite"), corpus, seed=1), site)


def test_a_model_that_leaks_between_documents_unannounced_gets_separate_rows(saved, corpus, tmp_path, monkeypatch):
    site = Site(workspace=tmp_path)
    layer = transformers.models.granite.modeling_granite.GraniteDecoderLayer
    forward = layer.forward
    monkeypatch.setattr(layer, "forward", lambda self, x, **options: forward(self, x + 9 * x.cumsum(1), **options))
    recipe = packed(saved("granite"), corpus)
    expected = first_loss(load(saved("granite")), recipe, site)
    assert lines(train(recipe, site).run_dir)[0]["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "flags", "cause"),
    [
        ("gpt2", {"layout__max_length": 512, "schedule__tokens_per_step": 512}, {}, "cannot take rows of 512"),
        ("gpt2", {"model__rope_base": 1e6}, {}, "no RoPE settings"),
        ("phi3", {"model__rope_scaling": {"rope_type": "linear", "factor": 2}}, {}, "transformers cannot load"),
        ("granite", {"train__weights": "rotary"}, {}, "train.weights"),
        ("granite", {}, {"nproc": 4}, "context parallelism"),
        ("granite", {}, {"nproc": 2, "ranks_per_row": 2}, "context parallelism"),
    ],
)
def test_what_cannot_work_is_refused_before_tokenizing(saved, kind, changes, flags, cause, corpus, tmp_path):
    with pytest.raises(UserError, match=cause):
        choose_run(recipe_from(saved(kind), corpus, **changes), Site(workspace=tmp_path, **flags))
    assert not (tmp_path / "shards").exists()


def test_plan_marks_memory_and_time_as_unknown_and_refuses_to_split_rows(saved, corpus, site):
    recipe = recipe_from(saved("olmo3"), corpus)
    plan = plan_recipe(recipe, site)
    cost = CostEstimate.of(recipe, plan, site, Rental(2, GPUS["h100"]))
    assert [cost.summary()["estimate"][key] for key in ("fits", "memory", "hours")] == [None] * 3
    assert "unknown" in str(cost.sections())
    with pytest.raises(UserError, match="context parallelism"):
        CostEstimate.of(recipe, plan, site, Rental(4, GPUS["h100"])).summary()


@pytest.mark.slow
def test_one_environment_prepares_and_another_with_transformers_trains(saved, corpus, tmp_path, monkeypatch):
    site = Site(workspace=tmp_path / "workspace")
    arguments = recipe_path(recipe_from(saved("gemma3"), corpus), site), "--workspace", site.workspace
    with monkeypatch.context() as without:
        without.delenv("PYTHONPATH")
        with pytest.raises(AssertionError, match="its `transformers` extra"):
            ddpipe_json("train", *arguments)
        assert not (site.workspace / "shards").exists()
        planned = ddpipe_json("plan", *arguments)
    stored = {path: path.stat().st_mtime_ns for path in (site.workspace / "shards").rglob("*")}
    assert stored and planned["parameters"] is None
    assert ddpipe_json("plan", *arguments)["plan"] == planned["plan"]
    assert ddpipe("train", *arguments).returncode == 0
    assert {path: path.stat().st_mtime_ns for path in (site.workspace / "shards").rglob("*")} == stored


def test_a_built_in_family_with_an_option_that_ddpipe_lacks_runs_on_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, "llama", MODELS["phi"])
    assert not hub_config(str(save("llama", tmp_path / "plain"))).transformers
    assert hub_config(str(save("llama", tmp_path / "biased", mlp_bias=True))).transformers


@pytest.mark.parametrize("kind", ["gpt_neox", "llama", "granite"])
def test_an_export_with_longrope_has_our_logits_on_both_sides_of_its_switch(kind, corpus, site, tmp_path, monkeypatch):
    monkeypatch.setitem(MODELS, kind, MODELS["phi"] | {"num_attention_heads": 2})
    longer = {"model__rope_scaling": {"rope_type": "longrope", "factor": 4}, "model__context_length": 1024}
    result = train(recipe_from(save(kind, tmp_path / "base"), corpus, **longer), site)
    export_checkpoint(result.checkpoint, tmp_path / "model")
    ours, theirs = load_model(result.checkpoint)[0], load(tmp_path / "model")
    tokens = torch.randint(4096, (1, 257), generator=torch.Generator().manual_seed(0))
    short, long = (ours(tokens[:, :length]) for length in (256, 257))
    assert (short - theirs(tokens[:, :256]).logits).abs().max() < 1e-4 < (short - long[:, :256]).abs().max()
    assert (long - theirs(tokens).logits).abs().max() < 1e-4
    assert hub_config(str(tmp_path / "model")).rope_scaling == ours.config.rope_scaling


def test_mxfp4_weights_are_dequantized(tmp_path):
    """Each byte has two 4-bit floats, the low one first, and each 32 of those share a power of two."""
    folder = shutil.copytree(save("gpt_oss", tmp_path / "plain", intermediate_size=32), tmp_path / "packed")
    weights, expected = load_file(folder / "model.safetensors"), {}
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        weights[f"{name}_scales"] = torch.full(codes.shape[:-1], 125, dtype=torch.uint8)
        expected[f"network.{name}"] = values[codes].flatten(2).mT / 4
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": {"quant_method": "mxfp4"}}
    (folder / "config.json").write_text(json.dumps(config))
    found = pretrained_weights(str(folder))
    assert len(expected) == 4
    torch.testing.assert_close({name: found[name].float() for name in expected}, expected)


@pytest.mark.parametrize(("kind", "length", "longest"), [("gpt2", None, 256), ("gemma3", "512", 512)])
def test_init_writes_a_recipe_that_gives_each_gpu_whole_rows(saved, kind, length, longest, corpus, site, tmp_path):
    for gpus in (None, 8):
        text = suggest_recipe(str(corpus), site, None, None, str(saved(kind)), Wishes(gpus=gpus, length=length))
        recipe = load_recipe(write(tmp_path / "recipe.yaml", text))
        assert (check_model(recipe).max_length, recipe.train.weights) == (longest, "all")
        assert recipe.schedule.tokens_per_step % (recipe.layout.max_length * (gpus or 1)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"], ids=["without RoPE", "with a scaling of its own"])
def test_the_pretrained_model_is_scored_beside_the_trained_one(saved, kind, corpus, site):
    scored = {"data__holdout": 0.2, "eval__held_out_tokens": 4096, "eval__every": 12, "schedule__steps": 12}
    result = train(recipe := recipe_from(saved(kind), corpus, **scored), site)
    assert "held-out text fell" in before_and_after(choose_run(recipe, site), site, result.checkpoint, silent)
