"""The ranks as groups of consecutive ones. Each group has all the weights between its ranks."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from anyzero.comm import Group, collective_timeout

_made = weakref.WeakKeyDictionary[Any, dict[int, tuple[Group, Group]]]()


@dataclass(frozen=True)
class Grid:
    """A flat is divided among a group's seats, and each seat's piece among the groups.

    So a rank's own part lies inside the piece that it keeps, and no collective needs to reorder.
    """

    rank: int
    size: int
    groups: int
    within: Group
    across: Group = None
    """The ranks that have this one's seat in their groups."""

    @staticmethod
    def of_all_ranks(size: int) -> "Grid":
        """Collective."""
        rank, ranks = dist.get_rank(), dist.get_world_size()
        made = _made.setdefault(dist.group.WORLD, {})
        if size not in made:
            rows = [list(range(first, first + size)) for first in range(0, ranks, size)]
            made[size] = _own_of(rows), _own_of(list(map(list, zip(*rows, strict=True))))
        return Grid(rank, size, ranks // size, *made[size])

    @property
    def seat(self) -> int:
        return self.rank % self.size

    @property
    def part(self) -> int:
        """Which of a flat's equal parts this rank owns."""
        return self.seat * self.groups + self.rank // self.size

    def owner_of(self, part: int) -> int:
        return part % self.groups * self.size + part // self.groups

    def piece_of(self, length: int) -> slice:
        """What this rank keeps of that many elements."""
        piece = length // self.size
        return slice(self.seat * piece, (self.seat + 1) * piece)


def _own_of(groups: list[list[int]]) -> Group:
    own: Group = dist.new_subgroups_by_enumeration(groups, collective_timeout())[0]
    return own
