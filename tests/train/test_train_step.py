import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch._inductor import compile_fx
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from ddpipe.errors import UserError
from ddpipe.model.activation_checkpoint import ActivationCheckpointing
from ddpipe.model.attention import attend
from ddpipe.model.config import ModelConfig
from ddpipe.model.execution import EAGER, Execution
from ddpipe.model.protocol import ParameterGroups, TrainableModel
from ddpipe.model.transformer import Transformer
from ddpipe.recipe import Site
from ddpipe.train.memory_probe import fit, synthetic_batch
from ddpipe.train.metrics_logger import context_of, peak_flops
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep
from tests.train.runs import CPU

CONFIG = ModelConfig.preset("tiny", 256, 512)
LLAMA = CONFIG.model_copy(update={"norm": "rms", "qk_norm": False, "tied": True, "kv_heads": 1})


def train_step_for(dtype=torch.float32, config=CONFIG, fp8=False, tokens=512, lengths=(1, 64), **site):
    train_step = TrainStep(Work(config, tokens, dict.fromkeys(lengths, 1), fp8=fp8), Site(**site), CPU, dtype=dtype)
    train_step.load_weights(train_step.model.initial_weights(0, CPU.device))
    return train_step


def gradient(train_step, batch):
    loss = train_step.accumulate(batch)
    return {"loss": loss} | {name: weight.grad for name, weight in train_step.parameters.items()}


