"""Compiles the model, and checks that the compiled kernels compute what the eager ones do."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.model.attention import repeat_kv
from ddpipe.model.execution import EAGER, Compiler, Execution
from ddpipe.model.protocol import TrainableModel
from ddpipe.ranks import fsdp
from ddpipe.ranks.world import World
from ddpipe.train.setup import Work

log = logging.getLogger(__name__)

TOLERANCE = {"float32": 1e-3, "bfloat16": 0.04, "fp8": 0.25}
"""The largest relative error accepted, by norm. Fused kernels round less often, so they never quite match eager."""
EAGER_TOKENS = 4096
"""Eager kernels take more memory, so they get a micro-batch in chunks of this size."""
MIX_ORDER = "triton.mix_order_reduction"
"""Inductor fuses the two reductions of a norm's backward pass, on a GPU and from 4,096 tokens. That has run out of
shared memory, and has given wrong gradients with no error (pytorch/pytorch#193061, in 2.10 to 2.13)."""


def by_default(work: Work, dtype: torch.dtype, world: World) -> bool:
    """Whether to compile. This looks at the whole run and not at the cache, so a resumed run gets the same kernels."""
    if world.device.type == "cuda":
        return True
    if not work.repays_compiling(str(dtype).removeprefix("torch."), world.size):
        return False
    if fault := next(filter(None, world.all_gather(_compiler_fault())), None):
        log.warning(f"Training is not compiled, so it is slower. Compiling needs g++ and Python's headers: {fault}")
    return not fault


def _compiler_fault() -> str | None:
    try:
        torch.compile(lambda x: x + 1, fullgraph=True)(torch.zeros(64))
    except Exception as error:
        return str(error).strip().partition("\n")[0]
    return None


def new_compiler(options: dict[str, Any] | None = None) -> Compiler:
    """The compiler for an `Execution`. All blocks share their graphs, and attention runs eagerly between them.

    With `fullgraph`, code that cannot be compiled is an error, never a silent fallback to eager kernels.
    """
    torch.compiler.config.recompile_limit = 64  # a micro-batch that does not divide the step gives several sizes
    return functools.cache(functools.partial(torch.compile, fullgraph=True, dynamic=False, options=options))


def verify(
    model: TrainableModel, compiler: Compiler, world: World, sizes: set[int], precision: str
) -> tuple[Compiler, float]:
    """Compares a compiled block with an eager one, on micro-batches of these sizes and the graphs that will train.

    Returns the compiler to train with and its worst error. If `compiler` fails, that is one without `MIX_ORDER`.
    """

    def attempt(compiler: Compiler) -> tuple[float, str | None]:
        error, fault = 0.0, None
        # Only the all-gather involves other ranks, so a failure inside the block leaves none of them waiting.
        with fsdp.unsharded(model, model.blocks[0]):
            try:
                error = float(torch.stack([_block_error(model, compiler, tokens) for tokens in sizes]).max())
                if not error < TOLERANCE[precision]:
                    fault = f"its results are off from eager ones by {error:.1%}"
            except torch.OutOfMemoryError:
                raise
            except Exception as cause:
                if "allocate memory" in str(cause):
                    raise
                fault = f"it fails with {type(cause).__name__}: {str(cause).strip()}"
        return error, next(filter(None, world.all_gather(fault)), None)

    error, fault = attempt(compiler)
    if not fault:
        return compiler, error
    fallback = new_compiler({MIX_ORDER: False})
    error, remaining = attempt(fallback)
    if remaining:
        raise UserError(f"torch.compile does not work here; fix that or use --no-compile. On one block, {remaining}")
    log.warning("Inductor's %s is turned off. With it, on one block, %s", MIX_ORDER, fault.splitlines()[0])
    return fallback, error


def _block_error(model: TrainableModel, compiler: Compiler, tokens: int) -> Tensor:
    """The worst relative error of the first block and the final norm, over their output and every gradient."""
    head = model.head_weight
    generator = torch.Generator(head.device).manual_seed(0)
    states, d_output = torch.randn(2, tokens, head.size(1), generator=generator, device=head.device, dtype=head.dtype)
    positions = torch.arange(tokens, device=head.device)
    weights = [weight for weight in (*model.blocks[0].parameters(), *model.norm.parameters()) if weight.requires_grad]

    def both_passes(execution: Execution, x: Tensor, positions: Tensor, d_output: Tensor) -> list[Tensor]:
        x = x.clone().requires_grad_()
        output = model.first_block_and_norm(x, positions, _no_attention, execution)
        return [output.detach(), *torch.autograd.grad(output, [x, *weights], d_output, materialize_grads=True)]

    output, d_states, *d_weights = both_passes(Execution(compiler=compiler), states, positions, d_output)
    outputs, d_inputs, sums = [], [], [torch.zeros_like(part, dtype=torch.float32) for part in d_weights]
    for chunk in zip(*(part.split(EAGER_TOKENS) for part in (states, positions, d_output)), strict=True):
        chunk_output, d_chunk, *parts = both_passes(EAGER, *chunk)
        outputs.append(chunk_output)
        d_inputs.append(d_chunk)
        torch._foreach_add_(sums, parts)
    pairs = zip([output, d_states, *d_weights], [torch.cat(outputs), torch.cat(d_inputs), *sums], strict=True)
    return torch.stack([(ours - true).float().norm() / (true.float().norm() + 1e-12) for ours, true in pairs]).max()


def _no_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Stands in for attention, which is not compiled. Tokens stay independent, and no softmax magnifies rounding."""
    q, k, v = repeat_kv(q, k, v)
    return q + k + v
