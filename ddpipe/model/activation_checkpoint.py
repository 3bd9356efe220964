"""Activation checkpointing: a block drops its activations in the forward pass and recomputes them in the backward."""

from functools import partial
from typing import NamedTuple, Self

from torch.utils.checkpoint import checkpoint

checkpointed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


class ActivationCheckpointing(NamedTuple):
    """The layers that are checkpointed, in each of two ways."""

    full: range = range(0)
    """These keep only their input, and recompute attention too."""
    selective: range = range(0)
    """These also keep attention's inputs and output, which cost the most to recompute."""

    @classmethod
    def at_level(cls, level: int, layers: int) -> Self:
        """Each level up to `layers` checkpoints one more block selectively, and each beyond makes one of them full.

        The first blocks are chosen, since the last ones' activations are freed by the time that the first recompute.
        """
        full = max(0, level - layers)
        return cls(range(full), range(full, min(level, layers)))
