"""Follows a dataset card: the README.md whose YAML header lists a dataset's configurations and their splits."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import yaml

from ddpipe.data.globs import glob_regex
from ddpipe.data.readers import naming_errors
from ddpipe.data.readers.records import File
from ddpipe.data.readers.streams import open_raw
from ddpipe.data.splits import train_splits
from ddpipe.errors import UserError

CARD = "README.md"


class Config(NamedTuple):
    name: str
    is_default: bool
    splits: dict[str, list[str]]
    """Globs by split. If the card names no split, all are under the empty name."""

    def files_by_split(self, paths: Mapping[str, str]) -> dict[str, set[str]]:
        """`paths` maps files' names to their paths from the card's folder."""
        patterns = {split: re.compile("|".join(map(glob_regex, globs))) for split, globs in self.splits.items()}
        return {split: {name for name in paths if regex.fullmatch(paths[name])} for split, regex in patterns.items()}


class Selection(NamedTuple):
    """What cards say of a source's files, by their names."""

    train: set[str]
    """Listed in a train split, so they are read whatever their names suggest."""
    test: set[str]
    unlisted: set[str]
    """Of another configuration, or of none."""


def read_card(card: File) -> list[Config]:
    with naming_errors(card), open_raw(card.address) as stream:
        text = stream.read(2**24).decode("utf-8-sig", "replace")
    if not re.match(r"(?s)\s*---(?:(?!\n---).)*\nconfigs\s*:.*\n---", text):
        return []
    from huggingface_hub import DatasetCard

    try:
        configs = DatasetCard(text, ignore_metadata_errors=True).data.get("configs") or []
        return [_config(values) for values in configs if isinstance(values, dict)]  # old cards list only names
    except (yaml.YAMLError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise UserError(
            f"{card.address} is a dataset card whose `configs` cannot be read ({type(error).__name__}: "
            f"{' '.join(str(error).split()):.200}). Fix its YAML header, or remove it."
        ) from None


def _config(values: dict[str, Any]) -> Config:
    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    splits: dict[str, list[str]] = {}
    for entry in listed(values.get("data_files") or "**"):
        by_split = {"": entry} if isinstance(entry, str) else dict(entry)
        for split, globs in ({by_split["split"]: by_split["path"]} if "split" in by_split else by_split).items():
            paths = (posixpath.join(values.get("data_dir") or "", glob) for glob in listed(globs))
            splits.setdefault(str(split), []).extend(map(posixpath.normpath, paths))
    name = str(values.get("config_name", "default"))
    return Config(name, bool(values.get("default")), splits)


def select_files(files: Mapping[str, File], cards: list[File], is_pattern: bool, test_splits: bool) -> Selection:
    """Each card decides on the files under its folder, and the innermost card comes first."""
    selection, undecided = Selection(set(), set(), set()), dict(files)
    for card in sorted(cards, key=lambda card: -len(card.address)):
        if not (configs := read_card(card)):
            continue
        folder = card.address.removesuffix(CARD)
        paths = {
            name: file.address[len(folder) :] for name, file in undecided.items() if file.address.startswith(folder)
        }
        paths = {name: path for name, path in paths.items() if path != CARD}
        chosen = list(_chosen(configs, paths, test_splits))
        if len(chosen) > 1 and files.get(card.name) == card and not is_pattern:
            raise _no_default(card, [config for config, _, _ in chosen])
        if chosen:
            wanted = set().union(*(names for _, names, _ in chosen))
            listed = set().union(*(names for _, _, by_split in chosen for names in by_split.values()))
            selection.train.update(wanted.difference(*(by_split.get("", ()) for _, _, by_split in chosen)))
            selection.test.update(listed - wanted)
            selection.unlisted.update(paths.keys() - listed)
            undecided = {name: file for name, file in undecided.items() if name not in paths}
    return selection


def _chosen(
    configs: list[Config], paths: Mapping[str, str], test_splits: bool
) -> Iterator[tuple[Config, set[str], dict[str, set[str]]]]:
    """Yields the default configuration if any of its wanted files are among `paths`, and otherwise each one that has
    some. With it come those files, and all its files by split."""
    default = min(configs, key=lambda config: (not config.is_default, config.name != "default"))
    for config in sorted(configs, key=lambda config: config is not default):
        by_split = config.files_by_split(paths)
        if wanted := set().union(*(by_split[split] for split in (by_split if test_splits else train_splits(by_split)))):
            yield config, wanted, by_split
            if config is default and (config.is_default or config.name == "default"):
                return


def _no_default(card: File, configs: list[Config]) -> UserError:
    folder = card.address.removesuffix(CARD)
    globs = {
        config.name: config.splits[next(iter(train_splits(config.splits) or config.splits))][0] for config in configs
    }
    listed = ", ".join(f"{name} ({glob})" for name, glob in list(globs.items())[:20])
    return UserError(
        f"{card.address} lists {len(configs):,} configurations and no default: {listed}. Give the path of one, such as "
        f"{folder}{globs[configs[0].name]}, or {folder}** for all of them."
    )
