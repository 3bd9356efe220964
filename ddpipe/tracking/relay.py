"""Sends the trainer's metric files to MLflow. Each step arrives exactly once, even if either side restarts."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from mlflow.entities import Metric

from ddpipe.runs.metrics import HELD_OUT, METRICS, Tail
from ddpipe.tracking import metrics
from ddpipe.tracking.runs import TokenAxis, TrackedRun

log = logging.getLogger(__name__)

SEND_SECONDS = 2
SYSTEM_METRICS_SECONDS = 15
MAX_BATCH = 1000  # MLflow's limit


class _Stream(NamedTuple):
    file: str
    markers: tuple[str, ...]
    """The prefixes of the metrics that show the last step that MLflow has."""
    convert: Callable[[metrics.Record, int], dict[str, float]]
    by_tokens: bool = False


_STREAMS = (
    _Stream(METRICS, ("train/length",), metrics.of_step),
    _Stream(HELD_OUT, ("held_out/loss", "validation/"), metrics.of_held_out),
    # These are streams of their own, so that a run which an earlier release logged gets them from its first step.
    _Stream(METRICS, ("by_tokens/train_",), metrics.of_step, by_tokens=True),
    _Stream(HELD_OUT, ("by_tokens/held_out_", "by_tokens/validation_"), metrics.of_held_out, by_tokens=True),
)


class Relay:
    """As a context manager, it sends metrics from a thread during training. `send` alone catches up once."""

    def __init__(self, connect: Callable[[], TrackedRun], folder: Path, max_length: int = 0) -> None:
        self._connect, self._folder, self._digits = connect, folder, len(str(max_length))
        self._tracked: TrackedRun | None = None
        self._tails = {stream: Tail(folder / stream.file) for stream in _STREAMS}
        self._sent: dict[_Stream, int] = {}
        self._system_step, self._is_running = -1, False
        self._queue: deque[list[Metric]] = deque()
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def __enter__(self) -> "Relay":
        threading.Thread(target=self._send_until_stopped, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()

    def send(self) -> TrackedRun:
        """Send all new records. If this raises, nothing is lost, and the next call continues."""
        with self._lock:
            tracked = self._tracked = self._tracked or self._resume(self._connect())
            self._flush(tracked)
            for stream in _STREAMS:
                while (tracked.tokens or not stream.by_tokens) and (records := self._tails[stream].read()):
                    # Records have no timestamps, so work them out from each record's duration.
                    timestamp = time.time() - sum(record.get("seconds", 0) for record in records)
                    for record in records:
                        timestamp += record.get("seconds", 0)
                        self._add(stream, record, timestamp, tracked.tokens)
                    self._flush(tracked)
                    if len(records) < Tail.MOST:  # caught up; a fast trainer must not keep this loop going
                        break
            return tracked

    def _resume(self, tracked: TrackedRun) -> TrackedRun:
        """Find out how much MLflow already has."""
        steps = {name: metric.step for name, metric in tracked.latest().items()}
        lengths = [name.partition("/")[2] for name in steps if name.startswith("loss_by_bucket/")]
        if any(len(length) < self._digits for length in lengths):  # keep the names that this run already has
            self._digits = 0
        for stream in _STREAMS:
            self._sent[stream] = max((steps[name] for name in steps if name.startswith(stream.markers)), default=-1)
        self._system_step = steps.get("system/cpu_utilization_percentage", -1)
        self._is_running = tracked.status() == "RUNNING"
        return tracked

    def _add(self, stream: _Stream, record: metrics.Record, timestamp: float, tokens: TokenAxis | None) -> None:
        step = tokens.at(record["step"]) if tokens and stream.by_tokens else record["step"]
        if step > self._sent[stream]:
            self._sent[stream], values = step, stream.convert(record, self._digits)
            if stream.by_tokens:
                values = metrics.on_token_axis(values)
            elif tokens and stream.file == METRICS:
                values["train/tokens"] = tokens.at(step)
            self._enqueue(values, step, timestamp)

    def _flush(self, tracked: TrackedRun) -> None:
        while self._queue:
            # A batch whose response was lost is resent unchanged, and MLflow drops exact duplicates.
            tracked.client.log_batch(tracked.id, metrics=self._queue[0], synchronous=True)
            self._queue.popleft()

    def _enqueue(self, values: Mapping[str, float], step: int, timestamp: float) -> None:
        """Keep a step's metrics in one batch if they fit, so that they arrive together or not at all."""
        if not self._queue or len(self._queue[-1]) + len(values) > MAX_BATCH:
            self._queue.append([])
        for name, value in values.items():
            if len(self._queue[-1]) == MAX_BATCH:
                self._queue.append([])
            self._queue[-1].append(Metric(name, value, int(timestamp * 1000), step))

    def _sample_system_metrics(self) -> None:
        values = metrics.of_system(self._folder)
        with self._lock:
            self._system_step += 1
            self._enqueue(values, self._system_step, time.time())

    def _send_until_stopped(self) -> None:
        metrics.of_system(self._folder)  # CPU load is measured between two calls
        failing, sampled = False, time.monotonic() - SYSTEM_METRICS_SECONDS + SEND_SECONDS / 2
        while not self._stopping.is_set():
            if self._is_running and time.monotonic() - sampled > SYSTEM_METRICS_SECONDS:
                self._sample_system_metrics()
                sampled = time.monotonic()
            try:
                self.send()
            except Exception as error:
                if not failing:
                    log.warning("MLflow does not answer. Training continues; metrics are sent later: %s", error)
                failing = True
            else:
                if failing:
                    log.info("MLflow answers again, and has all the metrics so far.")
                failing = False
            self._stopping.wait(SEND_SECONDS)
