"""End a rank's process in good time, however its program or another rank's has ended.

A device's library, such as NCCL, makes that hard in two ways. To destroy its process group is a
collective call, which a rank that has raised would wait in for ever. And a rank that waits in one
of its collectives never learns that a peer has gone. gloo has neither trait.
"""

import atexit
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import psutil
import torch.distributed as dist

from anyzero import _launcher_link
from anyzero._text import log_line
from anyzero.comm._torch_private import before_threads_are_joined
from anyzero.errors import CommunicationError
from anyzero.mesh.store_client import SilentStoreError, StoreClient, own_connection, tcp_store_of

GRACE_SECONDS = 15.0
"""How long a process has to exit by itself, once it is known that a rank has raised.

It starts again whenever the process has written `_PROGRESS_BYTES` more, as it does in a save.
"""
_PROGRESS_BYTES = 1 << 20
_POLL_SECONDS = 1.0
_PATIENCE_SECONDS = 5.0  # for the store's answer, and for the other ranks to reach their ends
_LAST_RESORT_SECONDS = 10
_LONGEST_ERROR = 2000
_LONGEST_TRACEBACK = 20_000

unfinished_work: list[Callable[[], None]] = []
"""Each waits for work that is worth finishing even after a failure, such as a save."""


class Departures:
    """The ranks' record, in their store, of which have raised and how many have reached the end."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._size, self._store = size, StoreClient(own_connection(store))
        is_launchers = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._serves_store = rank == 0 and tcp_store_of(store) is not None and not is_launchers
        # A job that was restarted may find an earlier one's counts.
        self._first_failure = f"failure/{self._call('add', 'failures', 0) + 1}"
        self._earlier_ends = self._call("add", "ends", 0)

    def first_failure(self) -> str | None:
        if not self._store.call("check", [_key(self._first_failure)], patience=_patience):
            return None
        return bytes(self._call("get", self._first_failure)).decode()

    def report_failure(self, failure: str) -> None:
        place = self._call("add", "failures", 1)
        self._call("set", f"failure/{place}", failure.encode(errors="replace"))
        if self._serves_store:  # which ends with this process, so the others need time to look
            time.sleep(2 * _POLL_SECONDS)

    def do_all_end(self) -> bool:
        """Sign out, and say whether every other rank does so soon enough."""
        deadline, ends = time.monotonic() + _PATIENCE_SECONDS, self._call("add", "ends", 1)
        while ends - self._earlier_ends < self._size:
            if time.monotonic() > deadline:
                self._call("add", "ends", -1)  # or the last to come would take us for present
                return False
            time.sleep(0.02)
            ends = self._call("add", "ends", 0)
        return True

    def _call(self, method: str, name: str, *arguments: Any) -> Any:
        return self._store.call(method, _key(name), *arguments, patience=_patience)


class _ExitGuard:
    """A thread that sees to the end of the default process group, and of the process if need be.

    The main thread may be stuck in the device's driver, so it is never relied on.
    """

    def __init__(self, departures: Departures | None, is_ours: bool) -> None:
        """A group on gloo has no `departures`. One that is not ours is not for us to destroy."""
        world: Any = dist.group.WORLD
        self._world, self._rank = weakref.ref(world), dist.get_rank()
        self._departures, self._is_ours = departures, is_ours
        self._destroys_locally = is_ours and departures is None
        self._failure: str | None = None
        self._deadline, self._is_finalizing = 0.0, False
        self._is_called, self._is_done = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="anyzero exit", daemon=True)
        if dist.get_world_size() > 1:
            self._thread.start()
        else:
            self._is_done.set()
        weakref.finalize(world, self._let_go).atexit = False

    def is_current(self) -> bool:
        return dist.is_initialized() and dist.group.WORLD is self._world()

    def notice_own_failure(self) -> None:
        if (error := fatal_error()) is not None and self._failure is None:
            said = f"rank {self._rank} raised {type(error).__name__}: {error}"
            self._failure = said[:_LONGEST_ERROR]
            text = "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:]
            _launcher_link.tell("error", {"text": text, "is_effect": is_effect(error)})
            self._is_called.set()

    def at_exit(self) -> None:
        self.notice_own_failure()
        self._is_called.set()
        self._is_done.wait(4 * _PATIENCE_SECONDS)
        if self._failure and self._thread.is_alive():
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            self._is_finalizing = True
            _limit_finalization(max(1, self._deadline - time.monotonic()))
        if self._destroys_locally and self.is_current():
            # A group whose threads outlive the interpreter can abort the process as it exits.
            dist.destroy_process_group()

    def _let_go(self) -> None:
        """Of the store, so that the next process group gets an empty one."""
        self._departures = None

    def _run(self) -> None:
        try:
            while not self._is_called.wait(_POLL_SECONDS) and self.is_current():
                if not _is_interactive() and self._has_heard_of_failure():
                    break
            if self._failure is None:
                self._destroy_together()
                return
            for wait in unfinished_work:
                wait()
            self._deadline = time.monotonic() + GRACE_SECONDS
            with suppress(dist.DistError):
                if self._departures:
                    self._departures.report_failure(self._failure)
        finally:
            self._is_done.set()
        self._await_deadline()
        # A script that has destroyed the group, and goes on, has dealt with the failure.
        if self._is_called.is_set() or self.is_current():
            self._stop_process()

    def _await_deadline(self) -> None:
        """A process that is still writing, or has begun a save meanwhile, gets more time."""
        written = _bytes_written()
        while (left := self._deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL_SECONDS))
            for wait in unfinished_work:
                wait()
            if (total := _bytes_written()) - written >= _PROGRESS_BYTES:
                written, self._deadline = total, time.monotonic() + GRACE_SECONDS
                if self._is_finalizing:
                    _limit_finalization(GRACE_SECONDS)

    def _has_heard_of_failure(self) -> bool:
        try:
            if self._departures and (failure := self._departures.first_failure()):
                self._failure = self._failure or failure
        except SilentStoreError:
            pass  # the job may be suspended
        except dist.DistError:  # rank 0 has ended, and taken the store with it
            self._let_go()
        return self._failure is not None

    def _destroy_together(self) -> None:
        with suppress(RuntimeError):  # a rank has gone, and exiting frees all the same things
            departures = self._departures if self._is_ours and self.is_current() else None
            if departures and departures.do_all_end():
                dist.destroy_process_group()

    def _stop_process(self) -> None:
        try:
            if fatal_error() is None:
                _launcher_link.tell("error", {"text": self._failure, "is_effect": True})
            log_line(f"Error: rank {self._rank} is stopping, because {self._failure}")
            sys.stdout.flush()
        finally:
            os._exit(1)


_guards: list[_ExitGuard] = []
"""That of the latest default group."""


def departures_for(backend: str, store: Any, rank: int, size: int) -> Departures | None:
    """What ranks on that backend need, which may be a list such as `cpu:gloo,cuda:nccl`."""
    libraries = {pair.rpartition(":")[2] for pair in backend.lower().split(",")}
    if size > 1 and libraries != {"gloo"}:
        with suppress(RuntimeError):  # a store of the script's own may not count
            return Departures(store, rank, size)
    return None


def is_guarded() -> bool:
    return any(guard.is_current() for guard in _guards)


def guard_exit(departures: Departures | None, *, is_ours: bool) -> None:
    """Watch over the default process group from now on."""
    if not _guards:
        with suppress(RuntimeError):  # the main thread has ended already
            before_threads_are_joined(_notice_own_failure)
        atexit.unregister(_at_exit)
        atexit.register(_at_exit)
    _guards[:] = [_ExitGuard(departures, is_ours)]


def _notice_own_failure() -> None:
    for guard in _guards:
        guard.notice_own_failure()


def _at_exit() -> None:
    for guard in _guards:
        guard.at_exit()


def _is_interactive() -> bool:
    """At a prompt or in a notebook an error ends nothing, and the user decides when to stop."""
    return hasattr(sys, "ps1")


def fatal_error() -> BaseException | None:
    """That which ended the main thread. pytest and others leave errors that they caught here."""
    last = getattr(sys, "last_traceback", None)
    if _is_interactive() or last is None or last.tb_frame.f_back is not None:
        return None
    return getattr(sys, "last_value", None)


def is_effect(error: BaseException) -> bool:
    """Whether it most likely comes of another rank's failure. gloo raises plain `RuntimeError`s."""
    if isinstance(error, (CommunicationError, dist.DistError)):
        return True
    return type(error) is RuntimeError and "gloo" in str(error).lower()


def _bytes_written() -> int:
    try:
        written: int = psutil.Process().io_counters().write_chars
    except (AttributeError, OSError, RuntimeError, ValueError, psutil.Error):  # only Linux tells
        return 0
    return written


def _limit_finalization(seconds: float) -> None:
    """Python stops its threads before the libraries' destructors run, and those may hang."""
    # This timer is a thread in C, which exits with status 1. Python stops it too, at the end.
    faulthandler.dump_traceback_later(seconds, file=_nowhere(), exit=True)
    signal.alarm(int(seconds + _LAST_RESORT_SECONDS))


@cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)


def _key(name: str) -> str:
    return f"anyzero/departures/{name}"


def _patience() -> float:
    return _PATIENCE_SECONDS


os.register_at_fork(after_in_child=_guards.clear)  # the thread stays with the parent
