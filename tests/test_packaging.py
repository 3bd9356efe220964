"""Installs that are not the checkout's own run the demo from another folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip", "--quiet"]


def install(requirement, target):
    subprocess.run([*PIP, "install", "--no-deps", "--no-compile", "--target", target, requirement], check=True)
    return {path.relative_to(target): path.read_bytes() for path in (target / "ddpipe").rglob("*") if path.is_file()}


def test_a_wheel_and_a_git_url_install_the_same_files_which_run_the_demo(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, tmp_path / "clone"], check=True)
    files = install(next(tmp_path.glob("*.whl")), tmp_path / "wheel")
    assert files == install(f"git+{ROOT.as_uri()}", tmp_path / "git")
    assert not (tmp_path / "wheel" / "flows").exists()

    def python(*arguments):
        env = os.environ | {"PYTHONPATH": str(tmp_path / "wheel")}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    assert python("-c", "import ddpipe.flows as f; print(f.__file__)").startswith(str(tmp_path / "wheel"))
    result = json.loads(python("-m", "ddpipe", "demo", "--json"))
    losses = [json.loads(line)["loss"] for line in Path(result["run_dir"], "metrics.jsonl").read_text().splitlines()]
    assert sum(losses[-20:]) / 20 < losses[0] - 2
    assert Path(result["report"]).is_file()
