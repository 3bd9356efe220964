import subprocess
import sys
import time

import pytest

from ddpipe.services.supervisor import stop_process_trees
from tests.helpers import wait_for

SAVING = """
import pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1.5), pathlib.Path("saved").touch(), sys.exit()))
pathlib.Path("ready").touch()
time.sleep(60)
"""


@pytest.mark.parametrize("module", ["container_entrypoint", "linger"])  # stored work pools name the second
def test_a_container_outlasts_its_command_until_the_ranks_are_done(module, tmp_path):
    orphan = "(sleep 1; touch saved) & trap 'exit 3' TERM; touch ready; wait"
    first = subprocess.Popen([sys.executable, "-m", f"ddpipe.services.{module}", "sh", "-c", orphan], cwd=tmp_path)
    wait_for((tmp_path / "ready").exists)
    time.sleep(0.1)
    first.terminate()
    assert first.wait(60) == 3
    assert (tmp_path / "saved").exists()


def test_a_stopping_worker_waits_beyond_its_grace_only_for_a_trainer(tmp_path):
    for label, saved in (("other", False), ("ddpipe.ranks", True)):
        (folder := tmp_path / label).mkdir()
        with subprocess.Popen([sys.executable, "-c", SAVING, label], cwd=folder) as process:
            wait_for((folder / "ready").exists)
            stop_process_trees([process.pid], 0.3)
        assert (folder / "saved").exists() == saved
