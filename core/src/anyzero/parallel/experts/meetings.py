"""Meetings on the host, at which a group's ranks say what they are about to exchange.

A device's collective cannot be withdrawn, so none is started until the ranks have met. If a rank
can never come, because it is waiting for the others somewhere else, a thread comes in its place
and says so.
"""

import atexit
import json
import secrets
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyzero.hal.accelerator import get_host_accelerator
from anyzero.mesh._torch_private import store_of
from anyzero.mesh.activity import Activity, is_ahead
from anyzero.mesh.mesh import Mesh
from anyzero.mesh.stopwatch import Stopwatch

WIDTH = 16
"""The most numbers in a message."""
DEADLOCK_SECONDS = 20.0
"""How long all of a job's ranks must sit in calls between ranks, to be waiting for each other."""
_EVIDENT_DEADLOCK_SECONDS = 1.0
"""The same, if a rank has started one of the script's collectives that the others have not."""
_LOOK_SECONDS = 0.5
_ABSENT = -1

# For each job, by the groups that meet. A job's models share them, since a rank that is at one
# meeting point could not be seen from another.
_points = weakref.WeakKeyDictionary[Any, dict[str, "MeetingPoint"]]()
_program_has_ended = threading.Event()
atexit.register(_program_has_ended.set)


class _Standstill(NamedTuple):
    """What a rank whose program is not moving tells the others."""

    meeting: int | None
    """The one that it is waiting at."""
    is_in_call: bool
    collectives: dict[str, int]
    """How many it has started on each of the script's groups, since the last meeting."""


class MeetingPoint:
    """Where the ranks along one axis exchange a few numbers. It never touches a device."""

    def __init__(self, mesh: Mesh, axis: str) -> None:
        job: Any = mesh.everyone.process_group or dist.group.WORLD
        self.members = mesh.members_along([axis])
        self.rank = self.members.index(mesh.rank)
        self.models = 0
        """How many models have used it."""
        self._job, self._activity = weakref.ref(job), Activity(job)
        prefix = mesh.coordinator.broadcast(f"anyzero/meetings/{secrets.token_hex(8)}")
        self._keys = [f"{prefix}/{rank}" for rank in range(mesh.size)]
        self._own_key, self._published = self._keys[mesh.rank], b""
        store_of(job).set(self._own_key, "")
        self._group = mesh.make_group([axis], on_host=True)
        self._collectives = get_host_accelerator().create_collectives()
        self._lock = threading.Lock()
        self._meetings, self._is_waiting = 0, False
        self._last_seen: list[bytes] = []
        self._unchanged = Stopwatch()
        self.meet([])
        self.note_agreement()
        watch = threading.Thread(target=_watch, args=[weakref.ref(self)], daemon=True)
        watch.name = "anyzero meetings"
        watch.start()

    @staticmethod
    def of(mesh: Mesh, axis: str) -> "MeetingPoint":
        """This rank's. Collective."""
        points = _points.setdefault(mesh.everyone.process_group or dist.group.WORLD, {})
        key = str(mesh.shape.groups_along([axis]))
        if key not in points:
            points[key] = MeetingPoint(mesh, axis)
        return points[key]

    def __deepcopy__(self, memo: object) -> "MeetingPoint":
        return self

    def meet(self, message: Sequence[int]) -> list[list[int] | None]:
        """Each rank's message, or `None` for one that is waiting for this rank somewhere else."""
        self._activity.note_request()
        with self._lock:
            try:
                self._is_waiting = True
                rows = self._gather([len(message), *message])
            finally:
                self._is_waiting = False
        return [None if row[0] == _ABSENT else row[1 : 1 + row[0]] for row in rows]

    def note_agreement(self) -> None:
        """The last meeting showed that all the ranks are at the same place in their program."""
        self._activity.note_meeting()

    def look(self) -> None:
        """Say whether the program is moving, and go in its place to a meeting that it never can."""
        is_stalled, is_in_call = self._activity.look()
        meeting, own = self._meetings, None
        if is_stalled or is_in_call:
            waited_at = meeting if self._is_waiting else None
            own = _Standstill(waited_at, is_in_call, self._activity.collectives())
        report = json.dumps(own).encode() if own else b""
        if (job := self._job()) is None or not (own or self._published):
            return
        store: Any = store_of(job)
        if report != self._published:
            store.set(self._own_key, report)
            self._published, self._last_seen = report, []
        is_needed = own and own.meeting is None and self._is_deadlocked(store, own, meeting)
        if is_needed and self._lock.acquire(blocking=False):
            try:
                if self._meetings == meeting:
                    self._gather([_ABSENT])
            finally:
                self._lock.release()

    def _is_deadlocked(self, store: Any, own: _Standstill, meeting: int) -> bool:
        """Whether a rank waits at that meeting, and no rank of the job is merely slow."""
        members = store.multi_get([self._keys[member] for member in self.members])
        waiting = [each for each in _parse(members) if each.meeting == meeting]
        reports = store.multi_get(self._keys) if waiting else []
        if reports != self._last_seen:
            self._last_seen, self._unchanged = reports, Stopwatch()
        if not (reports and all(reports)):
            return False
        if is_ahead(own.collectives, waiting[0].collectives):
            return self._unchanged.seconds() >= _EVIDENT_DEADLOCK_SECONDS
        are_all_in_calls = all(each.is_in_call for each in _parse(reports))
        return are_all_in_calls and self._unchanged.seconds() >= DEADLOCK_SECONDS

    @torch.inference_mode(False)  # gloo's threads may not write to what is made in it
    def _gather(self, numbers: list[int]) -> list[list[int]]:
        padding = [0] * (1 + WIDTH - len(numbers))
        own = torch.tensor([*numbers, *padding], dtype=torch.int64, device="cpu")
        rows = own.new_empty(len(self.members), len(own))
        self._collectives.all_gather(rows, own, self._group).wait()
        self._meetings += 1
        return rows.tolist()


def _parse(reports: Sequence[bytes]) -> list[_Standstill]:
    return [_Standstill(*json.loads(bytes(report))) for report in reports if report]


def _watch(weak_point: "weakref.ref[MeetingPoint]") -> None:
    # If the store or a rank has gone, so has the job, and the program's own calls say so.
    with suppress(RuntimeError, KeyError):
        while not _program_has_ended.wait(_LOOK_SECONDS) and (point := weak_point()):
            point.look()
            del point
