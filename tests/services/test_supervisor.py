import subprocess
import sys

import psutil

from ddpipe.services.supervisor import is_alive, stop_process_trees
from tests.helpers import wait_for

PARENT = "import subprocess, sys, time; subprocess.Popen([sys.executable, '-c', sys.argv[1]]); time.sleep(600)"
ANNOUNCE = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


def start_with_child(code):
    parent = subprocess.Popen([sys.executable, "-c", PARENT, f"{code}; {ANNOUNCE}"], stdout=subprocess.PIPE)
    with parent.stdout:
        return parent, psutil.Process(int(parent.stdout.readline()))


def test_a_child_exits_when_its_parent_is_killed():
    parent, child = start_with_child(
        "import os; from ddpipe.services.exit_with_parent import *; exit_with_parent(os.getppid())"
    )
    assert is_alive(child)
    parent.kill()
    parent.wait()
    wait_for(lambda: not is_alive(child))


def test_stopping_leaves_not_even_a_grandchild_that_ignores_it():
    parent, child = start_with_child("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    stop_process_trees([parent.pid], grace=0.5)
    assert parent.wait() == -15
    wait_for(lambda: not is_alive(child))
