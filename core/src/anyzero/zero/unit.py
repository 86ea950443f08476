"""A unit: the flats that are gathered together."""

from dataclasses import dataclass, field
from functools import cached_property

from anyzero.zero.flat import Flat


@dataclass(eq=False)
class Unit:
    flats: list[Flat]
    nested_with: set["Unit"] = field(default_factory=set, repr=False)
    """The units whose modules have run inside or around this one's."""
    backwards_due: set[int] = field(default_factory=set, repr=False)
    """The forward calls, by their first node, that backward has yet to enter."""

    @cached_property
    def numel(self) -> int:
        return sum(flat.layout.size for flat in self.flats)

    @property
    def is_lent(self) -> bool:
        """If so, one rank may run its modules alone, which must not change later gathers."""
        return all(flat.is_lent for flat in self.flats)

    def fetch(self) -> None:
        for flat in self.flats:
            flat.fetch()

    def show(self) -> None:
        for flat in self.flats:
            flat.show()

    def hide(self) -> None:
        for flat in self.flats:
            flat.hide()

    def drop(self) -> None:
        for flat in self.flats:
            flat.drop(backward_is_due=bool(self.backwards_due))
