"""`ddpipe.Pipeline`: the commands, for scripts and notebooks. Does not import torch."""

import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, ParamSpec, TypeVar

from pydantic import Field, ValidationError, validate_call

from ddpipe import console
from ddpipe.api.results import EvalResult, PlanResult, PrepareResult, TrainResult
from ddpipe.data.progress import Progress, silent
from ddpipe.errors import UserError
from ddpipe.jobs.export import Export, export_run
from ddpipe.jobs.planning import plan_and_report
from ddpipe.jobs.preparation import prepare_and_report
from ddpipe.jobs.scoring import evaluate_model
from ddpipe.jobs.training import train_recipe
from ddpipe.ranks.launch import given_rank
from ddpipe.recipe import Recipe, Site
from ddpipe.recipe.files import recipe_of
from ddpipe.recipe.values import Count, explain
from ddpipe.report import run_report
from ddpipe.report.scores import scores_report
from ddpipe.runs.branches import with_parents_defaults
from ddpipe.runs.migration import migrate
from ddpipe.runs.run import Run, runs_of
from ddpipe.runs.verdicts import last_accepted, standing_of
from ddpipe.store.files import Store

log = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _validated(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Checks the arguments against their annotations, as the command line checks its flags."""
    checked = validate_call(method)

    @functools.wraps(method)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            return checked(*arguments, **options)
        except ValidationError as error:
            if error.title != method.__qualname__:  # it is not about the arguments
                raise
            raise UserError(f"{method.__name__}(): {explain(error)}") from None

    return call


class Pipeline:
    """Takes a recipe from its corpus to an exported model, with no server.

    `recipe` is a file, a packaged recipe's name, or a dict of the same keys. `site` has the machine's settings, named
    as the commands' flags are: `nproc=2` or `micro_batch=4096`. Each method does what the command of its name does,
    and skips work that is stored. Its result has the fields of that command's JSON, and a notebook shows its report.
    """

    def __init__(
        self, recipe: str | Path | Mapping[str, Any] | Recipe, workspace: str | Path | None = None, **site: Any
    ) -> None:
        self.recipe = recipe_of(recipe)
        settings = {name: os.fspath(value) if isinstance(value, Path) else value for name, value in site.items()}
        self.site = Site.load(workspace=workspace, **settings)

    def __repr__(self) -> str:
        return f"<ddpipe.Pipeline of {self.recipe.name!r} in {str(self.site.workspace)!r}>"

    def prepare(self) -> PrepareResult:
        """Tokenizes, decomposes and counts the corpus."""
        with _working() as progress:
            result, report = prepare_and_report(self.recipe, self.site, progress)
        return PrepareResult(*result)._shown_as(lambda: report)

    @_validated
    def plan(
        self,
        *,
        gpus: Annotated[int, Field(ge=1, le=2**16)] | None = None,
        gpu: str | None = None,
        calibrate: bool = False,
    ) -> PlanResult:
        """Shows what would be trained, and its cost: on `gpus` GPUs such as `gpu="a100"`, or timed on this machine."""
        with _working() as progress:
            result, report = plan_and_report(self.recipe, self.site, gpus, gpu, calibrate, progress)
            for warning in report.warnings:
                log.warning(warning)
        return PlanResult(*result)._shown_as(lambda: report)

    @_validated
    def train(self, *, fresh: bool = False) -> TrainResult:
        """Prepares the corpus if needed, and trains. It resumes an unfinished run, unless `fresh` asks for a new one.

        A model that is worse than the one before is not an error: the result's `rejected` then has the reason.
        """
        with _working() as progress:
            result = train_recipe(self.recipe, self.site, fresh, progress)
            if result.rejected:
                log.warning(result.rejected)
        site = self.site
        return TrainResult(*result)._shown_as(lambda: run_report(Run.named(Store.of(site), result.run), site))

    @_validated
    def evaluate(
        self,
        tasks: Sequence[str | Path] | str | Path | None = None,
        *,
        model: str | Path | None = None,
        text: str | Path | None = None,
        shots: Annotated[int, Field(ge=0)] | None = None,
        limit: Count | None = None,
        max_length: Annotated[int, Field(ge=8, le=2**24)] | None = None,
        dtype: Literal["float32", "bfloat16"] | None = None,
        out: str | Path | None = None,
    ) -> EvalResult:
        """Scores the recipe's latest accepted model, or `model`: a run, a checkpoint, a folder or a hub name.

        `tasks` are names, groups or JSON lines files, by default `held_out` and the recipe's. `shots` and `limit`
        default to the recipe's. `text` has documents to use in place of the held-out ones.
        """
        if tasks is None:
            tasks = list(dict.fromkeys(["held_out", *self.recipe.eval.tasks]))
        if not (names := list(map(str, [tasks] if isinstance(tasks, str | Path) else tasks))):
            raise UserError('evaluate(): tasks is empty. Give some, such as ["copa", "piqa"].')
        given = {"tasks": names, "shots": shots, "limit": limit}
        settings = self.recipe.eval.model_copy(update={key: value for key, value in given.items() if value is not None})
        options: dict[str, Any] = {"text": text and str(text), "max_length": max_length, "dtype": dtype}
        _check_alone("evaluate")
        with _working() as progress:
            name, folder = str(model or self._latest_model()), Path(out) if out else None
            scores = evaluate_model(name, settings, self.site, folder, progress=progress, **options)
        assert scores
        return EvalResult(*scores)._shown_as(lambda: scores_report(scores._asdict()))

    @_validated
    def export(
        self,
        folder: str | Path,
        *,
        model: str | Path | None = None,
        dtype: Literal["float32", "bfloat16", "float16"] | None = None,
        adapter: bool = False,
        llama_cpp: bool = False,
    ) -> Export:
        """Writes the recipe's latest accepted model, or the run or checkpoint `model`, as a Hugging Face folder."""
        _check_alone("export")
        with _working():
            return export_run(str(model or self._latest_model()), Path(folder), self.site, dtype, llama_cpp, adapter)

    def _latest_model(self) -> str:
        migrate(self.site)
        store = Store.of(self.site)
        runs = runs_of(store, with_parents_defaults(self.recipe, self.site))
        if not runs:
            raise UserError(f"the recipe {self.recipe.name} has no run in {store.address}. Call train() first.")
        accepted, latest = last_accepted(store, runs), runs[-1]
        state = f"the recipe's latest run, {latest.name}, is {standing_of(store, latest)}"
        if not accepted:
            raise UserError(f"{state}, and none is accepted. Call train(), or pass model={latest.name!r}.")
        if accepted is not latest:
            log.warning(f"Using {accepted.name}, since {state}.")
        return accepted.name


def _check_alone(method: str) -> None:
    if (rank := given_rank()) and rank[1] > 1:
        raise UserError(
            f"{method}() starts its own processes, so it cannot run in each of the {rank[1]} that torchrun or Slurm "
            "started. Call it from a script that runs once."
        )


@contextmanager
def _working() -> Iterator[Progress]:
    """Shows progress and the log, as a command does. A program that has set up logging keeps its own handlers, and
    a level above INFO on the logger `ddpipe` hides the progress too."""
    logger = logging.getLogger("ddpipe")
    with ExitStack() as stack:
        if not logger.hasHandlers():
            logger.addHandler(handler := console.LogHandler())
            stack.callback(logger.removeHandler, handler)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logger.level or logging.INFO)
        yield silent if logger.level > logging.INFO else stack.enter_context(console.progress())
