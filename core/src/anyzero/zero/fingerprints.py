"""Digests of what each rank has done since the last step, by which ranks see that they differ."""

import zlib
from collections.abc import Iterable

import torch

from anyzero.mesh.mesh import Mesh, RankGroup


class Fingerprints:
    """A digest for each group of ranks that must act alike. They are compared at each step.

    Usually the only such group is the job. Ranks with different boxes, as two pipeline stages have,
    make different collectives, so each group of a split model is compared by itself.
    """

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._digests = {mesh.everyone.members: 0}
        self._places = {mesh.everyone.members: mesh.rank}
        self._are_apart = False

    def compare_apart(self, groups: Iterable[RankGroup]) -> None:
        """From now on, what a group does is compared only within it. All must give alike ones."""
        self._are_apart = True
        for group in groups:
            if group.size > 1 and group.members not in self._digests:
                firsts = [members[0] for members in self._mesh.shape.groups_along(group.axes)]
                self._digests[group.members] = 0
                self._places[group.members] = firsts.index(group.members[0]) * group.size
                self._places[group.members] += group.rank

    def note(self, event: str, among: RankGroup) -> None:
        """Something that each rank of the group is to do at this point."""
        members = among.members if self._are_apart else self._mesh.everyone.members
        if members in self._digests:
            self._digests[members] = zlib.crc32(event.encode(), self._digests[members])

    def take(self) -> list[int]:
        """This rank's digests, each in its own slot of a sum over the job. It is exact in fp32."""
        size = self._mesh.size
        slots = [0] * (size * len(self._digests))
        for row, (members, digest) in enumerate(self._digests.items()):
            slots[row * size + self._places[members]] = digest % (1 << 24)
            self._digests[members] = 0
        return slots

    def differ(self, summed: torch.Tensor) -> torch.Tensor:
        """From that sum, one flag that says whether the ranks of any group differ."""
        rows = zip(summed.split(self._mesh.size), self._digests, strict=True)
        by_group = [row.view(-1, len(members)) for row, members in rows]
        unlike = [(digests != digests[:, :1]).view(-1) for digests in by_group]
        return (torch.cat(unlike) if len(unlike) > 1 else unlike[0]).any(0, keepdim=True)
