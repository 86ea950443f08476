"""The axes of a mesh, and the arithmetic of ranks along them. Nothing here communicates."""

import math
from collections.abc import Collection, Mapping

from anyzero.errors import ConfigError

AXES = ("pp", "dp_replicate", "dp_shard", "sp", "tp")
"""Pipeline stages, the two data axes, parts of a sequence, and parts of a layer's tensors."""
DATA_AXES = ("dp_replicate", "dp_shard")
"""Ranks along these train on different samples."""
SHARD_AXES = (*DATA_AXES, "sp")
"""Ranks along these run the same weights on different tokens, so ZeRO shards over them."""
EXPERT_AXES = ("expert_dp", "ep")
"""A second grid over the ranks of the shard axes: the same experts, and different ones."""
EXPERT_GRID = ("pp", *EXPERT_AXES, "tp")
"""All the axes, as experts see them."""


class MeshShape:
    """The size of each axis. Ranks fill the axes as an array is filled, the last axis fastest."""

    def __init__(
        self, sizes: Mapping[str, int], names: Mapping[str, tuple[str, ...]] | None = None
    ) -> None:
        """`sizes` has the outermost axis first. `names` gives the axes that each name means.

        `ep` adds no ranks. It divides those of the shard axes.
        """
        self._description, self._experts = describe(sizes), sizes.get("ep", 1)
        self._sizes = {"dp_shard" if a == "dp" else a: n for a, n in sizes.items() if a != "ep"}
        self._names = {"dp": DATA_AXES, **{a: (a,) for a in (*AXES, "ep")}, **(names or {})}
        self.size = math.prod(self._sizes.values())
        self._expert_sizes = _expert_grid(self._sizes, self._experts)

    @staticmethod
    def data_parallel(ranks: int) -> "MeshShape":
        return MeshShape({"dp": ranks})

    @staticmethod
    def from_sizes(sizes: Mapping[str, int], ranks: int) -> "MeshShape":
        """The shape that a user has named, if it suits that many ranks."""
        given = describe(sizes)
        if unknown := [name for name in sizes if name not in ("dp", *AXES, "ep")]:
            raise ConfigError(
                f"The mesh is {given}, but there is no axis {unknown[0]!r}. "
                f"Name its axes from dp, {', '.join(AXES)}, ep."
            )
        if "dp" in sizes and not set(DATA_AXES).isdisjoint(sizes):
            raise ConfigError(f"The mesh is {given}. Give either dp, or dp_replicate and dp_shard.")
        if not all(type(size) is int and size > 0 for size in sizes.values()):
            raise ConfigError(f"The mesh is {given}. Give each axis a whole size of 1 or more.")
        shape = MeshShape(sizes)
        if shape.size != ranks:
            raise ConfigError(
                f"The mesh is {given}, which makes {shape.size} ranks, but the job has {ranks}. "
                "Change the sizes or the number of ranks, or pass the mesh's process_group too."
            )
        if (sharing := shape.size_of(SHARD_AXES)) % sizes.get("ep", 1):
            raise ConfigError(
                f"The mesh is {given}, but experts are divided among the {sharing} data and "
                "sequence ranks. Make expert_parallel.autoep_size, or MoE's ep_size, a divisor of "
                f"{sharing}."
            )
        if "ep" in sizes and not _are_neighbours(shape._sizes, SHARD_AXES):
            raise ConfigError(f"The mesh is {given}. With ep, put sp beside the data axes.")
        return shape

    def with_replicas(self, replicas: int) -> "MeshShape":
        """This shape, which has one data axis, with that axis divided into the two."""
        sizes: dict[str, int] = {}
        for axis, size in self._sizes.items():
            if axis == "dp_shard":
                sizes |= {"dp_replicate": replicas, "dp_shard": size // replicas}
            elif axis != "dp_replicate":
                sizes[axis] = size
        if self._experts > 1:
            sizes["ep"] = self._experts
        # The user's names keep meaning the ranks that they meant.
        return MeshShape(sizes, {"dp_replicate": (), "dp_shard": DATA_AXES})

    def axes_named(self, names: Collection[str]) -> tuple[str, ...]:
        """The axes that a user's names stand for, without those of size 1."""
        if unknown := [name for name in names if name not in self._names]:
            raise ConfigError(f"There is no axis {unknown[0]!r}. Use {', '.join(self._names)}.")
        named = {axis for name in names for axis in self._names[name]}
        return tuple(axis for axis in (*AXES, "ep") if axis in named and self.size_of([axis]) > 1)

    def size_of(self, axes: Collection[str]) -> int:
        return math.prod(size for axis, size in self._grid(axes).items() if axis in axes)

    def index_along(self, axes: Collection[str], rank: int) -> int:
        """The rank's place among the ranks that differ from it only along the axes."""
        index, stride = 0, self.size
        for axis, size in self._grid(axes).items():
            stride //= size
            if axis in axes:
                index = index * size + rank // stride % size
        return index

    def groups_along(self, axes: Collection[str]) -> list[list[int]]:
        """All the ranks, in groups whose members differ only along the axes."""
        others = [axis for axis in self._grid(axes) if axis not in axes]
        groups: list[list[int]] = [[] for _ in range(self.size_of(others))]
        for rank in range(self.size):
            groups[self.index_along(others, rank)].append(rank)
        return groups

    def __str__(self) -> str:
        return self._description

    def _grid(self, axes: Collection[str]) -> dict[str, int]:
        return self._expert_sizes if "ep" in axes or "expert_dp" in axes else self._sizes


def describe(sizes: Mapping[str, int]) -> str:
    return " x ".join(f"{name} {size!r}" for name, size in sizes.items()) or "empty"


def _expert_grid(sizes: Mapping[str, int], experts: int) -> dict[str, int]:
    """The sizes, with the expert axes in the place of the shard axes."""
    copies = math.prod(size for axis, size in sizes.items() if axis in SHARD_AXES) // experts
    grid: dict[str, int] = {}
    for axis, size in sizes.items():
        if size > 1:
            grid |= {"expert_dp": copies, "ep": experts} if axis in SHARD_AXES else {axis: size}
    return grid


def _are_neighbours(sizes: Mapping[str, int], axes: Collection[str]) -> bool:
    real = [axis for axis, size in sizes.items() if size > 1]
    places = [place for place, axis in enumerate(real) if axis in axes]
    return not places or places[-1] - places[0] < len(places)
