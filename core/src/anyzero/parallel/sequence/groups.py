"""The groups of ranks that share sequences, for a script that cuts them itself."""

from typing import Any

import torch.distributed as dist

from anyzero.errors import ConfigError
from anyzero.mesh.axes import MeshShape
from anyzero.mesh.coordinator import Coordinator
from anyzero.mesh.mesh import Mesh, RankGroup, global_ranks_of
from anyzero.parallel.communication import Communicator
from anyzero.parallel.sequence.model import Convention


class SequenceGroups:
    """An `mpu` for `initialize`, with groups of consecutive ranks. Making one is collective."""

    def __init__(self, size: int, convention: Convention | None = None) -> None:
        """With a `convention`, `initialize` splits the transformers model that comes with it."""
        coordinator = Coordinator.of()
        if len(sizes := set(coordinator.exchange(size))) > 1:
            raise ConfigError(f"The ranks differ in sequence_parallel_size: {sorted(sizes)}.")
        if type(size) is not int or size < 1 or coordinator.size % size:
            raise ConfigError(
                f"sequence_parallel_size is {size!r}, which does not divide the job's "
                f"{coordinator.size} ranks. Change it, or the number of ranks."
            )
        self.convention = convention
        self.group = Mesh(MeshShape({"dp": coordinator.size // size, "sp": size})).group(["sp"])

    def get_sequence_parallel_group(self) -> Any:
        return self.group.process_group or dist.group.WORLD

    def get_sequence_parallel_world_size(self) -> int:
        return self.group.size

    def get_sequence_parallel_rank(self) -> int:
        return self.group.rank

    def get_sequence_data_parallel_group(self) -> Any:
        """The ranks that ZeRO shards over, which are all."""
        return dist.group.WORLD

    def get_sequence_data_parallel_world_size(self) -> int:
        return dist.get_world_size()

    def get_sequence_data_parallel_rank(self) -> int:
        return dist.get_rank()


def communicator_of(process_group: Any) -> Communicator:
    """For a group that the script has made. Collective."""
    members = tuple(global_ranks_of(process_group))
    return Communicator(RankGroup(("sp",), members, dist.get_rank(process_group), process_group))
