"""An H100 that computes nothing: fake tensors, under the `runtime.c` that `rehearsal.py` preloads."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses import fake_tensor

from ddpipe.model.config import ModelConfig
from ddpipe.train.memory_probe import synthetic_batch

CUDA = torch.device("cuda", 0)
PAPER = ModelConfig.preset("160m", 50_277, 8192).model_copy(update={"layers": 2})
GROUPED = PAPER.model_copy(update={"norm": "rms", "qk_norm": False, "tied": True, "kv_heads": 4})
EDGES = np.array([1, 700, 9000, 20_001])
both = pytest.mark.parametrize("config", [PAPER, GROUPED], ids=["paper", "grouped"])


PINNED = []


def pretend(monkeypatch):

    def pin(tensor):
        PINNED.append(torch.empty(tensor.shape, dtype=tensor.dtype))
        return PINNED[-1]

    def addmm(total, left, right, *, out_dtype, out):
        """Fake tensors do not know `out_dtype`. These are the checks of torch's CUDA kernel."""
        assert left.dtype == right.dtype == torch.bfloat16 and total.dtype == out.dtype == out_dtype == torch.float32
        assert (left @ right).shape == total.shape == out.shape and out.is_cuda
        return out

    monkeypatch.setattr(torch, "addmm", addmm)
    monkeypatch.setattr(fake_tensor, "init_gpu_context", lambda device: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin)
    monkeypatch.setattr(torch.nn.Module, "to_empty", to_empty)


def to_empty(model, device, dtype=None):
    """torch's own swaps tensors in place, which fake ones do not allow."""
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            module.register_parameter(name, torch.nn.Parameter(torch.empty_like(weight, device=device, dtype=dtype)))
    return model


def masked_batch(rows, edges):
    """The edges are the host's, and keep their values."""
    batch = synthetic_batch(rows, 8192, 50_277, edges)
    return replace(batch, cu_seqlens=SimpleNamespace(numpy=batch.cu_seqlens.numpy().copy))


def fake_mode():
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
