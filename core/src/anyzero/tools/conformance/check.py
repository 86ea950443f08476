"""How a check is declared, and how it ends."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from anyzero.tools.conformance.plan import Entry

if TYPE_CHECKING:
    from anyzero.tools.conformance.results import Timing
    from anyzero.tools.conformance.subject import Subject

Body: TypeAlias = "Callable[[Subject], str | Timing | None]"
BodyT = TypeVar("BodyT", bound=Body)


class Failure(Exception):
    def __init__(self, member: str | None, problem: str) -> None:
        """Without a member, the one that the check used last is at fault."""
        super().__init__(member, problem)
        self.member, self.problem = member, problem


class Skip(Exception):
    """The backend lacks a capability. The message says which."""


@dataclass(frozen=True)
class Check:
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


def expect(member: str, holds: object, problem: str) -> None:
    if not holds:
        raise Failure(member, problem)


def expect_equal(member: str, found: object, wanted: object, what: str = "returned") -> None:
    expect(member, found == wanted, f"{what} {found!r}, and not {wanted!r}")


def skip_unless(holds: object, reason: str) -> None:
    if not holds:
        raise Skip(reason)
