"""Installs that are not the checkout's own run the demo from another folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.helpers import write

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "--quiet"]


def install(requirement, target):
    subprocess.run([*PIP, "install", "--no-deps", "--no-compile", "--target", target, requirement], check=True)
    return {path.relative_to(target): path.read_bytes() for path in (target / "ddpipe").rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("elsewhere")


@pytest.fixture(scope="module")
def wheel(folder):
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", folder, folder / "clone"], check=True)
    return install(next(folder.glob("*.whl")), folder / "wheel")


def python(folder, *arguments):
    env = os.environ | {"PYTHONPATH": str(folder / "wheel")}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def demo(folder, wheel):
    write(folder / "wheel" / "flash_attn.py", "raise ImportError('undefined symbol')")
    return python(folder, "-m", "ddpipe", "demo", "--json")


def test_a_wheel_and_a_git_url_install_the_same_files(folder, wheel):
    assert wheel == install(f"git+{ROOT.as_uri()}", folder / "git")
    assert not (folder / "wheel" / "flows").exists()
    assert python(folder, "-c", "import ddpipe.flows as f; print(f.__file__)").stdout.startswith(str(folder / "wheel"))


def test_those_files_run_the_demo_and_its_loss_falls(demo):
    result = json.loads(demo.stdout)
    losses = [json.loads(line)["loss"] for line in Path(result["run_dir"], "metrics.jsonl").read_text().splitlines()]
    assert sum(losses[-20:]) / 20 < losses[0] - 2
    assert Path(result["report"]).is_file()


def test_the_flows_log_says_what_stands_in_for_a_flash_attn_that_fails_on_import(demo):
    assert "flash-attn-2 does not work here: undefined symbol" in demo.stderr
    assert "attention: sdpa" in demo.stderr
