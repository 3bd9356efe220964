"""Chooses the lengths, the mixture, the model and the budget that `ddpipe init` writes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ddpipe.errors import UserError
from ddpipe.jobs.sampling import Sample
from ddpipe.model.config import PRESETS, ModelConfig
from ddpipe.recipe.training import ModelSettings
from ddpipe.runs.models import with_positions
from ddpipe.schedule.quotas import fit
from ddpipe.store.arrow import Array

_CPU_TOKENS = 2**21  # a few minutes of the tiny model
_TOKENS_PER_PARAMETER = 20
_BYTES_PER_PARAMETER = 32  # weights, gradients and AdamW's moments take 16; activations need the rest
_FEWEST_STEPS = 150
_SHORT_RECORDS = 256
_HELD_OUT_DOCUMENTS, _LONG_HELD_OUT_DOCUMENTS = 200, 6
_MARGIN = 1.2
"""For the error of a sample's estimates."""


class Documents(NamedTuple):
    """A corpus as its sample shows it. The arrays have an entry for each sampled document."""

    lengths: Array
    """In tokens."""
    counts: Array
    """How many of the corpus's documents it stands for."""
    sources: Array

    @classmethod
    def of(cls, samples: Sequence[Sample], count_tokens: Callable[[list[str]], float]) -> Self:
        found = []
        for source, sample in enumerate(samples):
            per_character = count_tokens(sample.excerpts) / max(1, sum(map(len, sample.excerpts)))
            found += [(length * per_character + 1, sample.scale, source) for length in sample.lengths]
            if sample.token_bytes:  # token files are not sampled: assume 4-byte ids, and the lengths of web pages
                sizes = np.geomspace(64, 12_000, 64)
                found += [(size, sample.token_bytes / 4 / len(sizes) / size, source) for size in sizes]
        lengths, counts, sources = np.array(found).reshape(-1, 3).T
        return cls(lengths.round().astype(np.int64), counts, sources.astype(np.int64))

    @property
    def tokens(self) -> float:
        return float(self.lengths @ self.counts)

    def length_at(self, share: float) -> float:
        """The length below which documents hold this share of the tokens."""
        order = np.argsort(self.lengths)
        running = np.cumsum((self.lengths * self.counts)[order])
        return float(self.lengths[order][np.searchsorted(running, share * running[-1])])

    def longer_than(self, length: float) -> float:
        return float(self.counts[self.lengths > length].sum())

    def supply(self, lengths: Sequence[int]) -> Array:
        """The tokens to expect by source and bucket, where long documents are spread and remainders kept."""
        spread = (self.lengths - 2 * lengths[-1]).clip(0)
        # What is left of a spread document ends anywhere, so it has each shorter piece half of the time.
        pieces = [np.where(spread, length / 2, self.lengths & length) for length in lengths]
        pieces[0] = pieces[0] + np.where(spread, lengths[0] / 2, self.lengths % lengths[0])
        pieces[-1] = self.lengths - spread - sum(pieces[:-1])
        return np.stack(
            [np.bincount(self.sources, (tokens + spread / len(lengths)) * self.counts) for tokens in pieces], 1
        )

    def can_fill(self, mixture: dict[int, int], tokens: float) -> bool:
        """Whether so many tokens can have this mixture while the sources keep their shares."""
        room, shares = self.supply(sorted(mixture)) / _MARGIN, np.array([mixture[n] for n in sorted(mixture)])
        by_source, by_bucket = tokens * room.sum(1) / room.sum(), tokens * shares / shares.sum()
        return bool((by_bucket < room.sum(0)).all()) and (
            abs(fit(room, by_source, by_bucket).sum(1) - by_source).sum() / 2 < 0.03 * tokens
        )


class Suggestion(NamedTuple):
    preset: str
    min_length: int
    max_length: int
    tokens_per_step: int
    steps: int | None
    holdout: float
    mixture: dict[int, int] | None = None


def _floor_power_of_two(value: float) -> int:
    return 1 << max(0, math.floor(math.log2(max(value, 1))))


