"""Which of a recipe's settings were given and which were left to their defaults, and what follows from that.

A run stores all its settings, with the names of those that were defaults. A recipe means that run if the keys that it
gives agree with the run, and the keys that it leaves out were defaults there too. So a default can improve for new
runs, while a stored run goes on as it began.

Settings are named by their paths, such as `train.lr`. A source's are under its name: `data.sources.books.weight`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar, cast

from ddpipe.recipe.recipe import Recipe
from ddpipe.recipe.values import Settings

Section = TypeVar("Section", bound=Settings)
Scope = Callable[[str], bool]
"""Tells whether a setting counts, by its path."""

_SECTIONS = "data", "layout", "schedule", "model", "train", "eval", "operations", "compare"
_OPERATIONAL = {
    "data.folder",
    "data.max_bad_fraction",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.milestones",
}
_OFF = [
    ("data.max_repetition", None),
    ("layout.short_stage", None),
    ("layout.window", None),
    ("model.context_length", None),
    ("train.distill", 0),
]
"""These settings count only where they are on."""


def decides_batches(path: str) -> bool:
    wanted = path in ("seed", "train.branch") or path.startswith(("data.", "layout.", "schedule."))
    return wanted and path not in _OPERATIONAL


def decides_weights(path: str) -> bool:
    """Given the batches."""
    return path.startswith(("model.", "train.")) and path not in _OPERATIONAL


def decides_run(path: str) -> bool:
    return path == "name" or decides_batches(path) or decides_weights(path)


def _slots(values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each setting of a dumped recipe: its path, the dictionary that holds it, and its key there."""
    holders = {"": values} | {f"{name}.": values[name] for name in _SECTIONS if name in values}
    holders |= {f"data.sources.{source['name']}.": source for source in values["data"]["sources"]}
    for prefix, holder in holders.items():
        yield from ((prefix + key, holder, key) for key in holder if f"{prefix}{key}." not in holders)


def settings_of(recipe: Recipe, scope: Scope = lambda path: True) -> dict[str, Any]:
    """As JSON, by path."""
    slots = _slots(recipe.model_dump(mode="json"))
    return {path: holder[key] for path, holder, key in slots if path != "data.sources" and scope(path)}


def identity(recipe: Recipe, scope: Scope = decides_run) -> dict[str, Any]:
    """The settings to compare or to hash. `bf16` is the same run as `auto`: both leave the choice to a measurement."""
    settings = settings_of(recipe, scope)
    if recipe.train.weights != "lora":
        settings.pop("train.lora_rank", None)
    settings = {path: value for path, value in settings.items() if (path, value) not in _OFF}
    return settings | {"train.precision": "auto"} if settings.get("train.precision") == "bf16" else settings


def _sections(recipe: Recipe) -> Iterator[tuple[str, Settings]]:
    yield "", recipe
    yield from ((f"{name}.", getattr(recipe, name)) for name in _SECTIONS)
    yield from ((f"data.sources.{source.name}.", source) for source in recipe.data.sources)


def left_out(recipe: Recipe) -> set[str]:
    """The paths of the settings that are at their defaults unasked. Where the default is null, so is a null."""
    return {
        prefix + name
        for prefix, section in _sections(recipe)
        for name, field in type(section).model_fields.items()
        if name not in section.model_fields_set or (field.default is None and getattr(section, name) is None)
        if prefix or name not in _SECTIONS
    }


def leaving_out(recipe: Recipe, paths: Collection[str]) -> Recipe:
    """The same values, with these settings counted as not given."""

    def rebuilt(prefix: str, section: Section, **parts: Any) -> Section:
        given = {name for name in {*section.model_fields_set, *parts} if prefix + name not in paths}
        return cast(Section, type(section).model_construct(given, **dict(section) | parts))

    sections = {name: rebuilt(f"{name}.", getattr(recipe, name)) for name in _SECTIONS}
    sources = [rebuilt(f"data.sources.{source.name}.", source) for source in recipe.data.sources]
    return rebuilt("", recipe, **sections | {"data": rebuilt("data.", recipe.data, sources=sources)})


def with_defaults(recipe: Recipe, defaults: Mapping[str, Any]) -> Recipe:
    """With these values in place of today's defaults. The settings that the recipe gives stay as they are."""
    values, unset = recipe.model_dump(mode="json"), left_out(recipe)
    for path, holder, key in list(_slots(values)):
        if path in unset and path in defaults:
            holder[key] = defaults[path]
    return leaving_out(Recipe.model_validate(values), unset)


def named_as_in(recipe: Recipe, stored: Recipe) -> Recipe:
    """The recipe, with the stored one's name for each source that has its other default name there.

    A source's name decides the order of its data, so a stored run must keep the one that it began with.
    """
    return with_other_names(recipe, {(source.path, source.name) for source in stored.data.sources})


def with_other_names(recipe: Recipe, wanted: Collection[tuple[str, str]]) -> Recipe:
    """Gives each source its other default name, if its path and that name are `wanted` and the name is free."""
    names, sources = {source.name for source in recipe.data.sources}, []
    for source in recipe.data.sources:
        if (name := source.other_default_name) and name not in names and (source.path, name) in wanted:
            names.add(name)
            source = source.model_copy(update={"name": name})
        sources.append(source)
    if sources == recipe.data.sources:
        return recipe
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"sources": sources})})


class Meaning:
    """A recipe's settings in some scope, to hold against those of any number of stored runs."""

    def __init__(self, recipe: Recipe, scope: Scope = decides_run) -> None:
        self.recipe, self.scope, self.settings, self.left_out = recipe, scope, identity(recipe, scope), left_out(recipe)

    def agrees(self, stored: Recipe, defaults: Collection[str]) -> bool:
        """`defaults` are the paths of the stored settings that were not given."""
        renamed = named_as_in(self.recipe, stored)
        ours = self if renamed is self.recipe else Meaning(renamed, self.scope)
        settings, both_default = identity(stored, self.scope), ours.left_out.intersection(defaults)
        return settings.keys() == ours.settings.keys() and all(
            path in both_default or settings[path] == value for path, value in ours.settings.items()
        )


def given_values(recipe: Recipe) -> dict[str, Any]:
    """As JSON, for another process, in which the same settings will then count as left out."""
    return recipe.model_dump(mode="json", exclude_unset=True)
