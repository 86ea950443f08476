"""A mesh's process groups under the names by which scripts ask for them."""

import weakref
from typing import Any

import torch.distributed as dist

from anyzero.errors import AnyzeroError
from anyzero.hal.collectives import Group
from anyzero.mesh.axes import DATA_AXES, SHARD_AXES, MeshShape
from anyzero.mesh.mesh import Mesh

_AXES = {
    "data": DATA_AXES,
    "sequence": ("sp",),
    "sequence_data": SHARD_AXES,
    "tensor": ("tp",),
    "pipeline": ("pp",),
    "model": ("pp", "tp"),
    "expert": ("ep",),
    "expert_data": ("expert_dp",),
}
_SPLITTING_KINDS = ("sequence", "tensor", "pipeline", "model", "expert")
_DATA_KINDS = ("data", "sequence_data")


class NamedGroups:
    """This rank's group of each kind, such as `"tensor"`. Any rank may ask for one by itself."""

    def __init__(self, shape: MeshShape, rank: int, mpu: Any = None) -> None:
        self.shape, self._rank = shape, rank
        self.mpu = mpu
        """The one that the script gave `initialize`."""
        self.made: dict[str, Group] = {}

    def size(self, kind: str) -> int:
        return self.shape.size_of(_AXES[kind])

    def rank(self, kind: str) -> int:
        return self.shape.index_along(_AXES[kind], self._rank)

    def group(self, kind: str) -> Any:
        if kind not in self.made:
            raise AnyzeroError(
                f"There is no {kind} parallel group, since the mesh is {self.shape}. "
                "Ask for it after an initialize that splits the model in that way."
            )
        return self.made[kind] or dist.group.WORLD


_of_mesh = weakref.WeakKeyDictionary[Mesh, NamedGroups]()
_latest = weakref.WeakKeyDictionary[Any, NamedGroups]()
"""By the default process group, so that it ends with the job."""


def name_groups(mesh: Mesh, mpu: Any = None) -> None:
    """Make the groups now, since a rank could not make one by itself later. Collective."""
    groups = _of_mesh[mesh] = NamedGroups(mesh.shape, mesh.rank, mpu)
    splitting = [kind for kind in _SPLITTING_KINDS if groups.size(kind) > 1]
    for kind in (*_DATA_KINDS, *splitting, *["expert_data"] * ("expert" in splitting)):
        groups.made[kind] = mesh.group(_AXES[kind]).process_group
    if splitting:
        _latest[dist.group.WORLD] = groups


def groups_of_mesh(mesh: Mesh) -> NamedGroups:
    return _of_mesh[mesh]


def latest_groups() -> NamedGroups:
    """Those of the last model that was split. Until there is one, all ranks are data ranks."""
    if not dist.is_initialized():
        return NamedGroups(MeshShape.data_parallel(1), 0)
    if (groups := _latest.get(dist.group.WORLD)) is None:
        groups = NamedGroups(MeshShape.data_parallel(dist.get_world_size()), dist.get_rank())
        groups.made = dict.fromkeys(_DATA_KINDS)
    return groups
