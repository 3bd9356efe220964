"""What a stage needs from its caller: somewhere to run its work, and someone to tell."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

Progress = Callable[[str, int, int], None]
"""Told a stage's name, how much of it is done, and its total."""


def silent(stage: str, done: int, total: int) -> None:
    """Progress that nobody watches."""


class Mapper(Protocol):
    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], seconds: float
    ) -> Iterator[tuple[int, Result]]:
        """Each item's number and result, as they finish. `seconds` estimates the work on one core."""
