"""The `ddpipe` command. Each command is a few calls, and imports what it needs only when it runs."""

import io
import os
import sys
from importlib import import_module

from typer import Typer

from ddpipe.cli.app import app

_IN_ORDER_OF_HELP = "jobs data training models servers"


def load_commands() -> Typer:
    for name in _IN_ORDER_OF_HELP.split():
        import_module(f"ddpipe.cli.{name}")
    return app


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a corpus's text must print under any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    load_commands()(prog_name="ddpipe")
