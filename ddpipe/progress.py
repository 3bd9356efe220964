from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""Told a stage's name, how much of it is done, and its total."""


def silent(stage: str, done: int, total: int) -> None:
    """Progress that nobody watches."""
