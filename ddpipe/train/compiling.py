"""Compiling the model, and making sure that the compiled kernels compute what the eager ones do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.model.attention import ungrouped
from ddpipe.model.loss import chunk_to_compile
from ddpipe.model.transformer import Block, Norm, Transformer
from ddpipe.ranks.world import World
from ddpipe.train.setup import Work

log = logging.getLogger(__name__)

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.04, "fp8": 0.25}
"""Of an error's norm against the eager result's. Fused kernels round less often, so the two never quite agree."""
EAGER_TOKENS = 4096
"""Eager kernels take more memory, so they get a micro-batch in pieces."""
MIX_ORDER = "triton.mix_order_reduction"
"""Inductor fuses the two reductions of a norm's backward pass, on a GPU and from 4,096 tokens. That has run out of
shared memory, and has given wrong gradients with no error (pytorch/pytorch#193061, in 2.10 to 2.13)."""
REPAYS = {torch.bfloat16: 6e10, torch.float32: 2e11}
"""The `Work.workload` from which a CPU compiles. That takes about 5 seconds, or 30 with an empty cache. At these
workloads, compiled steps save about 20 seconds in bf16 and 50 in fp32."""


def by_default(work: Work, dtype: torch.dtype, world: World) -> bool:
    """Whether to compile. This looks at the whole run and not at the cache, so a resumed run gets the same kernels."""
    if world.device.type == "cuda":
        return True
    if (work.compile_as or work.workload) / world.size < REPAYS[dtype]:
        return False
    if fault := next(filter(None, world.gather(_compiler_fault())), None):
        log.warning(f"Training is not compiled, and so slower. That needs g++ and Python's headers: {fault}")
    return not fault


def _compiler_fault() -> str | None:
    try:
        torch.compile(lambda x: x + 1, fullgraph=True)(torch.zeros(64))
    except Exception as error:
        return str(error).strip().partition("\n")[0]
    return None


def compile_model(model: Any, options: dict[str, Any] | None = None) -> None:
    """All blocks share two graphs, and attention runs between them, so no graph sees a length.

    With `fullgraph`, what cannot be compiled is an error and never a quiet return to eager kernels.
    """
    torch._dynamo.config.recompile_limit = 64  # a micro-batch that divides no step gives several sizes
    compile_ = partial(torch.compile, fullgraph=True, dynamic=False, options=options)
    for block in model.blocks:
        block.before_attention = compile_(MethodType(Block.before_attention, block))
        block.after_attention = compile_(MethodType(Block.after_attention, block))
    model.norm.forward = compile_(MethodType(Norm.forward, model.norm))
    model.loss_chunk = compile_(chunk_to_compile)


def verify(model: Transformer, world: World, sizes: set[int], precision: str) -> tuple[float, bool]:
    """Hold a compiled block against an eager one, on micro-batches of these sizes. Gives the worst error, and
    whether mix-order reductions had to be turned off. The graphs are those that will train."""

    def attempt() -> tuple[float, str | None]:
        error, fault = 0.0, None
        with _whole_weights(model):  # only this talks to other ranks, so a failure within strands none
            try:
                error = float(torch.stack([_block_error(model, tokens) for tokens in sizes]).max())
                if not error < TOLERANCE[precision]:
                    fault = f"its results are off from eager ones by {error:.1%}"
            except torch.OutOfMemoryError:
                raise
            except Exception as cause:
                if "allocate memory" in str(cause):
                    raise
                fault = f"it fails with {type(cause).__name__}: {str(cause).strip()}"
        return error, next(filter(None, world.gather(fault)), None)

    error, fault = attempt()
    if not fault:
        return error, False
    compile_model(model, {MIX_ORDER: False})
    error, lasting = attempt()
    if lasting:
        raise UserError(f"torch.compile does not work here; mend that or use --no-compile. On one block, {lasting}")
    log.warning("Inductor's %s is turned off. With it, on one block, %s", MIX_ORDER, fault.splitlines()[0])
    return error, True


def _block_error(model: Any, tokens: int) -> Tensor:
    """The worst relative error of the first block and the last norm: in the output, and in every gradient."""
    block, like = model.blocks[0], model.norm.weight
    generator = torch.Generator(like.device).manual_seed(0)
    states, slopes = torch.randn(2, tokens, len(like), generator=generator, device=like.device, dtype=like.dtype)
    cos, sin = model.rope(torch.arange(tokens, device=like.device))
    weights = [weight for weight in (*block.parameters(), like) if weight.requires_grad]

    def both_passes(x: Tensor, cos: Tensor, sin: Tensor, slope: Tensor) -> list[Tensor]:
        x = x.clone().requires_grad_()
        output = model.norm.forward(block.forward(x, cos, sin, _no_attention))
        return [output.detach(), *torch.autograd.grad(output, [x, *weights], slope)]

    output, d_states, *d_weights = both_passes(states, cos, sin, slopes)
    outputs, d_inputs, sums = [], [], [torch.zeros_like(part, dtype=torch.float32) for part in d_weights]
    with torch.compiler.set_stance("force_eager"):
        for piece in zip(*(part.split(EAGER_TOKENS) for part in (states, cos, sin, slopes)), strict=True):
            one, d_one, *parts = both_passes(*piece)
            outputs.append(one)
            d_inputs.append(d_one)
            torch._foreach_add_(sums, parts)
    pairs = zip([output, d_states, *d_weights], [torch.cat(outputs), torch.cat(d_inputs), *sums], strict=True)
    return torch.stack([(ours - true).float().norm() / (true.float().norm() + 1e-12) for ours, true in pairs]).max()


def _no_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention is not compiled. Without it tokens are independent, and no trained softmax magnifies rounding."""
    q, k, v = ungrouped(q, k, v)
    return q + k + v


@contextmanager
def _whole_weights(model: Any) -> Iterator[None]:
    """Gather the root's and the first block's weights, as FSDP2 does for a forward pass."""
    sharded = [module for module in (model, model.blocks[0]) if hasattr(module, "unshard")]
    for module in sharded:
        module.unshard()
    try:
        yield
    finally:
        for module in sharded:
            module.reshard()
