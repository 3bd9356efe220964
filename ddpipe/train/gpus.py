"""The memory, throughput and interconnect of the GPUs that the estimates know."""

import re
from typing import NamedTuple

from ddpipe.errors import UserError


class Gpu(NamedTuple):
    name: str
    memory: float
    """The bytes that torch can use."""
    flops: float
    """The data sheet's dense bf16 FLOP/s."""
    fp32_flops: float
    link: float
    """Bytes a second to other GPUs in its node, one way: assumed to be three quarters of NVLink's or PCIe's."""
    dense: float = 0.70
    attention: float = 0.26
    """The fractions of `flops` that wide blocks and attention reach, fitted to published runs. These are an A100's."""
    bridge: float | None = None
    """As `link`, within a pair of cards that are sold with an NVLink bridge."""
    node: int = 8
    """The GPUs in one node."""
    cuda: bool = True
    itemsize: int = 2
    """The bytes of an activation."""

    @property
    def room(self) -> float:
        """The memory for tensors. The rest is for workspaces and for fragmentation, which is worse under malloc."""
        return self.memory * (0.9 if self.cuda else 0.6)

    def link_among(self, gpus: int) -> float:
        """The bandwidth within a group of this many adjacent GPUs in one node."""
        return self.bridge if self.bridge and gpus <= 2 else self.link

    def in_fp32(self) -> "Gpu":
        return self._replace(flops=self.fp32_flops, itemsize=4)


GIB = 2**30
_HOPPER = 0.58, 0.17
_PCIE_4, _PCIE_5 = 24e9, 48e9
GPUS = {
    "a100": Gpu("A100", 78 * GIB, 312e12, 19.5e12, 225e9),
    "a100-40gb": Gpu("A100 40GB", 38 * GIB, 312e12, 19.5e12, 225e9),
    "a100-pcie": Gpu("A100 PCIe", 78 * GIB, 312e12, 19.5e12, _PCIE_4),
    "a100-pcie-40gb": Gpu("A100 PCIe 40GB", 38 * GIB, 312e12, 19.5e12, _PCIE_4),
    "h100": Gpu("H100", 78 * GIB, 989e12, 67e12, 340e9, *_HOPPER),
    "h100-pcie": Gpu("H100 PCIe", 78 * GIB, 756e12, 51e12, _PCIE_5, *_HOPPER),
    "h100-nvl": Gpu("H100 NVL", 91 * GIB, 835e12, 60e12, _PCIE_5, *_HOPPER, bridge=225e9),
    "h200": Gpu("H200", 138 * GIB, 989e12, 67e12, 340e9, *_HOPPER),
    "h200-nvl": Gpu("H200 NVL", 138 * GIB, 835e12, 60e12, _PCIE_5, *_HOPPER, bridge=340e9),
    "b200": Gpu("B200", 176 * GIB, 2250e12, 75e12, 675e9, *_HOPPER),
    "gb200": Gpu("GB200", 182 * GIB, 2500e12, 80e12, 675e9, *_HOPPER),
    "l40s": Gpu("L40S", 43 * GIB, 362e12, 91.6e12, _PCIE_4, *_HOPPER),
    "rtx-4090": Gpu("RTX 4090", 23 * GIB, 165e12, 82.6e12, _PCIE_4),
}
UNKNOWN = GPUS["a100-pcie"]
"""Stands in for other GPUs. Assuming a link that they lack would shard weights where replicating them is faster."""
CPU = Gpu("cpu", 0, 4e11, 1e11, 1e9, cuda=False)
"""Its throughputs serve only to rank one parallelism plan against another."""
NETWORK = 37e9
"""Bytes a second from each GPU to other nodes: an assumed three quarters of 400 Gbit/s."""
HOST_LINK = _PCIE_4
"""Bytes a second between a GPU and pinned host memory. Newer links are faster, but GPUs often share one."""


def recognise(device_name: str) -> Gpu | None:
    """Finds a GPU by the name that the driver or a user gives it, such as `NVIDIA A100-SXM4-40GB` or `rtx4090`."""
    words = set(re.split(r"[\W_]+", re.sub(r"(rtx)?\W*4090", " rtx 4090", device_name.lower())))
    known = [key for key in GPUS if set(key.split("-")) <= words]
    return GPUS[max(known, key=len)] if known else None


def gpu_named(name: str) -> Gpu:
    if not (gpu := recognise(name)):
        raise UserError(f"--gpu {name}: no such GPU is known; use {', '.join(GPUS)}")
    return gpu
