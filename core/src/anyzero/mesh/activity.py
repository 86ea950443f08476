"""Tell a rank that is waiting for the others somewhere else from one that is only late."""

import gc
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from anyzero.hal.collectives import collective_timeout
from anyzero.mesh._torch_private import collectives_started, groups_by_name, known_groups
from anyzero.mesh.mesh import is_private
from anyzero.mesh.stopwatch import Stopwatch

IN_A_CALL_SECONDS = 1.0
"""How long a rank must sit in a call between ranks, if no count of collectives shows that call."""
STANDSTILL_SECONDS = 30.0
"""How long a rank must do nothing, before it may be waiting in a way that cannot be seen."""
_IDLE_SHARE = 0.25
CALLS_BETWEEN_RANKS = (
    "anyzero.comm",
    "anyzero.hal.collectives",
    "anyzero.mesh",
    "anyzero.parallel.communication",
    "anyzero.zero.streams",
    "anyzero.zero.transport",
)


def users_collectives() -> dict[str, int]:
    """How many collectives this rank has started on each process group that is not the engine's."""
    return {name: collectives_started(group) for name, group in _users_groups().items()}


def _users_groups() -> dict[str, Any]:
    return {name: group for name, group in groups_by_name().items() if not is_private(group)}


def _count_of(weak_group: "weakref.ref[Any]") -> int:
    return collectives_started(group) if (group := weak_group()) else 0


def is_ahead(one: Mapping[str, int], other: Mapping[str, int]) -> bool:
    """Whether one rank has started a collective that needs the other, which has not."""
    return any(count > other.get(group, count) for group, count in one.items())


class Activity:
    """What this rank's program is doing. Its own thread says so, and the agent's asks."""

    def __init__(self, group: Any) -> None:
        """`group` is the process group of the job, as the script knows it."""
        self.requests = 0
        self.own_waits = 0
        """How many waits for the board, or for the collectives that it grants, are under way."""
        self.is_in_backward = False
        self.has_stopped = False
        """Whether the program has raised or ended since its last request."""
        self._main_thread = self._last_thread = threading.get_ident()
        self._absence = _Absence(-1)
        self._group = weakref.ref(group)
        self._users_groups: list[weakref.ref[Any]] = []
        self.note_meeting()

    def note_request(self) -> None:
        self.requests += 1
        self.has_stopped, self._last_thread = False, threading.get_ident()

    def note_meeting(self) -> None:
        """Counts start again, so that a send and its receive leave no lasting difference."""
        self._collectives_at_meeting = users_collectives()
        self._job_collectives_at_meeting = _count_of(self._group)
        self._group_count = -1

    def total(self) -> int:
        """How many collectives the script has started in all. It is quick, for every request."""
        if self._group_count != (count := known_groups()):
            self._users_groups = [weakref.ref(group) for group in _users_groups().values()]
            self._group_count = count
        return sum(map(_count_of, self._users_groups))

    def job_collectives(self) -> int:
        """Those on the job's process group, since the last meeting."""
        return _count_of(self._group) - self._job_collectives_at_meeting

    def collectives(self) -> dict[str, int]:
        """Those of the script on each process group, since the last meeting."""
        before = self._collectives_at_meeting
        return {group: count - before.get(group, 0) for group, count in users_collectives().items()}

    def look(self) -> tuple[bool, bool]:
        """A `Report`'s `is_stalled` and `is_in_call`. Time counts from the first look."""
        if self._absence.requests != self.requests or self.own_waits:
            self._absence = _Absence(self.requests)
            return self.has_stopped, False
        # On a device, autograd runs backward on a thread of its own.
        stack = stack_of(self._last_thread) or stack_of(self._main_thread)
        is_stalled, is_in_call = self._absence.look(stack) if stack else (False, False)
        return is_stalled or self.has_stopped, is_in_call


class Stack(NamedTuple):
    """What a thread was doing at one moment."""

    modules: list[str]
    """The module of each call, innermost first."""
    places: list[tuple[int, int]]
    """The code and the instruction of each call, in the same order."""


_reading_a_stack = threading.Lock()


def stack_of(thread: int) -> Stack | None:
    """Another thread's stack, if that thread is alive."""
    # Python 3.11 may collect garbage while it makes a frame's object. If a finaliser then lets the
    # other thread return from that frame, Python writes to freed memory.
    with _reading_a_stack:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            if (frame := sys._current_frames().get(thread)) is None:
                return None
            calls = [each for each, _ in traceback.walk_stack(frame)]
            modules = [each.f_globals.get("__name__", "") for each in calls]
            return Stack(modules, [(id(each.f_code), each.f_lasti) for each in calls])
        finally:
            if was_collecting:
                gc.enable()


class _Absence:
    """The time since a request, for as long as other ranks have been asking about this one."""

    def __init__(self, requests: int) -> None:
        self.requests = requests
        self._clock = Stopwatch()
        self._outside_calls_at = 0.0
        self._is_at_standstill = False
        self._begin_watch(0.0)

    def look(self, stack: Stack) -> tuple[bool, bool]:
        now = self._clock.seconds()
        is_in_call = stack.modules[0].startswith("torch.distributed") or any(
            module.startswith(CALLS_BETWEEN_RANKS) for module in stack.modules
        )
        if not is_in_call:
            self._outside_calls_at = now
        self._watch(stack.places[0], now)
        is_overdue = now > collective_timeout().total_seconds() / 2
        has_sat_in_call = now - self._outside_calls_at >= IN_A_CALL_SECONDS
        return self._is_at_standstill or is_overdue, has_sat_in_call

    def _watch(self, place: tuple[int, int], now: float) -> None:
        """A poll for a file is idle, and MPI's barrier spins in one place. Compiling is neither."""
        if len(self._places) < 2:
            self._places.add(place)
        if (seconds := now - self._watched_since) >= STANDSTILL_SECONDS:
            is_idle = time.process_time() - self._cpu_seconds < _IDLE_SHARE * seconds
            self._is_at_standstill |= is_idle or len(self._places) == 1
            self._begin_watch(now)

    def _begin_watch(self, now: float) -> None:
        self._watched_since, self._cpu_seconds = now, time.process_time()
        self._places: set[tuple[int, int]] = set()
