"""The machine's load, under the names that MLflow's "System metrics" tab expects."""

import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

_GPU = {
    "utilization.gpu": "utilization_percentage",
    "memory.used": "memory_usage_megabytes",
    "power.draw": "power_usage_watts",
}


def sample(folder: Path) -> dict[str, float]:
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
    """From nvidia-smi, which comes with the driver; MLflow's own monitor needs another package."""
    command = ["nvidia-smi", f"--query-gpu={','.join(_GPU)}", "--format=csv,noheader,nounits"]
    values = {}
    with suppress(OSError, subprocess.SubprocessError):
        output = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
        for number, line in enumerate(output.splitlines()):
            for name, value in zip(_GPU.values(), line.split(","), strict=False):
                with suppress(ValueError):  # "[N/A]"
                    values[f"gpu_{number}_{name}"] = float(value)
    return values
