"""Shapes the JSON schemas from which Prefect draws its forms.

Prefect fills each schema default into the form, and sends it back as if the user had given it. A recipe would then
mean another run, and a pretrained model would get the default tokenizer. So the schemas name defaults only in words.
"""

import copy
import json
from typing import Annotated, Any

from pydantic import WithJsonSchema

from ddpipe.recipe import Recipe

Schema = dict[str, Any]


def shape_section(section: Schema) -> None:
    """Label each field with its key in a recipe, and let it start empty."""
    for position, (key, field) in enumerate(section["properties"].items()):
        field |= {"title": key, "position": position}
        default, description = field.pop("default", None), field.get("description", "")
        if isinstance(default, str | int | float) and "Default:" not in description:
            shown = default if isinstance(default, str) else json.dumps(default)
            field["description"] = f"{description} Default: {shown}."
        for choice in field.get("anyOf", [field]):
            if choice.get("type") == "boolean":  # a switch would show an empty field as off
                choice["enum"] = [True, False]


def _recipe_schema() -> Schema:
    schema = Recipe.model_json_schema(ref_template="{model}")
    sections = schema.pop("$defs")
    for section in schema, *sections.values():
        if "properties" in section:
            shape_section(section)

    def inline(node: Any) -> Any:
        """`WithJsonSchema` takes no references."""
        if isinstance(node, list):
            return list(map(inline, node))
        if isinstance(node, dict):
            merged = sections.get(node.get("$ref"), {}) | node
            return {key: inline(value) for key, value in merged.items() if key != "$ref"}
        return node

    return dict(inline(schema))


RecipeForm = Annotated[Recipe, WithJsonSchema(_recipe_schema())]


def for_stored_recipe(parameters: Schema) -> Schema:
    """The schema for a deployment that holds a recipe, and so needs no corpus from the user.

    The dialog for a schedule starts empty, and checks what it holds as if that were the whole recipe.
    """
    parameters = copy.deepcopy(parameters)
    recipe = parameters["properties"]["recipe"]
    del recipe["required"], recipe["properties"]["data"]["required"]
    recipe["description"] += " In a schedule, a field that is left empty keeps the deployment's value."
    return parameters
