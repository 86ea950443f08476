"""What the hosts' launchers say to each other. Each sends reports, and the leader gives orders.

An *attempt* is one run of the workers, on the hosts that are its *members*.
"""

from collections.abc import Iterable
from enum import Enum, IntEnum

from pydantic import BaseModel, ConfigDict

from anyzero._launcher_link import SAVED_STATUS


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Blame(IntEnum):
    """How likely a failure is to be the cause of the others, the likeliest first."""

    KILLED = 0
    RAISED = 1
    EXITED = 2
    EFFECT = 3


class Failure(_Message):
    """A worker's bad end."""

    status: int
    blame: Blame
    summary: str
    details: str = ""
    """Its traceback or its stack, if that is known."""


class Pulse(_Message):
    """What a launcher sees of one rank that it watches."""

    rank: int
    still_seconds: float = 0
    """How long it has shown no progress."""
    frozen_seconds: float = 0
    """How long not even its thread for the pulse has run."""
    is_stopped: bool = False
    is_in_call: bool = False
    """Whether its program is in a call that waits for other ranks."""
    collectives: dict[str, int] = {}
    """How many it has started on each process group."""
    work: dict[int, tuple[float, float]] = {}
    """For the last steps that it timed: the seconds of its own work, and of the whole step."""


class WorkersState(_Message):
    """One host's workers, in one attempt."""

    is_running: bool = False
    statuses: list[int] = []
    """Those of the workers that have exited."""
    failures: list[Failure] = []
    can_save: bool = False
    """Whether all have said that they save when they are asked to."""
    step: int = 0
    pulses: list[Pulse] = []
    rank_counts: list[int] = []
    """If the config does not fit this number of ranks, those that it does."""


class Report(_Message):
    """All that one host has to say. It is also its heartbeat."""

    launcher: str
    """A random name, since a host that returns has a new launcher."""
    beat: int = 0
    signal: int = 0
    """The one that has told this launcher to stop."""
    has_left: bool = False
    attempt: int = -1
    """The latest in which it took part."""
    workers: WorkersState = WorkersState()


class Phase(Enum):
    """What the job as a whole is doing."""

    GATHER = "gather"
    RUN = "run"
    SAVE = "save"
    """The workers are asked to save and exit."""
    STOP = "stop"
    """The attempt has failed, and what is left of it is ended."""
    END = "end"


class Order(_Message):
    """What the leader has decided."""

    phase: Phase = Phase.GATHER
    present: list[int] = []
    """The hosts that are sending heartbeats."""
    attempt: int = -1
    members: dict[int, str] = {}
    """Each member's launcher, by its place in the hostfile, in the order of their ranks."""
    port: int = 0
    """Where the attempt's workers meet."""
    hung: dict[int, str] = {}
    """The ranks that are to be killed, each with what is wrong with it."""
    status: int = 0
    message: str = ""


def first_failure(reports: Iterable[Report]) -> Failure | None:
    """The one that most likely caused the others. Of equals, it is the earliest report's."""
    failures = (failure for report in reports for failure in report.workers.failures)
    return min(failures, key=lambda failure: failure.blame, default=None)


def exit_status(reports: list[Report]) -> int:
    """One status for the workers of those hosts. It says "saved" only if none was killed."""
    if failure := first_failure(reports):
        return failure.status
    statuses = {status for report in reports for status in report.workers.statuses}
    return max(statuses - {0, SAVED_STATUS} or statuses, default=0)


def status_after_notice(reports: list[Report], signal: int) -> int:
    """A script with a handler of its own may exit with 0 unfinished, which is no success."""
    status = exit_status(reports)
    is_meant = status == SAVED_STATUS or all(report.workers.can_save for report in reports)
    return status if is_meant else 128 + signal
