"""Sends the trainer's metric files to MLflow. Each step arrives exactly once, even if either side restarts."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from mlflow.entities import Metric

from ddpipe.runs.metrics import HELD_OUT, METRICS, Tail
from ddpipe.tracking import metrics
from ddpipe.tracking.runs import TrackedRun

log = logging.getLogger(__name__)

SEND_SECONDS = 2
SYSTEM_METRICS_SECONDS = 15
MAX_BATCH = 1000  # MLflow's limit

# For each file: its name, the prefixes of the metrics that show the last step MLflow has, and a line's converter.
_FILES = (
    (METRICS, ("train/length",), metrics.of_step),
    (HELD_OUT, ("held_out/loss", "validation/"), metrics.of_held_out),
)


class Relay:
    """As a context manager, it sends metrics from a thread during training. `send` alone catches up once."""

    def __init__(self, connect: Callable[[], TrackedRun], folder: Path, max_length: int = 0) -> None:
        self._connect, self._folder, self._digits = connect, folder, len(str(max_length))
        self._tracked: TrackedRun | None = None
        self._tails = {name: Tail(folder / name) for name, _, _ in _FILES}
        self._sent: dict[str, int] = {}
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
            if self._tracked is None:
                tracked = self._connect()
                self._sent = {name: metric.step for name, metric in tracked.latest().items()}
                lengths = [name.partition("/")[2] for name in self._sent if name.startswith("loss_by_bucket/")]
                if any(len(length) < self._digits for length in lengths):  # keep the names that this run already has
                    self._digits = 0
                for name, prefixes, _ in _FILES:
                    self._sent[name] = max(
                        (step for key, step in self._sent.items() if key.startswith(prefixes)), default=-1
                    )
                self._tracked = tracked
            self._flush(self._tracked)
            for name, _, convert in _FILES:
                while records := self._tails[name].read():
                    # Records have no timestamps, so work them out from each record's duration.
                    timestamp = time.time() - sum(record.get("seconds", 0) for record in records)
                    for record in records:
                        timestamp += record.get("seconds", 0)
                        if record["step"] > self._sent[name]:
                            self._sent[name] = record["step"]
                            self._enqueue(convert(record, self._digits), record["step"], timestamp)
                    self._flush(self._tracked)
                    if len(records) < Tail.MOST:  # caught up; a fast trainer must not keep this loop going
                        break
            return self._tracked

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
        values, marker = metrics.of_system(self._folder), "system/cpu_utilization_percentage"
        with self._lock:
            self._sent[marker] = self._sent.get(marker, -1) + 1
            self._enqueue(values, self._sent[marker], time.time())

    def _send_until_stopped(self) -> None:
        metrics.of_system(self._folder)  # CPU load is measured between two calls
        failing, sampled = False, time.monotonic() - SYSTEM_METRICS_SECONDS + SEND_SECONDS / 2
        while not self._stopping.is_set():
            if self._tracked and time.monotonic() - sampled > SYSTEM_METRICS_SECONDS:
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
