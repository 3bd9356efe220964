"""The JSON lines that a run appends to: writing, reading and following them. Needs no torch."""

import os
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

METRICS, HELD_OUT, TRAINER = "metrics.jsonl", "held_out.jsonl", "trainer.json"


def append(path: Path, record: dict[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE))


def _whole_lines(data: bytes) -> list[tuple[dict[str, Any], int]]:
    """Each record with its size, up to the first line that a crash cut short."""
    found = []
    for line in data.split(b"\n")[:-1]:
        try:
            found.append((orjson.loads(line), len(line) + 1))
        except orjson.JSONDecodeError:
            break
    return found


def parse(data: bytes) -> list[dict[str, Any]]:
    return [record for record, _ in _whole_lines(data)]


def read(path: Path) -> list[dict[str, Any]]:
    return parse(path.read_bytes()) if path.exists() else []


def cut(path: Path, end: int) -> None:
    """Keep the records of steps before `end`."""
    path.touch()
    os.truncate(path, sum(size for record, size in _whole_lines(path.read_bytes()) if record["step"] < end))


def last_step(path: Path) -> int:
    """The step of the last whole line of the metrics, or -1. Reads only the file's end."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 2048))
            return int(orjson.loads(file.read().split(b"\n")[-2])["step"])
    except (OSError, IndexError, orjson.JSONDecodeError):
        return -1


def by_length(metrics: list[dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Loss and speed by bucket. The loss moves with the length, so only these compare over time."""
    buckets: dict[int, list[dict[str, Any]]] = {}
    for line in metrics:
        buckets.setdefault(line["length"], []).append(line)
    return {
        length: {
            "steps": len(lines),
            "first_loss": lines[0]["loss"],
            "last_loss": lines[-1]["loss"],
            "tokens_per_s": statistics.harmonic_mean([line["tokens_per_s"] for line in lines]),
        }
        for length, lines in sorted(buckets.items())
    }


@dataclass
class Tail:
    path: Path
    _offset: int = 0
    _last: bytes = b""

    def read(self) -> list[dict[str, Any]]:
        """The whole lines since the last call. After a cut, that is all of them again."""
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return []
        with file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._offset, self._last = file.seek(0), b""
            records = []
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset, self._last = self._offset + len(line), line
                try:
                    records.append(orjson.loads(line))
                except orjson.JSONDecodeError:  # torn by a crash; the trainer is about to cut it off
                    continue
        return records
