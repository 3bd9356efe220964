"""The kinds of file in a store, and the dependencies between them.

An `Artifact` is a JSON record, and `Blobs` are the data files that records refer to. Each kind owns one folder, and an
artifact declares which files it needs and for how long it is worth keeping. `gc`, `verify`, the migration and the
cached map follow these declarations, and know no kind by name.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel

from ddpipe.recipe.ids import content_id
from ddpipe.store.files import DamagedError, Store
from ddpipe.store.lists import from_trees, to_trees
from ddpipe.store.upgrades import STORE_FORMAT, Json

_GENERATED_NAME = re.compile(r"(damaged/)?\w+/\.?([0-9a-f]{12}|[0-9a-f]{32}(-[0-9a-f]{32})?)\.(arrow|json|lz4|partial)")

KINDS: dict[str, "type[Artifact] | Blobs"] = {}
"""By folder. A kind is added when it is defined."""


def generated_files(store: Store, folder: str) -> dict[str, int]:
    """The sizes of a folder's files, by key. Users may keep their own files there, so only ddpipe's names count."""
    return {key: size for key, size in sorted(store.sizes(folder).items()) if _GENERATED_NAME.fullmatch(key)}


@dataclass(frozen=True)
class Blobs:
    """A folder of data files. `gc` keeps one for as long as it keeps an artifact that refers to it."""

    folder: str
    suffix: str
    content_addressed: bool = True
    """Whether a file is named by the hash of its bytes, which is what `verify` checks."""

    def __post_init__(self) -> None:
        KINDS[self.folder] = self

    def key_for(self, id: str) -> str:
        return f"{self.folder}/{id}{self.suffix}"

    def stored_files(self, store: Store) -> dict[str, int]:
        return generated_files(store, self.folder)

    def write(self, store: Store, data: Any) -> str:
        """Stores a buffer under its hash, and returns that id."""
        store.write(self.key_for(id := content_id(data)), data)
        return id

    def read(self, store: Store, id: str) -> bytes:
        if content_id(data := store.read(self.key_for(id))) != id:
            raise DamagedError(store.path(self.key_for(id)))
        return data


LIST_NODES = Blobs("lists", ".json")


class Dependency(NamedTuple):
    key: str
    size: int | None = None
    """If it is known, a file of another size counts as missing."""


class Artifact(BaseModel):
    """A stored record. It is written after the files that it needs."""

    folder_name: ClassVar[str]
    format_version: ClassVar[int] = STORE_FORMAT
    is_root: ClassVar[bool] = False
    """`gc` keeps every root, and all that can be reached from one."""
    rebuildable: ClassVar[bool] = True
    """Whether running a recipe again makes it again. No other artifact is ever moved or deleted automatically."""
    shared_lists: ClassVar[tuple[str, ...]] = ()
    """Fields that hold a list, or a dictionary of lists, most of which the next record of this kind repeats. They are
    stored as `store/lists.py` describes."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "folder_name" in vars(cls):
            KINDS[cls.folder_name] = cls

    def needs(self) -> Iterable[Dependency]:
        """The files without which this artifact cannot be used."""
        return ()

    def retains(self) -> Iterable[str]:
        """The keys of further files that `gc` keeps for it, although it can be used without them."""
        return ()

    def builds_on(self) -> Iterable[str]:
        """The keys of artifacts that it can be used without, but that later ones need and cannot rebuild. `gc` keeps
        them and `verify` misses them, with all that they need."""
        return ()

    def kept_with(self, id: str) -> Iterable[str] | None:
        """`gc` keeps this artifact while it keeps all these keys. With None, only if another artifact refers to it."""
        return None

    @classmethod
    def key_for(cls, id: str) -> str:
        return f"{cls.folder_name}/{id}.json"

    @classmethod
    def stored_files(cls, store: Store) -> dict[str, int]:
        return generated_files(store, cls.folder_name)

    @classmethod
    def expected_keys(cls, store: Store) -> set[str]:
        """The records that other files show should be there."""
        return set()

    @classmethod
    def load(cls, store: Store, id: str) -> Self:
        return cls.read(store, cls.key_for(id), [])

    @classmethod
    def read(cls, store: Store, key: str, node_keys: list[str]) -> Self:
        """Adds to `node_keys` the files that hold its shared lists, before it reads them."""

        def read_nodes(ids: list[str]) -> list[bytes]:
            node_keys.extend(map(LIST_NODES.key_for, ids))
            return store.each(lambda id: LIST_NODES.read(store, id), ids)

        def expand(body: Json) -> Json:
            return body | {name: from_trees(body[name], read_nodes) for name in cls.shared_lists if name in body}

        return store.load(key, cls, expand)

    @classmethod
    def find(cls, store: Store, id: str) -> Self | None:
        """None if it is missing or damaged."""
        with suppress(DamagedError):
            return cls.load(store, id)
        return None

    def save(self, store: Store, id: str | None = None) -> None:
        """An artifact that has a field `id` needs no other."""
        self.write(store, self.key_for(id or vars(self)["id"]))

    def write(self, store: Store, key: str) -> None:
        body, nodes = self.model_dump(mode="json"), dict[str, bytes]()
        body |= {name: to_trees(body[name], nodes) for name in self.shared_lists}
        store.each(lambda id: store.id_of(LIST_NODES.key_for(id)) == id or LIST_NODES.write(store, nodes[id]), nodes)
        store.write_record(key, self.format_version, body)


def kind_of(key: str) -> "type[Artifact] | Blobs":
    return KINDS[key.partition("/")[0]]


def find_artifact(store: Store, key: str, node_keys: list[str] | None = None) -> Artifact | None:
    """None for a blob, and for a record that is missing or damaged. `node_keys` is as for `Artifact.read`."""
    if not isinstance(kind := kind_of(key), Blobs):
        with suppress(DamagedError):
            return kind.read(store, key, [] if node_keys is None else node_keys)
    return None


def all_needs(store: Store, artifacts: Iterable[Artifact], history: bool = False) -> Iterator[Dependency]:
    """What these artifacts need, directly or through others, as far as the records can be read. Each is given once.
    With `history`, that includes what they build on."""
    pending, seen = list(artifacts), set[str]()
    while pending:
        holder = pending.pop()
        for dependency in (*holder.needs(), *map(Dependency, holder.builds_on() if history else ())):
            if dependency.key not in seen:
                seen.add(dependency.key)
                yield dependency
                if artifact := find_artifact(store, dependency.key, nodes := list[str]()):
                    pending.append(artifact)
                yield from map(Dependency, set(nodes) - seen)
                seen.update(nodes)


class Inventory:
    """Answers whether files exist from one listing of each folder, which is far quicker on S3 than asking for each."""

    def __init__(self, store: Store) -> None:
        self.store, self._folders = store, dict[str, dict[str, int]]()

    def size(self, key: str) -> int | None:
        if (folder := key.partition("/")[0]) not in self._folders:
            self._folders[folder] = self.store.sizes(folder)
        return self._folders[folder].get(key)


def all_present(dependencies: Iterable[Dependency], source: Store | Inventory) -> bool:
    return all((found := source.size(key)) is not None and size in (None, found) for key, size in dependencies)


def is_complete(store: Store, artifact: Artifact) -> bool:
    """Whether all that it needs is there, and every record of that can be read."""
    needs = list(all_needs(store, [artifact]))
    records = (key for key, _ in needs if not isinstance(kind_of(key), Blobs))
    return all_present(needs, Inventory(store)) and all(find_artifact(store, key) for key in records)
