"""Collectives over flat tensors, and the process group that they run on."""

from anyzero.comm.collectives import DONE, Call, Collectives, Group, Handle, Kind, Reduction
from anyzero.comm.host_staged import HostStagedCollectives
from anyzero.comm.process_group import collective_timeout, init_distributed
from anyzero.comm.torch_collectives import TorchCollectives

__all__ = [
    "DONE",
    "Call",
    "Collectives",
    "Group",
    "Handle",
    "HostStagedCollectives",
    "Kind",
    "Reduction",
    "TorchCollectives",
    "collective_timeout",
    "init_distributed",
]
