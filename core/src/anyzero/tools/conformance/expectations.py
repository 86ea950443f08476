"""How a check ends early: it fails, or it is skipped."""


class Failure(Exception):
    """The end of a check that found a fault, and the member to blame for it."""

    def __init__(self, member: str | None, problem: str) -> None:
        """Without a member, the one that the check used last is at fault."""
        super().__init__(member, problem)
        self.member, self.problem = member, problem


class Skip(Exception):
    """The end of a check whose capability the backend lacks. The message says which."""


def expect(member: str, holds: object, problem: str) -> None:
    if not holds:
        raise Failure(member, problem)


def expect_equal(member: str, found: object, wanted: object, what: str = "returned") -> None:
    expect(member, found == wanted, f"{what} {found!r}, and not {wanted!r}")


def skip_unless(holds: object, reason: str) -> None:
    if not holds:
        raise Skip(reason)
