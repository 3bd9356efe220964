"""The install of `make demo` beside pip's of the same packages, each into a new environment with an empty cache.

python benchmarks/install.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from common import describe_machine, measure

PIP = f"{sys.executable} -m venv .venv && .venv/bin/pip install --constraint infra/constraints.txt --editable ."

if __name__ == "__main__":
    print(describe_machine())
    for name, command in {"uv": f"make .venv/usable PYTHON={sys.executable}", "pip": PIP}.items():
        with tempfile.TemporaryDirectory() as scratch:
            subprocess.run(
                ["git", "clone", "--quiet", Path(__file__).parents[1], clone := Path(scratch, "c")], check=True
            )
            caches = {"UV_CACHE_DIR": f"{scratch}/uv", "PIP_CACHE_DIR": f"{scratch}/pip"}
            usage = measure("sh", "-c", command, env=caches, cwd=clone)
            print(f"{name}: {usage.wall:.0f} s, and {usage.cpu:.0f} CPU s", flush=True)
