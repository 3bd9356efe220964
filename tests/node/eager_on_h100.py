"""The eager step and generation, on a fake H100.

torch's own dispatcher picks the kernels, and its shape functions check their arguments. Nothing is computed, and
whatever would bring a value to the host raises.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from ddpipe.model import backends
from ddpipe.model.attention import KVCache
from ddpipe.model.transformer import Transformer
from ddpipe.ranks.world import ProcessGroup, World
from ddpipe.recipe import Site
from ddpipe.train.memory_probe import synthetic_batch
from ddpipe.train.metrics_logger import context_of
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep
from tests.node.h100 import CUDA, EDGES, GROUPED, PAPER, PINNED, both, fake_mode, masked_batch, pretend, to_empty

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    pretend(monkeypatch)


class Calls(TorchDispatchMode):
    """Every operator that ran, with its first operand's shape, and the copies that make a host wait."""

    def __enter__(self):
        self.calls, self.waits = [], []
        return super().__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not set(types) <= {fake_tensor.FakeTensor}:
            return NotImplemented  # torchao's tensors first turn the call into plain ones
        result = operator(*args, **(kwargs or {}))
        if args and isinstance(args[0], torch.Tensor):
            self.calls.append((operator.overloadpacket.__name__, tuple(args[0].shape)))
        if operator.overloadpacket in (aten._to_copy, aten.copy_):
            source = args[operator.overloadpacket is aten.copy_]
            if source.device.type != result.device.type:
                unblocked = (kwargs or {}).get("non_blocking") and any(source is pinned for pinned in PINNED)
                self.waits += [] if unblocked else [(operator, source.shape)]
        return result

    def attention(self):
        names = (name for name, _ in self.calls if "attention" in name or "attn" in name or "softmax" in name)
        return Counter(name.removeprefix("_scaled_dot_product_").strip("_") for name in names)

    def cudnn_shapes(self):
        return {shape for name, shape in self.calls if name == "_scaled_dot_product_cudnn_attention"}


def train_step_for(config, backend, fp8=False, muon=False, **site):
    work = Work(config, 32_768, {8192: 1}, muon=muon, fp8=fp8)
    train_step = TrainStep(work, Site(compile=False, micro_batch=16_384, **site), World(CUDA))
    train_step.backend = backends.load(backend, CUDA)
    return train_step


def stepped(config, backend, *batches, **options):
    """The calls of these steps, after one that has moved the rotary table."""
    with fake_mode():
        train_step = train_step_for(config, backend, **options)
        train_step.step(batches[0], 1e-3)
        with Calls() as calls:
            for batch in batches:
                train_step.step(batch, 1e-3)
    return calls


@both
@pytest.mark.parametrize(
    ("backend", "masked", "kernel"),
    [
        ("cudnn", False, "cudnn_attention"),
        ("flash", False, "flash_attention"),
        ("sdpa", False, "flash_attention"),
        ("varlen", False, "varlen_attn"),
        ("varlen", True, "varlen_attn"),
    ],
)
def test_a_step_runs_on_the_kernel_named_and_never_makes_the_host_wait(config, backend, masked, kernel):
    calls = stepped(config, backend, masked_batch(4, EDGES) if masked else synthetic_batch(4, 8192, 50_277))
    assert calls.attention() == {kernel: 4, f"{kernel}_backward": 4}  # two layers, two micro-batches
    assert calls.waits == []


@pytest.mark.parametrize(
    ("backend", "masked", "kernel"), [("cudnn", False, "cudnn_attention"), ("varlen", True, "varlen_attn")]
)
def test_a_context_parallel_row_meets_the_same_kernels_whole_and_makes_no_host_wait(
    backend, masked, kernel, monkeypatch
):
    monkeypatch.setattr(World, "process_group", lambda _, size: ProcessGroup(size - 1, size))
    monkeypatch.setattr(ProcessGroup, "all_to_all", lambda _, parts: parts.contiguous())
    batch = replace(masked_batch(2, EDGES[:3]) if masked else synthetic_batch(2, 8192, 50_277), cp_size=8)
    calls = stepped(GROUPED, backend, batch)
    assert calls.attention() == {kernel: 2, f"{kernel}_backward": 2} and calls.waits == []
    assert masked or calls.cudnn_shapes() == {(2, 2, 8192, 64)}  # two of the twelve heads


