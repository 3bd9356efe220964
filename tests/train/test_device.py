"""A machine whose GPU torch cannot use must not pass for one without a GPU."""

import os

import pytest
import torch

from ddpipe.errors import UserError
from ddpipe.ranks.device import local_device
from tests.helpers import ddpipe, write

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return lambda output, status=0: write(
        tmp_path / "bin/nvidia-smi", f"#!/bin/sh\necho '{output}'\nexit {status}"
    ).chmod(0o755)


@pytest.mark.parametrize("command", ["check", "train"])
def test_a_command_fails_and_names_the_driver(command, nvidia_smi, recipe_file, site):
    nvidia_smi("535.104.05")
    done = ddpipe(command, *[recipe_file] * (command == "train"), env={"DDPIPE_WORKSPACE": str(site.workspace)})
    assert done.returncode == 2 and "535.104.05" in done.stderr and "CUDA_VISIBLE_DEVICES" in done.stderr
    assert not list(site.workspace.glob("runs/*/metrics.jsonl"))


@pytest.mark.parametrize(
    ("cause", "refused"),
    [
        ("The NVIDIA driver on your system is too old (found version 12020).", True),
        ("Unexpected error from cudaGetDeviceCount(). Error 803: system has unsupported display driver", True),
        ("Found no NVIDIA driver on your system.", False),
        ("No CUDA GPUs are available", False),
    ],
)
def test_where_nvidia_smi_shows_no_gpu_torchs_own_cause_decides(cause, refused, nvidia_smi, monkeypatch):
    def init():
        raise RuntimeError(cause)

    nvidia_smi("No devices were found", 6)
    monkeypatch.setattr(torch.cuda, "init", init)
    if refused:
        with pytest.raises(UserError, match=cause[:16]):
            local_device()
    else:
        assert local_device().type == "cpu"


@pytest.mark.parametrize("hidden", ["", "-1"])
def test_hiding_the_gpus_asks_for_the_cpu(hidden, nvidia_smi, monkeypatch):
    nvidia_smi("535.104.05")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    assert local_device().type == "cpu"


def test_kernels_are_kept_in_the_users_cache_unless_a_place_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": "mine"})
    local_device()
    assert (os.environ["TORCHINDUCTOR_CACHE_DIR"], os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"]) == (
        "mine",
        "1",
    )
    assert os.environ["FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"].startswith(str(tmp_path / "ddpipe"))
