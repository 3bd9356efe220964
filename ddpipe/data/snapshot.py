"""Snapshots: the shards that make up a corpus at one moment."""

from typing import Self

from pydantic import BaseModel

from ddpipe.data.shard import Shard
from ddpipe.data.tokenizer import TokenizerSpec
from ddpipe.ids import make_id
from ddpipe.storage import Store


class Snapshot(BaseModel):
    id: str
    tokenizer: TokenizerSpec
    sources: dict[str, list[Shard]]
    """In order of name."""

    @classmethod
    def of(cls, tokenizer: TokenizerSpec, sources: dict[str, list[Shard]]) -> Self:
        sources = dict(sorted(sources.items()))
        shards = {name: [(shard.id, shard.place_base) for shard in held] for name, held in sources.items()}
        return cls(id=make_id(tokenizer.model_dump(), shards), tokenizer=tokenizer, sources=sources)

    @classmethod
    def load(cls, store: Store, id: str) -> Self:
        return store.load(f"snapshots/{id}.json", cls)

    def save(self, store: Store) -> None:
        store.save(f"snapshots/{self.id}.json", self)

    @property
    def shards(self) -> list[Shard]:
        """Layouts refer to shards by their number in this list."""
        return [shard for held in self.sources.values() for shard in held]

    @property
    def shard_sources(self) -> list[str]:
        return [name for name, held in self.sources.items() for _ in held]

    @property
    def documents(self) -> int:
        return sum(shard.documents for shard in self.shards)

    @property
    def tokens(self) -> int:
        return sum(shard.tokens for shard in self.shards)


class Head(BaseModel):
    """A corpus's latest snapshot, which `gc` keeps even if no run uses it."""

    snapshot: str
