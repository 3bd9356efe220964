"""The estimate of memory against the real trainer's peak.

    python benchmarks/memory.py        # pre-training
    python benchmarks/memory.py lora   # LoRA on one GPU

"traced" is rank 0's step on fake tensors, under a process group that sends nothing: the real FSDP2 and context
parallelism, and the graphs that Inductor would compile, in bf16 and under the parallelism plan chosen for the GPU. A
storage counts while it lives, unless it is an offloaded copy. Within a graph only matmuls' operands and results do,
since Inductor fuses the rest.
"measured" is the growth of a process's resident memory over real steps on the CPU.
"""

import os
import re
import subprocess
import sys
import warnings
import weakref
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import psutil
import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch._inductor import compile_fx
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from ddpipe.model import activation_checkpoint, protocol
from ddpipe.model.config import ModelConfig, loss_chunk_size
from ddpipe.ranks.world import ALONE, World
from ddpipe.recipe import Site
from ddpipe.train import train_step as train_steps
from ddpipe.train.gpus import GPUS
from ddpipe.train.memory_probe import probe_batch
from ddpipe.train.setup import Work


class Counting(FakeTensorMode):
    def __init__(self):
        super().__init__(allow_non_fake_inputs=True)
        self.sizes, self.now, self.peak, self.depth, self.fusing = {}, 0, 0, 0, False
        self.on_host = set()

    def dispatch(self, operator, types, args=(), kwargs=None):
        self.depth += 1  # an operator's own decomposition allocates nothing on a device
        try:
            result = super().dispatch(operator, types, args, kwargs)
        finally:
            self.depth -= 1
        if not self.depth and not self.fusing:
            self.count(result)
        elif not self.depth and operator.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.count([args, result])
        return result

    def count(self, tensors):
        for tensor in tree_leaves(tensors):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self.resized(tensor.untyped_storage())

    def offload(self, tensor, to_host=activation_checkpoint.to_host):
        self.depth += 1
        host = to_host(tensor)
        self.depth -= 1
        self.on_host.add(key := id(host.untyped_storage()))
        weakref.finalize(host.untyped_storage(), self.on_host.remove, key)
        return host

    def resized(self, storage):
        if id(storage) in self.on_host:
            return
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.forget, id(storage))
        self.now += storage.nbytes() - self.sizes.get(id(storage), 0)
        self.sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.now)

    def forget(self, key):
        self.now -= self.sizes.pop(key)

    def fused(self, graph, *_, **__):
        def run(*inputs):
            self.fusing = True
            outputs = graph(*inputs)
            self.fusing = False
            self.count(outputs)
            return outputs

        return make_boxed_func(run)


def to_empty(model, device):
    """torch's own swaps tensors in place, which fake ones do not allow. FSDP2 picks the new ones up."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            module.register_parameter(name, torch.nn.Parameter(torch.empty_like(weight, device=device)))
    return model


@contextmanager
def fake_gpus(gpu, ranks, mode):
    resize = torch.UntypedStorage.resize_
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    torch.compiler.reset()
    try:
        with (
            patch.object(torch.UntypedStorage, "resize_", lambda storage, size: mode.resized(resize(storage, size))),
            patch.object(torch.nn.Module, "to_empty", to_empty),
            patch.object(World, "mesh", unset_fake_temporarily()(World.mesh)),
            patch.object(protocol, "loss_chunk_size", lambda vocab, width, cuda: loss_chunk_size(vocab, width, True)),
            patch.object(World, "all_gather", lambda _, value: [value]),
            patch.object(train_steps, "this_machine", lambda *_: gpu),
            patch.object(activation_checkpoint, "to_host", mode.offload),
            patch.object(psutil, "virtual_memory", lambda: SimpleNamespace(total=2**50)),
            patch.object(compile_fx, "compile_fx", partial(compile_fx.compile_fx, inner_compile=mode.fused)),
            torch._inductor.config.patch(force_disable_caches=True),
            mode,
        ):
            yield World(torch.device("cpu"), 0, ranks)
    finally:
        dist.destroy_process_group()


def longest_step(train_step):
    """Micro-batches after the second do not raise the peak."""
    work, setup = train_step.work, train_step.setup
    rows = setup.rows_at(work.longest) * min(2, setup.accumulation(work.longest, work.tokens)[0])
    train_step.step(
        probe_batch(train_step, work.longest, rows, np.array([99, 700]) if work.is_masked(work.longest) else None), 0.0
    )


def in_bf16(*parts):
    """Attention in bf16, as on a GPU. The trainer would give a CPU's kernel fp32 copies."""
    by_head = (part.transpose(1, 2) for part in parts)
    return torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True).transpose(1, 2)


