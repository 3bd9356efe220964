"""Reads recipes from YAML files, and applies overrides."""

import copy
import difflib
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from ddpipe.errors import UserError
from ddpipe.recipe.defaults import leaving_out, left_out, settings_of
from ddpipe.recipe.recipe import Recipe
from ddpipe.recipe.values import MOST_DIGITS, absolute, explain

log = logging.getLogger(__name__)

PACKAGED = Path(__file__).with_name("packaged")
MAX_RECIPE_BYTES = 2**20
_DEEPEST = 32
_ODD_SPACE = re.compile(r"^(?:[ -]*|[^#\"'\n]*:)([^\S \t\r\n]|\u200b)", re.MULTILINE)
# Setting one of a pair clears the other, so that `--set schedule.steps=9` beats the file's `tokens`.
_EXCLUSIVE = [("schedule", {"steps", "tokens"}), ("model", {"preset", "from_pretrained"})]


class _Loader(yaml.SafeLoader):
    """YAML without its traps: a repeated key is an error, a date is text, and 010 is ten."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        plain = len(node.value) <= MOST_DIGITS and re.fullmatch(r"-?(0|[1-9]\d*)", node.value)
        return int(node.value) if plain else str(node.value)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.construct_text)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)


def _check_size(text: str | bytes, where: str) -> None:
    """Aliases of aliases multiply a recipe's size, so add it up as if they were written out."""
    size, anchors, started = 0, dict[str | None, int](), []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            size += anchors.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = len(event.value) + 1
            size += anchors[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            started.append((event.anchor, size))
            anchors[event.anchor], size = MAX_RECIPE_BYTES, size + 1  # should it hold itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = started.pop()
            anchors[anchor] = size - before
        if len(started) > _DEEPEST:
            raise UserError(f"{where} is nested over {_DEEPEST} deep, which no recipe is.")
        if size > MAX_RECIPE_BYTES:
            raise UserError(f"{where} would be over 1 MiB with its YAML aliases written out, too large for a recipe.")


def _check_spaces(text: str | bytes, where: str) -> None:
    """Text that was pasted from a page may have spaces that YAML takes for letters."""
    text = text if isinstance(text, str) else text.decode(json.detect_encoding(text), "replace")
    if odd := _ODD_SPACE.search(text):
        line, name = text.count("\n", 0, odd.start()) + 1, unicodedata.name(odd[1], "control character").lower()
        raise UserError(f"{where}, line {line}, has U+{ord(odd[1]):04X} ({name}). Put an ordinary space there.")


def _parse_yaml(text: str | bytes, where: str) -> Any:
    try:
        _check_spaces(text, where)
        _check_size(text, where)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{where}{line} is not valid YAML: {error.problem}") from None
    except (ValueError, OverflowError, KeyError) as error:  # in a value that YAML itself converts
        raise UserError(f"{where} has a value that YAML cannot read: {str(error)[:200]}") from None
    except yaml.YAMLError:
        raise UserError(f"{where} is not YAML text; save it as UTF-8") from None


def load_recipe(path: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    """Read a recipe, from a file or by a packaged one's name, and apply `key.path=value` overrides.

    Paths in a file are relative to it. Paths in overrides and packaged recipes are relative to the working folder.
    """
    values = _read(_find(path, Path.cwd()))
    changes = []
    for item in overrides:
        key, equals, value = item.partition("=")
        if not equals:
            raise UserError(f"--set {item} has no value; write --set key.path=value")
        changes.append((key.strip(), _parse_yaml(value, f"--set {key}")))
    sizes, size = values.pop("sizes", None) or {}, dict(changes).get("size", values.pop("size", None))
    if size is not None:
        if not isinstance(sizes, dict) or not isinstance(sizes.get(str(size)), dict):
            raise UserError(f"{path} has no size {size!r}. Its sizes are: {', '.join(map(str, sizes)) or 'none'}.")
        changes = [*sizes[str(size)].items(), *changes]
    if any(str(key).startswith("train.branch") for key, _ in changes) and not _branches(values):
        _forget_warmup(values)
    for key, value in changes:
        if key != "size":
            _assign(values, str(key), value)
    return parse_recipe(_anchored(values, Path.cwd()), str(path))


def packaged_recipes() -> dict[str, Path]:
    files = sorted(file for file in PACKAGED.rglob("*.yaml") if not file.name.startswith("_"))
    return {file.relative_to(PACKAGED).as_posix().removesuffix(".yaml"): file for file in files}


def _find(name: str | Path, base: Path) -> Path:
    path, packaged = absolute(name, base), packaged_recipes()
    if path.is_file():
        return path
    if not path.suffix and (near := difflib.get_close_matches(str(name), packaged, 1)) and near != [str(name)]:
        raise UserError(f"there is no recipe {name}; did you mean {near[0]}? Those packaged: {', '.join(packaged)}.")
    return packaged.get(str(name), path)


def _read(path: Path, above: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A file's settings, over those of the file that it extends."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the recipe {path}: {error.strerror}. `ddpipe init CORPUS` writes one.") from None
    if len(text) > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is over 1 MiB, too large for a recipe. `ddpipe init CORPUS` writes one.")
    values = _parse_yaml(text, str(path))
    if not isinstance(values, dict):
        raise UserError(f"{path} holds no settings. `ddpipe init CORPUS` writes a recipe.")
    values = _anchored(values, Path.cwd() if path.is_relative_to(PACKAGED) else path.parent)
    if (parent := values.pop("extends", None)) is None:
        return values
    if path.resolve() in above:
        raise UserError(f"{path} extends itself. Remove one `extends`.")
    merged = _read(_find(str(parent), path.parent), (*above, path.resolve()))
    if _branches(values):
        _forget_warmup(merged)
    for section, given in values.items():
        if not isinstance(given, dict):
            merged[section] = merged.get(section) if given is None else given
        for key, value in given.items() if isinstance(given, dict) else ():
            inherited = (merged.get("sizes") or {}).get(key) if section == "sizes" else None
            _assign(merged, f"{section}.{key}", inherited | value if inherited and isinstance(value, dict) else value)
    return merged


def parse_recipe(values: Mapping[str, Any], where: str = "the recipe") -> Recipe:
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        raise UserError(f"{where}: {explain(error)}") from None


def recipe_of(given: str | Path | Mapping[str, Any] | Recipe) -> Recipe:
    """A mapping is read as a file's content would be, with paths relative to the working folder."""
    if isinstance(given, Mapping):
        try:
            values = json.loads(json.dumps(dict(given), default=os.fspath))  # a deep copy, with paths as text
        except (TypeError, ValueError) as error:
            raise UserError(f"the recipe holds something other than plain values and paths: {error}") from None
        return parse_recipe(_anchored(values, Path.cwd()))
    return given if isinstance(given, Recipe) else load_recipe(given)


def override(recipe: Recipe, changes: Mapping[str, Any]) -> Recipe:
    """A copy of the recipe with values replaced by their `key.path`. Other defaults still count as left out."""
    values = recipe.model_dump(mode="json")
    if changes.get("train.branch") and not recipe.train.branch:
        _forget_warmup(values)
    for key, value in changes.items():
        _assign(values, key, value)
    changed = parse_recipe(values)
    before, after, assigned = settings_of(recipe), settings_of(changed), tuple(f"{key}." for key in changes)
    untouched = {path for path in before if before[path] == after.get(path) and not f"{path}.".startswith(assigned)}
    return leaving_out(changed, left_out(recipe) & untouched)


def _branches(values: dict[str, Any]) -> bool:
    return isinstance(train := values.get("train"), dict) and bool(train.get("branch"))


def _forget_warmup(values: dict[str, Any]) -> None:
    """A recipe that becomes a branch needs no warm-up, unless the same change gives one."""
    if isinstance(train := values.get("train"), dict):
        train.pop("warmup", None)


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, last = re.sub(r"\[(\d+)\]", r".\1", key).split(".")
    node: Any = values
    try:
        for part in parents:
            if isinstance(node, dict) and node.get(part) is None:
                node[part] = {}
            node = node[int(part) if isinstance(node, list) else part]
        for section, exclusive in _EXCLUSIVE:
            if parents == [section] and last in exclusive and value is not None:
                if last == "from_pretrained":
                    node.pop("architecture", None)  # it was the preset's
                if section == "model" and node.get(other := min(exclusive - {last})):
                    log.warning(
                        f"model.{last} takes the place of model.{other} ({node[other]}), which is ignored: a "
                        f"pretrained model keeps its own size. Set model.{other} to null first if that is meant."
                    )
                node.update(dict.fromkeys(exclusive))
        node[int(last) if isinstance(node, list) else last] = copy.deepcopy(value)
    except (IndexError, ValueError, TypeError, AttributeError):
        raise UserError(f"cannot set {key}: the recipe has no such place") from None


def _anchored(values: dict[str, Any], base: Path) -> dict[str, Any]:
    """Make paths absolute. A value that may also be a name counts as a path if it exists."""

    def anchor(value: Any, always: bool = False) -> Any:
        if not isinstance(value, str) or not value or "://" in value:
            return value
        path = absolute(value, base)
        return str(path) if always or value.endswith((".json", ".jsonl")) or path.exists() else value

    def source(value: Any) -> Any:
        value = {"path": value} if isinstance(value, str) else value
        return (
            value | {"path": anchor(value["path"], always=True)}
            if isinstance(value, dict) and "path" in value
            else value
        )

    for section, key in (("data", "tokenizer"), ("data", "folder"), ("model", "from_pretrained"), ("eval", "data")):
        if isinstance(values.get(section), dict) and key in values[section]:
            values[section][key] = anchor(values[section][key], always=key in ("data", "folder"))
    for section, key in (("eval", "tasks"), ("data", "decontaminate")):
        if isinstance(values.get(section), dict) and isinstance(tasks := values[section].get(key), list):
            tasks[:] = [anchor(task) if "." in str(task) else task for task in tasks]
    match values.get("data"):
        case {"sources": list(sources)}:
            sources[:] = map(source, sources)
    match values.get("eval"):
        case {"validation": dict(sets)}:
            sets |= {name: source(value) for name, value in sets.items()}
    return values
