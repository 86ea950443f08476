"""Divide the writing among the ranks, so that what several of them hold is written once."""

from collections import Counter
from collections.abc import Sequence

from anyzero.mesh.mesh import Mesh


class Division:
    """This rank's part in the division. It sends nothing: the ranks all work it out alike."""

    def __init__(self, mesh: Mesh, folder_ranks: Sequence[int]) -> None:
        """`folder_ranks` see the same folder as this rank. Each folder gets its own copy."""
        self._mesh, self._folder_ranks = mesh, set(folder_ranks)
        self._given: dict[tuple[str, ...], Counter[int]] = {}

    def is_mine(self, axes: tuple[str, ...], byte_count: int) -> bool:
        """Whether this rank writes some bytes that the ranks along those axes all have.

        They go to the one that has been given the fewest so far, so all must ask in one order.
        """
        if (given := self._given.get(axes)) is None:
            holders = self._folder_ranks.intersection(self._mesh.members_along(axes))
            given = self._given[axes] = Counter(dict.fromkeys(sorted(holders), 0))
        if len(given) == 1:
            return True
        rank = min(given, key=given.__getitem__)
        given[rank] += byte_count
        return rank == self._mesh.rank
