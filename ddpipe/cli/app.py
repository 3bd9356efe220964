"""What all commands share: the site's flags, the recipe with its overrides, and how errors end."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from ddpipe.errors import UserError

app = typer.Typer(
    help="Text in, a trained long-context language model out, by dataset decomposition.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

DASK = ("workers", "dask_address")
TRAINER = ("nproc", "micro_batch", "attention", "recompute", "compile", "cache_size")

_SITE_FLAGS: dict[str, tuple[Any, str | None, str]] = {
    "workspace": (str, "DIR", "Where everything is kept. Default: ./ddpipe-workspace."),
    "store": (str, "ADDRESS", "An s3:// address or folder for tokens and checkpoints."),
    "cache_size": (str, "BYTES", "The most disk space for copies of a remote store."),
    "workers": (int, "N", "Dask workers to start. Default: one for each core."),
    "dask_address": (str, "ADDRESS", "An existing Dask scheduler."),
    "nproc": (int, "N", "Ranks to start."),
    "micro_batch": (str, "TOKENS", "Tokens in one forward pass. Default: the most that fit."),
    "attention": (str, "BACKEND", "The attention backend. Default: the fastest that works."),
    "recompute": (bool, None, "Recompute activations, to save memory."),
    "compile": (bool, None, "Use torch.compile. Default: on a GPU."),
}

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on one line.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start on today's data, even if a run is unfinished.")]
_Recipe = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe file; `ddpipe init` writes one.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override a recipe value.")
]


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _site_flag(name: str) -> inspect.Parameter:
    kind, metavar, text = _SITE_FLAGS[name]
    option = typer.Option(metavar=metavar, help=text, envvar=f"DDPIPE_{name.upper()}")
    return _parameter(name, Annotated[kind | None, option])


def command(*flags: str, name: str | None = None) -> Callable[[Callable[..., None]], None]:
    """Register a command. Its parameter `site` is built from `--workspace`, `--store` and the flags
    named here, and its parameter `recipe`, if it has one, from the RECIPE argument and `--set`."""
    flags = ("workspace", "store", *flags)

    def register(function: Callable[..., None]) -> None:
        wanted = inspect.signature(function).parameters
        own = [p.replace(kind=p.KEYWORD_ONLY) for p in wanted.values() if p.name not in ("site", "recipe")]
        if "recipe" in wanted:
            own = [_parameter("recipe", _Recipe, inspect.Parameter.empty), *own]
            own.append(_parameter("overrides", Overrides))
        parameters = [*own, *map(_site_flag, flags)]

        @functools.wraps(function)
        def run(**values: Any) -> None:
            from ddpipe.cli.output import fail, start_logging
            from ddpipe.recipe import Site, load_recipe

            start_logging()
            try:
                site = Site.load(**{flag: values.pop(flag) for flag in flags})
                if "site" in wanted:
                    values["site"] = site
                if "recipe" in wanted:
                    values["recipe"] = load_recipe(values["recipe"], values.pop("overrides") or ())
                function(**values)
            except (UserError, OSError) as error:
                fail(str(error))

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(name)(run)

    return register
