"""Divides a corpus that is continued each night into work units by when its text arrived.

Ordinarily small files share a unit, and a file is cut only every 64 MiB. A night's few records would then store their
unit's old text again, and that night's run would keep the copy. So here, small files that arrive together get units of
their own, and a file of lines that grows is cut where it used to end. The documents are the same either way.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

from ddpipe.data.readers.records import Part
from ddpipe.data.units import TINY_BYTES, Memo, Unit, make_units, splits_at_lines
from ddpipe.recipe.data import Source
from ddpipe.recipe.ids import make_id
from ddpipe.store.files import Store


class Arrivals(Memo):
    """By file name. Losing it costs only storing some text once more."""

    folder_name: ClassVar[str] = "arrivals"

    nights: dict[str, int] = {}
    """The number of the listing that first had it, from 0."""
    sizes: dict[str, list[int]] = {}
    """Those that it has grown through, and last its present one."""


def by_arrival(units: list[Unit], store: Store) -> list[Unit]:
    sources = itertools.groupby(units, lambda unit: unit.source)
    return [unit for source, some in sources for unit in _of_source(source, list(some), store)]


def _of_source(source: Source, units: list[Unit], store: Store) -> Iterator[Unit]:
    id = make_id(source.path, source.name)
    earlier, now = Arrivals.find(store, id) or Arrivals(), Arrivals()
    tonight = max(earlier.nights.values(), default=-1) + 1
    for file in (part.file for unit in units for part in unit.parts):
        now.nights[file.name] = earlier.nights.get(file.name, tonight)
        now.sizes[file.name] = [*(size for size in earlier.sizes.get(file.name, ()) if 0 < size < file.size), file.size]
    if now != earlier:
        now.save(store, id)

    later: dict[int, list[Part]] = {}
    for unit in units:
        first_night = []
        for part in unit.parts:
            if len(sizes := now.sizes[part.file.name]) > 1 and splits_at_lines(part, source):
                start, end = part.bytes or (0, part.file.size)
                cuts = [start, *(size for size in sizes if start < size < end), end]
                yield from (Unit(source, (replace(part, bytes=span),)) for span in itertools.pairwise(cuts))
            elif (night := now.nights[part.file.name]) and part.file.size < TINY_BYTES:
                later.setdefault(night, []).append(part)
            else:
                first_night.append(part)
        if first_night:
            yield Unit(source, tuple(first_night))
    for night in sorted(later):
        yield from make_units(source, later[night], store)
