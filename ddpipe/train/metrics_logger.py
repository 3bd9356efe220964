"""Logs a line of metrics for each step. On a GPU they are read one step late, so that the GPU never idles."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from ddpipe.errors import UserError
from ddpipe.ranks.world import World
from ddpipe.runs import metrics
from ddpipe.train.gpus import recognise
from ddpipe.train.health import Health, Observation
from ddpipe.train.loader import Batch

log = logging.getLogger(__name__)


def peak_flops(device_name: str) -> float | None:
    return gpu.flops if (gpu := recognise(device_name)) else None


def context_of(batch: Batch) -> float:
    """How many earlier tokens a token attends to, on average."""
    if batch.cu_seqlens is None:
        return (batch.inputs.size(1) - 1) / 2
    sizes = batch.cu_seqlens.diff().double()
    return float((sizes * (sizes - 1)).sum() / (2 * sizes.sum()))


class MetricsLogger:
    """Every rank has one, so that each one's `health` sees every step. Only rank 0 writes the file."""

    def __init__(
        self, path: Path, flops_per_token: Callable[[float], float], world: World, health: Health | None = None
    ) -> None:
        """Without a `health` to judge it, a skipped step is an error."""
        self.path, self.flops_per_token, self.world, self.health = path, flops_per_token, world, health
        self.cuda, self.peak = world.device.type == "cuda", peak_flops(world.device_name)
        self._pending: deque[tuple[Batch, dict[str, float], Tensor, Any, Any]] = deque()
        self.restart()

    def restart(self) -> None:
        """Restarts the clock, so that the time since the last step does not count towards the next."""
        self._since, self._worked = self._now(), time.process_time()

    def _now(self) -> Any:
        if not self.cuda:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def record(self, batch: Batch, result: Tensor, lr: float, data_wait: float) -> None:
        copy = result.to("cpu", non_blocking=True)
        start, self._since = self._since, self._now()
        known = {"lr": lr, "data_wait": data_wait}
        if not self.cuda:  # other work on the machine disturbs CPU time far less than wall-clock time
            worked, self._worked = self._worked, time.process_time()
            known["cpu_seconds"] = self._worked - worked
        self._pending.append((batch, known, copy, start, self._since))
        self.flush(leave=int(self.cuda))

    def flush(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            batch, known, result, start, end = self._pending.popleft()
            if self.cuda:
                end.synchronize()
            seconds = start.elapsed_time(end) / 1000 if self.cuda else end - start
            loss, norm, flag = result.tolist()
            length, skipped = batch.inputs.size(1), bool(flag)
            if self.health:
                self.health.observe(length, Observation(batch.step, loss, norm, batch.step_targets, skipped))
            elif skipped:
                raise UserError(f"the loss is {loss} and the gradient norm {norm} at step {batch.step}.")
            if skipped:
                why = (
                    f"far above those of recent steps of length {length}"
                    if math.isfinite(loss + norm)
                    else "not finite"
                )
                log.warning(
                    f"Step {batch.step} is skipped: its loss, {loss:.4g}, or gradient norm, {norm:.4g}, is {why}."
                )
            if self.world.rank == 0:
                line = {"step": batch.step, "length": length, "loss": loss, "grad_norm": norm, "skipped": skipped}
                metrics.append(self.path, line | known | self._costs(batch, seconds))

    def _costs(self, batch: Batch, seconds: float) -> dict[str, Any]:
        flops = batch.inputs.numel() / batch.cp_size * self.flops_per_token(context_of(batch))
        return {
            "seconds": seconds,
            "tokens_per_s": batch.step_targets / seconds,
            "mfu": self.peak and flops / seconds / self.peak,
            "memory": torch.cuda.max_memory_allocated() if self.cuda else psutil.Process().memory_info().rss,
        }
