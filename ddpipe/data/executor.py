"""How every stage of preparation runs: a map over Dask that builds only the artifacts that are not stored yet."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from ddpipe.data.progress import Item, Mapper, Progress, Result
from ddpipe.store.artifacts import Artifact, Inventory, all_present
from ddpipe.store.files import Store

Built = TypeVar("Built", bound=Artifact)


class Cached(NamedTuple, Generic[Item, Built]):
    number: int
    item: Item
    artifact: Built
    built: bool
    """False if it was already stored."""


@dataclass(frozen=True)
class Builder(Generic[Item, Built]):
    """How to get the artifact of one item. It is sent to the workers."""

    kind: type[Built]
    id_of: Callable[[Item], str | None]
    """None if the id is known only after `resolve`."""
    build: Callable[[Item], Built]
    resolve: Callable[[Item], Item] | None = None
    """Completes an item on the worker, where its id takes reading its files."""
    usable: Callable[[Built, Store | Inventory], bool] | None = None
    """A further condition on a stored artifact."""

    def find(self, store: Store, files: Store | Inventory, item: Item) -> Built | None:
        id = self.id_of(item)
        found = self.kind.find(store, id) if id else None
        whole = found is not None and all_present(found.needs(), files)
        return found if found is not None and whole and (not self.usable or self.usable(found, files)) else None

    def find_or_build(self, store: Store, item: Item) -> tuple[Item, Built, bool]:
        item = self.resolve(item) if self.resolve else item
        if (found := self.find(store, store, item)) is not None:
            return item, found, False
        artifact = self.build(item)
        artifact.save(store, self.id_of(item))
        return item, artifact, True


@dataclass(frozen=True)
class Executor:
    """What a stage needs from its caller: the store, somewhere to run its work, and someone to tell of its progress."""

    store: Store
    cluster: Mapper
    progress: Progress

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], seconds: float, stage: str | None = None
    ) -> list[Result]:
        """The results in the items' order. `seconds` estimates all the work on one core."""
        results: dict[int, Result] = {}
        for number, result in self.cluster.map(work, items, seconds):
            results[number] = result
            if stage:
                self.progress(stage, len(results), len(items))
        return [results[number] for number in range(len(items))]

    def cached(self, kind: type[Built], id: str, build: Callable[[], Built]) -> Built:
        """One artifact, which this process builds unless it is stored."""
        builder: Builder[None, Built] = Builder(kind, lambda _: id, lambda _: build())
        if (found := builder.find(self.store, Inventory(self.store), None)) is not None:
            return found
        artifact = build()
        artifact.save(self.store, id)
        return artifact

    def cached_map(
        self, stage: str, builder: Builder[Item, Built], items: Sequence[Item], seconds: Callable[[Item], float]
    ) -> list[Built]:
        """Each item's artifact, in the items' order. `seconds` estimates an item's work on one core."""
        results = sorted(self.as_completed(stage, builder, items, seconds), key=lambda result: result.number)
        return [result.artifact for result in results]

    def as_completed(
        self, stage: str, builder: Builder[Item, Built], items: Sequence[Item], seconds: Callable[[Item], float]
    ) -> Iterator[Cached[Item, Built]]:
        """The same as they come: first the stored artifacts, then those that the workers build. Each worker saves its
        own, so a job that is killed loses only the items under way."""
        stored = self.store.each(partial(builder.find, self.store, Inventory(self.store)), items)
        yield from (Cached(number, items[number], found, False) for number, found in enumerate(stored) if found)
        # The largest go first, so that no worker is left alone with one at the end.
        costs = {number: seconds(items[number]) for number, found in enumerate(stored) if not found}
        missing, work = sorted(costs, key=lambda number: -costs[number]), partial(builder.find_or_build, self.store)
        self.progress(stage, done := len(items) - len(missing), len(items))
        for at, result in self.cluster.map(work, [items[number] for number in missing], sum(costs.values())):
            yield Cached(missing[at], *result)
            self.progress(stage, done := done + 1, len(items))
