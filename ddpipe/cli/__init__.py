"""The `ddpipe` command. Each command is a few calls, and imports what it needs only when it runs."""

import io
import os
import sys
from importlib import import_module

from typer import Typer

from ddpipe.cli.app import make_app

_COMMAND_MODULES = "jobs", "data", "training", "models", "runs", "servers"  # in the order that --help lists them


def load_commands(with_site: bool = True) -> Typer:
    for name in _COMMAND_MODULES:
        import_module(f"ddpipe.cli.{name}")
    return make_app(with_site)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a corpus's text must print under any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    load_commands(with_site=sys.argv[1:] not in ([], ["--help"], ["--version"]))(prog_name="ddpipe")
