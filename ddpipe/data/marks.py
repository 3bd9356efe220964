"""Marks on some of a snapshot's documents, which a layout then leaves out. They change no shard."""

import numpy as np
from pydantic import BaseModel

from ddpipe.recipe.ids import content_id
from ddpipe.store.arrow import Array, column, deserialize, serialize, view
from ddpipe.store.files import DamagedError, Store

FOLDER = "marks"


class Marked(BaseModel):
    """Some documents of one shard."""

    file: str
    """The id of the file that lists their rows."""
    documents: int
    tokens: int

    @classmethod
    def write(cls, store: Store, rows: Array, lengths: Array) -> "Marked":
        data = serialize({"row": column(rows.astype(np.uint32))})
        store.write(f"{FOLDER}/{content_id(data)}.arrow", data)
        return cls(file=content_id(data), documents=len(rows), tokens=int(lengths.sum()))

    @property
    def key(self) -> str:
        return f"{FOLDER}/{self.file}.arrow"


class Marks(BaseModel):
    of: list[str] = []
    """The shards that they were found in. `gc` keeps them while it keeps those."""
    shards: dict[int, list[Marked]] = {}
    """By the shard's number, since one shard may stand in a snapshot twice."""

    @property
    def every(self) -> list[Marked]:
        return [own for marked in self.shards.values() for own in marked]

    @property
    def documents(self) -> int:
        return sum(own.documents for own in self.every)

    @property
    def tokens(self) -> int:
        return sum(own.tokens for own in self.every)

    def files(self, shard: int) -> list[str]:
        return [own.file for own in self.shards.get(shard, ())]


def read_marks(store: Store, files: list[str], documents: int) -> Array:
    """Whether each of a shard's documents is marked."""
    marked = np.zeros(documents, bool)
    for id in files:
        if content_id(data := store.read(key := f"{FOLDER}/{id}.arrow")) != id:
            raise DamagedError(store.path(key))
        marked[view(deserialize(data, store.path(key))["row"])] = True
    return marked
