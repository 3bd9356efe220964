"""Turns recipes into flow parameters, and a flow run's parameters into checked arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import ObjectNotFound
from pydantic import ValidationError, create_model

from ddpipe.errors import UserError
from ddpipe.recipe import Recipe
from ddpipe.recipe.defaults import given_values, leaving_out
from ddpipe.recipe.files import override, parse_recipe
from ddpipe.recipe.values import explain
from ddpipe.services.flow_runs import is_deleted

EFFECTIVE_LABEL = "ddpipe.overrides_applied"
"""Marks a scheduled flow run that holds its effective parameters, which a Resume or a Retry then keeps."""


def recipe_parameter(recipe: Recipe) -> dict[str, Any]:
    """The keys that the recipe gives."""
    return given_values(_leaving_out_own_tokenizer(recipe))


def _leaving_out_own_tokenizer(recipe: Recipe) -> Recipe:
    """So that a user who names another pretrained model in a form gets that model's tokenizer."""
    return leaving_out(recipe, ["data.tokenizer"]) if recipe.data.tokenizer == recipe.model.from_pretrained else recipe


def effective_parameters(client: SyncPrefectClient, run: FlowRun) -> dict[str, Any]:
    """A flow run's parameters, with its schedule's overrides applied key by key to those of its deployment.

    Prefect replaces a whole parameter, so one overridden key would drop the rest of the recipe. Its dialog even saves
    empty sections of the recipe when nothing was typed.
    """
    if not (run.auto_scheduled and run.deployment_id and run.created_by) or EFFECTIVE_LABEL in run.labels:
        return run.parameters
    try:
        deployment = client.read_deployment(run.deployment_id)
    except ObjectNotFound as error:
        if is_deleted(error):
            return run.parameters
        raise
    overrides = next((item.parameters for item in deployment.schedules if item.id == run.created_by.id), {})
    parameters = dict(run.parameters)
    for name, value in overrides.items():
        stored = deployment.parameters.get(name)
        if not (isinstance(stored, dict) and isinstance(value, dict)):
            parameters[name] = value
        elif name == "recipe":
            parameters[name] = recipe_parameter(_overridden(parse_recipe(stored), value))
        else:
            parameters[name] = stored | _filled_in(value)
    return parameters


def store_effective_parameters(client: SyncPrefectClient, run: FlowRun) -> dict[str, Any]:
    """So that the UI shows what the run does."""
    parameters = effective_parameters(client, run)
    client.update_flow_run(run.id, parameters=parameters)
    client.update_flow_run_labels(run.id, {EFFECTIVE_LABEL: True})
    return parameters


def _overridden(recipe: Recipe, overrides: dict[str, Any]) -> Recipe:
    changes: dict[str, Any] = {}
    for section, values in overrides.items():
        is_section = isinstance(values, dict)
        changes |= {f"{section}.{key}": value for key, value in values.items()} if is_section else {section: values}
    try:
        return override(_leaving_out_own_tokenizer(recipe), _filled_in(changes))
    except UserError as error:
        raise UserError(f"{error}\nCorrect the Parameter Overrides of this run's schedule.") from None


def _filled_in(values: dict[str, Any]) -> dict[str, Any]:
    """With the form of an earlier release, the dialog saved a null for many untouched fields."""
    return {key: value for key, value in values.items() if value is not None}


def parse_arguments(function: Callable[..., Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate values by the function's annotations. Prefect's own validation ends in a traceback."""
    fields: dict[str, Any] = {
        name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for name, parameter in inspect.signature(function).parameters.items()
    }
    try:
        return dict(create_model("Arguments", **fields).model_validate(values))
    except ValidationError as error:
        raise UserError(f'{explain(error)}\nChoose "Copy to new run" in this run\'s menu, and correct that.') from None
