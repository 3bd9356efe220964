"""The wrapped model against transformers' own eager code, in this process."""

import numpy as np
import pytest
import torch

from ddpipe.model.activation_checkpoint import ActivationCheckpointing
from ddpipe.model.attention import Segments
from ddpipe.model.execution import EAGER, Execution
from ddpipe.model.hub import hub_config
from ddpipe.model.loss import PADDING
from ddpipe.model.tiled import tiled
from ddpipe.model.transformers_lm import attention
from ddpipe.model.transformers_lm.model import TransformersLM
from ddpipe.model.transformers_lm.network import blocks_of
from ddpipe.ranks.world import ALONE
from ddpipe.recipe import Site
from ddpipe.runs.weights import pretrained_weights
from ddpipe.train.extension import with_skips
from ddpipe.train.memory_probe import synthetic_batch
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep
from tests.with_transformers.models import MODELS, load

CPU = torch.device("cpu")
TOKENS = torch.randint(1, 4096, (2, 40), generator=torch.Generator().manual_seed(0))
TARGETS = torch.nn.functional.pad(TOKENS[:, 1:], (0, 1), value=PADDING)
RECURRENT = {"qwen3_5", "mamba"}


def ours(folder):
    with torch.device("meta"):
        model = TransformersLM(hub_config(str(folder)))
    model.to_empty(device=CPU).load_state_dict(dict(pretrained_weights(str(folder))))
    return model


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(attention, "QUERY_CHUNK", 16)


@pytest.mark.parametrize("kind", MODELS)
def test_logits_loss_and_gradients_are_those_of_transformers(saved, kind):
    model, theirs = ours(saved(kind)), load(saved(kind))
    routed = {"output_router_logits": True, "attention_mask": TARGETS != PADDING}
    expected = theirs(TOKENS, labels=TOKENS, **routed if kind in ("qwen3_moe", "gpt_oss", "phimoe") else {})
    expected.loss.backward()
    assert (model(TOKENS) - expected.logits)[:, :-1].abs().max() < 1e-4
    assert model.config.parameters == sum(w.numel() for w in model.parameters() if w.requires_grad)
    losses = torch.nn.functional.cross_entropy(expected.logits.mT, TARGETS, reduction="none")
    assert (model.token_losses(TOKENS, TARGETS) - losses).abs().max() < 1e-4
    assert model.reference_loss(TOKENS, TARGETS).item() == pytest.approx(expected.loss.item(), abs=1e-5)

    for execution in (
        EAGER,
        Execution(
            tile=32, checkpointing=ActivationCheckpointing.at_level(2 * len(model.blocks) + 1, len(model.blocks))
        ),
    ):
        model.zero_grad()
        objective, entropy = model.loss(TOKENS, TARGETS, execution=execution)
        (objective / 78).backward()
        assert objective.item() / 78 == pytest.approx(expected.loss.item(), abs=1e-5)
        assert entropy.item() == pytest.approx(losses.sum().item(), rel=1e-5)
        for part in ("get_input_embeddings", "get_output_embeddings"):
            found, true = (getattr(network, part)().weight.grad for network in (model.network, theirs))
            assert (found - true).norm() < 1e-4 * true.norm()
        norms = (
            [w.grad.norm() for w in m.parameters() if w.grad is not None]
            for m in (model.blocks, blocks_of(theirs.get_decoder()))
        )
        torch.testing.assert_close(*norms, rtol=1e-3, atol=1e-6)


def test_packed_documents_that_skip_positions_see_no_other(saved):
    folder, batch = saved("gemma2"), synthetic_batch(2, 40, 4096, np.array([7, 60]))
    work = Work(hub_config(str(folder)), 80, {40: 1}, context_length=256)
    train_step = TrainStep(work, Site(), ALONE, dtype=torch.float32)
    train_step.load_pretrained(str(folder), 0)
    tensors = batch.inputs, with_skips(batch, 256).position_ids
    pieces, network = (
        zip(*(tensor.view(1, -1).tensor_split([7, 40, 60], 1) for tensor in tensors), strict=True),
        load(folder),
    )
    logits = [network(ids, torch.ones_like(ids), position_ids=places).logits[0] for ids, places in pieces]
    expected = torch.nn.functional.cross_entropy(torch.cat(logits), batch.targets.flatten())
    assert train_step.accumulate(batch).item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("kind", MODELS)
def test_a_packed_document_sees_no_other(saved, kind):
    model = ours(saved(kind))
    assert model.can_mask == (kind not in RECURRENT)
    if model.can_mask:
        edges = np.array([0, 7, 40, 60, 80])
        positions = torch.cat([torch.arange(size) for size in np.diff(edges)]).view(2, 40)
        edited = TOKENS.clone()
        edited[0, :7] = 5
        before, after = (model(tokens, Segments(edges, CPU), positions).flatten(0, 1) for tokens in (TOKENS, edited))
        assert (before - after)[7:].abs().max() < 1e-5 < (before - after)[:7].abs().max()
        alone = load(saved(kind))(TOKENS[:1, 7:]).logits[0]
        assert (before[7:40] - alone).abs().max() < 1e-4


@pytest.mark.parametrize("kind", ["gemma3_text", "olmo3"])
@pytest.mark.parametrize("edges", [None, [0, 7, 40, 60, 80]])
def test_a_backends_sliding_window_is_that_of_transformers_mask(saved, kind, edges, monkeypatch):
    model, mask = ours(saved(kind)), ()
    if edges:
        mask = Segments(np.array(edges), CPU), torch.cat([torch.arange(size) for size in np.diff(edges)]).view(2, 40)
    expected = model(TOKENS, *mask)
    monkeypatch.delattr(attention, "_in_chunks")
    assert (model(TOKENS, *mask, execution=Execution(tiled(compiled=False))) - expected).abs().max() < 1e-4
