"""The interfaces through which a stage reports its progress and runs its work on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the amount done and the total."""


def silent(stage: str, done: int, total: int) -> None:
    """Reports no progress."""


class Mapper(Protocol):
    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], seconds: float
    ) -> Iterator[tuple[int, Result]]:
        """Yields each item's number and result as it finishes. `seconds` estimates all the work on one core."""
