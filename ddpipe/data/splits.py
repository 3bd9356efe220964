"""Finds the files of a test or validation split, by their names."""

import os
import re
from collections.abc import Collection, Iterable

from ddpipe.recipe.suffixes import CODE_SUFFIXES, SHARD_SUFFIXES, suffix_of

_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|test(?:ing)?|val(?:id(?:ation)?)?|dev|eval)(?![a-z])", re.IGNORECASE
)


def find_test_splits(groups: Iterable[list[str]]) -> set[str]:
    """Returns the files that are named as test or validation data, in each group that also has a train split.

    An article may be about trains or tests. So a name counts only if most names in its group mention a split, or
    if the file is a shard whose name, or whose folder's name, starts with the word.
    """
    found: set[str] = set()
    for group in groups:
        addresses = [address for address in group if suffix_of(address) not in CODE_SUFFIXES]  # such as test.py
        shared = os.path.commonprefix(addresses).rfind("/") + 1  # noqa: RUF071  (some may be on S3)
        words = {address: last for address in addresses for last in _SPLIT.finditer(address, shared)}
        if 2 * len(words) <= len(addresses):
            words = {
                address: word
                for address, word in words.items()
                if address[word.start() - 1] == "/" and suffix_of(address) in SHARD_SUFFIXES
            }
        if any(word["train"] for word in words.values()):
            found |= {address for address, word in words.items() if not word["train"]}
    return found


def train_splits(splits: Collection[str]) -> list[str]:
    """Of a dataset's splits: those named for training, or else all that are not named for testing."""
    words = {split: _SPLIT.search(split) for split in splits}
    named = [split for split, word in words.items() if word and word["train"]]
    return named or [split for split, word in words.items() if not word]


def unasked_test_files(path: str, names: Iterable[str]) -> set[str]:
    """Of the files that a source's path matches: those of a test split beside a train split, unless its pattern names
    such a split. Each subfolder may have splits of its own."""
    patterns = (part for part in path.split("/") if re.search(r"[*?\[]", part))
    if any(not word["train"] for part in patterns for word in _SPLIT.finditer(part)):
        return set()
    folders: dict[str, list[str]] = {}
    for name in names:
        folders.setdefault(name.partition("/")[0] if "/" in name else "", []).append(f"/{name}")
    groups = [[name for group in folders.values() for name in group], *(folders.values() if len(folders) > 1 else ())]
    return {name[1:] for name in find_test_splits(groups)}
