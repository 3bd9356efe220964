"""The standing deployments: one of each flow, for any recipe or run."""

from typing import Any, cast
from uuid import UUID

from prefect import Flow
from prefect.deployments.runner import RunnerDeployment
from prefect.types.entrypoint import EntrypointType

from ddpipe.flows.compare import compare
from ddpipe.flows.evaluate import evaluate
from ddpipe.flows.prepare import prepare
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.train import train
from ddpipe.recipe import Recipe
from ddpipe.services.flow_runs import TAG
from ddpipe.services.pools import create_pools

ANY_RECIPE = "any-recipe"
MAIN_JOB = f"prepare/{ANY_RECIPE}"

_STANDING: list[tuple[Flow[..., Any], str, str]] = [
    (prepare, ANY_RECIPE, "cpu"),
    (compare, ANY_RECIPE, "cpu"),
    (train, "any-run", "gpu"),
    (evaluate, "any-run", "gpu"),
]


def register() -> None:
    """Create or update the pools and the standing deployments."""
    create_pools()
    for flow, name, pool in _STANDING:
        apply(flow, name, pool)


def main_job_parameters(recipe: Recipe, site: SiteFlags, fresh: bool = False) -> dict[str, Any]:
    return {
        "recipe": recipe.model_dump(mode="json"),
        "site": site.model_dump(mode="json", exclude_none=True),
        "fresh": fresh,
    }


def apply(flow: Flow[..., Any], name: str, pool: str, **options: Any) -> UUID:
    deployment = RunnerDeployment.from_flow(
        flow, name, work_pool_name=pool, tags=[TAG], entrypoint_type=EntrypointType.MODULE_PATH, **options
    )
    return cast(UUID, deployment.apply())
