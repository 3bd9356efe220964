"""Before step 0: the attention backend, the micro-batch size, and a trial of every shape to come.

The trials use made-up tokens and take no optimizer step, so they touch neither data nor weights.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from ddpipe.errors import UserError
from ddpipe.model.backends import choose_backend
from ddpipe.recipe import Site
from ddpipe.train.loader import Batch
from ddpipe.train.stepper import Stepper

LARGEST_MICRO_BATCH = 2**15
"""More tokens make no kernel faster, and twice as many rows of one token overflow a CUDA grid."""


def made_up_batch(rows: int, length: int, vocab_size: int, edges: NDArray[np.integer] | None = None) -> Batch:
    """Random tokens. `edges` cut them into segments, as the ends of rows also do."""
    tokens = torch.randint(vocab_size, (2, rows, length), generator=torch.Generator().manual_seed(0))
    cu_seqlens, positions, longest = None, None, length
    if edges is not None:
        edges = np.union1d(edges, np.arange(0, rows * length + 1, length)).astype(np.int32)
        cu_seqlens, longest = torch.from_numpy(edges), int(np.diff(edges).max())
        places = np.arange(rows * length) - np.repeat(edges[:-1], np.diff(edges))
        positions = torch.from_numpy(places).view(rows, length)
    return Batch(
        step=0,
        inputs=tokens[0],
        targets=tokens[1],
        cu_seqlens=cu_seqlens,
        position_ids=positions,
        max_seqlen=longest,
        step_targets=rows * length,
    )


def fit(stepper: Stepper, site: Site, steps: Mapping[int, int], rank_tokens: int, masked: bool) -> None:
    """Ready the stepper for these steps by length, each with `rank_tokens` on this rank."""
    model, world, longest = stepper.model, stepper.world, max(steps)
    model.backend = choose_backend(site.attention, model.config, steps, masked, world.device)

    def attempt(rows: int, length: int) -> None:
        with _explained(stepper, length):
            edges = np.array([0]) if masked else None
            stepper.accumulate(made_up_batch(rows, length, model.config.vocab_size, edges))

    def rows_that_fit(rows: int) -> int:
        stepper.micro_batch = rows * longest
        torch.cuda.reset_peak_memory_stats()
        attempt(min(2 * rows, rank_tokens // longest), longest)  # the second meets the first's gradient
        resting, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        stepper.clear()
        return min(world.gather(int(rows * (0.9 * world.memory - resting) / max(peak - resting, 1))))

    if world.device.type == "cuda" and not site.micro_batch:
        rows = largest_micro_batch(rank_tokens // longest, LARGEST_MICRO_BATCH // longest, rows_that_fit)
        stepper.micro_batch = rows * longest
    stepper.micro_batch = min(stepper.micro_batch, rank_tokens)

    shapes_matter = stepper.compiled or world.device.type == "cuda"
    for length in sorted(steps, reverse=True) if shapes_matter else [longest]:
        rows, each = rank_tokens // length, stepper.rows_at(length)
        attempt(min(rows, each + (rows % each or each)) if shapes_matter else min(rows, each), length)
        stepper.clear()


def largest_micro_batch(rows: int, limit: int, rows_that_fit: Callable[[int], int]) -> int:
    """The most rows that divide a step and fit. `rows_that_fit(n)` tries n and extrapolates, counting
    fixed costs as if they grew too. So no trial runs out of memory, which would strand the other ranks."""
    size = 1
    while True:
        bound = max(size, min(limit, rows_that_fit(size)))
        larger = max(count for count in range(1, bound + 1) if rows % count == 0)
        if larger == size:
            return size
        size = larger


@contextmanager
def _explained(stepper: Stepper, length: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
            rows = stepper.rows_at(length)
            smaller = "a smaller --micro-batch, " if rows > 1 else ""
            raise UserError(
                f"a micro-batch of {rows} x {length} tokens does not fit in memory on "
                f"{stepper.world.device_name}. Nothing was trained. Use {smaller}--recompute, more GPUs, "
                "a lower layout.max_length or a smaller model."
            ) from error
        if type(error).__name__ in ("BackendCompilerFailed", "InductorError", "TritonMissing"):
            raise UserError(f"torch.compile fails here; mend that or use --no-compile. {error}") from error
        raise
