"""A job's ranks arranged along axes, and the process groups between them."""

import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from anyzero.errors import ConfigError
from anyzero.hal.collectives import Group, collective_timeout
from anyzero.mesh._torch_private import known_groups, without_splitting
from anyzero.mesh.axes import AXES, DATA_AXES, MeshShape
from anyzero.mesh.coordinator import Coordinator

# For each job, the groups that have been made in it, by their members and whether on the host.
_made = weakref.WeakKeyDictionary[Any, dict[tuple[tuple[int, ...], bool], Group]]()


@dataclass(frozen=True)
class RankGroup:
    """This rank, and the ranks of its job that differ from it only along some axes."""

    axes: tuple[str, ...]
    members: tuple[int, ...]
    """Their ranks in the job, in the order of their ranks in this group."""
    rank: int
    process_group: Group

    @property
    def size(self) -> int:
        return len(self.members)


class Mesh:
    """This rank's place in a job: its coordinates, its groups and the job's coordinator."""

    def __init__(
        self, shape: MeshShape, process_group: Group = None, groups: Iterable[Group] = ()
    ) -> None:
        """`process_group` has the job's ranks. `groups` are along its axes, and exist already."""
        self.shape, self.size, self.rank = shape, shape.size, dist.get_rank(process_group)
        self.coordinator = Coordinator.of(process_group)
        self.everyone = RankGroup(AXES, tuple(range(self.size)), self.rank, process_group)
        self.global_ranks = global_ranks_of(process_group)
        self._backend = None if process_group is None else dist.get_backend_config(process_group)
        self._given = {tuple(global_ranks_of(group)): group for group in groups}

    @property
    def data_size(self) -> int:
        """How many different micro-batches the job runs at once."""
        return self.shape.size_of(DATA_AXES)

    @property
    def data_rank(self) -> int:
        """Which of them this rank runs."""
        return self.shape.index_along(DATA_AXES, self.rank)

    def members_along(self, axes: Collection[str]) -> list[int]:
        return next(group for group in self.shape.groups_along(axes) if self.rank in group)

    def group(self, axes: Collection[str]) -> RankGroup:
        """This rank's group along the axes. Collective, since it may have to be made."""
        if self.shape.size_of(axes) == self.size:
            return self.everyone
        members = tuple(self.members_along(axes))
        ranks = tuple(self.global_ranks[member] for member in members)
        process_group = self._given.get(ranks) or self.make_group(axes)
        return RankGroup(tuple(axes), members, members.index(self.rank), process_group)

    def counterpart(self, rank: int, group: RankGroup) -> int:
        """The group's rank for the member that is where the job's `rank` is along its axes."""
        return self.shape.index_along(group.axes, rank)

    def make_group(self, axes: Collection[str], *, on_host: bool = False) -> Group:
        """A process group along the axes, which the job makes only once. Collective.

        One that is `on_host` is for host tensors, and is never the one that `group` gives.
        """
        own = tuple(self.global_ranks[member] for member in self.members_along(axes))
        key, backend = (own, on_host), "gloo" if on_host else self._backend
        made = _made.setdefault(self.everyone.process_group or dist.group.WORLD, {})
        # Another mesh may have made some of these groups, and not the rest.
        if all(self.coordinator.exchange(key in made)):
            return made[key]
        if not can_make_groups(self.everyone.process_group):
            raise ConfigError(
                "torch cannot make groups within this process_group. Give it its ranks in rising "
                "order."
            )
        if self.size == dist.get_world_size():
            groups = self.shape.groups_along(axes)
            made[key] = dist.new_subgroups_by_enumeration(groups, collective_timeout(), backend)[0]
        else:
            with without_splitting():
                made[key] = self._make_without_other_ranks(own, backend)
        return made[key]

    def _make_without_other_ranks(self, members: tuple[int, ...], backend: str | None) -> Group:
        # torch names such a group after how many groups the rank knows, so the members would never
        # find each other unless all knew as many.
        for _ in range(max(self.coordinator.exchange(known_groups())) - known_groups()):
            dist.new_group([dist.get_rank()], backend=backend, use_local_synchronization=True)
        group: Group = dist.new_group(
            members, collective_timeout(), backend, use_local_synchronization=True
        )
        return group


def private_copy(process_group: Group) -> Group:
    """A second group of the same ranks, whose calls cannot pair with the script's. Collective."""
    mesh = Mesh(MeshShape.data_parallel(dist.get_world_size(process_group)), process_group)
    return mesh.make_group(AXES)


def is_private(group: Group) -> bool:
    """Whether a mesh made it, so that the script makes no calls on it."""
    return any(group is own for made in list(_made.values()) for own in list(made.values()))


def global_ranks_of(group: Group) -> list[int]:
    everyone: Any = dist.group.WORLD
    return dist.get_process_group_ranks(group or everyone)


def can_make_groups(process_group: Group) -> bool:
    """Whether the job's ranks can make groups among themselves. torch sorts a new group's ranks."""
    ranks = global_ranks_of(process_group)
    return ranks == sorted(ranks)
