"""Loads attention backends and chooses among them: each is checked against fp32, then timed."""

import functools
import importlib
import importlib.metadata
import inspect
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ddpipe.errors import UserError
from ddpipe.model.attention import SDPA, Backend, Segments, attend, causal, repeat_kv
from ddpipe.model.config import ModelConfig, heads_per_rank
from ddpipe.model.tiled import tiled

log = logging.getLogger(__name__)

# Each package's module, and the major compute capabilities that it has kernels for. On other GPUs
# FlashAttention 3 ends the process instead of raising.
PACKAGES = {
    "flash-attn-4": ("flash_attn.cute", range(9, 99)),
    "flash-attn-3": ("flash_attn_interface", range(9, 10)),
    "flash-attn-2": ("flash_attn", range(8, 99)),
}
PLAIN_ONLY = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
"""torch's kernels that do not support document masks."""
NAMES = (*PACKAGES, *PLAIN_ONLY, "varlen", "flex", "tiled", "sdpa")
TOLERANCE = 0.02
"""The largest relative error accepted, by norm. Rounding to bf16 alone gives about 0.003."""
TRIAL_TOKENS = 2**14
"""Enough to fill a GPU."""

Trials = Mapping[int | Segments, float]
"""The rows that a run will have, each with its weight: lengths of plain rows, or sample document masks."""
ContextParallelSize = Callable[[int | Segments], int]
"""The number of ranks that split the heads among them for such rows."""


def _one_rank(within: int | Segments) -> int:
    return 1


class UnavailableError(Exception):
    """The backend is not installed, or is for another device."""


def from_package(name: str, module: Any) -> Backend:
    """Wraps a FlashAttention package. Versions order their arguments differently, and some return the log-sum-exp."""
    dense, varlen = module.flash_attn_func, module.flash_attn_varlen_func

    def first(result: Tensor | tuple[Tensor, ...]) -> Tensor:
        return result[0] if isinstance(result, tuple) else result

    def segments(q: Tensor, k: Tensor, v: Tensor, within: Segments) -> Tensor:
        edges = {"cu_seqlens_q": within.cu_seqlens, "cu_seqlens_k": within.cu_seqlens}
        longest = {"max_seqlen_q": within.longest, "max_seqlen_k": within.longest}
        return first(varlen(q, k, v, **edges, **longest, causal=True))

    return Backend(name, lambda q, k, v: first(dense(q, k, v, causal=True)), segments)


