"""The main job, followed from the terminal."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ddpipe.cli.app import DASK, TRAINER, Fresh, Json, command

if TYPE_CHECKING:
    from ddpipe.recipe import Recipe, Site
    from ddpipe.services.session import Services


@contextmanager
def flow_services(site: "Site") -> Iterator["Services"]:
    """Servers, workers and deployments for a command that follows a flow run."""
    from ddpipe.cli.output import fail
    from ddpipe.services.session import services

    try:
        with services(site) as found:
            from ddpipe.flows.deployments import register
            from ddpipe.flows.follow import FlowCrashed

            register()
            try:
                yield found
            except FlowCrashed as error:
                fail(str(error), 1)
    except KeyboardInterrupt:
        fail("Interrupted. The same command resumes.", 130)


@command(*DASK, *TRAINER)
def demo(site: "Site", as_json: Json = False) -> None:
    """Run the main job on a built-in recipe and corpus, offline."""
    from ddpipe.recipes import demo_recipe

    _main_job(demo_recipe(site), site, False, as_json)


@command(*DASK, *TRAINER)
def run(recipe: "Recipe", site: "Site", fresh: Fresh = False, as_json: Json = False) -> None:
    """The main job: prepare, train and evaluate, under Prefect and MLflow."""
    _main_job(recipe, site, fresh, as_json)


def _main_job(recipe: "Recipe", site: "Site", fresh: bool, as_json: bool) -> None:
    from ddpipe.cli.output import emit, progress
    from ddpipe.cli.summary import summarize

    started = time.monotonic()
    with flow_services(site) as found:
        from ddpipe.flows.deployments import MAIN_JOB, main_job_parameters
        from ddpipe.flows.follow import run_and_follow
        from ddpipe.flows.site import SiteFlags

        parameters = main_job_parameters(recipe, SiteFlags.of(site, found.mlflow_for_flows), fresh)
        with progress() as update:
            flow_run = run_and_follow(MAIN_JOB, parameters, recipe.name, found.queue, update)
        result, text = summarize(flow_run, site, found, time.monotonic() - started)
        emit(as_json, result, text)
