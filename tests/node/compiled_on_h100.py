"""The compiled step on a fake H100. Inductor writes its real kernels, and Triton builds them for that chip."""

import copy
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._inductor import compile_fx, config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers

from ddpipe.model import backends
from ddpipe.model.config import ModelConfig
from ddpipe.model.execution import Execution
from ddpipe.ranks.world import World
from ddpipe.recipe import Site
from ddpipe.train import compiling
from ddpipe.train.memory_probe import fit, synthetic_batch
from ddpipe.train.setup import Work
from ddpipe.train.train_step import TrainStep
from tests.node.h100 import CUDA, EDGES, PAPER, both, fake_mode, masked_batch, pretend

SHARED_MEMORY = 232_448


class Written(BaseException):
    pass


@pytest.fixture
def programs(monkeypatch):
    """The source of every graph that is compiled. What runs in its place is the traced graph."""
    found, whole = [], compile_fx.compile_fx

    def write(lowering):
        found.append(lowering.codegen()[0].value)
        raise Written

    def write_only(graph, inputs, **options):
        traced = copy.deepcopy(graph)
        with pytest.raises(Written):
            compile_fx.compile_fx_inner(graph, inputs, **options)
        return make_boxed_func(traced)

    pretend(monkeypatch)
    monkeypatch.setattr(GraphLowering, "compile_to_module", write)
    monkeypatch.setattr(compile_fx, "compile_fx", partial(whole, inner_compile=write_only))
    # These would ask the driver.
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda state=torch.zeros(1): state)  # noqa: B008
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state: None)
    monkeypatch.setattr(torch.utils._triton, "triton_hash_with_backend", lambda: "h100")
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    torch.compiler.reset()
    with config.patch(force_disable_caches=True, shape_padding=False):
        yield found


def kernels(programs):
    return re.findall(r"^(triton_\w+) = async_compile", "\n".join(programs), re.MULTILINE)


def shared_memory(programs, monkeypatch):
    """What each kernel needs, once Triton has built it."""
    needs = []

    def build(_, name, source, device_str):
        kernel = getattr(PyCodeCache.load(source), name)
        kernel._precompile_worker()
        built = [result.kernel for result in kernel.compile_results]
        needs.append(min(getattr(binary, "metadata", binary).shared for binary in built))

    monkeypatch.setattr(AsyncCompile, "triton", build)
    for program in programs:
        PyCodeCache.load(program)
    return needs


def test_a_preset_compiles_once_and_its_kernels_build(programs, monkeypatch):
    model = ModelConfig.preset("1b", 50_277, 8192)
    monkeypatch.setattr(compiling, "float", lambda error: 0.0, raising=False)
    documents = masked_batch(2, EDGES[:3])
    with fake_mode():
        train_step = TrainStep(Work(model, 65_536, {64: 1, 1024: 1, 8192: 1, 32_768: 1}), Site(), World(CUDA))
        del train_step.model.blocks[2:]  # the others would only repeat these
        fit(train_step, "sdpa")
        assert train_step.setup.micro_batch == 16_384 and list(train_step.setup.recompute) == [32_768]
        assert len(programs) == 7  # both passes of a block's halves and of the last norm, and the loss
        train_step.backend = backends.load("flex", CUDA)
        for batch in (documents, synthetic_batch(16, 1024, 50_277)):
            train_step.accumulate(batch)
    assert len(programs) == 9
    names = " ".join(kernels(programs))
    assert "triton_tem_fused_flex_attention_0" in names and "triton_tem_fused_flex_attention_backward" in names
    [loss] = [program for program in programs if "prepare_softmax_online" in program]
    assert len(re.findall(r"tl\.load\(\w+ \+ \(r0_\d \+ 50432\*x0\)", loss)) == 2  # the logits are read twice in all
    needs = shared_memory(programs, monkeypatch)
    assert len(needs) == len(kernels(programs)) and max(needs) <= SHARED_MEMORY


@pytest.mark.parametrize("options", [None, {compiling.MIX_ORDER: False}])
def test_the_option_that_the_trainer_turns_off_is_the_one_that_fuses_a_norms_reductions(programs, options):
    with fake_mode():
        model = TrainStep(Work(PAPER, 8192, {8192: 1}), Site(), World(CUDA)).model
        x = torch.empty(32_768, 768, dtype=torch.bfloat16, device=CUDA, requires_grad=True)
        Execution(compiler=compiling.new_compiler(options)).run_tokenwise(model.norm.forward, x).backward(
            torch.empty_like(x)
        )
    assert ("RSPLIT_SIZE" in programs[-1]) == (options is None)


@both
@pytest.mark.parametrize("fp8", [False, True])
def test_a_compiled_block_keeps_what_the_micro_batch_was_sized_for(programs, config, fp8):
    seen, kept = SimpleNamespace(), {}

    def attention(q, k, v):
        seen.v = v
        return backends.attend(q, k, v, backend=backends.load("cudnn", CUDA), within=8192)

    def keep(tensor):
        if 16_384 in tensor.shape or 8192 in tensor.shape:
            kept[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    with fake_mode():
        train_step = TrainStep(Work(config, 16_384, {8192: 1}, fp8=fp8), Site(), World(CUDA))
        model, execution = train_step.model, Execution(compiler=train_step.compiler)
        x = torch.empty(16_384, 768, dtype=torch.bfloat16, device=CUDA, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            model.blocks[0](x, *model.rope(torch.arange(16_384, device=CUDA)), attention, execution)
    works = (replace(train_step.work, model=config.model_copy(update={"layers": layers})) for layers in (1, 2))
    one, two = (replace(train_step.estimate, work=work)._activations(8192, 1)[0] for work in works)
    assert (0.6 if fp8 else 0.85) < sum(storage.nbytes() for storage in kept.values()) / 16_384 / (two - one) < 1.02
    # Where the norms keep the projection, `v` is a view of it.
    assert seen.v.stride(0) == (3 * 768 if config.qk_norm else 256)
    assert ("_scaled_mm" in programs[0]) == fp8
