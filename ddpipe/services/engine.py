"""`python -m ddpipe.services.engine`: runs Prefect's flow engine for one flow run, in a new process session."""

import os
import runpy
from contextlib import suppress

if __name__ == "__main__":
    with suppress(PermissionError):  # the process already leads a session
        os.setsid()  # Ctrl-C then reaches only the worker, which stops its flows in order
    runpy.run_module("prefect.engine", run_name="__main__", alter_sys=True)
