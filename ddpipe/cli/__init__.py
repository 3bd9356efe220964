"""The `ddpipe` command. Each command is a few calls, and imports what it needs only when it runs."""

import io
import os
import sys
from importlib import import_module

from typer import Typer

from ddpipe.cli.app import make_app

_IN_ORDER_OF_HELP = "jobs data training models runs servers"


def load_commands(with_site: bool = True) -> Typer:
    for name in _IN_ORDER_OF_HELP.split():
        import_module(f"ddpipe.cli.{name}")
    return make_app(with_site)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a corpus's text must print under any locale
        sys.stdout.reconfigure(errors="backslashreplace")
    load_commands(with_site=sys.argv[1:] not in ([], ["--help"], ["--version"]))(prog_name="ddpipe")
