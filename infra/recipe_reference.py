"""Write the tables of docs/recipe.md from the settings' models."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from ddpipe.recipe import Recipe, Site

PAGE = Path(__file__).parent.parent / "docs" / "recipe.md"
MARK = "<!-- What follows is written by infra/recipe_reference.py. -->"


def _kinds(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _kinds(argument)


def _rows(model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for name, field in model.model_fields.items():
        kinds = list(_kinds(field.annotation))
        inner = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
        inner = inner if get_origin(field.annotation) is not dict else []  # described where they first stand
        if field.description:
            choices = [f"`{choice}`" for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
            text = " ".join(field.description.split()) + (f" Names: {', '.join(choices)}." if choices else "")
            default = json.dumps(field.default, default=str).strip('"') if not field.is_required() else None
            yield prefix + name, "required" if default is None else f"`{default or 'null'}`", text
        for section in inner:
            yield from _rows(section, f"{prefix}{name}{'[]' * (get_origin(field.annotation) is list)}.")


def page() -> str:
    lines, section = [PAGE.read_text().split(MARK)[0] + MARK], None
    for key, default, text in _rows(Recipe):
        if (heading := key.split(".")[0] if "." in key else "Top level") != section:
            lines += ["", f"## {(section := heading)}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        lines.append(f"| `{key}` | {default} | {text} |")
    lines += ["", "## Site settings", "", Site.__doc__ or "", "", "| Flag | Default | Meaning |", "|---|---|---|"]
    lines += [f"| `--{key.replace('_', '-')}` | {default} | {text} |" for key, default, text in _rows(Site)]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
