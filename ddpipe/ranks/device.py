"""Finds the device that a process computes on and its fastest precision, and sets where compiled kernels are cached."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import torch

from ddpipe.errors import UserError
from ddpipe.recipe.ids import make_id


def local_device(index: int = 0) -> torch.device:
    """Selects the GPU of local rank `index`, or the CPU if there are no GPUs."""
    _set_kernel_cache()
    if not (count := gpu_count()):
        torch.set_flush_denormal(True)  # a trained softmax is full of denormals, and they are slow
        return torch.device("cpu")
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if index >= count > 1:
        raise UserError(f"this machine has {count} GPUs, too few for its ranks; start one rank for each GPU")
    device = torch.device("cuda", index % count)  # Slurm may show each task only its own GPU
    torch.cuda.set_device(device)
    return device


def gpu_count() -> int:
    """A GPU that torch cannot use is an error, since the job would run on the CPU while the GPU is paid for."""
    if torch.cuda.is_available():
        return torch.cuda.device_count()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    cause, faulty = f"torch {torch.__version__} is a build without CUDA", False
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0]
        faulty = not re.search(r"Found no \w+ driver|No \w+ GPUs|stub", cause)  # these only say that there is none
    except AssertionError:
        pass
    if (driver := _nvidia_driver()) or faulty:
        raise UserError(
            f"this machine has a GPU that torch cannot use. NVIDIA driver: {driver or 'unknown'}. torch's CUDA: "
            f"{torch.version.cuda or 'none'}. Cause: {cause.rstrip('.')}. Update the driver (CUDA 13 needs 580 or "
            "later), or install a torch that is built for it. To use the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )
    return 0


def _nvidia_driver() -> str | None:
    """The driver's version, if it shows this process a GPU."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, timeout=60).strip().partition("\n")[0] or None
    return None


def gpu_memory() -> list[int]:
    return [torch.cuda.get_device_properties(index).total_memory for index in range(gpu_count())]


def has_bf16(device: torch.device) -> bool:
    """Whether the device has native bf16 matmuls. Emulated ones are slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    instructions = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return instructions and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _set_kernel_cache() -> None:
    """By default Inductor caches kernels among the temporary files, and FlashAttention 4 does not cache them.

    Machines may share a home folder, and Inductor builds for the exact CPU that it runs on, so there is a cache for
    each kind of CPU.
    """
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    with suppress(OSError, RuntimeError):  # without a writable home folder, the libraries' defaults apply
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = cache / "ddpipe" / "kernels" / make_id(dict(torch.cpu.get_capabilities()))[:12]
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(folder / "inductor"))
            os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", str(folder / "flash-attn"))
