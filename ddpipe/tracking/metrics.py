"""Converts ddpipe's records to MLflow metrics. MLflow's UI groups charts by the part of a name before the slash."""

import math
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ddpipe.runs.verdicts import Verdict

Record = Mapping[str, Any]

_STEP_METRICS = {
    "loss": "train/loss",
    "length": "train/length",
    "lr": "train/lr",
    "grad_norm": "train/grad_norm",
    "tokens_per_s": "speed/tokens_per_s",
    "mfu": "speed/mfu",
    "data_wait": "speed/data_wait_seconds",
    "memory": "speed/memory_bytes",
}


def of_step(record: Record, digits: int = 0) -> dict[str, float]:
    """A training step's metrics. Lengths in names are zero-padded to `digits`, because the UI sorts charts as text."""
    values = {name: record.get(key) for key, name in _STEP_METRICS.items()}
    values["train/skipped"] = record.get("skipped") or None  # charts thin out points, and would lose a 1 among zeros
    # The raw loss jumps with the sequence length. The loss within one bucket shows the real progress.
    return _finite(values | {f"loss_by_bucket/{record['length']:0{digits}}": record["loss"]})


def of_held_out(record: Record, digits: int = 0) -> dict[str, float]:
    values = {f"held_out/{key}": record.get(key) for key in ("loss", "bits_per_byte", "eos_loss")}
    for source, scores in record.get("by_source", {}).items():
        values[f"held_out_by_source/{sanitize(source)}"] = scores["loss"]
    for name, scores in record.get("validation", {}).items():
        values[f"validation/{sanitize(name)}"] = scores["loss"]
        values[f"validation_bits_per_byte/{sanitize(name)}"] = scores["bits_per_byte"]
    for span in record.get("by_position", []):
        values[f"held_out_by_position/{span['start']:0{digits}}-{span['end']:0{digits}}"] = span["loss"]
    return _finite(values)


def on_token_axis(values: Mapping[str, float]) -> dict[str, float]:
    """The losses among these metrics, under the names that are logged with the token count as MLflow's step.

    MLflow can chart one metric against another, but it thins out both first, and then loses most held-out points.
    """
    losses = (name for name in values if name in ("train/loss", "held_out/loss") or name.startswith("validation/"))
    return {f"by_tokens/{name.replace('/', '_')}": values[name] for name in losses}


def of_scores(scores: Record) -> dict[str, float]:
    values = {}
    for group, key in (("scores", "tasks"), ("score_means", "means")):
        for name, result in scores.get(key, {}).items():
            values[f"{group}/{sanitize(name)}"] = result["score"]
            values[f"score_errors/{sanitize(name)}"] = result.get("stderr")
    values["scores/ruler_log_probability"] = scores.get("tasks", {}).get("ruler", {}).get("log_probability")
    return _finite(values)


def of_verdict(verdict: Verdict | None) -> dict[str, float]:
    """The losses by which the gate judged a model."""
    values: dict[str, float | None] = {}
    for change in verdict.changes if verdict else ():
        name = f"validation_{sanitize(change.validation_set)}" if change.validation_set else "held_out"
        figures = {"before": change.before, "after": change.after, "change": change.rise, "stderr": change.error}
        values |= {f"gate/{name}_{key}": value for key, value in figures.items()}
    return _finite(values)


def by_length(models: Mapping[str, Record], task: str) -> dict[str, dict[int, float]]:
    """Each model's curves on a long-context task, to be logged with the length as MLflow's step."""
    curves: dict[str, dict[int, float]] = {}
    for model, scores in models.items():
        for length, result in scores.get(task, {}).get("by_length", {}).items():
            values = {model: result["loss"], f"{model}_baseline": scores[task].get("unseen")}
            values |= {f"{model}_{key}": result.get(key) for key in ("stderr", "gain", "gain_stderr")}
            for name, value in _finite(values).items():
                curves.setdefault(name, {})[int(length)] = value
    return curves


def sanitize(name: str) -> str:
    """Reduce a user's task or source name to the characters that MLflow allows in a metric name."""
    return re.sub(r"[^\w -]", "_", name)[:100]


def _finite(values: Record) -> dict[str, float]:
    return {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}


_GPU_METRICS = {
    "utilization.gpu": "utilization_percentage",
    "memory.used": "memory_usage_megabytes",
    "power.draw": "power_usage_watts",
}


def of_system(folder: Path) -> dict[str, float]:
    """The values for the "System metrics" tab. MLflow's own monitor stops permanently after one failed call."""
    memory = psutil.virtual_memory()
    values = {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": memory.used / 1e6,
        "system_memory_usage_percentage": memory.percent,
    }
    with suppress(OSError):
        values["disk_available_megabytes"] = shutil.disk_usage(folder).free / 1e6
    return {f"system/{name}": value for name, value in (values | _gpus()).items()}


def _gpus() -> dict[str, float]:
    """GPU metrics from nvidia-smi, which comes with the driver. MLflow's own monitor needs an extra package."""
    command = ["nvidia-smi", f"--query-gpu={','.join(_GPU_METRICS)}", "--format=csv,noheader,nounits"]
    values = {}
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        for number, line in enumerate(output.splitlines()):
            for name, value in zip(_GPU_METRICS.values(), line.split(","), strict=False):
                with suppress(ValueError):  # "[N/A]"
                    values[f"gpu_{number}_{name}"] = float(value)
    return values
