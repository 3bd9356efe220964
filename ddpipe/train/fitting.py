"""Before step 0: the attention backend, the micro-batch size, and a trial of every shape to come.

The trials use made-up tokens and take no optimizer step, so they touch neither data nor weights.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from ddpipe.errors import UserError
from ddpipe.model import backends
from ddpipe.model.attention import Segments
from ddpipe.model.config import ModelConfig
from ddpipe.model.loss import chunk_size
from ddpipe.ranks.parallel import FP8_MULTIPLE
from ddpipe.recipe import Site
from ddpipe.train.loader import Batch
from ddpipe.train.stepper import Stepper

LARGEST_MICRO_BATCH = 2**15
"""More tokens make no kernel faster, and twice as many rows of one token overflow a CUDA grid."""
USABLE = 0.9
"""Of a GPU's memory. The rest is for fragments, and for the workspaces of kernels and collectives."""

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


def fit(stepper: Stepper, site: Site, steps: Mapping[int, int], rank_tokens: int, masked: Sequence[Batch] = ()) -> None:
    """Ready the stepper for these steps by length, each with `rank_tokens` on this rank. If their rows are
    masked, `masked` has some of the batches, on which the kernels are timed."""
    model, world, longest = stepper.model, stepper.world, max(steps)
    cuda = world.device.type == "cuda"

    def choose() -> str:
        trials = masked_trials(masked, world.device) or dict(steps.items())
        return backends.choose_backend(site.attention, model.config, trials, world.device, stepper.compiled).name

    model.backend = backends.load(world.first(choose), world.device)  # near ties must not part the ranks
    if cuda and not site.micro_batch:
        with _explained(stepper, longest):
            room = min(world.gather(_free_bytes(stepper)))
        need = token_bytes(model.config, stepper.dtype, stepper.compiled, site.recompute, bool(masked))
        stepper.micro_batch = largest_micro_batch(rank_tokens, longest, room / need)
    stepper.micro_batch = min(stepper.micro_batch, rank_tokens)

    sizes = {min(left, stepper.rows_at(n) * n) for n in steps for left in _tokens_left(rank_tokens, stepper, n)}
    if stepper.fp8 and (odd := [size for size in sizes if size % FP8_MULTIPLE]):
        raise UserError(
            f"train.precision is fp8, which needs a multiple of {FP8_MULTIPLE} tokens in a pass, not {odd[0]}. "
            "Change --micro-batch or schedule.tokens_per_step."
        )
    with _explained(stepper, longest):
        stepper.verify(sizes)
    shapes_matter = stepper.compiled or cuda
    for length in sorted(steps, reverse=True) if shapes_matter else [longest]:
        rows, each = rank_tokens // length, stepper.rows_at(length)
        # Memory peaks in a second micro-batch, which meets the first's gradient. A last one may be smaller.
        second = rows % each or (each if length == longest else 0)
        rows = min(rows, each + second * shapes_matter)
        with _explained(stepper, length):
            stepper.accumulate(made_up_batch(rows, length, model.config.vocab_size, np.array([0]) if masked else None))
        stepper.clear()


def _tokens_left(rank_tokens: int, stepper: Stepper, length: int) -> range:
    return range(rank_tokens, 0, -stepper.rows_at(length) * length)


def masked_trials(batches: Sequence[Batch], device: torch.device) -> dict[int | Segments, float]:
    """The segments of each batch's first rows."""
    trials: dict[int | Segments, float] = {}
    for batch in batches:
        assert batch.cu_seqlens is not None
        edges, length = batch.cu_seqlens.numpy(), batch.inputs.size(1)
        trials[Segments(edges[edges <= max(1, backends.TRIAL_TOKENS // length) * length], device)] = 1
    return trials


def _free_bytes(stepper: Stepper) -> float:
    """What a step leaves for its activations. All else is measured, on two eager micro-batches of next to
    no tokens: a trial at a real size would cost a compilation, or run out of memory and strand the other ranks."""
    model = stepper.model
    stepper.micro_batch = FP8_MULTIPLE
    torch.cuda.reset_peak_memory_stats()
    with stepper.any_shape():
        stepper.accumulate(made_up_batch(2, FP8_MULTIPLE, model.config.vocab_size))
    stepper.clear()
    logits = 8 * chunk_size(model.head_weight) * model.config.vocab_size  # with their gradient and an fp32 copy
    return USABLE * stepper.world.memory - torch.cuda.max_memory_allocated() - logits


def token_bytes(config: ModelConfig, dtype: torch.dtype, compiled: bool, recompute: bool, masked: bool) -> int:
    """A bound on the activations that each token of a micro-batch adds to the peak."""
    width, size = config.width, dtype.itemsize
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    normed = 2 * width + config.qk_norm * (queries + keys)
    # The norms' inputs, the matmuls' inputs, the gate's two halves, and attention's operands and result.
    # Some kernels need keys and values for every head, and masked rows may be gathered and padded.
    layer = size * (normed + 2 * width + 3 * config.hidden + (4 + 2 * masked) * queries)
    eager = layer + 8 * normed + size * config.hidden  # a norm keeps up to two fp32 copies, and the gate its result
    kept = size * width if recompute else layer if compiled else eager
    # Beside those, one layer's backward pass is under way, on activations that may just have been recomputed.
    return config.layers * kept + 2 * eager


def largest_micro_batch(rank_tokens: int, length: int, room: float) -> int:
    """The most tokens, up to `room`, in whole rows that divide a step. At least one row."""
    rows, limit = rank_tokens // length, int(min(room, LARGEST_MICRO_BATCH)) // length
    return length * max(count for count in range(1, max(1, limit) + 1) if rows % count == 0)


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
