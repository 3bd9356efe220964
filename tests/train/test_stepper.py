from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._inductor import compile_fx
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import Transformer, first_weights
from ddpipe.recipe import Site
from ddpipe.train.fitting import fit, made_up_batch
from ddpipe.train.meter import context_of, peak_flops
from ddpipe.train.setup import Work
from ddpipe.train.stepper import Stepper
from tests.train.runs import CPU

CONFIG = ModelConfig.preset("tiny", 256, 512)
LLAMA = CONFIG.model_copy(update={"norm": "rms", "qk_norm": False, "tied": True, "kv_heads": 1})


def stepper_for(dtype=torch.float32, config=CONFIG, fp8=False, tokens=512, lengths=(1, 64), **site):
    stepper = Stepper(Work(config, tokens, dict.fromkeys(lengths, 1), fp8=fp8), Site(**site), CPU, dtype=dtype)
    stepper.fill(first_weights(stepper.model, 0, CPU.device))
    return stepper


def gradient(stepper, batch):
    loss = stepper.accumulate(batch)
    return {"loss": loss} | {name: weight.grad for name, weight in stepper.parameters.items()}


@pytest.mark.parametrize("site", [{"micro_batch": 128}, {"micro_batch": 200}, {"micro_batch": 1}, {"recompute": True}])
@pytest.mark.parametrize("edges", [None, np.array([3, 70, 71, 200, 450])], ids=["plain", "masked"])
def test_micro_batches_and_recomputation_change_no_gradient(site, edges):
    batch = made_up_batch(8, 64, 256, edges)
    batch.targets[0, 3:] = -100  # so that micro-batches hold unequal numbers of targets
    whole = gradient(stepper_for(micro_batch=512), batch)
    torch.testing.assert_close(gradient(stepper_for(**site), batch), whole, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("blocks", [1, 2, 3])
@pytest.mark.parametrize("micro_batch", [16, 128], ids=["in tiles", "whole"])
def test_nor_does_recomputing_some_blocks(blocks, micro_batch):
    batch, stepper = made_up_batch(8, 64, 256, np.array([3, 70])), stepper_for(micro_batch=micro_batch)
    stepper.setup = replace(stepper.setup, recompute={64: blocks})
    torch.testing.assert_close(gradient(stepper, batch), gradient(stepper_for(), batch), atol=1e-7, rtol=1e-5)


def test_a_trial_that_runs_out_of_memory_says_what_to_change():
    stepper = stepper_for()
    stepper.model.blocks[1].register_forward_hook(lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match=r"8 x 64 tokens does not fit in memory on cpu.*Nothing was trained"):
        fit(stepper)


def test_recomputation_keeps_a_fraction_of_the_activations():
    def kept(stepper):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            stepper.accumulate(made_up_batch(8, 64, 256))
        return sum(sizes)

    assert kept(stepper_for(recompute=True)) < kept(stepper_for()) / 4


def test_the_trial_before_step_0_touches_no_weight_or_moment():
    stepper = stepper_for(tokens=1024, lengths=[512])
    fit(stepper, masked=[made_up_batch(2, 512, 256, np.array([9]))])
    torch.testing.assert_close(stepper.weights(), stepper_for().weights(), atol=0, rtol=0)
    assert all(weight.grad is None for weight in stepper.parameters.values())
    assert not any(moment.any() for moment in stepper.optimizer.moments().values())


class Casts(TorchDispatchMode):
    """The elements that go from fp32 to bf16 in tensors of these shapes."""

    def __init__(self, shapes):
        super().__init__()
        self.shapes, self.count = shapes, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        pairs = {"_to_copy": [(result, *args[:1])], "copy_": [args[:2]]}.get(operator.overloadpacket.__name__, [])
        for to, source in zip(*args[:2], strict=True) if "foreach_copy" in str(operator) else pairs:
            if (source.dtype, to.dtype) == (torch.float32, torch.bfloat16) and source.shape in self.shapes:
                self.count += source.numel()
        return result


def test_weights_are_cast_once_a_step_for_the_loss_and_gradient_of_autocast():
    stepper, plain, batch = stepper_for(torch.bfloat16, micro_batch=96), Transformer(CONFIG), made_up_batch(12, 32, 256)
    matrices = [weight for weight in plain.blocks.parameters() if weight.ndim == 2]
    plain.embedding.weight.data = plain.embedding.weight.data.bfloat16().float()
    with Casts({weight.shape for weight in matrices}) as ours:
        found = gradient(stepper, batch)
    loss = 0
    with Casts(ours.shapes) as theirs:
        for inputs, targets in zip(batch.inputs.split(3), batch.targets.split(3), strict=True):
            with torch.autocast("cpu", torch.bfloat16):
                objective, entropy = plain.loss(inputs, targets, 1e-4)
            (objective / 384).backward()
            loss += entropy / 384
    size = sum(weight.numel() for weight in matrices)
    assert (ours.count, theirs.count) == (size, 4 * size)
    torch.testing.assert_close(found["loss"], loss)
    for name, weight in plain.named_parameters():
        assert found[name].dtype == torch.float32
        assert (found[name] - weight.grad).norm() <= (0 if weight in set(matrices) else 0.01 * weight.grad.norm())


def test_scoring_sees_the_weights_of_the_last_update():
    stepper, batch = stepper_for(torch.bfloat16), made_up_batch(4, 64, 256)
    before = stepper.step(batch, 1e-2)[0]
    with stepper.scoring():
        after = stepper.model.token_losses(batch.inputs, batch.targets).mean()
    assert after < before - 0.1
    torch.testing.assert_close(after, stepper.step(batch, 0)[0])


def test_fp8_gives_nearly_the_exact_gradient_and_refuses_passes_that_a_gpu_would():
    batch = made_up_batch(8, 64, 256)
    ours, exact = gradient(stepper_for(fp8=True), batch), gradient(stepper_for(), batch)
    assert 0.02 < max((ours[name] - exact[name]).norm() / exact[name].norm() for name in exact) < 0.3
    with pytest.raises(UserError, match=r"multiple of 16 tokens in a pass, not (24|8)"):
        fit(stepper_for(fp8=True, micro_batch=24, tokens=32, lengths=[8]))


@pytest.fixture
def inductor(monkeypatch):
    """Inductor as the public reports describe it. Its fault needs a GPU, so this one traces, and adds the fault."""
    state = {"always": False}

    def compile_with_fault(graph, inputs, config_patches=None, **_):
        faulty = state["always"] or (config_patches or {}).get("triton.mix_order_reduction", True)

        def run(*arguments):
            for gain in (part for part in arguments if part.ndim == 1 and part.requires_grad and faulty):
                hooks.append(gain.register_hook(state["fault"]))
            return graph(*arguments)

        return run

    def grad(*arguments, real=torch.autograd.grad):
        try:
            return real(*arguments)
        finally:
            while hooks:
                hooks.pop().remove()

    hooks = []
    torch.compiler.reset()
    monkeypatch.setattr(compile_fx, "compile_fx", compile_with_fault)
    monkeypatch.setattr(torch.autograd, "grad", grad)
    yield state
    torch.compiler.reset()


def out_of_shared_memory(gradient):
    raise RuntimeError("No valid triton configs. out of resource: shared memory")


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        (lambda g: g * (torch.arange(len(g)) > 7), "off from eager"),
        (lambda g: g * torch.nan, "by nan"),
        (out_of_shared_memory, "shared memory"),
    ],
    ids=["wrong", "nan", "fails"],
)
def test_a_faulty_mix_order_reduction_is_turned_off_aloud(inductor, fault, told, caplog):
    inductor["fault"] = fault
    stepper, batch = stepper_for(compile=True, micro_batch=256), made_up_batch(8, 64, 256)
    fit(stepper)
    assert stepper.mix_order_off and "mix_order_reduction is turned off" in caplog.text and told in caplog.text
    torch.testing.assert_close(gradient(stepper, batch), gradient(stepper_for(), batch))


