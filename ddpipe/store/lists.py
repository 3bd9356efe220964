"""Stores a record's long lists as Merkle trees, so that records which differ in a few items share the rest.

A hash of an item decides whether a node ends after it. So the nodes depend only on the list, and an item that is added
anywhere changes one node on each level. Each night's snapshot then costs a few nodes, not a copy of all earlier ones.
"""

from collections.abc import Callable, Iterator
from typing import Any

import orjson

from ddpipe.recipe.ids import content_id, make_key

FAN_OUT = 16
"""The average number of items in a node."""
_TREE = "$nodes"

Nodes = Callable[[list[Any]], list[bytes]]
"""Reads nodes by their ids."""


def to_trees(value: Any, nodes: dict[str, bytes]) -> Any:
    """Takes a JSON list, or a dictionary of lists, and puts its trees' nodes into `nodes`. A short list stays as is."""
    if isinstance(value, dict):
        return {name: to_trees(items, nodes) for name, items in value.items()}
    depth = 0
    while len(value) > FAN_OUT:
        level = [orjson.dumps(items) for items in _cut(value, depth)]
        value, depth = list(map(content_id, level)), depth + 1
        nodes.update(zip(value, level, strict=True))
    return {_TREE: value, "depth": depth} if depth else value


def _cut(items: list[Any], depth: int) -> Iterator[list[Any]]:
    """A node has two items at least, so that each level is shorter than the one below it."""
    start = 0
    for end, item in enumerate(items, 1):
        if end == len(items) or (end - start > 1 and make_key(item, depth) % FAN_OUT == 0):
            yield items[start:end]
            start = end


def from_trees(value: Any, read: Nodes) -> Any:
    if not isinstance(value, dict):
        return value
    if _TREE not in value:
        return {name: from_trees(items, read) for name, items in value.items()}
    items = value[_TREE]
    for _ in range(value["depth"]):
        items = [item for node in read(items) for item in orjson.loads(node)]
    return items
