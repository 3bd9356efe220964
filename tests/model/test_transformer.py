import numpy as np
import pytest
import torch
from torch.nn import functional as F

from ddpipe.model import protocol
from ddpipe.model.attention import KVCache, Segments
from ddpipe.model.config import ModelConfig
from ddpipe.model.execution import Execution
from ddpipe.model.rope import Rope, rotate
from ddpipe.model.transformer import Transformer

PAPER = ModelConfig.preset("tiny", 256, 8192)
LLAMA = PAPER.model_copy(
    update={"norm": "rms", "qk_norm": False, "tied": True, "heads": 4, "kv_heads": 2, "head_size": 16}
)
both = pytest.mark.parametrize("config", [PAPER, LLAMA], ids=["paper", "llama"])
CPU = torch.device("cpu")


def tokens(*shape, seed=0):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("preset", "published"),
    [
        ("160m", 162_435_840),
        ("410m", 411_665_408),
        ("1b", 1_439_893_504),
        ("3b", 2_796_096_000),
        ("7b", 6_889_672_704),
    ],
)
def test_presets_have_the_papers_parameter_counts(preset, published):
    config = ModelConfig.preset(preset, 50_277, 8192)
    with torch.device("meta"):
        model = Transformer(config)
    assert sum(weight.numel() for weight in model.parameters()) == config.parameters == published


def test_initial_weights_are_truncated_normals_scaled_by_fan_in_and_depth():
    weights = Transformer(PAPER).state_dict()
    deviations = {
        "embedding": 64**-0.5,
        "head": 64**-0.5,
        "blocks.1.qkv": 64**-0.5,
        "blocks.0.out": 64**-0.5 / 2**0.5,
        "blocks.1.down": 256**-0.5 / 2,
    }
    for name, deviation in deviations.items():
        weight = weights[f"{name}.weight"] / deviation
        assert weight.std() == pytest.approx(0.9866, rel=0.04)  # a unit normal cut at 3
        assert weight.abs().max() <= 3
    assert not torch.equal(weights["embedding.weight"], weights["head.weight"])


def test_logits_are_those_of_the_papers_formulas_in_float64():
    model, inputs = Transformer(PAPER), tokens(1, 24)
    for weight in model.parameters():
        weight.data *= 1 + 0.1 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(1))
    w = {name.removesuffix(".weight"): weight.double() for name, weight in model.state_dict().items()}

    def norm(x, name):
        return (x - x.mean(1, keepdim=True)) / (x.var(1, correction=0, keepdim=True) + 1e-5).sqrt() * w[name]

    def rotated(head):
        angles = torch.arange(24)[:, None] * 100_000 ** (-torch.arange(16).double() / 16)
        pairs = torch.complex(head[:, :16], head[:, 16:]) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag], 1)

    x, future = w["embedding"][inputs[0]], torch.full((24, 24), -torch.inf).triu(1)
    for at in ("blocks.0.", "blocks.1."):
        q, k, v = (norm(x, at + "attention_norm") @ w[at + "qkv"].T).chunk(3, 1)
        parts = norm(q, at + "query_norm"), norm(k, at + "key_norm"), v
        heads = zip(*(part.chunk(2, 1) for part in parts), strict=True)
        mixed = [(rotated(q) @ rotated(k).T / 32**0.5 + future).softmax(1) @ v for q, k, v in heads]
        x = x + torch.cat(mixed, 1) @ w[at + "out"].T
        gate, up = (norm(x, at + "mlp_norm") @ w[at + "gate_up"].T).chunk(2, 1)
        x = x + (gate * gate.sigmoid() * up) @ w[at + "down"].T
    torch.testing.assert_close(model(inputs)[0].double(), norm(x, "norm") @ w["head"].T, atol=1e-5, rtol=0)


