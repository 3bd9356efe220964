"""What all commands share: the site's flags, the recipe with its overrides, and how errors end."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from ddpipe.errors import UserError

DASK = ("workers", "dask_address", "dask_wait")
POOLS = ("cpu_pool", "gpu_pool")
TRAINER = ("nproc", "micro_batch", "ranks_per_row", "shard_group", "attention", "recompute", "compile", "cache_size")

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on one line.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Start on today's data, even if a run is unfinished.")]
_Recipe = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe file; `ddpipe init` writes one.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override a recipe value.")
]


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _site_flag(name: str) -> inspect.Parameter:
    """A value stays text here, since `Site` knows how to read it."""
    from ddpipe.recipe import Site

    field = Site.model_fields[name]
    kind = bool if bool in (field.annotation, *get_args(field.annotation)) else str
    metavar = None if kind is bool else "VALUE"
    option = typer.Option(metavar=metavar, help=field.description, envvar=f"DDPIPE_{name.upper()}")
    return _parameter(name, Annotated[kind | None, option])


Function = Callable[..., None]
_commands: dict[str, tuple[Function, tuple[str, ...]]] = {}


def command(*flags: str, name: str | None = None) -> Callable[[Function], None]:
    """Register a command. Its parameter `site` is built from `--workspace`, `--store` and the flags
    named here, and its parameter `recipe`, if it has one, from the RECIPE argument and `--set`."""
    return lambda function: _commands.update({name or function.__name__: (function, ("workspace", "store", *flags))})


def _version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"ddpipe {version('ddpipe')}")
        raise typer.Exit


def make_app(with_site: bool) -> typer.Typer:
    """The site's flags need pydantic, which a bare list of the commands should not wait for."""
    app = typer.Typer(
        help="Text in, a trained long-context language model out, by dataset decomposition.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def options(
        version: Annotated[bool, typer.Option("--version", help="Print it.", is_eager=True, callback=_version)] = False,
    ) -> None:
        pass

    for name, (function, flags) in _commands.items():
        app.command(name)(_for_typer(function, flags if with_site else ()))
    return app


def _for_typer(function: Function, flags: tuple[str, ...]) -> Function:
    wanted = inspect.signature(function).parameters
    own = [p.replace(kind=p.KEYWORD_ONLY) for p in wanted.values() if p.name not in ("site", "recipe")]
    if "recipe" in wanted:
        own = [_parameter("recipe", _Recipe, inspect.Parameter.empty), *own, _parameter("overrides", Overrides)]
    parameters = [*own, *map(_site_flag, flags)]

    @functools.wraps(function)
    def run(**values: Any) -> None:
        from ddpipe.cli.output import fail, start_logging
        from ddpipe.ranks.launch import STOPPED, RankError, Stopped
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
        except (Stopped, RankError) as error:
            fail(str(error), STOPPED if isinstance(error, Stopped) else 1)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
