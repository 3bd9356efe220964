import subprocess
import sys

import psutil

from ddpipe.services.supervisor import alive, stop_trees
from tests.helpers import wait_for

PARENT = "import subprocess, sys, time; subprocess.Popen([sys.executable, '-c', sys.argv[1]]); time.sleep(600)"
ANNOUNCE = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


def start_with_child(code):
    parent = subprocess.Popen([sys.executable, "-c", PARENT, f"{code}; {ANNOUNCE}"], stdout=subprocess.PIPE)
    with parent.stdout:
        return parent, psutil.Process(int(parent.stdout.readline()))


def test_a_tethered_process_ends_when_its_parent_is_killed():
    parent, child = start_with_child("import os; from ddpipe.services.tether import *; end_with(os.getppid())")
    assert alive(child)
    parent.kill()
    parent.wait()
    wait_for(lambda: not alive(child))


def test_stopping_leaves_not_even_a_grandchild_that_ignores_it():
    parent, child = start_with_child("import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    stop_trees([parent.pid], grace=0.5)
    assert parent.wait() == -15
    wait_for(lambda: not alive(child))