def choose_settings(documents: Documents, gpus: list[int]) -> Suggestion:
    """Chooses the model size, sequence lengths and batch size. `gpus` has each GPU's memory in bytes."""
    tokens, preset = documents.tokens, "tiny"
    for name in list(PRESETS)[1:] if gpus else ():
        parameters = ModelConfig.preset(name, 50_277, 8192).parameters
        enough_data = tokens >= (_TOKENS_PER_PARAMETER * parameters if name != "160m" else 10**7)
        preset = name if enough_data and _BYTES_PER_PARAMETER * parameters <= sum(gpus) else preset

    most = max(8, _floor_power_of_two(tokens / _FEWEST_STEPS / _MARGIN))
    shortest, longest = _lengths(documents, min(most, 8192 if gpus else 2048))
    step = min(_floor_power_of_two(tokens / 1000), 2**19) if gpus else min(most, 4096)
    step = max(step, longest * (_floor_power_of_two(len(gpus)) if tokens > 10**7 else 1))
    steps = _CPU_TOKENS // step if not gpus and tokens > 3 * _CPU_TOKENS else None
    # The mixture that did best at equal time in benchmarks/layouts.py.
    short_rows = {longest >> bit: 1 + (bit > 1) for bit in reversed(range(6)) if longest >> bit}
    mixture = short_rows if steps and shortest < longest and documents.can_fill(short_rows, steps * step) else None
    return Suggestion(
        preset=preset,
        mixture=mixture,
        min_length=min(mixture or [shortest]),
        max_length=longest,
        tokens_per_step=step,
        steps=steps,
        holdout=_holdout(documents, longest if shortest < longest else 0),
    )


def _lengths(documents: Documents, most: int) -> tuple[int, int]:
    """The shortest and the longest length."""
    if (usual := documents.length_at(0.8)) < _SHORT_RECORDS:  # they are packed whole, several to a row
        return (length := min(most, 8 * _floor_power_of_two(usual))), length
    longest, enough = min(most, _floor_power_of_two(usual / _MARGIN)), 10 * _LONG_HELD_OUT_DOCUMENTS
    while longest > 64 and documents.longer_than(_MARGIN * longest) < min(enough, documents.counts.sum() / 2):
        longest //= 2  # or no held-out document might show what such rows teach
    return min(256, max(1, longest // 8)), longest


def _holdout(documents: Documents, longest: int) -> float:
    usual = min(0.1, max(0.005, _HELD_OUT_DOCUMENTS / documents.counts.sum()))
    for_long = min(0.25, _LONG_HELD_OUT_DOCUMENTS / max(1, documents.longer_than(_MARGIN * longest)))
    return float(f"{max(usual, for_long):.2g}")


_MIN_LONG_DOCUMENTS = 20
_EXTENSION_TOKENS = {"cpu": 2**18, "gpu": 2**30}


def choose_extension(config: ModelConfig, documents: Documents, gpus: list[int]) -> dict[str, Any]:
    """Chooses settings that extend the context up to 16 times (4 on a CPU), if enough documents are that long."""
    old, (lengths, counts, _) = _floor_power_of_two(config.max_length), documents
    with_positions(config, ModelSettings(), 2 * max(old, config.window or 0))  # refuses a sliding window
    wanted = [old << bit for bit in range(1, 5 if gpus else 3)]
    supplied = [length for length in wanted if documents.longer_than(1.1 * length) >= _MIN_LONG_DOCUMENTS]
    if not supplied:
        raise UserError(
            f"the model has a context of {config.max_length:,} tokens, and this corpus has fewer than "
            f"{_MIN_LONG_DOCUMENTS} documents of {2 * old:,} tokens, the next length. "
            "Add longer documents, such as books or code."
        )
    longest, short = supplied[-1], [max(1, old // 4), max(1, old // 2), old]
    # Two fifths of the tokens stay within the old context, as in ProLong (arXiv 2410.02660).
    mixture = dict.fromkeys(short, 2 * len(supplied) + 2) | dict.fromkeys(supplied, 9) | {longest: 18}
    # With `spread`, the long documents give every bucket an equal share.
    long = lengths > 1.1 * longest
    tokens = (lengths * counts)[long].sum() / len(mixture) * sum(mixture.values()) / max(mixture.values())
    budget = min(tokens, _EXTENSION_TOKENS["gpu" if gpus else "cpu"])
    step = max(longest, min(_floor_power_of_two(budget / 500), 2**21))
    return {
        "min_length": short[0],
        "max_length": longest,
        "tokens_per_step": step,
        "steps": int(budget // step) if tokens > 3 * budget else None,
        "mixture": mixture,
        "small_budget": not gpus,
        "rope_base": int(float(f"{config.base_for(longest):.2g}")),
        "holdout": float(f"{min(0.15, max(0.005, _MIN_LONG_DOCUMENTS / counts[long].sum())):.2g}"),
    }
