"""The `ddpipe` command. Each command is a few calls, and imports what it needs only when it runs."""

from importlib import import_module
from importlib.util import find_spec

from ddpipe.cli.app import app


def main() -> None:
    for name in ("jobs", "servers", "schedules", "data", "plans", "training", "models", "comparing", "reports", "store"):
        if find_spec(f"ddpipe.cli.{name}"):
            import_module(f"ddpipe.cli.{name}")
    app(prog_name="ddpipe")
