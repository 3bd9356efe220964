"""The attention kernels, and choosing among them: each is checked against fp32, then timed."""

import importlib
import inspect
import logging
import math
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ddpipe.errors import UserError
from ddpipe.model.attention import SDPA, Backend, Segments, attend, sdpa, ungrouped
from ddpipe.model.config import ModelConfig

log = logging.getLogger(__name__)

# Each package's module, and the major compute capabilities that it has kernels for. On other GPUs
# FlashAttention 3 ends the process instead of raising.
PACKAGES = {
    "flash-attn-4": ("flash_attn.cute", range(9, 99)),
    "flash-attn-3": ("flash_attn_interface", range(9, 10)),
    "flash-attn-2": ("flash_attn", range(8, 99)),
}
NAMES = (*PACKAGES, "cudnn", "flash", "varlen", "sdpa")
TOLERANCE = 0.02
"""Of an error's norm against the exact result's. Rounding to bf16 alone gives about 0.003."""


class UnavailableError(Exception):
    """The backend is not installed, or is for another device."""


def from_package(name: str, module: Any) -> Backend:
    """The three generations order their arguments differently, and some also return the log-sum-exp."""
    dense, varlen = module.flash_attn_func, module.flash_attn_varlen_func

    def first(result: Tensor | tuple[Tensor, ...]) -> Tensor:
        return result[0] if isinstance(result, tuple) else result

    def segments(q: Tensor, k: Tensor, v: Tensor, within: Segments) -> Tensor:
        edges = {"cu_seqlens_q": within.cu_seqlens, "cu_seqlens_k": within.cu_seqlens}
        longest = {"max_seqlen_q": within.longest, "max_seqlen_k": within.longest}
        return first(varlen(q, k, v, **edges, **longest, causal=True))

    return Backend(name, lambda q, k, v: first(dense(q, k, v, causal=True)), segments)


def from_torch(name: str) -> Backend:
    """Masked rows take the variable-length kernel, whichever serves plain ones."""
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11's knows no grouped queries.
    options: dict[str, Any] = {"enable_gqa": True} if _takes(varlen_attn, "enable_gqa") else {}

    def varlen(q: Tensor, k: Tensor, v: Tensor, edges: Tensor, longest: int) -> Any:
        parts = (q, k, v) if options else ungrouped(q, k, v)
        return varlen_attn(*parts, edges, edges, longest, longest, window_size=(-1, 0), **options)

    def rows(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if name == "varlen":
            count, length = q.shape[:2]
            edges = torch.arange(0, count * length + 1, length, dtype=torch.int32, device=q.device)
            return varlen(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), edges, length).view_as(q)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if name == "cudnn" else SDPBackend.FLASH_ATTENTION):
            return sdpa(q, k, v)

    return Backend(name, rows, lambda q, k, v, within: varlen(q, k, v, within.cu_seqlens, within.longest))


def _takes(function: Any, parameter: str) -> bool:
    return parameter in inspect.signature(function).parameters


def load(name: str, device: torch.device) -> Backend:
    if name == "sdpa":
        return SDPA
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    path, generations = PACKAGES.get(name, ("", range(8, 99)))
    if path:
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError as error:
            if error.name in (path, path.split(".")[0]):
                raise UnavailableError("it is not installed") from None
            raise
        if not hasattr(module, "flash_attn_func"):  # FlashAttention 4 alone leaves `flash_attn` empty
            raise UnavailableError("it is not installed")
    if generation not in generations:
        raise UnavailableError("it has no kernels for this GPU" if generation else "it needs a CUDA GPU")
    return from_package(name, module) if path else from_torch(name)


def _problem(config: ModelConfig, tokens: int, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Queries, keys, values, and a gradient for the output."""
    generator = torch.Generator(device).manual_seed(0)
    draw = partial(torch.randn, generator=generator, device=device, dtype=dtype)
    heads = config.heads, config.kv_heads, config.kv_heads, config.heads
    return [draw(tokens, count, config.head_size) for count in heads]


def _both_passes(backend: Backend, within: int | Segments, problem: Sequence[Tensor]) -> list[Tensor]:
    parts = [part.detach().requires_grad_() for part in problem[:3]]
    result = attend(*parts, backend=backend, within=within)
    return [result.detach(), *torch.autograd.grad(result, parts, problem[3])]


def _within(length: int, tokens: int, masked: bool, device: torch.device) -> int | Segments:
    if not masked:
        return length
    cuts = np.random.default_rng(0).integers(tokens, size=2 * tokens // length)
    return Segments(np.union1d([1, *cuts], np.arange(0, tokens + 1, length)), device)


def error_of(
    backend: Backend, config: ModelConfig, length: int, masked: bool, device: torch.device, dtype: torch.dtype
) -> float:
    """The worst relative error of the output and the three gradients, against fp32."""
    tokens = max(2 * length, 256)
    problem, within = _problem(config, tokens, device, dtype), _within(length, tokens, masked, device)
    found = _both_passes(backend, within, problem)
    exact = _both_passes(SDPA, within, [part.float() for part in problem])
    # Rows of one token give queries and keys no gradient, so an error there needs another scale.
    floor = 0.01 * exact[0].norm()
    errors = [(ours - true).norm() / (true.norm() + floor) for ours, true in zip(found, exact, strict=True)]
    return float(torch.stack(errors).max())


def seconds_of(backend: Backend, config: ModelConfig, length: int, masked: bool, device: torch.device) -> float:
    """One layer's forward and backward pass on a GPU, per token."""
    tokens = max(length, 2**14)
    problem = _problem(config, tokens, device, torch.bfloat16)
    within = _within(length, tokens, masked, device)
    for repeats in (2, 10):  # the first round warms up
        torch.cuda.synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            _both_passes(backend, within, problem)
    torch.cuda.synchronize(device)
    return (time.perf_counter() - start) / repeats / tokens


def _trial(
    backend: Backend, config: ModelConfig, steps: Mapping[int, int], masked: bool, device: torch.device
) -> float:
    for length in steps:
        if not (error := error_of(backend, config, length, masked, device, torch.bfloat16)) < TOLERANCE:
            raise ArithmeticError(f"at length {length} its results are off by {error:.1%}")
    return sum(count * seconds_of(backend, config, length, masked, device) for length, count in steps.items())


def choose_backend(
    wanted: str, config: ModelConfig, steps: Mapping[int, int], masked: bool, device: torch.device
) -> Backend:
    """The backend asked for, or the fastest for a run with these steps by length."""
    if wanted not in ("auto", *NAMES):
        raise UserError(f"--attention {wanted}: there is no such backend; use auto, {', '.join(NAMES)}")
    rivals = [name for name in NAMES if not (masked and name in ("cudnn", "flash"))]
    seconds: dict[Backend, float] = {}
    for name in rivals if wanted == "auto" else [wanted]:
        try:
            backend = load(name, device)
            # sdpa only dispatches to the kernels before it, so it is the last resort and no rival.
            seconds[backend] = math.inf if backend is SDPA else _trial(backend, config, steps, masked, device)
        except Exception as error:  # a broken build may raise anything
            if wanted != "auto":
                raise UserError(f"--attention {name} does not work here: {error}. Use auto.") from error
            if not isinstance(error, UnavailableError):
                log.warning("Attention backend %s does not work here: %s", name, error)
    return min(seconds, key=seconds.__getitem__)
