"""What came of a step, which the host may learn long after it has launched that step."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakSet

PATIENCE_AT_EXIT = 5.0
"""Seconds. A device that takes longer may be waiting for a rank that has gone."""

_unsettled = WeakSet["PendingOutcome"]()


@dataclass(frozen=True)
class Outcome:
    """A step's statistics, once the host has read them."""

    norm: float
    skipped: bool
    used: list[bool]
    diverged: bool
    duplicates_spread: float
    """How much the ranks along `tp` differ in the gradients that they should have alike."""
    worst: int | None = None
    """If the device has looked, the index of the parameter with the worst gradient."""
    votes: tuple[int, ...] = ()
    """The sums over the ranks of the counts that `send_votes` asked for."""

    @property
    def applied(self) -> bool:
        return not self.skipped and any(self.used)

    @property
    def is_counted(self) -> bool:
        """Whether it was a step at all, be it applied or skipped."""
        return not self.diverged and any(self.used)


class PendingOutcome:
    """An outcome that may still be on the device, with the actions that wait for it.

    To settle it is to read it and run them. That makes no collective, so a rank may do it alone.
    """

    def __init__(self, read: Callable[[], Outcome], ready: Any = None) -> None:
        """`ready` is the event after which `read` waits for nothing, if there is one."""
        self._read: Callable[[], Outcome] | None = read
        self._outcome: Outcome | None = None
        self._actions: list[Callable[[Outcome], None]] = []
        self._ready, self._process, self._lock = ready, os.getpid(), threading.RLock()
        self._is_acting = False
        if ready is not None:
            _unsettled.add(self)
            _settle_as_it_ends(self._process)

    @property
    def is_settled(self) -> bool:
        return self._outcome is not None

    @property
    def is_late(self) -> bool:
        """Whether the step went on without it. Unlike `is_settled`, it is alike on every rank."""
        return self._ready is not None

    @property
    def is_torn(self) -> bool:
        """Whether an error or Ctrl-C has left some of the actions undone."""
        with self._lock:
            return self._is_acting

    def then(self, action: Callable[[Outcome], None]) -> None:
        """Run the action when it is settled, after those given before. That may be at once."""
        with self._lock:
            if self._outcome is None:
                self._actions.append(action)
            else:
                action(self._outcome)

    def settle(self) -> Outcome:
        with self._lock:
            if self._outcome is None and (read := self._read):
                if self._ready is not None:
                    self._ready.synchronize()
                self._act_on(read())
            assert self._outcome is not None
            return self._outcome

    def settle_if_ready(self, seconds: float = 0) -> None:
        """For the end of its life, where a wait with no limit could hang the job."""
        if self.is_settled or self._ready is None or self._process != os.getpid():
            return
        deadline = time.monotonic() + seconds
        while not (is_ready := self._ready.query()) and time.monotonic() < deadline:
            time.sleep(0.01)
        if is_ready:
            self.settle()

    def _act_on(self, outcome: Outcome) -> None:
        if self._outcome is not None:  # a signal's handler has settled it meanwhile
            return
        self._is_acting, self._outcome, self._read = True, outcome, None
        _unsettled.discard(self)
        while self._actions:
            self._actions.pop(0)(outcome)
        self._is_acting = False

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self.settle_if_ready()


def settle_all() -> None:
    """Settle the last step of every engine in this process."""
    for pending in list(_unsettled):
        pending.settle()


@cache
def _settle_as_it_ends(process: int) -> None:
    """Once for each process, since a forked one does not keep its parent's exit handlers."""
    atexit.register(_settle_at_exit)


def _settle_at_exit() -> None:
    """The last step may have been skipped, and is owed its warning like any other."""
    if not hasattr(sys, "last_value"):  # after an uncaught error, the device may be stuck
        for pending in list(_unsettled):
            pending.settle_if_ready(PATIENCE_AT_EXIT)


# A data loader's worker may read a counter or a rate, and a forked child cannot ask the device.
os.register_at_fork(before=settle_all)