def from_torch(name: str) -> Backend:
    if name in PLAIN_ONLY:
        return SDPA._replace(name=name, rows=sdpa_kernel(PLAIN_ONLY[name])(causal))
    segments = _flex() if name == "flex" else _varlen()

    @functools.cache
    def as_segments(count: int, length: int, device: torch.device) -> Segments:
        return Segments(np.arange(count + 1) * length, device)

    def rows(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        within = as_segments(q.size(0), q.size(1), q.device)
        return attend(*(part.flatten(0, 1) for part in (q, k, v)), backend=backend, within=within).view_as(q)

    backend = Backend(name, rows, segments)
    return backend


def _varlen() -> Any:
    """torch's variable-length kernel. It is FlashAttention 2, which does not use Hopper's new instructions."""
    from torch.nn.attention.varlen import varlen_attn

    # In torch 2.11 it does not support grouped queries.
    grouped: dict[str, Any] = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

    def segments(q: Tensor, k: Tensor, v: Tensor, within: Segments) -> Any:
        parts, edges, longest = (q, k, v) if grouped else repeat_kv(q, k, v), within.cu_seqlens, within.longest
        return varlen_attn(*parts, edges, edges, longest, longest, window_size=(-1, 0), **grouped)

    return segments


def _flex() -> Any:
    """FlexAttention. All tokens form one row under a mask, so one compilation serves any segments."""
    from torch.nn.attention.flex_attention import flex_attention

    compiled: Any = torch.compile(flex_attention, fullgraph=True, dynamic=False)

    def segments(q: Tensor, k: Tensor, v: Tensor, within: Segments) -> Tensor:
        parts = (part.unsqueeze(0).transpose(1, 2) for part in (q, k, v))
        result: Tensor = compiled(*parts, block_mask=within.block_mask, enable_gqa=q.size(1) != k.size(1))
        return result.transpose(1, 2).squeeze(0)

    return segments


_compiled_tiles = functools.cache(partial(tiled, compiled=True))


def load(name: str, device: torch.device) -> Backend:
    if name == "sdpa":
        return SDPA
    if name == "tiled":
        if device.type != "cpu":
            raise UnavailableError("it is for CPUs")
        return _compiled_tiles()
    generation = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    path, generations = PACKAGES.get(name, ("", range(8, 99)))
    module = _installed(name, path) if path else None
    if generation not in generations:
        raise UnavailableError("it has no kernels for this GPU" if generation else "it needs a CUDA GPU")
    return from_package(name, module) if module else from_torch(name)


def _installed(name: str, path: str) -> Any:
    """Imports a FlashAttention package, or raises `UnavailableError`.

    Versions 2 and 4 share the folder `flash_attn`, so a successful import proves neither. Version 2.8.3 ships an early
    `flash_attn.cute` without its dependencies, and version 4 alone leaves `flash_attn` itself empty.
    """
    try:
        if name == "flash-attn-4":
            importlib.metadata.distribution(name)
        module = importlib.import_module(path)
    except ModuleNotFoundError as error:
        if error.name not in (name, path, path.split(".")[0]):
            raise
        module = None
    if not hasattr(module, "flash_attn_func"):
        raise UnavailableError("it is not installed")
    return module


class AttentionInputs:
    """Random queries, keys and values with the memory layout that a block gives them, and an output gradient.

    The accuracy check and the timing use the same shapes, since some kernels are rebuilt for every shape.
    """

    def __init__(self, config: ModelConfig, within: int | Segments, device: torch.device, ranks: int = 1) -> None:
        self.within, self.device = within, device
        rows = (TRIAL_TOKENS if device.type == "cuda" else 256) // within if isinstance(within, int) else 0
        self.tokens = max(1, rows) * within if isinstance(within, int) else int(within.edges[-1])
        generator = torch.Generator(device).manual_seed(0)
        draw = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
        queries, keys = heads_per_rank(config.heads, config.kv_heads, ranks)
        heads = [queries, keys, keys]
        q, k, v = draw(self.tokens, sum(heads), config.head_size).split(heads, 1)
        self.parts = [q.contiguous(), k.contiguous(), v if config.qk_norm else v.contiguous(), draw(q.shape)]

    def error(self, backend: Backend) -> float:
        """The worst relative error of the output and the three gradients, against fp32."""
        found = self._both_passes(backend, self.parts)
        exact = self._both_passes(SDPA, [part.float() for part in self.parts])
        # In rows of one token, queries and keys have zero gradient, so the denominator needs a floor.
        floor = 0.01 * exact[0].norm()
        errors = [(ours - true).norm() / (true.norm() + floor) for ours, true in zip(found, exact, strict=True)]
        return float(torch.stack(errors).max())

    def seconds(self, backend: Backend) -> float:
        """The time of one layer's forward and backward pass, per token."""
        for repeats in (2, 10):  # the first round warms up
            start = clock(self.device)
            for _ in range(repeats):
                self._both_passes(backend, self.parts)
        return (clock(self.device) - start) / repeats / self.tokens

    def _both_passes(self, backend: Backend, parts: Sequence[Tensor]) -> list[Tensor]:
        inputs = [part.detach().requires_grad_() for part in parts[:3]]
        result = attend(*inputs, backend=backend, within=self.within)
        return [result.detach(), *torch.autograd.grad(result, inputs, parts[3])]


def clock(device: torch.device) -> float:
    """Waits for the device to finish its queued work, and returns the time."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def worst_error(
    backend: Backend,
    config: ModelConfig,
    trials: Trials,
    device: torch.device,
    cp_size: ContextParallelSize = _one_rank,
) -> float:
    return float(np.max([AttentionInputs(config, within, device, cp_size(within)).error(backend) for within in trials]))


def mean_seconds(
    backend: Backend,
    config: ModelConfig,
    trials: Trials,
    device: torch.device,
    cp_size: ContextParallelSize = _one_rank,
) -> float:
    """The time per token and layer, averaged over the trials."""
    seconds = [AttentionInputs(config, within, device, cp_size(within)).seconds(backend) for within in trials]
    return float(np.average(seconds, weights=list(trials.values())))


def check_name(wanted: str) -> None:
    if wanted not in ("auto", *NAMES):
        raise UserError(f"--attention {wanted}: there is no such backend; use auto, {', '.join(NAMES)}")


def choose_backend(
    wanted: str,
    config: ModelConfig,
    trials: Trials,
    device: torch.device,
    compiled: bool,
    cp_size: ContextParallelSize = _one_rank,
    dtype: torch.dtype = torch.bfloat16,
) -> Backend:
    """Returns the backend named, or for `auto` the fastest one that is accurate on these trials."""
    check_name(wanted)
    masked = any(isinstance(within, Segments) for within in trials)
    if masked and wanted in PLAIN_ONLY:
        log.info("%s has no kernel for masked rows, so the fastest backend that has one is used.", wanted)
        wanted = "auto"
    # On plain rows, varlen is the same kernel as flash, and flex costs a compilation for a mask that they do not need.
    left_out = {*(PLAIN_ONLY if masked else ["varlen", "flex"]), *([] if compiled else ["flex", "tiled"])}
    working: list[Backend] = []
    for name in [name for name in NAMES if name not in left_out] if wanted == "auto" else [wanted]:
        try:
            # sdpa only dispatches to the kernels listed before it, so it is a fallback and is not timed.
            if (backend := load(name, device)) is SDPA:
                continue
            if dtype != torch.bfloat16:
                raise UnavailableError("it computes in bf16, and this model in fp32")
            if not (off := worst_error(backend, config, trials, device, cp_size)) < TOLERANCE:
                raise ArithmeticError(f"its results are off by {off:.1%}")
            working.append(backend)
        except Exception as error:  # a broken build may raise anything
            if wanted != "auto":
                raise UserError(f"--attention {name} does not work here: {error}. Use auto.") from error
            if not isinstance(error, UnavailableError):
                log.warning("Attention backend %s does not work here: %s", name, error)
    if len(working) > 1:
        return min(working, key=lambda backend: mean_seconds(backend, config, trials, device, cp_size))
    return working[0] if working else SDPA
