import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode

from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import first_weights
from ddpipe.recipe import Site
from ddpipe.train.fitting import fit, largest_micro_batch, made_up_batch
from ddpipe.train.meter import context_of, peak_flops
from ddpipe.train.parallel import fill
from ddpipe.train.stepper import Stepper
from tests.train.runs import CPU

CONFIG = ModelConfig.preset("tiny", 256, 512)


def stepper_for(dtype=None, **site):
    stepper = Stepper(CONFIG, Site(**site), CPU, dtype=dtype)
    fill(stepper.weights(), first_weights(stepper.model, 0, CPU.device), CPU)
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


def test_recomputation_keeps_a_fraction_of_the_activations():
    def kept(stepper):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            stepper.accumulate(made_up_batch(8, 64, 256))
        return sum(sizes)

    assert kept(stepper_for(recompute=True)) < kept(stepper_for()) / 4


def test_the_trial_before_step_0_touches_no_weight_or_moment():
    stepper = stepper_for()
    fit(stepper, Site(), {32: 1, 512: 1}, 1024, masked=True)
    torch.testing.assert_close(stepper.weights(), stepper_for().weights(), atol=0, rtol=0)
    assert all(weight.grad is None for weight in stepper.parameters.values())
    assert not any(moment.any() for moment in stepper.optimizer.moments().values())


@pytest.mark.parametrize(
    ("rows", "limit", "room", "expected"),
    [(64, 64, 100, 8), (64, 4, 100, 4), (12, 64, 100, 6), (7, 64, 60, 1), (2, 64, 900, 2), (8, 0, 100, 1)],
)
def test_the_micro_batch_grows_without_ever_running_out_of_memory(rows, limit, room, expected):
    def rows_that_fit(count):
        needed = 12 + 8 * count
        assert needed <= room
        return count * room // needed

    assert largest_micro_batch(rows, limit, rows_that_fit) == expected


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
    stepper, lengths = stepper_for(torch.bfloat16, compile=True, micro_batch=512), [1 << bit for bit in range(10)]
    fit(stepper, Site(), dict.fromkeys(lengths, 1), 1024, masked=False)
    assert graphs["unique_graphs"] == 4  # before attention, after it, the last norm and the loss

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
        assert not called & {"aten::silu", "aten::layer_norm", "aten::logsumexp"}
    assert graphs["unique_graphs"] == 4
