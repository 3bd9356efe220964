"""Sharing work out among ranks: those of torchrun, or ranks started here."""

import os
import pickle
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.multiprocessing.spawn import ProcessException, start_processes

from ddpipe.errors import UserError

Item = TypeVar("Item")

# Ranks meet only when a task ends, which may be long after the quickest one got there.
PATIENCE = timedelta(hours=12)


def rank_and_count() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def gathered(items: list[Item]) -> list[Item]:
    """The items of all ranks."""
    lists = [items] * rank_and_count()[1]
    if len(lists) > 1:
        distributed.all_gather_object(lists, items)
    return [item for some in lists for item in some]


def on_ranks(work: Callable[[torch.device], Item], count: int | None) -> Item | None:
    """Run `work` on each rank, by default one for each GPU. Gives rank 0's result, and None elsewhere."""
    if "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        distributed.init_process_group("gloo", timeout=PATIENCE)
        try:
            result = work(_device(int(os.environ.get("LOCAL_RANK", 0))))
            return None if distributed.get_rank() else result
        finally:
            distributed.destroy_process_group()
    count = count or max(1, torch.cuda.device_count())
    if count == 1:
        return work(_device(0))
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            start_processes(_rank, (count, work, folder), count)
        except ProcessException:
            # The others fail too, for want of their peer. The mistake is what the user needs to see.
            for mistake in folder.glob("mistake-*"):
                raise UserError(mistake.read_text(encoding="utf-8")) from None
            raise
        first: Item = pickle.loads((folder / "result").read_bytes())
        return first


def _rank(rank: int, count: int, work: Callable[[torch.device], Any], folder: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(max(1, torch.get_num_threads() // count))
    meeting = f"file://{folder / 'meeting'}"
    distributed.init_process_group("gloo", meeting, PATIENCE, world_size=count, rank=rank)
    try:
        result = work(_device(rank))
    except (UserError, OSError) as error:
        (folder / f"draft-{rank}").write_text(str(error), encoding="utf-8")
        (folder / f"draft-{rank}").rename(folder / f"mistake-{rank}")
        raise
    if not rank:
        (folder / "result").write_bytes(pickle.dumps(result))
    distributed.destroy_process_group()


def _device(local_rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if local_rank >= (gpus := torch.cuda.device_count()):
        raise UserError(f"there are more ranks than the {gpus} GPUs of this machine; lower --nproc")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
