"""Watches a run's losses and gradient norms, to skip a wild step and to tell when the run has diverged.

Both depend on the sequence length, so a step is compared with the earlier steps of its own bucket. Every rank sees the
same values and so decides alike. The state is saved with each checkpoint, which keeps resuming exact. Needs no torch.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from ddpipe.runs.divergence import Symptom

HEALTH = "health.json"
"""In a checkpoint that training can resume."""

WINDOW, FEWEST, SIGMAS = 128, 64, 6
"""As in OLMo-core: a wild value is 6 standard deviations above the mean of the last 128, once there are 64."""
LOSS_FACTOR, NORM_FACTOR = 1.25, 4
"""It must also be so many times the largest of them that was trained on. Small batches and mixed sources have tails
far heavier than a normal distribution's, and large batches vary so little that 6 standard deviations are harmless."""

RECENT = 32
"""The steps of a bucket that give its present level of loss."""
RISE, DOUBT = 1.5, 1.0
"""In nats: a loss is high if it is `RISE` above its bucket's best level, and within `DOUBT` of that it proves
nothing."""
ROW_NOISE = 6
"""In nats: how far the loss of one row may be from the mean. It falls with the square root of the number of rows."""
MOST_HOPELESS, AMONG = 10, 100
"""The steps whose loss is not finite or is absurd: so many in a row, or among the last 100, end a run."""

_LARGEST = float(np.finfo(np.float32).max)


class Limits(NamedTuple):
    """A step is skipped unless its loss and gradient norm are within these. NaN and infinity never are."""

    loss: float = _LARGEST
    norm: float = _LARGEST


FINITE = Limits()


class Observation(NamedTuple):
    step: int
    loss: float
    norm: float
    targets: int
    skipped: bool


class _Bucket(BaseModel):
    ceiling: float
    """Any loss above this is high."""
    history: list[Observation] = []
    """The latest that were finite."""
    last_step: int = 0
    high: int = 0
    """Its latest steps in a row that were high or hopeless."""
    hopeless: int = 0


class Health(BaseModel):
    steps: int
    """Those of the whole run."""
    tokens_per_step: int
    absurd: float
    """Twice the loss of a uniform guess, or of the run's first step if that was worse."""
    buckets: dict[int, _Bucket] = {}
    skipped: list[int] = []
    """The last few skipped steps."""
    hopeless: list[int] = []
    healthy_step: int = 0
    """The last step whose loss showed that the weights before it were healthy."""
    healthy_loss: float | None = None
    onset: int | None = None
    """The first high or hopeless step since then."""
    symptom: Symptom = "loss"
    """What was wrong with that step."""
    last_high: float | None = None
    """The last finite loss since then that was high."""

    @classmethod
    def new(cls, steps: int, tokens_per_step: int, vocab_size: int) -> Self:
        return cls(steps=steps, tokens_per_step=tokens_per_step, absurd=2 * math.log(vocab_size))

    def limits(self, step: int, length: int, targets: int) -> Limits:
        """The previous step never counts, since a GPU is still working on it when this one is queued."""
        bucket = self.buckets.get(length)
        known = [seen for seen in bucket.history if seen.step < step - 1][-WINDOW:] if bucket else []
        # After a long absence, as in a curriculum, a bucket's past says little. And if step after step is wild, then
        # the fault is in the weights, which only training can mend.
        if len(known) < FEWEST or step - known[-1].step > WINDOW or {step - 2, step - 3} <= set(self.skipped):
            return FINITE
        _, losses, norms, counts, skipped = map(np.array, zip(*known, strict=True))
        noise = math.sqrt(max(1, np.median(counts) / targets))  # conversations may leave a step few targets

        def limit(values: np.ndarray, factor: float) -> float:
            mean, largest = values.mean(), values[~skipped].max(initial=0)
            return float(min(_LARGEST, mean + noise * max(SIGMAS * values.std(), factor * largest - mean)))

        return Limits(limit(losses, LOSS_FACTOR), limit(norms, NORM_FACTOR))

    def observe(self, length: int, seen: Observation) -> None:
        step, finite = seen.step, math.isfinite(seen.loss + seen.norm)
        if step == 0 and finite:
            self.absurd = max(self.absurd, 2 * seen.loss)
        bucket = self.buckets.setdefault(length, _Bucket(ceiling=self.absurd, last_step=step))
        hopeless = not finite or seen.loss > self.absurd
        high = hopeless or seen.loss > bucket.ceiling
        bucket.high, bucket.hopeless = (bucket.high + 1) * high, (bucket.hopeless + 1) * hopeless
        self.skipped = [*self.skipped[-2:], step] if seen.skipped else self.skipped
        self.hopeless = [earlier for earlier in self.hopeless if earlier > step - AMONG] + [step] * hopeless
        if high:
            if self.onset is None:
                self.onset = step
                self.symptom = "loss" if finite else "gradient" if math.isfinite(seen.loss) else "not_finite"
            if finite:
                self.last_high = seen.loss
            if step < FEWEST and bucket.last_step < self.healthy_step:
                # The buckets since then may have met the model only after the damage, and taken it for normal.
                self.healthy_step = bucket.last_step
                self.healthy_loss = bucket.history[-1].loss if bucket.history else None
        elif not seen.skipped and seen.loss <= bucket.ceiling - DOUBT and not self._any_bucket_is_high(step):
            self.healthy_step, self.healthy_loss, self.onset, self.last_high = step, seen.loss, None, None
        bucket.last_step = step
        if finite:
            bucket.history = [*bucket.history[-WINDOW:], seen]
            losses = [earlier.loss for earlier in bucket.history[-RECENT:]]
            noise = ROW_NOISE / math.sqrt(len(losses) * self.tokens_per_step / length)
            bucket.ceiling = min(bucket.ceiling, max(sum(losses) / len(losses) + RISE + noise, *losses))

    def _any_bucket_is_high(self, step: int) -> bool:
        return any(bucket.high and step - bucket.last_step <= WINDOW for bucket in self.buckets.values())

    def has_diverged(self, at_end: bool = False) -> bool:
        """A spike gets a twentieth of the run to recover, within 10 to 200 steps. At the run's end no time is left."""
        high = [bucket.high for bucket in self.buckets.values()]
        hopeless = sum(bucket.hopeless for bucket in self.buckets.values())
        if self.onset is None:
            return False
        if at_end and (hopeless >= min(2, self.steps) or (sum(high) >= 4 and max(high) >= 2)):
            return True
        return max(hopeless, len(self.hopeless)) >= MOST_HOPELESS or sum(high) >= min(200, max(10, self.steps // 20))