def test_the_last_positions_stay_distinct_in_bf16():
    model, positions = Transformer(PAPER).to(torch.bfloat16), torch.tensor([8190, 8191])
    with torch.autocast("cpu", torch.bfloat16):
        rotated = rotate(torch.ones(2, 1, 32, dtype=torch.bfloat16), *model.rope(positions))[:, 0]
    angles = positions[:, None] * 100_000 ** (-torch.arange(16).double() / 16)
    exact = torch.cat([angles.cos() - angles.sin(), angles.cos() + angles.sin()], 1)
    torch.testing.assert_close(rotated.double(), exact, atol=1e-3, rtol=0)
    assert (rotated[0] - rotated[1]).abs().max() > 0.5


def test_linear_scaling_divides_positions():
    scaled = Rope(PAPER.model_copy(update={"rope_scaling": {"rope_type": "linear", "factor": 4}}))
    torch.testing.assert_close(scaled(torch.tensor([400])), Rope(PAPER)(torch.tensor([100])))


@both
@pytest.mark.parametrize("compiler", [None, lambda function: function], ids=["eager", "fusable"])
def test_the_chunked_loss_has_the_value_and_gradient_of_the_plain_one(config, compiler, monkeypatch):
    monkeypatch.setattr(protocol, "loss_chunk_size", lambda *_: 40)
    model, inputs, targets = Transformer(config), tokens(3, 32), tokens(3, 32, seed=1)
    targets[1, 20:] = -100
    objective, entropy = model.loss(inputs, targets, z_loss=0.1, execution=Execution(compiler=compiler))
    ours = torch.autograd.grad(objective / 84, list(model.parameters()))

    logits, real = model(inputs), targets != -100
    plain = F.cross_entropy(logits[real], targets[real])
    whole = plain + 0.1 * logits[real].logsumexp(1).square().mean()
    torch.testing.assert_close((objective / 84, entropy / 84), (whole, plain))
    torch.testing.assert_close(ours, torch.autograd.grad(whole, list(model.parameters())))
    torch.testing.assert_close(model.token_losses(inputs, targets).sum() / 84, plain)


def test_the_loss_never_holds_all_the_logits():
    model = Transformer(ModelConfig.preset("tiny", 8192, 64))
    with torch.profiler.profile(profile_memory=True) as profile:
        model.loss(tokens(32, 64), tokens(32, 64))[0].backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 256 * 8192 * 4 <= largest <= 2048 * 8192 * 4 / 8


@both
@torch.no_grad()
def test_a_masked_row_gives_each_documents_own_logits(config):
    model, inputs, edges = Transformer(config), tokens(2, 32), np.array([0, 1, 14, 32, 44, 61, 64])
    positions = torch.cat([torch.arange(size) for size in np.diff(edges)]).view(2, 32)
    alone = [model(part[None])[0] for part in inputs.flatten().split(np.diff(edges).tolist())]
    together = model(inputs, Segments(edges, CPU), positions).flatten(0, 1)
    torch.testing.assert_close(together, torch.cat(alone))


@both
@torch.no_grad()
def test_a_cache_continues_prompts_of_unequal_length(config):
    model, text, lengths = Transformer(config), tokens(3, 16), torch.tensor([9, 2, 5])
    whole, cache = model.hidden_states(text), KVCache(lengths, room=4)
    model.hidden_states(text[:, :9].masked_fill(torch.arange(9) >= lengths[:, None], 0), cache=cache)
    rows = torch.tensor([2, 0, 2, 1])
    cache.select(rows)
    for offsets in (torch.arange(3), torch.tensor([3])):
        places = rows[:, None], lengths[rows, None] + offsets
        torch.testing.assert_close(model.hidden_states(text[places], cache=cache), whole[places])


@both
@pytest.mark.filterwarnings("error")
def test_bf16_autocast_gives_nearly_the_fp32_gradient(config):
    model, inputs, targets = Transformer(config), tokens(2, 64), tokens(2, 64, seed=1)
    gradients = []
    for low in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=low):
            objective, _ = model.loss(inputs, targets, 1e-4)
        gradients.append(torch.autograd.grad(objective, list(model.parameters())))
    for exact, rounded in zip(*gradients, strict=True):
        assert rounded.dtype == torch.float32
        assert 0 < (rounded - exact).norm() < 0.04 * exact.norm()
