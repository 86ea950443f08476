"""The collectives interface, and the two implementations that the core provides."""

from anyzero.hal.collectives.host_staged import HostStagedCollectives
from anyzero.hal.collectives.interface import (
    DONE,
    Call,
    Collectives,
    Group,
    Handle,
    Handles,
    Kind,
    Reduction,
    SharedBuffer,
    SharedMemory,
    Term,
    collective_timeout,
)
from anyzero.hal.collectives.torch_collectives import TorchCollectives

__all__ = [
    "DONE",
    "Call",
    "Collectives",
    "Group",
    "Handle",
    "Handles",
    "HostStagedCollectives",
    "Kind",
    "Reduction",
    "SharedBuffer",
    "SharedMemory",
    "Term",
    "TorchCollectives",
    "collective_timeout",
]
