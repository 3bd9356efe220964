"""From the trainer's files to MLflow, each step once, whatever happens to either side."""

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

ROUND_SECONDS = 2
SYSTEM_SECONDS = 15
MAX_BATCH = 1000  # MLflow's limit

# File, how the metrics start that tell how far MLflow has got, and a line's metrics.
_FILES = (
    (METRICS, ("train/length",), metrics.of_step),
    (HELD_OUT, ("held_out/loss", "validation/"), metrics.of_held_out),
)


class Relay:
    """Runs beside the training as a context, or once through `send`."""

    def __init__(self, connect: Callable[[], TrackedRun], folder: Path, longest: int = 0) -> None:
        self._connect, self._folder, self._digits = connect, folder, len(str(longest))
        self._tracked: TrackedRun | None = None
        self._tails = {name: Tail(folder / name) for name, _, _ in _FILES}
        self._sent: dict[str, int] = {}
        self._queue: deque[list[Metric]] = deque()
        self._lock = threading.Lock()
        self._stopping = threading.Event()

    def __enter__(self) -> "Relay":
        threading.Thread(target=self._follow, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping.set()

    def send(self) -> TrackedRun:
        """Pass on all that is new. If that raises, nothing is lost, and the next call goes on."""
        with self._lock:
            if self._tracked is None:
                tracked = self._connect()
                self._sent = {name: metric.step for name, metric in tracked.latest().items()}
                lengths = [name.partition("/")[2] for name in self._sent if name.startswith("loss_by_bucket/")]
                if any(len(length) < self._digits for length in lengths):  # it was begun without the zeros
                    self._digits = 0
                for name, markers, _ in _FILES:
                    self._sent[name] = max(
                        (at for key, at in self._sent.items() if key.startswith(markers)), default=-1
                    )
                self._tracked = tracked
            self._flush(self._tracked)
            for name, _, values_of in _FILES:
                while records := self._tails[name].read():
                    # Lines carry no time of day, but each knows how long it took.
                    when = time.time() - sum(record.get("seconds", 0) for record in records)
                    for record in records:
                        when += record.get("seconds", 0)
                        if record["step"] > self._sent[name]:
                            self._sent[name] = record["step"]
                            self._enqueue(values_of(record, self._digits), record["step"], when)
                    self._flush(self._tracked)
                    if len(records) < Tail.MOST:  # or a fast trainer would keep this going
                        break
            return self._tracked

    def _flush(self, tracked: TrackedRun) -> None:
        while self._queue:
            # A batch whose answer was lost goes again unchanged, and MLflow drops exact repeats.
            tracked.client.log_batch(tracked.id, metrics=self._queue[0], synchronous=True)
            self._queue.popleft()

    def _enqueue(self, values: Mapping[str, float], step: int, when: float) -> None:
        """A step's metrics stay in one batch where they fit, so that they arrive together or not at all."""
        if not self._queue or len(self._queue[-1]) + len(values) > MAX_BATCH:
            self._queue.append([])
        for name, value in values.items():
            if len(self._queue[-1]) == MAX_BATCH:
                self._queue.append([])
            self._queue[-1].append(Metric(name, value, int(when * 1000), step))

    def _sample(self) -> None:
        values, marker = metrics.of_machine(self._folder), "system/cpu_utilization_percentage"
        with self._lock:
            self._sent[marker] = self._sent.get(marker, -1) + 1
            self._enqueue(values, self._sent[marker], time.time())

    def _follow(self) -> None:
        metrics.of_machine(self._folder)  # CPU load is measured between two calls
        failing, sampled = False, time.monotonic() - SYSTEM_SECONDS + ROUND_SECONDS / 2
        while not self._stopping.is_set():
            if self._tracked and time.monotonic() - sampled > SYSTEM_SECONDS:
                self._sample()
                sampled = time.monotonic()
            try:
                self.send()
            except Exception as error:
                if not failing:
                    log.warning("MLflow does not answer; training goes on, and its metrics follow: %s", error)
                failing = True
            else:
                if failing:
                    log.info("MLflow answers again, and has caught up.")
                failing = False
            self._stopping.wait(ROUND_SECONDS)
