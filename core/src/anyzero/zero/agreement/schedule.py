"""Schedules: the collectives that a pass made last time, which the ranks can agree on as one."""

import threading
from typing import NamedTuple

_MOST_SCHEDULES = 32
_MOST_ENTRIES = 1 << 17  # a script may call a model's parts for ever, with no end to the pass


class Entry(NamedTuple):
    """One collective of a pass."""

    subject: int
    collectives: int
    """How many of its own the script had started, on any group, since the pass's first."""


class Schedule:
    """The requests that this rank made in one pass, in order."""

    def __init__(self, entries: list[Entry]) -> None:
        self.entries = entries
        self.digests = [0] * len(entries)
        """For each entry, a digest of it and all later ones. It is 0 for the last."""
        self.positions = {(-1, entries[0].subject): 0}
        """Where each subject first comes after each other. Two tell forward from backward."""
        for position in reversed(range(1, len(entries))):
            before, entry = entries[position - 1], entries[position]
            step = entry.subject, entry.collectives - before.collectives
            self.digests[position - 1] = hash((self.digests[position], *step)) or 1
            self.positions[before.subject, entry.subject] = position


class Proposal(NamedTuple):
    """A schedule from one of its entries on."""

    schedule: Schedule
    position: int

    @property
    def digest(self) -> int:
        return self.schedule.digests[self.position]


class History:
    """This rank's latest passes, from which it guesses how the present one will go on."""

    def __init__(self) -> None:
        self._schedules: dict[int, Schedule] = {}
        """By their first subjects, the latest last."""
        self._entries: list[Entry] = []
        self._collectives_at_start = 0

    def propose(self, subject: int) -> Proposal | None:
        """What followed last time, if the pass is to go on with this subject."""
        pair = self._entries[-1].subject if self._entries else -1, subject
        for schedule in reversed(self._schedules.values()):
            if pair in schedule.positions:
                return Proposal(schedule, schedule.positions[pair])
        return None

    def record(self, subject: int, collectives: int) -> None:
        if not self._entries:
            self._collectives_at_start = collectives
        self._entries.append(Entry(subject, collectives - self._collectives_at_start))
        if len(self._entries) == _MOST_ENTRIES:
            self.end_pass()

    def forget_pass(self) -> None:
        """It was cut short, so it says nothing of the next."""
        self._entries = []

    def end_pass(self) -> None:
        entries, self._entries = self._entries, []
        if not entries:
            return
        known = self._schedules.pop(entries[0].subject, None)
        is_same = known is not None and known.entries == entries
        self._schedules[entries[0].subject] = known if known and is_same else Schedule(entries)
        if len(self._schedules) > _MOST_SCHEDULES:
            del self._schedules[next(iter(self._schedules))]


class Commitment:
    """This rank's place in the schedule that all ranks have agreed on.

        open     any rank may start the next entry without asking
        frozen   a roll call is finding out how far the ranks have got
        closed   the entries that some rank has started are owed, and the rest need the board

    The program's thread and the agent's both use it.
    """

    def __init__(self) -> None:
        self.is_open = False
        self._lock = threading.Lock()
        self._closing = threading.Condition(self._lock)
        self._schedule: Schedule | None = None
        self._position = self._length = 0
        self._granted = 0
        """The entries before this position may be started without asking."""
        self._collectives_at_start = 0

    @property
    def entries_left(self) -> int:
        return self._length - self._position

    @property
    def is_owing(self) -> bool:
        """Whether another rank is known to have started the next entry."""
        with self._lock:
            return not self.is_open and self._position < self._granted

    @property
    def is_binding(self) -> bool:
        """Whether another rank may be waiting for this one in a collective."""
        return self._position < (self._length if self.is_open else self._granted)

    def next_entry(self) -> Entry | None:
        """Its count of collectives is the one that this rank should have by then."""
        if self._schedule is None or self._position == self._length:
            return None
        subject, collectives = self._schedule.entries[self._position]
        return Entry(subject, self._collectives_at_start + collectives)

    def rest(self) -> Proposal | None:
        return Proposal(self._schedule, self._position) if self._schedule else None

    def claim(self) -> bool:
        """Promise to start the next entry, if that needs no asking."""
        with self._lock:
            is_granted = self._position < self._granted
            self._position += is_granted
            return is_granted

    def open(self, proposal: Proposal, collectives: int) -> None:
        """The proposal's first entry has been granted, and counts as claimed."""
        schedule, position = proposal
        with self._lock:
            self._schedule, self._position, self.is_open = schedule, position + 1, True
            self._length = self._granted = len(schedule.entries)
            self._collectives_at_start = collectives - schedule.entries[position].collectives

    def freeze(self) -> int:
        """Start no more for now, and say how many entries are left."""
        with self._lock:
            if self.is_open:
                self._granted = self._position
            return self.entries_left

    def close(self, unstarted: int) -> None:
        with self._lock:
            self._granted, self.is_open = self._length - unstarted, False
            self._closing.notify_all()

    def wait_until_closed(self, seconds: float) -> bool:
        with self._closing:
            return self._closing.wait_for(lambda: not self.is_open, seconds)

    def follow(self, subject: int) -> None:
        """The board has chosen that subject. Unless it is the next entry, the schedule is over."""
        entry = self.next_entry()
        with self._lock:
            if entry and entry.subject == subject:
                self._position += 1
            else:
                self._schedule, self._position, self._length = None, 0, 0
            self._granted, self.is_open = self._position, False