@pytest.mark.parametrize("site", [{"micro_batch": 128}, {"micro_batch": 200}, {"micro_batch": 1}, {"recompute": True}])
@pytest.mark.parametrize("edges", [None, np.array([3, 70, 71, 200, 450])], ids=["plain", "masked"])
def test_gradient_accumulation_and_activation_checkpointing_change_no_gradient(site, edges):
    batch = synthetic_batch(8, 64, 256, edges)
    batch.targets[0, 3:] = -100  # so that micro-batches hold unequal numbers of targets
    whole = gradient(train_step_for(micro_batch=512), batch)
    torch.testing.assert_close(gradient(train_step_for(**site), batch), whole, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("blocks", [1, 2, 3, 5, 6])
@pytest.mark.parametrize("micro_batch", [16, 128], ids=["in tiles", "whole"])
def test_nor_does_checkpointing_or_offloading_some_blocks(blocks, micro_batch):
    batch, train_step = synthetic_batch(8, 64, 256, np.array([3, 70])), train_step_for(micro_batch=micro_batch)
    train_step.setup = replace(train_step.setup, recompute={64: blocks})
    torch.testing.assert_close(gradient(train_step, batch), gradient(train_step_for(), batch), atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize(("level", "on_the_device"), [(4, [True, True]), (5, [False, True]), (6, [False, False])])
def test_an_offloaded_block_lets_go_of_its_input(level, on_the_device):
    model, inputs, batch = Transformer(CONFIG), [], synthetic_batch(2, 64, 256)
    for block in model.blocks:
        block.register_forward_pre_hook(lambda _, given: inputs.append(weakref.ref(given[0].untyped_storage())))
    execution = Execution(checkpointing=ActivationCheckpointing.at_level(level, 2))
    objective, _ = model.loss(batch.inputs, batch.targets, execution=execution)
    assert [storage() is not None for storage in inputs] == on_the_device
    objective.backward()


class Minimal(TrainableModel):
    """A second implementation of the protocol, which shares no module with the built-in transformer."""

    def __init__(self, config):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(config.vocab_size, 16), nn.LayerNorm(16)
        self.blocks = nn.ModuleList(nn.Linear(16, 48) for _ in range(2))

    @property
    def head_weight(self):
        return self.tokens.weight

    def hidden_states(self, inputs, segments=None, positions=None, cache=None, execution=EAGER):
        def block(layer, x):
            q, k, v = execution.run_tokenwise(self.blocks[layer], x, layer=layer).view(-1, 3, 2, 8).unbind(1)
            return x + attend(q, k, v, backend=execution.backend, within=segments or inputs.size(1)).flatten(1)

        x = self.tokens(inputs.flatten())
        for layer in range(2):
            x = execution.run_block(partial(block, layer), x, layer=layer)
        return execution.run_tokenwise(self.norm, x).view(*inputs.shape, -1)

    def first_block_and_norm(self, x, positions, attention, execution):
        raise NotImplementedError

    def parameter_groups(self):
        roles = {name: "matrix" if weight.ndim == 2 else "norm" for name, weight in self.named_parameters()}
        return ParameterGroups(roles, {f"blocks.{layer}.weight": [16, 16, 16] for layer in range(2)}, {})

    def flops_per_token(self, context):
        return 0

    def initial_weights(self, seed, device):
        generator = torch.Generator().manual_seed(seed)
        return ((name, torch.randn(weight.shape, generator=generator) / 4) for name, weight in self.named_parameters())


@pytest.mark.parametrize("level", [0, 1, 3])
def test_any_model_that_implements_the_protocol_trains_to_its_plain_gradient(level):
    work, batch = Work(CONFIG, 512, {64: 1}, muon=True), synthetic_batch(8, 64, 256)
    train_step, plain = (
        TrainStep(work, Site(micro_batch=16), CPU, model_class=Minimal, z_loss=0, dtype=torch.float32),
        Minimal(CONFIG),
    )
    train_step.setup = replace(train_step.setup, recompute={64: level})
    plain.load_state_dict(dict(plain.initial_weights(0, CPU.device)))
    train_step.load_weights(plain.state_dict().items())
    fit(train_step)
    loss = nn.functional.cross_entropy(plain(batch.inputs).flatten(0, 1), batch.targets.flatten())
    loss.backward()
    expected = {"loss": loss} | {name: weight.grad for name, weight in plain.named_parameters()}
    found = gradient(train_step, batch)
    torch.testing.assert_close(found, expected)
    train_step.update(found["loss"], 0.01)
    assert train_step.step(batch, 0)[0] < loss


def test_training_and_evaluation_replace_no_method_of_the_model():
    train_step = train_step_for(fp8=True, recompute=True, micro_batch=16)
    before = [dict(vars(module)) for module in train_step.model.modules()]
    train_step.step(synthetic_batch(8, 64, 256), 1e-3)
    with train_step.evaluating():
        assert not any(callable(value) for block in train_step.model.blocks.modules() for value in vars(block).values())
    assert [vars(module) for module in train_step.model.modules()] == before


def test_a_memory_probe_that_runs_out_of_memory_says_what_to_change():
    train_step = train_step_for()
    train_step.model.blocks[1].register_forward_hook(lambda *_: torch.empty(2**50))
    with pytest.raises(UserError, match=r"8 x 64 tokens does not fit in memory on cpu.*Nothing was trained"):
        fit(train_step)


def test_activation_checkpointing_keeps_a_fraction_of_the_activations():
    def kept(train_step):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            train_step.accumulate(synthetic_batch(8, 64, 256))
        return sum(sizes)

    assert kept(train_step_for(recompute=True)) < kept(train_step_for()) / 4


def test_the_memory_probe_touches_no_weight_or_moment():
    train_step = train_step_for(tokens=1024, lengths=[512])
    fit(train_step, masked=[synthetic_batch(2, 512, 256, np.array([9]))])
    torch.testing.assert_close(train_step.weights(), train_step_for().weights(), atol=0, rtol=0)
    assert all(weight.grad is None for weight in train_step.parameters.values())
    assert not any(moment.any() for moment in train_step.optimizer.state().values())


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
    train_step, plain, batch = (
        train_step_for(torch.bfloat16, micro_batch=96),
        Transformer(CONFIG),
        synthetic_batch(12, 32, 256),
    )
    matrices = [weight for weight in plain.blocks.parameters() if weight.ndim == 2]
    plain.embedding.weight.data = plain.embedding.weight.data.bfloat16().float()
    with Casts({weight.shape for weight in matrices}) as ours:
        found = gradient(train_step, batch)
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
    train_step, batch = train_step_for(torch.bfloat16), synthetic_batch(4, 64, 256)
    before = train_step.step(batch, 1e-2)[0]
    with train_step.evaluating():
        after = train_step.model.token_losses(batch.inputs, batch.targets).mean()
    assert after < before - 0.1
    torch.testing.assert_close(after, train_step.step(batch, 0)[0])


def test_fp8_gives_nearly_the_exact_gradient_and_refuses_micro_batches_that_a_gpu_would():
    batch = synthetic_batch(8, 64, 256)
    ours, exact = gradient(train_step_for(fp8=True), batch), gradient(train_step_for(), batch)
    assert 0.02 < max((ours[name] - exact[name]).norm() / exact[name].norm() for name in exact) < 0.3
    with pytest.raises(UserError, match=r"multiple of 16 tokens in a micro-batch, not (24|8)"):
        fit(train_step_for(fp8=True, micro_batch=24, tokens=32, lengths=[8]))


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

    def grad(*arguments, real=torch.autograd.grad, **options):
        try:
            return real(*arguments, **options)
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
    train_step, batch = train_step_for(compile=True, micro_batch=256), synthetic_batch(8, 64, 256)
    fit(train_step)
    assert train_step.mix_order_off and "mix_order_reduction is turned off" in caplog.text and told in caplog.text
    torch.testing.assert_close(gradient(train_step, batch), gradient(train_step_for(), batch))


def test_a_compiled_block_that_stays_wrong_is_refused(inductor):
    inductor.update(always=True, fault=torch.neg)
    with pytest.raises(UserError, match=r"--no-compile.*off from eager"):
        fit(train_step_for(compile=True))


def test_a_step_never_reads_a_value_back_from_the_device():
    """Fake tensors have no values, so whatever would make the host wait for a GPU raises."""
    train_step, batch = train_step_for(micro_batch=128), synthetic_batch(4, 64, 256)
    with FakeTensorMode(allow_non_fake_inputs=True):
        result = train_step.step(batch, 1e-3)
        with pytest.raises(DataDependentOutputException):
            result[0].item()


def test_mfu_counts_the_context_that_a_mask_leaves():
    assert context_of(synthetic_batch(2, 8, 256)) == 3.5
    assert context_of(synthetic_batch(1, 8, 256, np.array([2]))) == (1 + 15) / 8
    names = "NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX A1000", "cpu"
    assert list(map(peak_flops, names)) == [989e12, 756e12, 312e12, None, None]


@pytest.mark.slow
def test_ten_lengths_masks_and_scoring_share_one_compilation():
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    graphs.clear()
    lengths = [1 << bit for bit in range(10)]  # the last two are beyond the micro-batch
    train_step = train_step_for(torch.bfloat16, tokens=1024, lengths=lengths, compile=True, micro_batch=128)
    fit(train_step)
    # Before attention, after it, the last norm and the loss; the softmax both ways, and again for rows of one token.
    assert graphs["unique_graphs"] == 8
    assert 0 < train_step.compiled_error < 0.02 and not train_step.mix_order_off

    batch = synthetic_batch(16, 64, 256)
    ours, exact = gradient(train_step, batch), gradient(train_step_for(), batch)
    assert max((ours[name] - exact[name]).norm() / exact[name].norm() for name in exact) < 0.05

    for length in lengths:
        with train_step.evaluating():
            train_step.model.token_losses(*torch.zeros(2, 3, length + 1, dtype=torch.int64))
        with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
            train_step.step(synthetic_batch(1024 // length, length, 256), 1e-3)
            train_step.step(synthetic_batch(1024 // length, length, 256, np.array([5, 700])), 1e-3)
        called = {event.name for event in profile.events()}
        assert "CompiledFunctionBackward" in called
        assert not called & {"aten::silu", "aten::layer_norm", "aten::amax"}
    assert graphs["unique_graphs"] == 8
