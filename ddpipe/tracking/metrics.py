"""The names of metrics in MLflow, whose UI makes a section of each part before a slash."""

import math
import re
from collections.abc import Mapping
from typing import Any

Record = Mapping[str, Any]

_STEP = {
    "loss": "train/loss",
    "length": "train/length",
    "lr": "train/lr",
    "grad_norm": "train/grad_norm",
    "tokens_per_s": "speed/tokens_per_s",
    "mfu": "speed/mfu",
    "data_wait": "speed/data_wait_seconds",
    "memory": "speed/memory_bytes",
}


def of_step(record: Record) -> dict[str, float]:
    values = {name: record.get(key) for key, name in _STEP.items()}
    # The raw loss jumps with the length; within one bucket it shows what was learnt.
    return _numbers(values | {f"loss_by_bucket/{record['length']}": record["loss"]})


def of_held_out(record: Record) -> dict[str, float]:
    values = {f"held_out/{key}": record.get(key) for key in ("loss", "bits_per_byte")}
    for source, scores in record.get("by_source", {}).items():
        values[f"held_out_by_source/{plain(source)}"] = scores["loss"]
    for span in record.get("by_position", []):
        values[f"held_out_by_position/{span['start']}-{span['end']}"] = span["loss"]
    return _numbers(values)


def of_scores(scores: Record) -> dict[str, float]:
    values = {}
    for group, key in (("scores", "tasks"), ("score_means", "means")):
        for name, result in scores.get(key, {}).items():
            values[f"{group}/{plain(name)}"] = result["score"]
            values[f"score_errors/{plain(name)}"] = result.get("stderr")
    return _numbers(values)


def plain(name: str) -> str:
    """A user's name for something, in the characters that MLflow takes."""
    return re.sub(r"[^\w -]", "_", name)[:100]


def _numbers(values: Record) -> dict[str, float]:
    return {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}
