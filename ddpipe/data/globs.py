"""Matches paths against globs, where there is no file system to ask."""

import fnmatch
import re

_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def glob_regex(pattern: str, brackets: bool = True) -> str:
    """With `brackets`, `[0-3]` is a set of characters, and also matches itself.

    fsspec's `glob_translate` would refuse patterns such as `**.jsonl`, which are valid here.
    """
    pieces = re.split(r"(\*\*/?|\*|\?" + r"|\[!?[^/][^\]/]*\]" * brackets + ")", pattern)
    return "".join(
        _WILDCARDS.get(piece) or f"({re.escape(piece)}|{fnmatch.translate(piece)[:-2]})" if at % 2 else re.escape(piece)
        for at, piece in enumerate(pieces)
    )
