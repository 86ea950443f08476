"""Pair an optimizer's parameter groups with saved ones, by their members' names."""

from collections.abc import Collection, Sequence
from typing import Any

from anyzero.errors import CheckpointError
from anyzero.optim.settings import ADVICE

Members = Sequence[Sequence[str]]


class Pairing:
    """A pairing of an optimizer's parameter groups with the saved groups that match them."""

    def __init__(self, saved: Members, ours: Members, of_experts: Collection[int] = ()) -> None:
        """Each of our groups in `of_experts` may be a part of a saved one.

        DeepSpeed's scripts move experts to groups of their own, and an import puts them back.
        """
        self.saved_count, self._of_experts = len(saved), of_experts
        self._saved = {name: index for index, names in enumerate(saved) for name in names}
        self._ours = [[name for name in names if name in self._saved] for names in ours]
        self._sources = {i: self._saved[names[0]] for i, names in enumerate(self._ours) if names}
        # Empty groups, and those whose members all have new names, have only their order to go by.
        spare = [index for index in range(len(saved)) if index not in self._sources.values()]
        unpaired = [index for index in range(len(ours)) if index not in self._sources]
        if len(spare) == len(unpaired):
            self._sources.update(zip(unpaired, spare, strict=True))

    def require_same_groups(self) -> None:
        taken: dict[int, str] = {}
        for index, names in enumerate(self._ours):
            first = {} if index in self._of_experts else taken
            for name in names:
                other = first.setdefault(self._saved[name], name)
                if other != names[0]:
                    here, there = (names[0], "apart") if other == name else (other, "together")
                    raise CheckpointError(
                        f"The saved optimizer's parameter groups have {name} and {here} {there}, "
                        f"unlike this one's. {ADVICE}"
                    )

    def arrange(self, saved: Sequence[Any], own: Sequence[Any]) -> list[Any]:
        """A saved value for each of our groups. One that was not saved keeps its own."""
        return [saved[self._sources[i]] if i in self._sources else v for i, v in enumerate(own)]
