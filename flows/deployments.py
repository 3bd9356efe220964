"""Creates, lists and removes Prefect deployments.

Each flow has a generic deployment that takes any recipe or run. `ddpipe deploy` adds one that holds a recipe.
"""

import asyncio
import logging
from datetime import datetime
from typing import Any, cast
from uuid import UUID
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from prefect import Flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.filters import DeploymentFilter, FlowFilter
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import SCHEDULE_TYPES, CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.exceptions import ObjectNotFound
from prefect.server.schemas import schedules as calendars
from prefect.types.entrypoint import EntrypointType
from pydantic import TypeAdapter, ValidationError

from ddpipe.errors import UserError
from ddpipe.flows.compare import compare
from ddpipe.flows.evaluate import evaluate
from ddpipe.flows.forms import for_stored_recipe
from ddpipe.flows.parameters import recipe_parameter
from ddpipe.flows.prepare import prepare
from ddpipe.flows.site import SiteFlags
from ddpipe.flows.train import train
from ddpipe.recipe import Recipe
from ddpipe.recipe.values import Name, explain
from ddpipe.services.flow_runs import TAG
from ddpipe.services.pools import Kind, create_pools, generic_deployment, pool_name

log = logging.getLogger(__name__)

ANY_RECIPE = "any-recipe"


def register() -> None:
    """Create or update the pools, the generic deployments, and the forms of those that hold a recipe."""
    create_pools()
    flows: list[tuple[Flow[..., Any], Kind]] = [(prepare, "cpu"), (compare, "cpu"), (train, "gpu"), (evaluate, "gpu")]
    for flow, kind in flows:
        _register_generic(flow, pool_name(kind))
    _update_forms()


def _register_generic(flow: Flow[..., Any], pool: str) -> None:
    name, schema = generic_deployment(flow.name, pool), flow.parameters.model_dump_for_openapi()
    with get_client(sync_client=True) as client:
        try:
            stored = client.read_deployment_by_name(name)
        except ObjectNotFound:
            apply(flow, name.partition("/")[2], pool)
        else:  # `apply` would remove the schedules that were added in the UI
            update = DeploymentUpdate(
                parameter_openapi_schema=schema, description=flow.description, version=flow.version, work_pool_name=pool
            )
            client.update_deployment(stored.id, update)


def _update_forms() -> None:
    """A deployment stores its form, which an earlier release may have written. Other teams' pools are left alone."""
    schema = for_stored_recipe(prepare.parameters.model_dump_for_openapi())
    with get_client(sync_client=True) as client:
        for deployment in _deployed().values():
            if deployment.work_pool_name == pool_name("cpu") and deployment.parameter_openapi_schema != schema:
                client.update_deployment(deployment.id, DeploymentUpdate(parameter_openapi_schema=schema))


def main_job_parameters(recipe: Recipe, site: SiteFlags, fresh: bool = False) -> dict[str, Any]:
    return {
        "recipe": recipe_parameter(recipe),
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
    replaced = earlier.schedules if earlier else []
    active = not replaced or any(old.active for old in replaced)  # a paused schedule stays paused
    if len(replaced) > bool(schedule) or any(old.parameters for old in replaced):  # more than a new --cron replaces
        log.warning("Deploying %s again removes its earlier schedules, also those set in Prefect's UI.", name)
    deployment_id = apply(
        prepare,
        name,
        pool_name("cpu"),
        parameters=main_job_parameters(recipe, site),
        description=f"The main job on the recipe `{recipe.name}`: prepare what is new, train, evaluate.",
    )
    _update_forms()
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
        _next_times(schedule)[0]  # catches a well-formed date that never occurs, such as 30 February
    except (ValueError, IndexError):
        raise UserError(
            f"--cron {cron!r} names no time. Give minute, hour, day, month and weekday, "
            "such as '0 2 * * *' for 02:00 every day."
        ) from None
    return schedule


def _next_times(schedule: SCHEDULE_TYPES) -> list[datetime]:
    """The next one, or none if the schedule has run out."""
    calendar = getattr(calendars, type(schedule).__name__).model_validate(schedule.model_dump())
    return list(asyncio.run(calendar.get_dates(1)))


def _describe(deployment: DeploymentResponse) -> dict[str, Any]:
    crons = [item.schedule for item in deployment.schedules if isinstance(item.schedule, CronSchedule)]
    active = [item.schedule for item in deployment.schedules if item.active]
    paused = deployment.paused or bool(deployment.schedules and not active)
    times = [] if paused else [time for schedule in active for time in _next_times(schedule)]
    return {
        "name": deployment.name,
        "id": deployment.id,
        "cron": crons[0].cron if crons else None,
        "timezone": crons[0].timezone if crons else None,
        "next": min(times).isoformat(" ", "minutes") if times else None,
        "paused": paused,
    }
