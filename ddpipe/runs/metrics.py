"""Writes, reads and follows the JSON lines files that a run appends to. Needs no torch."""

import itertools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

METRICS, HELD_OUT, TRAINER, SAMPLES = "metrics.jsonl", "held_out.jsonl", "trainer.json", "samples.json"


def append(path: Path, record: dict[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


def records(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """Skips a line that is cut short or damaged. The records are not held, since a run may have millions."""
    for line in lines:
        with suppress(orjson.JSONDecodeError):
            if line.endswith(b"\n") and isinstance(record := orjson.loads(line), dict) and "step" in record:
                yield record


def read(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from records(file)


def cut(path: Path, end: int) -> None:
    """Keep the records of steps before `end`."""
    path.touch()
    with path.open("rb") as file:
        kept = max((file.tell() for record in records(file) if record["step"] < end), default=0)
    os.truncate(path, kept)


def last_step(path: Path) -> int:
    """The step of the last whole line of the metrics, or -1. Reads only the file's end."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2048))
            return int(orjson.loads(file.read().split(b"\n")[-2])["step"])
    except (OSError, IndexError, orjson.JSONDecodeError):
        return -1


def by_length(metrics: Iterable[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Summarizes loss and speed by bucket. The loss depends on the length, so only steps of one bucket compare."""
    buckets: dict[int, dict[str, Any]] = {}
    slowness: defaultdict[int, float] = defaultdict(float)
    for line in metrics:
        bucket = buckets.setdefault(line["length"], {"steps": 0, "first_loss": math.nan, "last_loss": math.nan})
        bucket["steps"] += 1
        if (loss := line["loss"]) is not None:  # a skipped step's may be NaN or infinite, which JSON writes as null
            bucket["first_loss"] = loss if math.isnan(bucket["first_loss"]) else bucket["first_loss"]
            bucket["last_loss"] = loss
        slowness[line["length"]] += 1 / line["tokens_per_s"]
    return {n: buckets[n] | {"tokens_per_s": buckets[n]["steps"] / slowness[n]} for n in sorted(buckets)}


@dataclass
class Tail:
    MOST = 10_000
    """Lines at a time."""

    path: Path
    _offset: int = 0
    _last: bytes = b""

    def read(self) -> list[dict[str, Any]]:
        """Returns the whole lines that are new since the last call. If the file was truncated, it starts from the
        top."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return []
        with file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._offset, self._last = file.seek(0), b""
            found = []
            for line in itertools.islice(file, self.MOST):
                if not line.endswith(b"\n"):
                    break
                self._offset, self._last = self._offset + len(line), line
                try:
                    found.append(orjson.loads(line))
                except orjson.JSONDecodeError:  # torn by a crash; the trainer is about to cut it off
                    continue
        return found
