"""Before step 0: chooses the attention backend, and runs every shape that training will meet.

That compiles the kernels, and finds a lack of memory before any work can be lost. The probe uses synthetic tokens and
takes no optimizer step, so it touches neither data nor weights.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from ddpipe.errors import UserError
from ddpipe.model import backends
from ddpipe.model.attention import Backend, Segments
from ddpipe.ranks.mixed_precision import FP8_MULTIPLE
from ddpipe.train.loader import Batch
from ddpipe.train.train_step import TrainStep

Edges = NDArray[np.integer]


def synthetic_batch(rows: int, length: int, vocab_size: int, edges: Edges | None = None) -> Batch:
    """A batch of random tokens. If `edges` are given, they and the ends of the rows cut it into masked segments."""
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


def probe_batch(train_step: TrainStep, length: int, rows: int | None = None, edges: Edges | None = None) -> Batch:
    """A synthetic batch for this rank under the parallelism plan. By default it has the rows of a whole step."""
    work, setup = train_step.work, train_step.setup
    rows = rows or work.tokens // setup.ranks // setup.local_length(length)
    batch = synthetic_batch(rows, length, work.model.vocab_size, edges)
    return replace(batch, cp_size=setup.ranks_at(length), step_targets=rows * setup.local_length(length) * setup.ranks)


def fit(train_step: TrainStep, attention: str = "auto", masked: Sequence[Batch] = ()) -> None:
    """Readies a train step. If the rows of one length are masked, `masked` has samples to time the kernels on."""
    # Longest first, since a kernel that is compiled for all shapes is tuned for the first that it meets.
    lengths, masked_length = sorted(train_step.work.steps, reverse=True), masked[0].inputs.size(1) if masked else 0
    plain: backends.Trials = {length: train_step.work.steps[length] for length in lengths if length != masked_length}
    kinds = filter(None, [plain, masked_trials(masked, train_step.world.device)])
    chosen = [_choose_backend(train_step, attention, trials, masked_length) for trials in kinds]
    name = ", ".join(dict.fromkeys(backend.name for backend in chosen))
    train_step.backend = chosen[0]._replace(name=name, segments=chosen[-1].segments)
    _check_kernels(train_step, lengths)
    _probe_memory(train_step, lengths, masked_length)


def _choose_backend(train_step: TrainStep, attention: str, trials: backends.Trials, masked_length: int) -> Backend:
    setup, world = train_step.setup, train_step.world

    def cp_size(within: int | Segments) -> int:
        return setup.ranks_at(within if isinstance(within, int) else masked_length)

    def fastest() -> str:
        options = world.device, setup.compiled, cp_size, train_step.dtype
        return backends.choose_backend(attention, train_step.work.model, trials, *options).name

    # Rank 0 decides for all, since close timings could give the ranks different backends.
    return backends.load(world.on_rank_0(fastest), world.device)


def _check_kernels(train_step: TrainStep, lengths: Sequence[int]) -> None:
    """Checks fp8 and the compiled graphs at every number of tokens that they will get."""
    work, setup = train_step.work, train_step.setup
    local_tokens, sizes = work.tokens // setup.ranks, set()
    for length in lengths:
        first = setup.tile(length) or setup.accumulation(length, work.tokens)[1]
        sizes |= {first, local_tokens % first or first}
    if work.fp8 and (odd := [size for size in sizes if size % FP8_MULTIPLE]):
        raise UserError(
            f"train.precision is fp8, which needs a multiple of {FP8_MULTIPLE} tokens in a micro-batch, not {odd[0]}. "
            "Change --micro-batch or schedule.tokens_per_step."
        )
    with _as_user_error(train_step, work.longest):
        train_step.verify(sizes)


def _probe_memory(train_step: TrainStep, lengths: Sequence[int], masked_length: int) -> None:
    """Runs forward and backward at each length. An eager CPU builds nothing for a shape, so it tries the longest."""
    work, setup = train_step.work, train_step.setup
    shapes_matter = setup.compiled or train_step.world.device.type == "cuda"
    for length in lengths if shapes_matter else lengths[:1]:
        rows, first = work.tokens // setup.ranks // setup.local_length(length), setup.rows_at(length)
        # Memory peaks in the second micro-batch, when the first one's gradient exists. The last may be smaller.
        second = rows % first or (first if length == work.longest else 0)
        rows = min(rows, first + second * shapes_matter)
        with _as_user_error(train_step, length):
            edges = np.array([0]) if length in (masked_length, *work.masked_lengths) else None
            train_step.accumulate(probe_batch(train_step, length, rows, edges))
        train_step.zero_grad()


def masked_trials(batches: Sequence[Batch], device: torch.device) -> dict[int | Segments, float]:
    """The document masks of each batch's first rows, to try attention backends on."""
    trials: dict[int | Segments, float] = {}
    for batch in batches:
        assert batch.cu_seqlens is not None
        edges, length = batch.cu_seqlens.numpy(), batch.inputs.size(1)
        trials[Segments(edges[edges <= max(1, backends.TRIAL_TOKENS // length) * length], device)] = 1
    return trials


@contextmanager
def _as_user_error(train_step: TrainStep, length: int) -> Iterator[None]:
    """Explains a lack of memory or a compiler failure, with its remedies."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "allocate memory" in str(error):
            setup, estimate = train_step.setup, train_step.estimate.memory
            raise UserError(
                f"a micro-batch of {setup.rows_at(length)} x {setup.local_length(length)} tokens does not fit in "
                f"memory on {train_step.world.device_name}, where the estimate was {estimate / 1e9:.1f} GB. "
                "Nothing was trained. Use a smaller --micro-batch, --recompute, more GPUs, a lower layout.max_length "
                "or a smaller model."
            ) from error
        if type(error).__name__ in ("BackendCompilerFailed", "InductorError", "TritonMissing"):
            raise UserError(f"torch.compile fails here; fix that or use --no-compile. {error}") from error
        raise
