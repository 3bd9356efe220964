"""`make test-node` runs these, on a node as the bundle expects it: Python 3.12 and torch 2.11's CUDA build."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import torch

from tests.conftest import ROOT

BUNDLE = ROOT / "dist" / "bundle"
BARE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def test_this_is_such_a_node():
    assert sys.version_info[:2] == (3, 12) and torch.__version__.startswith("2.11") and torch.version.cuda
    assert not find_spec("prefect") and not find_spec("mlflow")
    assert subprocess.run([sys.executable, "-c", "import pydantic"], env=BARE, capture_output=True).returncode


def test_the_bundle_is_small_and_its_script_runs_to_its_end(corpus, tmp_path):
    assert sum(path.stat().st_size for path in BUNDLE.rglob("*")) < 20e6
    command = [sys.executable, BUNDLE / "run.py", corpus, "--steps=60"]
    done = subprocess.run(command, cwd=tmp_path, env=BARE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "ddpipe-trial" / "results.json").read_text())
    assert results["check"]["failures"] == [] and results["check"]["torch"] == torch.__version__
    assert 0 < results["train"]["trainer"]["resumed_from"] < results["train"]["steps"] == 60
    assert abs(results["eval"]["held_out"]["loss"] - results["train"]["held_out_loss"]) < 1e-3
    assert Path(results["export"]["path"], "model.safetensors").is_file()


def test_the_cuda_branches_on_a_fake_h100(tmp_path):
    packages, library = Path(torch.__file__).parents[1], tmp_path / "runtime.so"
    # NVIDIA's wheel lacks a header that its others include, and Triton's has it.
    headers = ["-I", packages / "nvidia/cu13/include", "-idirafter", packages / "triton/backends/nvidia/include"]
    source = Path(__file__).with_name("runtime.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", *headers, source, "-o", library], check=True)
    env = os.environ | {"LD_PRELOAD": str(library), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    tests = [source.with_name(name) for name in ("eager_on_h100.py", "compiled_on_h100.py")]
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
