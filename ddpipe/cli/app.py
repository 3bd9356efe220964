"""What all commands share: the site flags, the recipe argument with its overrides, and error handling."""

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
Fresh = Annotated[bool, typer.Option("--fresh", help="Start a new run on the current data, even if one is unfinished.")]
_Recipe = Annotated[Path, typer.Argument(metavar="RECIPE", help="A recipe file; `ddpipe init` writes one.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY.PATH=VALUE", help="Override a recipe value.")
]


def _parameter(name: str, annotation: Any, default: Any = None) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default)


def _site_flag(name: str) -> inspect.Parameter:
    """The option for one field of `Site`. Its value stays a string, which `Site` parses."""
    from ddpipe.recipe import Site

    field = Site.model_fields[name]
    kind = bool if bool in (field.annotation, *get_args(field.annotation)) else str
    metavar = None if kind is bool else "VALUE"
    option = typer.Option(metavar=metavar, help=field.description, envvar=f"DDPIPE_{name.upper()}")
    return _parameter(name, Annotated[kind | None, option])


Function = Callable[..., None]
_commands: dict[str, tuple[Function, tuple[str, ...]]] = {}


def command(*flags: str, name: str | None = None) -> Callable[[Function], None]:
    """Register a command.

    Its `site` parameter is built from `--workspace`, `--store` and the site flags named here. Its `recipe` parameter,
    if it has one, is built from the RECIPE argument and `--set`.
    """
    return lambda function: _commands.update({name or function.__name__: (function, ("workspace", "store", *flags))})


def _version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"ddpipe {version('ddpipe')}")
        raise typer.Exit


def make_app(with_site: bool) -> typer.Typer:
    """Build the app. Leaving out the site flags avoids importing pydantic, which keeps `ddpipe --help` fast."""
    app = typer.Typer(
        help="Train a long-context language model from a text corpus, by dataset decomposition.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @app.callback()
    def options(
        version: Annotated[
            bool, typer.Option("--version", help="Print the version.", is_eager=True, callback=_version)
        ] = False,
    ) -> None:
        pass

    for name, (function, flags) in _commands.items():
        app.command(name)(_for_typer(function, flags if with_site else ()))
    return app


def _for_typer(function: Function, flags: tuple[str, ...]) -> Function:
    """Wrap a command in the signature that Typer reads, and turn expected errors into messages and exit statuses."""
    declared = inspect.signature(function).parameters
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in declared.values() if p.name not in ("site", "recipe")]
    if "recipe" in declared:
        parameters = [
            _parameter("recipe", _Recipe, inspect.Parameter.empty),
            *parameters,
            _parameter("overrides", Overrides),
        ]
    parameters += map(_site_flag, flags)

    @functools.wraps(function)
    def run(**values: Any) -> None:
        from ddpipe.cli.output import fail, start_logging
        from ddpipe.ranks.launch import STOPPED, RankError, Stopped
        from ddpipe.recipe import Site, load_recipe

        start_logging()
        try:
            site = Site.load(**{flag: values.pop(flag) for flag in flags})
            if "site" in declared:
                values["site"] = site
            if "recipe" in declared:
                values["recipe"] = load_recipe(values["recipe"], values.pop("overrides") or ())
            function(**values)
        except (UserError, OSError) as error:
            fail(str(error))
        except (Stopped, RankError) as error:
            fail(str(error), STOPPED if isinstance(error, Stopped) else 1)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
