"""Ids and keys, all made by hashing."""

from typing import Any

import orjson
import xxhash


def content_id(data: Any) -> str:
    """The id of a buffer of bytes."""
    return xxhash.xxh3_128_hexdigest(data)


def make_id(*parts: Any) -> str:
    """The id of JSON-like values, whatever the order of their keys."""
    return content_id(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS))


def make_key(*parts: Any) -> int:
    """A 64-bit key for shuffling. Unlike `seed + n`, neighbouring seeds share no keys."""
    return int(make_id(*parts)[:16], 16)
