"""What the ranks and the board say to each other."""

from enum import IntEnum
from typing import NamedTuple

PATIENCE_SECONDS = 0.25
"""How long ranks wait for each other before they ask why."""


class Message(IntEnum):
    """What a rank can tell the board. Each is the `Board` method of that name."""

    POST = 0
    WAIT = 1
    WITHDRAW = 2
    SUSPECT = 3
    REPORT = 4
    FAIL = 5
    RESUME = 6
    FINISH = 7
    LEAVE = 8
    CLOSE = 9


class Reply(IntEnum):
    """What the board can tell a rank. The last three come unasked."""

    GRANTED = 0
    OPENED = 1
    """The request is granted, and so is the rest of the schedule that every rank proposed."""
    SERVE = 2
    CATCH_UP = 3
    """Another rank has started further entries of the schedule."""
    GO_ALONE = 4
    MET = 5
    REFUSED = 6
    BROKEN = 7
    ROLL_CALL = 8
    CLOSED = 9
    """No rank has started the schedule's last so many entries, and none may without asking."""
    SERVE_ASIDE = 10
    """This rank is blocked, and holds up another that has started further entries."""


class Post(NamedTuple):
    """One rank's request, as it stands on the board. The least is served first."""

    is_unscheduled: bool
    """Ranks that keep to a schedule come first, just as they did while it was open."""
    kind: int
    order: int
    subject: int
    about: str
    may_go_alone: bool
    collectives: int
    """How many the script has started on the job's process group, since the last meeting."""
    entries_left: int
    """Of the schedule that the rank is following."""
    proposal: int
    """The digest of the schedule that the rank expects to follow from here, or 0."""
    was_alone: bool
    """The rank's last request went alone, so the others are probably still blocked."""
    gives_up: bool = False

    @property
    def is_urgent(self) -> bool:
        """Whether the board may have to act on it before the other ranks have posted."""
        return self.was_alone or self.entries_left > 0


class Report(NamedTuple):
    """A rank's answer to a roll call."""

    entries_left: int
    collectives: dict[str, int]
    """How many the script has started on each process group, since the last meeting."""
    is_stalled: bool
    """Whether it is not going to come by itself, whatever its collectives say."""
    is_in_call: bool
    """Whether it has sat for a while in a call between ranks, of which any may be the late one."""
    is_in_backward: bool
