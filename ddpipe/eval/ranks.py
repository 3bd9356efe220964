"""Sharing work out among ranks."""

from torch import distributed


def rank_and_count() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
