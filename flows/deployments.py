"""Creates, lists and removes Prefect deployments.

Each flow has a generic deployment that takes any recipe or run. `ddpipe deploy` adds one that holds a recipe.
"""

import asyncio
from typing import Any, cast
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.server.schemas import schedules as calendars
from prefect.types.entrypoint import EntrypointType
from pydantic import TypeAdapter, ValidationError

from ddpipe.errors import UserError
from ddpipe.flows.compare import compare
from ddpipe.flows.evaluate import evaluate
from ddpipe.flows.prepare import prepare
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.train import train
from ddpipe.recipe import Recipe
from ddpipe.recipe.defaults import given_values
from ddpipe.recipe.values import Name, explain
from ddpipe.services.flow_runs import TAG
from ddpipe.services.pools import Kind, create_pools, generic_deployment, pool_name

ANY_RECIPE = "any-recipe"


def register() -> None:
    """Create or update the pools and the generic deployments."""
    create_pools()
    flows: list[tuple[Flow[..., Any], Kind]] = [(prepare, "cpu"), (compare, "cpu"), (train, "gpu"), (evaluate, "gpu")]
    for flow, kind in flows:
        apply(flow, generic_deployment(flow.name, pool_name(kind)).partition("/")[2], pool_name(kind))


def main_job_parameters(recipe: Recipe, site: SiteFlags, fresh: bool = False) -> dict[str, Any]:
    return {
        "recipe": given_values(recipe),
        "site": site.model_dump(mode="json", exclude_none=True),
        "fresh": fresh,
    }


def apply(flow: Flow[..., Any], name: str, pool: str, **options: Any) -> UUID:
    deployment = RunnerDeployment.from_flow(
        flow, name, work_pool_name=pool, tags=[TAG], entrypoint_type=EntrypointType.MODULE_PATH, **options
    )
    return cast(UUID, deployment.apply())


def deploy(name: str, recipe: Recipe, site: SiteFlags, cron: str | None, timezone: str) -> dict[str, Any]:
    """Deploy the main job on this recipe, replacing any deployment of the same name."""
    _check_name(name)
    schedule = None if cron is None else _schedule(cron, timezone)
    register()
    earlier = _deployed().get(name)
    active = not earlier or all(old.active for old in earlier.schedules)  # a paused schedule stays paused
    deployment_id = apply(
        prepare,
        name,
        pool_name("cpu"),
        parameters=main_job_parameters(recipe, site),
        description=f"The main job on the recipe `{recipe.name}`: prepare what is new, train, evaluate.",
    )
    with get_client(sync_client=True) as client:
        for old in client.read_deployment_schedules(deployment_id):
            client.delete_deployment_schedule(deployment_id, old.id)
        if schedule:
            client.create_deployment_schedules(
                deployment_id, [DeploymentScheduleCreate(schedule=schedule, active=active)]
            )
        return _describe(client.read_deployment(deployment_id))


def deployed() -> list[dict[str, Any]]:
    return [_describe(deployment) for _, deployment in sorted(_deployed().items())]


def undeploy(name: str) -> None:
    """Remove a deployment. Its flow runs and their outputs are kept."""
    known = _deployed()
    if name not in known:
        raise UserError(f"no deployment is named {name!r}; there are: {', '.join(known) or 'none'}")
    with get_client(sync_client=True) as client:
        client.delete_deployment(known[name].id)


def _deployed() -> dict[str, DeploymentResponse]:
    """The deployments that `deploy` made, by name."""
    with get_client(sync_client=True) as client:
        found = client.read_deployments(
            flow_filter=FlowFilter.model_validate({"name": {"any_": [prepare.name]}}),
            deployment_filter=DeploymentFilter.model_validate({"tags": {"all_": [TAG]}}),
        )
    return {
        deployment.name: deployment
        for deployment in found
        if f"prepare/{deployment.name}" != generic_deployment("prepare", deployment.work_pool_name or "cpu")
    }


def _check_name(name: str) -> None:
    if name == ANY_RECIPE or name.startswith(f"{ANY_RECIPE} on "):
        raise UserError(f"{name} names the deployment that `ddpipe run` uses. Give another --name.")
    try:
        TypeAdapter(Name).validate_python(name)
    except ValidationError as error:
        raise UserError(f"--name: {explain(error)}") from None


def _schedule(cron: str, timezone: str) -> CronSchedule:
    try:
        ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UserError(f"--timezone {timezone} is not known; write it like UTC or Europe/Paris") from None
    try:
        schedule = CronSchedule(cron=cron, timezone=timezone)
        _next_time(schedule)  # catches a well-formed date that never occurs, such as 30 February
    except (ValueError, IndexError):
        raise UserError(
            f"--cron {cron!r} names no time. Give minute, hour, day, month and weekday, "
            "such as '0 2 * * *' for 02:00 every day."
        ) from None
    return schedule


def _next_time(schedule: CronSchedule) -> str:
    calendar = calendars.CronSchedule.model_validate(schedule.model_dump())
    return asyncio.run(calendar.get_dates(1))[0].isoformat(" ", "minutes")


def _describe(deployment: DeploymentResponse) -> dict[str, Any]:
    crons = [item.schedule for item in deployment.schedules if isinstance(item.schedule, CronSchedule)]
    paused = deployment.paused or not all(item.active for item in deployment.schedules)
    return {
        "name": deployment.name,
        "id": deployment.id,
        "cron": crons[0].cron if crons else None,
        "timezone": crons[0].timezone if crons else None,
        "next": _next_time(crons[0]) if crons and not paused else None,
        "paused": paused,
    }
