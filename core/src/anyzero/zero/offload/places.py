"""Which place each of a flat's shards is kept in."""

from enum import Enum
from typing import NamedTuple


class Place(Enum):
    """Where a shard is kept. The values are those of the config's `device` keys."""

    DEVICE = "none"
    HOST = "cpu"
    DISK = "nvme"


class Places(NamedTuple):
    """Where a flat's weights are kept, and where its optimizer state is."""

    weights: Place = Place.DEVICE
    optimizer: Place = Place.DEVICE
    """Also that of the gradient's shard, where it is not part of a whole gradient."""

    def can_share_master(self, device_is_host: bool) -> bool:
        """Whether fp32 weights can be their own master, at no cost to the step."""
        in_host_memory = self.weights is (Place.DEVICE if device_is_host else Place.HOST)
        return self.weights is self.optimizer or (in_host_memory and self.optimizer is Place.DISK)