def test_a_compiled_block_that_stays_wrong_is_refused(inductor):
    inductor.update(always=True, fault=torch.neg)
    with pytest.raises(UserError, match=r"--no-compile.*off from eager"):
        fit(stepper_for(compile=True))


def test_a_step_never_reads_a_value_back_from_the_device():
    """Fake tensors have no values, so whatever would make the host wait for a GPU raises."""
    stepper, batch = stepper_for(micro_batch=128), made_up_batch(4, 64, 256)
    with FakeTensorMode(allow_non_fake_inputs=True):
        result = stepper.step(batch, 1e-3)
        with pytest.raises(DataDependentOutputException):
            result[0].item()


def test_mfu_counts_the_context_that_a_mask_leaves():
    assert context_of(made_up_batch(2, 8, 256)) == 3.5
    assert context_of(made_up_batch(1, 8, 256, np.array([2]))) == (1 + 15) / 8
    names = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000", "cpu"
    assert list(map(peak_flops, names)) == [989e12, 756e12, 312e12, None, None]


@pytest.mark.slow
def test_ten_lengths_masks_and_scoring_share_one_compilation():
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    lengths = [1 << bit for bit in range(10)]  # the last two are beyond the micro-batch
    stepper = stepper_for(torch.bfloat16, tokens=1024, lengths=lengths, compile=True, micro_batch=128)
    fit(stepper)
    # Before attention, after it, the last norm and the loss; the softmax both ways, and again for rows of one token.
    assert graphs["unique_graphs"] == 8
    assert 0 < stepper.compiled_error < 0.02 and not stepper.mix_order_off

    batch = made_up_batch(16, 64, 256)
    ours, exact = gradient(stepper, batch), gradient(stepper_for(), batch)
    assert max((ours[name] - exact[name]).norm() / exact[name].norm() for name in exact) < 0.05

    for length in lengths:
        with stepper.scoring():
            stepper.model.token_losses(*torch.zeros(2, 3, length + 1, dtype=torch.int64))
        with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
            stepper.step(made_up_batch(1024 // length, length, 256), 1e-3)
            stepper.step(made_up_batch(1024 // length, length, 256, np.array([5, 700])), 1e-3)
        called = {event.name for event in profile.events()}
        assert "CompiledFunctionBackward" in called
        assert not called & {"aten::silu", "aten::layer_norm", "aten::amax"}
    assert graphs["unique_graphs"] == 8