def pretraining(preset, length):
    return Work(ModelConfig.preset(preset, 50_277, length), 2**22, {length: 1})


def qwen3(width, layers, heads, hidden, tied):
    sizes = {"width": width, "layers": layers, "heads": heads, "hidden": hidden, "tied": tied}
    return ModelConfig(vocab_size=151_936, kv_heads=8, head_size=128, max_length=2**15, **sizes).as_qwen3()


QWEN3 = {"1.7B": qwen3(2048, 28, 16, 6144, tied=True), "8B": qwen3(4096, 36, 32, 12_288, tied=False)}
WITH_LORA = [
    # Size, length, whether the context is extended, and GPU.
    ("8B", 2**15, False, "h100"),
    ("8B", 2**15, True, "h100"),
    ("8B", 2**17, True, "h100"),
    ("1.7B", 2**15, False, "rtx-4090"),
    ("1.7B", 2**15, True, "rtx-4090"),
    ("1.7B", 2**16, True, "rtx-4090"),
    ("8B", 2**14, False, "rtx-4090"),
]


def adapting(size, length, extends):
    return Work(QWEN3[size], 2**19, {length: 1}, lora_rank=16, extends_context=extends)


def traced(work, ranks, gpu="h100"):
    """The estimate, and the peak."""
    with fake_gpus(GPUS[gpu], ranks, mode := Counting()) as world:
        train_step = train_steps.TrainStep(work, Site(compile=True), world, dtype=torch.bfloat16)
        train_step.backend = train_step.backend._replace(rows=in_bf16)
        longest_step(train_step)
    return train_step.estimate, mode.peak


SMALL = ModelConfig.preset("160m", 8192, 2048).resized(256, 6)
LLAMA = SMALL.model_copy(update={"norm": "rms", "qk_norm": False, "tied": True, "kv_heads": 2})
ON_THE_CPU = {
    "gradient accumulation": (Work(SMALL, 4096, {512: 1}), Site()),
    "Llama, masked, Muon": (Work(LLAMA, 2048, {2048: 1}, 99.0, muon=True), Site()),
    "activation checkpointing": (Work(SMALL, 2048, {2048: 1}), Site(recompute=True)),
}


def measure_here(name):
    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])

    work, site = ON_THE_CPU[name]
    for model in (work.model.model_copy(update={"layers": 1}), work.model):  # the first loads the libraries' code
        train_step = None
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        train_step = train_steps.TrainStep(replace(work, model=model), site, ALONE)
        train_step.load_weights(train_step.model.initial_weights(0, ALONE.device))
        longest_step(train_step)
    print(train_step.estimate.memory, resident("VmHWM") - before)


def measured(name):
    """The estimate and the peak, in bytes. malloc is told to give freed tensors back."""
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return tuple(map(int, subprocess.check_output([sys.executable, __file__, name], env=env).split()))


def print_lora():
    print("| Model | Length | Extends | GPU | Checkpointed blocks | Host, GB | Estimate, GB | Peak, GB |")
    print("|---|--:|---|---|---|--:|--:|--:|")
    for size, length, extends, gpu in WITH_LORA:
        estimate, peak = traced(adapting(size, length, extends), 1, gpu)
        blocks = estimate.setup.recomputed(length, QWEN3[size].layers)
        sizes = " | ".join(f"{count / 1e9:.1f}" for count in (estimate.host_memory, estimate.memory, peak))
        print(f"| Qwen3-{size} | {length} | {extends} | {estimate.gpu.name} | {blocks} | {sizes} |", flush=True)


def main():
    print(
        "| Case | Shard group | Context parallel | Checkpointing level | Estimate, GB | Peak, GB | Ratio |\n|---"
        + "|--:" * 6
        + "|"
    )
    for preset in ("1b", "7b"):
        for length in (2**13, 2**15, 2**17):
            for ranks in (8, 64, 512):
                estimate, peak = traced(pretraining(preset, length), ranks)
                setup, ours = estimate.setup, estimate.memory
                print(
                    f"| traced: {preset} at {length} on {ranks} | {setup.shard_group} | {setup.ranks_at(length)} | "
                    f"{setup.recompute.get(length, 0)} | {ours / 1e9:.1f} | {peak / 1e9:.1f} | {ours / peak:.2f} |",
                    flush=True,
                )
    for name in ON_THE_CPU:
        ours, peak = measured(name)
        print(f"| measured: {name} | | | | {ours / 1e9:.3f} | {peak / 1e9:.3f} | {ours / peak:.2f} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    match sys.argv[1:]:
        case []:
            main()
        case ["lora"]:
            print_lora()
        case [name]:
            measure_here(name)
