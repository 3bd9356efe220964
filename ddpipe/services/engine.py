"""`python -m ddpipe.services.engine`: Prefect's engine, for one flow run of a worker."""

import os
import runpy
from contextlib import suppress

if __name__ == "__main__":
    with suppress(PermissionError):  # it has a session of its own already
        os.setsid()  # a Ctrl-C at the worker's terminal is the worker's to pass on
    runpy.run_module("prefect.engine", run_name="__main__", alter_sys=True)
