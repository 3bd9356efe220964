"""Before step 0: the attention backend, and a trial of every shape to come.

The trials use made-up tokens and take no optimizer step, so they touch neither data nor weights.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ddpipe.errors import UserError
from ddpipe.model import backends
from ddpipe.model.attention import Segments
from ddpipe.ranks.parallel import FP8_MULTIPLE
from ddpipe.train.loader import Batch
from ddpipe.train.stepper import Stepper

Edges = NDArray[np.integer]


def made_up_batch(rows: int, length: int, vocab_size: int, edges: Edges | None = None) -> Batch:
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


def trial_batch(stepper: Stepper, length: int, rows: int | None = None, edges: Edges | None = None) -> Batch:
    """Made-up rows as the stepper shares them. By default a whole step's."""
    work, setup = stepper.work, stepper.setup
    rows = rows or work.tokens // setup.ranks // setup.held(length)
    batch = made_up_batch(rows, length, work.model.vocab_size, edges)
    return replace(batch, shared_by=setup.ranks_at(length), step_targets=rows * setup.held(length) * setup.ranks)


def fit(stepper: Stepper, attention: str = "auto", masked: Sequence[Batch] = ()) -> None:
    """Ready the stepper for its work. If rows are masked, `masked` has some batches, on which the kernels are timed."""
    work, setup, world = stepper.work, stepper.setup, stepper.world

    def ranks_at(within: int | Segments) -> int:
        return setup.ranks_at(within if isinstance(within, int) else work.longest)

    def choose() -> str:
        # Longest first, since a kernel that is compiled for all shapes is tuned for the first that it meets.
        trials = masked_trials(masked, world.device) or dict(sorted(work.steps.items(), reverse=True))
        options = world.device, setup.compiled, ranks_at, stepper.dtype
        return backends.choose_backend(attention, work.model, trials, *options).name

    stepper.model.backend = backends.load(world.first(choose), world.device)  # near ties must not part the ranks
    own, sizes, lengths = work.tokens // world.size, set(), [work.longest] if masked else sorted(work.steps)[::-1]
    for length in lengths:
        first = setup.tile(length) or setup.passes(length, work.tokens)[1]
        sizes |= {first, own % first or first}
    if work.fp8 and (odd := [size for size in sizes if size % FP8_MULTIPLE]):
        raise UserError(
            f"train.precision is fp8, which needs a multiple of {FP8_MULTIPLE} tokens in a pass, not {odd[0]}. "
            "Change --micro-batch or schedule.tokens_per_step."
        )
    with _explained(stepper, work.longest):
        stepper.verify(sizes)
    shapes_matter = setup.compiled or world.device.type == "cuda"
    for length in lengths if shapes_matter else lengths[:1]:
        rows, each = own // setup.held(length), setup.rows_at(length)
        # Memory peaks in a second micro-batch, which meets the first's gradient. A last one may be smaller.
        second = rows % each or (each if length == work.longest else 0)
        rows = min(rows, each + second * shapes_matter)
        with _explained(stepper, length):
            stepper.accumulate(trial_batch(stepper, length, rows, np.array([0]) if masked else None))
        stepper.clear()


def masked_trials(batches: Sequence[Batch], device: torch.device) -> dict[int | Segments, float]:
    """The segments of each batch's first rows."""
    trials: dict[int | Segments, float] = {}
    for batch in batches:
        assert batch.cu_seqlens is not None
        edges, length = batch.cu_seqlens.numpy(), batch.inputs.size(1)
        trials[Segments(edges[edges <= max(1, backends.TRIAL_TOKENS // length) * length], device)] = 1
    return trials


@contextmanager
def _explained(stepper: Stepper, length: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
            setup = stepper.setup
            raise UserError(
                f"a micro-batch of {setup.rows_at(length)} x {setup.held(length)} tokens does not fit in memory on "
                f"{stepper.world.device_name}, where the estimate was {stepper.estimate.memory / 1e9:.1f} GB. "
                "Nothing was trained. Use a smaller --micro-batch, --recompute, more GPUs, a lower layout.max_length "
                "or a smaller model."
            ) from error
        if type(error).__name__ in ("BackendCompilerFailed", "InductorError", "TritonMissing"):
            raise UserError(f"torch.compile fails here; mend that or use --no-compile. {error}") from error
        raise
