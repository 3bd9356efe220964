"""`ddpipe.integrations.transformers.Trainer` against a plain loop that gives each document a row of its own."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import accelerate
import peft
import pytest
import torch
import transformers
from torch.nn import functional as F
from torch.utils.data import DataLoader

import ddpipe
from ddpipe.recipe import override
from ddpipe.train.loader import Loader
from tests.chats import chat_tokenizer, random_chats, save_chats
from tests.conftest import ROOT, free_ports
from tests.helpers import jsonl, recipe_for, word_tokenizer, write
from tests.with_transformers.models import QWEN3_5
from tests.with_transformers.trainer_runs import losses_of, network, plain_loop, summed_loss, trainer

SMALL = {"layout__min_length": 32, "layout__max_length": 128, "schedule__tokens_per_step": 512}
SMALL |= {"schedule__steps": 8, "schedule__mixture": "equal", "data__holdout": 0.1, "eval__held_out_tokens": 2048}
HYBRID = {"layer_types": ["conv", "full_attention"]}


@pytest.fixture
def recipe(corpus):
    return recipe_for(corpus, **SMALL)


@pytest.fixture
def with_chats(corpus, tmp_path):
    chats = {"path": str(save_chats(tmp_path / "chats.jsonl", random_chats(150, 8))), "messages_field": "messages"}
    settings = {"data__tokenizer": chat_tokenizer(tmp_path / "tokenizer", "plain"), "schedule__mixture": "natural"}
    return recipe_for("-", data__sources=[chats, {"path": str(corpus / "paragraphs.jsonl")}], **SMALL | settings)


def assert_as_plain_loop(make_model, recipe, site, **arguments):
    batches, reference = list(ddpipe.batches(recipe, site.workspace)), make_model()
    (ours := trainer(make_model(), recipe, site, **arguments)).train()
    assert losses_of(ours) == pytest.approx(plain_loop(reference, batches), rel=1e-5)
    torch.testing.assert_close(ours.model.state_dict(), reference.state_dict(), atol=2e-5, rtol=1e-4)
    return ours, batches


def held_out_loss(model, recipe, site):
    batches = list(ddpipe.Dataset(recipe, site.workspace).held_out())
    return sum(summed_loss(model, batch).item() for batch in batches) / sum(batch.step_targets for batch in batches)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("parts, workers", [(1, 0), (3, 2)])
def test_losses_and_weights_are_those_of_a_plain_loop(parts, workers, recipe, site):
    arguments = {"gradient_accumulation_steps": parts, "dataloader_num_workers": workers, "eval_strategy": "epoch"}
    ours, batches = assert_as_plain_loop(network, recipe, site, **arguments)
    assert {batch.cu_seqlens is None for batch in batches} == {True, False}
    scored = [line["eval_loss"] for line in ours.state.log_history if "eval_loss" in line]
    assert scored == pytest.approx([held_out_loss(ours.model, recipe, site)], rel=1e-5)


def test_conversations_keep_their_loss_mask_under_lora(with_chats, site):
    def adapted():
        return peft.get_peft_model(network(vocab_size=4200), peft.LoraConfig(task_type="CAUSAL_LM"))

    assert_as_plain_loop(adapted, with_chats, site, gradient_accumulation_steps=4)
    assert ddpipe.Dataset(with_chats, site.workspace).plan.ledger.context_only > 0


def test_flash_attention_gets_the_boundaries_of_all_rows(recipe, site):
    def varlen(module, q, k, v, mask, cu_seq_lens_q=None, **_):
        """As FlashAttention, it knows no boundaries but these."""
        edges = [0, q.size(2)] if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
        parts = ([x[:, :, start:end] for x in (q, k, v)] for start, end in itertools.pairwise(edges))
        attended = [F.scaled_dot_product_attention(*part, is_causal=True, enable_gqa=True) for part in parts]
        return torch.cat(attended, 2).transpose(1, 2), None

    def with_attention(name):
        transformers.AttentionInterface.register(name, varlen)
        (model := network()).config._attn_implementation = name
        return model

    assert_as_plain_loop(lambda: with_attention("flash_on_cpu"), recipe, site)
    with pytest.raises(ddpipe.UserError, match="see earlier documents"):
        trainer(with_attention("another_kernel"), recipe, site).train()


def test_gradient_accumulation_does_not_multiply_a_routers_loss(recipe, site):
    def first_loss(parts, **router):
        model = network("qwen3_moe", router_aux_loss_coef=1.0, **router)
        ours = trainer(model, override(recipe, {"schedule.steps": 3}), site, gradient_accumulation_steps=parts)
        ours.train()
        return losses_of(ours)[0]

    # Evenly used experts have a loss of num_experts_per_tok.
    assert first_loss(4, output_router_logits=True) - first_loss(1) == pytest.approx(2, abs=0.5)


def test_a_resumed_run_is_the_unbroken_one_and_reads_no_earlier_step_or_new_file(corpus, tmp_path, site, monkeypatch):
    recipe = recipe_for(shutil.copytree(corpus, tmp_path / "corpus"), **SMALL)
    arguments = {"optim": "adamw_torch", "learning_rate": 1e-2, "lr_scheduler_type": "linear"}
    arguments |= {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 3}
    (whole := trainer(network("gpt2"), recipe, site, **arguments)).train()  # it has dropout
    write(tmp_path / "corpus" / "new.jsonl", jsonl(["new text " * 500]))
    read, batch = [], Loader.batch
    monkeypatch.setattr(Loader, "batch", lambda loader, step: read.append(step) or batch(loader, step))
    out = tmp_path / "out"
    for step, checkpoint in ((3, out / "checkpoint-3"), (6, True)):
        shutil.rmtree(out / "checkpoint-8")
        read.clear()
        resumed = trainer(network("gpt2"), recipe, site, restore_callback_states_from_checkpoint=True, **arguments)
        resumed.train(resume_from_checkpoint=checkpoint)
        assert (read, losses_of(resumed)) == (list(range(step, 8)), losses_of(whole))

    with pytest.raises(ddpipe.UserError, match="of another run"):
        trainer(network("gpt2"), override(recipe, {"seed": 1}), site).train(True)
    transformers.TrainerState(global_step=8).save_to_json(out / "checkpoint-8" / "trainer_state.json")
    with pytest.raises(ddpipe.UserError, match="load them with from_pretrained"):
        trainer(network("gpt2"), recipe, site).train(True)


def test_conflicting_arguments_are_refused_with_the_remedy(recipe, site):
    for arguments, remedy in [
        ({"max_steps": 5}, "set schedule.steps"),
        ({"num_train_epochs": 2}, "schedule.max_repeats"),
        ({"per_device_train_batch_size": 1}, "gets 4 rows of 128 tokens"),
        ({"gradient_accumulation_steps": 5}, "at most 4"),
        ({"ignore_data_skip": True}, "Leave it out"),
        ({"label_smoothing_factor": 0.1}, "Leave it out"),
        ({"options": {"train_dataset": []}}, "data.sources"),
        ({"options": {"compute_loss_func": print}}, "loss_function"),
    ]:
        with pytest.raises(ddpipe.UserError, match=remedy):
            trainer(network(), recipe, site, **arguments).train()
    with pytest.raises(ddpipe.UserError, match=r"Raise data\.holdout"):
        trainer(network(), override(recipe, {"data.holdout": 0}), site, eval_strategy="epoch").train()
    agreeing = {"max_steps": 8, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    assert trainer(network(), recipe, site, **agreeing).train().global_step == 8


def test_models_that_would_learn_something_else_are_refused(recipe, site, tmp_path):
    network().save_pretrained(tmp_path / "model")
    word_tokenizer(tmp_path / "model" / "tokenizer.json", {"?": 0, "the": 1})
    bart = {"vocab_size": 4096, "d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2}
    for model, remedy in [
        (network(vocab_size=4000), "vocab_size of at least 4096"),
        (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), "Set data.tokenizer to the model's"),
        (network("gpt2", n_positions=64), "Lower layout.max_length"),
        (transformers.BartForCausalLM(transformers.BartConfig(**bart)), "without shift_labels"),
        (network("lfm2", initializer_range=0.02, **HYBRID), "layout.remainder: drop"),
        (network("mamba"), "layout.remainder: drop"),
        (transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**QWEN3_5)), "layout.remainder: drop"),
    ]:
        with pytest.raises(ddpipe.UserError, match=remedy):
            trainer(model, recipe, site).train()
    unpacked = override(recipe, {"layout.remainder": "drop", "schedule.steps": 3})
    assert_as_plain_loop(lambda: network("lfm2", **HYBRID), unpacked, site)


def test_plain_trainer_and_accelerate_refuse_the_dataset_with_the_remedy(recipe, site, tmp_path):
    dataset, args = ddpipe.Dataset(recipe, site.workspace), transformers.TrainingArguments(tmp_path, use_cpu=True)
    with pytest.raises(ddpipe.UserError, match=r"use ddpipe\.integrations\.transformers\.Trainer"):
        transformers.Trainer(network(), args, train_dataset=dataset).train()
    with pytest.raises(ddpipe.UserError, match=r"leave the DataLoader out of accelerator\.prepare"):
        list(accelerate.Accelerator(cpu=True).prepare(DataLoader(dataset, batch_size=None)))


@pytest.mark.slow
def test_two_processes_have_the_losses_of_a_plain_loop_on_one(recipe, site, tmp_path):
    file = write(tmp_path / "recipe.yaml", recipe.model_dump_json())
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher += ["--local-addr=127.0.0.1"]
    script = [f"--master-port={free_ports(1)[0]}", "-m", "tests.with_transformers.trainer_runs", file, site.workspace]
    options = {"cwd": ROOT, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "text": True, "timeout": 600}
    done = subprocess.run([sys.executable, *launcher, *script], capture_output=True, **options)
    assert done.returncode == 0, done.stderr[-5000:]
    found = json.loads((tmp_path / "found.json").read_text())
    losses = plain_loop(reference := network(), ddpipe.batches(file, site.workspace))
    assert found.pop("held_out") == pytest.approx(held_out_loss(reference, file, site), rel=1e-5)
    (on_one := trainer(network(), file, site)).train(tmp_path / "out" / "checkpoint-5")
    for name, ours in (found | {"resumed on one process": losses_of(on_one)}).items():
        assert ours == pytest.approx(losses, rel=1e-5), name
