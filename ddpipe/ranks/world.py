"""The ranks of a job, as `launch`, torchrun or Slurm started them."""

import os
import resource
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import psutil
import torch
import torch.distributed as dist

from ddpipe.errors import UserError
from ddpipe.ranks.device import has_bf16, local_device
from ddpipe.ranks.launch import RENDEZVOUS, given_rank

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")
PATIENCE = timedelta(minutes=30)


class Team(NamedTuple):
    """Ranks with adjacent numbers, which hold one thing between them: a row, or a copy of the weights."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def trade(self, parts: torch.Tensor) -> torch.Tensor:
        """Part `r` goes to rank `r`, and what comes from there takes its place."""
        if self.size == 1:
            return parts
        received = parts.new_empty(parts.shape)
        dist.all_to_all_single(received, parts.contiguous(), group=self.group)
        return received

    def rows(self, count: int) -> range:
        """This rank's rows of a tensor. FSDP2 splits the first axis into equal runs."""
        each = -(-count // self.size)
        return range(count)[self.rank * each : (self.rank + 1) * each]


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    neighbours: tuple[int, ...] = (0,)
    """The ranks on this machine."""
    group: Any = None
    """For messages between hosts. It runs on gloo, so it never waits for a GPU."""
    _groups: dict[int, Any] = field(default_factory=dict, compare=False)

    def team(self, size: int) -> Team:
        """All ranks must ask for a new size together."""
        if 1 < size < self.size and size not in self._groups:
            self._groups[size] = dist.new_subgroups(size, timeout=PATIENCE)[0]
        return Team(self.rank % size, size, self._groups.get(size))

    def mesh(self, shard_group: int) -> "DeviceMesh":
        """For FSDP2, which shards along the last axis and replicates along one before it (HSDP). torch's own
        `init_device_mesh` would give its groups NCCL's default timeout, of 10 minutes."""
        from torch.distributed.device_mesh import DeviceMesh

        ranks = torch.arange(self.size).view(-1, shard_group)
        if shard_group == self.size:
            return DeviceMesh.from_group(cast(Any, dist.group.WORLD), self.device.type, mesh_dim_names=("shard",))
        groups = [dist.new_subgroups_by_enumeration(axis.tolist(), PATIENCE)[0] for axis in (ranks.T, ranks)]
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=("replicate", "shard"))

    def fastest_dtype(self) -> torch.dtype:
        """bf16 if every rank's device has it."""
        return torch.bfloat16 if all(self.gather(has_bf16(self.device))) else torch.float32

    @property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu"

    @property
    def memory(self) -> int:
        """The bytes that this rank can count on."""
        if self.device.type == "cuda":
            return int(torch.cuda.mem_get_info(self.device)[0] + torch.cuda.memory_reserved(self.device))
        share, limit = (
            psutil.virtual_memory().total // len(self.neighbours),
            resource.getrlimit(resource.RLIMIT_DATA)[0],
        )
        return int(
            share if limit == resource.RLIM_INFINITY else min(share, limit - psutil.Process().memory_info().data)
        )

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def any(self, flag: bool) -> bool:
        flags = torch.tensor([flag], dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(flags, group=self.group)
        return bool(flags)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails, all do, and with its cause."""
        outcome: Any
        try:
            outcome = work()
        except (UserError, OSError) as error:
            outcome = error
        except Exception as error:
            if self.size == 1:
                raise
            outcome = RuntimeError(f"rank {self.rank}: {error!r}")  # it may not survive pickling as it is
        outcomes = self.gather(outcome)
        for result in outcomes:
            if isinstance(result, Exception):
                raise result
        return outcomes

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 works while the others wait, and all get its result."""
        return self.each(lambda: work() if self.rank == 0 else cast(T, None))[0]


ALONE = World(torch.device("cpu"))


def host_group() -> Any:
    # The other ranks may wait here for as long as rank 0 takes to prepare a corpus.
    return dist.new_group(backend="gloo", timeout=timedelta(days=2))


@contextmanager
def join() -> Iterator[World]:
    rank, size, local_rank = given_rank() or (0, 1, 0)
    device = local_device(local_rank)
    if size == 1:
        yield World(device)
        return
    if RENDEZVOUS not in os.environ and not {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
        raise UserError(f"{size} ranks were started, but cannot meet; export MASTER_ADDR and MASTER_PORT")
    cuda = device.type == "cuda"
    dist.init_process_group(
        "nccl" if cuda else "gloo",
        os.environ.get(RENDEZVOUS, "env://"),
        timeout=PATIENCE,
        rank=rank,
        world_size=size,
        device_id=device if cuda else None,
    )
    group = host_group()
    hosts = World(device, rank, size, group=group).gather(socket.gethostname())
    world = World(device, rank, size, tuple(at for at in range(size) if hosts[at] == hosts[rank]), group)
    yield world
    # Not after a failure: the others may be inside a collective, and this would wait for them.
    world.gather(None)
    dist.destroy_process_group()
