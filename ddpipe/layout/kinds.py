"""The kinds of layout. Everything that sets one apart from the others is in its entry of `KINDS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ddpipe.data.shard import Shard
from ddpipe.layout import neighbours
from ddpipe.layout.decompose import decompose, shuffled_offsets, spread
from ddpipe.layout.documents import Candidates
from ddpipe.layout.pack import Packing, best_fit, concat_and_chunk, concat_in_two_stages, pack_remainders
from ddpipe.layout.shuffling import mix
from ddpipe.recipe.ids import make_key
from ddpipe.recipe.schedule import LayoutSettings, Window
from ddpipe.store.arrow import Array
from ddpipe.store.files import Store


@dataclass(frozen=True)
class IndexSettings:
    """All that decides an index, besides its shards and their exclusions."""

    kind: str
    lengths: list[int]
    spread: bool
    remainders: bool
    """Whether the shortest bucket has packed rows of remainders too."""
    seed: int | None
    """None where nothing is drawn, so that all seeds share the index."""

    @classmethod
    def of(cls, settings: LayoutSettings, seed: int) -> "IndexSettings":
        spread = not settings.packed and settings.long_documents == "spread"
        seeded = spread or KINDS[settings.kind].seeded
        fields = settings.kind, settings.lengths, spread, settings.keeps_remainders, seed if seeded else None
        return TwoStages(*fields, settings.short_stage.share) if settings.short_stage else cls(*fields)

    @property
    def key(self) -> np.uint64:
        return np.uint64(make_key("layout", self.seed))


@dataclass(frozen=True)
class TwoStages(IndexSettings):
    short_share: float
    """The share of the tokens that goes into rows of the first length."""


class Tokens(NamedTuple):
    """Where a group's tokens are, for an order that reads them."""

    store: Store
    shards: Sequence[Shard]
    width: int
    """The bytes of a token id."""


def _as_stored(documents: Candidates, settings: IndexSettings, tokens: Tokens) -> Array:
    return np.arange(len(documents.sizes))


def _shuffled(documents: Candidates, settings: IndexSettings, tokens: Tokens) -> Array:
    """The position goes into the key too, or exact duplicates would always be neighbours."""
    positions = np.arange(len(documents.sizes), dtype=np.uint64)
    return np.argsort(mix(mix(positions ^ settings.key) + documents.hashes), kind="stable")


def _by_similarity(documents: Candidates, settings: IndexSettings, tokens: Tokens) -> Array:
    where = documents.shard, documents.starts, documents.sizes
    return neighbours.similar_order(tokens.store, tokens.shards, f"<u{tokens.width}", *where)


def _decomposed(documents: Candidates, settings: IndexSettings) -> Packing:
    # With a document's number in the upper bits of its start, a piece's start has its offset in the lower ones.
    starts, sizes, lengths = np.arange(len(documents.sizes)) << 32, documents.sizes, settings.lengths
    keys = mix(documents.hashes ^ settings.key) if settings.spread else None
    pieces = decompose(starts, sizes, lengths) if keys is None else spread(starts, sizes, lengths, keys)
    found = np.concatenate([pieces[length] for length in lengths])
    piece_lengths = np.repeat(lengths, [len(pieces[length]) for length in lengths])
    cut = Packing(np.arange(len(found)), found >> 32, found & 0xFFFFFFFF, piece_lengths)
    return _with_remainders(cut, documents, lengths[0]) if settings.remainders else cut


def _with_remainders(pieces: Packing, documents: Candidates, shortest: int) -> Packing:
    """Puts rows of packed remainders before the pieces, and shuffles each document's pieces and remainder.

    A longer document's remainder may be cut, to keep padding near 0.5%. A document that is all remainder stays whole.
    """
    remainders = documents.sizes & (shortest - 1)
    owners = np.flatnonzero(remainders)
    sizes, remainders = documents.sizes[owners], remainders[owners]
    row, number, offset, length = pack_remainders(remainders, sizes > shortest, shortest, documents.sizes.sum() // 200)
    packed, rows = (row, owners[number], (sizes - remainders)[number] + offset, length), row.max(initial=-1) + 1
    spans = Packing(*map(np.concatenate, zip(packed, pieces._replace(row=pieces.row + rows), strict=True)))
    return spans._replace(offset=shuffled_offsets(spans.document, spans.offset, spans.length, documents.hashes))


def _concatenated(documents: Candidates, settings: IndexSettings) -> Packing:
    if isinstance(settings, TwoStages):
        return concat_in_two_stages(documents.sizes, settings.lengths[0], settings.lengths[1], settings.short_share)
    return concat_and_chunk(documents.sizes, settings.lengths[0])


def _best_fitting(documents: Candidates, settings: IndexSettings) -> Packing:
    return best_fit(documents.sizes, settings.lengths[0])


@dataclass(frozen=True)
class LayoutKind:
    order: Callable[[Candidates, IndexSettings, Tokens], Array]
    """The documents' numbers, in the order to cut them in. Any that it omits count as duplicates."""
    cut: Callable[[Candidates, IndexSettings], Packing]
    """From documents in that order to the spans of each row."""
    packed: bool = True
    """Whether rows are filled with the documents of many shards. Otherwise there is a bucket for each
    length, and only rows of remainders have several spans."""
    seeded: bool = True
    """Whether the order depends on the recipe's seed."""
    masked: bool = False
    """The default of `layout.mask`."""
    padded: bool = False
    """Whether a row may end in padding."""
    window: Window | None = None
    """The default of `layout.window`."""
    reproducible: bool = True
    """Whether every machine builds the same index."""
    check_installed: Callable[[], None] = lambda: None
    documents_per_second: float = 5e6
    """On one core. It decides whether indexing is worth starting Dask."""


KINDS = {
    "decompose": LayoutKind(_as_stored, _decomposed, packed=False, seeded=False),
    "concat": LayoutKind(_shuffled, _concatenated),
    "best-fit": LayoutKind(_shuffled, _best_fitting, masked=True, padded=True),
    "skyladder": LayoutKind(_shuffled, _concatenated, masked=True, window=Window()),
    "iclm": LayoutKind(
        _by_similarity,
        _concatenated,
        seeded=False,
        reproducible=False,  # embeddings may round differently
        check_installed=neighbours.check_installed,
        documents_per_second=2e3,
    ),
}


def is_masked(settings: LayoutSettings) -> bool:
    return KINDS[settings.kind].masked if settings.mask is None else settings.mask


def window_of(settings: LayoutSettings) -> Window | None:
    return settings.window or KINDS[settings.kind].window