def test_what_would_make_the_host_wait_is_noticed():
    with fake_mode(), Calls() as calls:
        on_device = torch.zeros(3).to(CUDA, non_blocking=True)
        on_device.cpu()
        with pytest.raises(fake_tensor.DataDependentOutputException):
            on_device.sum().item()
    assert len(calls.waits) == 2


def test_cudnn_meets_one_shape_for_each_length():
    batches = [synthetic_batch(32_768 // length, length, 50_277) for length in (64, 1024, 8192, 64, 1024)]
    assert len(stepped(PAPER, "cudnn", *batches).cudnn_shapes()) == 3


@both
def test_masked_rows_on_sdpa_stay_off_cudnn(config):
    cuts = np.random.default_rng(0).integers(16_384, size=(2, 9))
    calls = stepped(config, "sdpa", *(masked_batch(2, edges) for edges in cuts))
    assert set(calls.attention()) == {"flash_attention", "flash_attention_backward"}
    assert calls.waits == []


@both
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_generating_needs_neither_cudnn_nor_the_unfused_kernel(config, dtype):
    with fake_mode(), torch.no_grad():
        with torch.device("meta"):
            model = to_empty(Transformer(config), CUDA, dtype)
        cache = KVCache(torch.full((3,), 40, device=CUDA), room=5)
        with Calls() as calls:
            for length in (40, 3, 1, 1):
                model.hidden_states(torch.zeros(3, length, dtype=torch.int64, device=CUDA), cache=cache)
    prompt = "flash_attention" if dtype == torch.bfloat16 else "efficient_attention"
    assert calls.attention() == Counter({prompt: 2}) + Counter(efficient_attention=6)


def test_left_to_itself_torch_would_choose_what_those_tests_rule_out():
    with fake_mode(), Calls() as calls:
        q, k = (torch.empty(3, heads, 40, 64, dtype=torch.bfloat16, device=CUDA) for heads in (12, 4))
        torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        mask = torch.ones(40, 40, dtype=torch.bool, device=CUDA)
        torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), k.float(), mask, enable_gqa=True)
    assert calls.attention() == {"cudnn_attention": 1, "safe_softmax": 1}


@both
@pytest.mark.parametrize("length", [64, 8192])
def test_mfu_is_computed_from_the_flops_that_torch_counts(config, length):
    batch = synthetic_batch(32_768 // length, length, 50_277)
    with fake_mode():
        train_step = train_step_for(config.model_copy(update={"kv_heads": 12}), "cudnn")  # its counter knows no groups
        with FlopCounterMode(display=False) as whole:
            train_step.step(batch, 1e-3)
        train_step = train_step_for(config, "varlen")
        with FlopCounterMode(display=False) as grouped:
            train_step.step(batch, 1e-3)
    # torch counts the whole square of scores, of which a causal kernel needs the lower triangle. By convention
    # a backward pass is worth two forward ones, whatever it computes again.
    square = whole.get_flop_counts()["Global"][aten._scaled_dot_product_cudnn_attention]
    attention = 3 * square * (length + 1) / (2 * length)
    assert (
        32_768 * config.flops_per_token(context_of(batch)) == grouped.get_flop_counts()["Global"][aten.mm] + attention
    )


def test_fp8_takes_the_blocks_matmuls_and_leaves_the_head():
    calls = stepped(PAPER, "cudnn", synthetic_batch(2, 8192, 50_277), fp8=True)
    counts = Counter(name for name, _ in calls.calls)
    assert (counts["_scaled_mm"], counts["mm"]) == (2 * 4 * 3, 2 * 3)  # layers x matrices x passes; chunks x passes
    assert calls.waits == []


def test_muon_takes_a_kind_of_matrix_from_all_layers_at_once_and_never_waits():
    calls = stepped(PAPER, "cudnn", synthetic_batch(8, 2048, 99), muon=True)
    # Seven matrices a block, five iterations, and two fused products in each.
    assert [shape[0] for name, shape in calls.calls if name == "baddbmm"] == [PAPER.layers] * 7 * 5 * 2
    assert not calls.waits
