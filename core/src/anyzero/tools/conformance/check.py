"""How a check is declared."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from anyzero.tools.conformance.plan import Entry
from anyzero.tools.conformance.results import Timing
from anyzero.tools.conformance.subject import Subject

Body: TypeAlias = Callable[[Subject], str | Timing | None]
BodyT = TypeVar("BodyT", bound=Body)


@dataclass(frozen=True)
class Check:
    """One check: what describes it, and the function that carries it out."""

    entry: Entry
    body: Body
    """It may return a note of what it covered."""


class Checks:
    """One module's checks. Lists of names are written as one string."""

    def __init__(
        self, group: str, needs: str = "devices.placement", on_all_ranks: bool = False
    ) -> None:
        self._group, self._needs, self._on_all_ranks = group, needs, on_all_ranks
        self.declared: list[Check] = []

    def add(
        self, name: str, members: str, needs: str = "", on_all_ranks: bool = False
    ) -> Callable[[BodyT], BodyT]:
        entry = Entry(
            f"{self._group}.{name}",
            tuple(members.split()),
            tuple(f"{self._needs} {needs}".split()),
            on_all_ranks or self._on_all_ranks,
        )

        def declare(body: BodyT) -> BodyT:
            self.declared.append(Check(entry, body))
            return body

        return declare
