"""A rank's pulse, from which `anyzero launch --hang_timeout` tells whether it hangs.

A thread beats a few times a second. With each beat it says whether the program has made progress,
and if not, whether it is waiting for other ranks. The launcher compares all the ranks' pulses.
"""

import atexit
import faulthandler
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache

import psutil

from anyzero import _launcher_link
from anyzero.mesh._torch_private import collectives_started, groups_by_name
from anyzero.mesh.activity import CALLS_BETWEEN_RANKS, Stack, stack_of

TIMED_STEPS = 5
"""A rank is slow if it was so in this many timed steps in a row."""

_BEAT_SECONDS = 0.25
_PROGRESS_BYTES = 64 << 10  # read or written between two beats
_WAITS = (
    *CALLS_BETWEEN_RANKS,
    "anyzero.zero.agreement",
    "anyzero.engine.pipeline.links",
    "anyzero.optim.outcome",  # where the host waits for a device to finish a step's collectives
)
_MODULE_CALLS = "torch.nn.modules.module"
_LONG_WORK = ("anyzero.checkpoint", "torch._dynamo.convert_frame", "torch._inductor.compile_fx")


class _Program:
    """The counts that the program's own threads keep."""

    phases = 0
    excuses = 0
    lock = threading.Lock()


def note_progress() -> None:
    _Program.phases += 1


@contextmanager
def without_hang_timeout() -> Iterator[None]:
    """For long work that shows no progress, such as a wait for a server. One rank may use it alone.

    Meanwhile `anyzero launch --hang_timeout` takes the job to be making progress.
    """
    _count_excuses(1)
    try:
        yield
    finally:
        _count_excuses(-1)


def _count_excuses(change: int) -> None:
    """The launcher is told at once, since the work may hold the GIL, and so stop the pulse."""
    with _Program.lock:
        _Program.excuses += change
        _launcher_link.tell("excused", _Program.excuses)


@cache
def start_pulse() -> None:
    """Beat until the program ends, if the launcher wants that."""
    if not _launcher_link.is_watched() or (folder := _launcher_link.own_folder()) is None:
        return
    stacks = os.open(folder / _launcher_link.STACK_FILE, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    faulthandler.register(_launcher_link.STACK_SIGNAL, stacks, all_threads=True)
    has_ended, owner = threading.Event(), os.getpid()
    thread = threading.Thread(target=_beat, args=[has_ended], name="anyzero pulse", daemon=True)
    thread.start()

    @atexit.register
    def end() -> None:
        if os.getpid() == owner:
            has_ended.set()
            thread.join()


def _beat(has_ended: threading.Event) -> None:
    signs, progress = _Signs(), 0
    for beat in itertools.count():
        stack = stack_of(threading.main_thread().ident or 0) or Stack([], [])
        collectives = {name: collectives_started(each) for name, each in groups_by_name().items()}
        pulse: dict[str, object] = {"beat": beat}
        if signs.show_progress(stack, collectives):
            progress += 1
        else:
            pulse |= {"is_in_call": _is_in_call(stack), "collectives": collectives}
        _launcher_link.tell("pulse", pulse | {"progress": progress})
        if has_ended.wait(_BEAT_SECONDS):
            _launcher_link.tell("pulse", "ended")
            return


def _is_in_call(stack: Stack) -> bool:
    """The innermost of our frames counts, since the coordinator also runs others' work."""
    ours = next((module for module in stack.modules if module.startswith("anyzero.")), "")
    innermost = stack.modules[0] if stack.modules else ""
    return innermost.startswith("torch.distributed") or ours.startswith(_WAITS)


def _is_at_long_work(stack: Stack) -> bool:
    return not _is_in_call(stack) and any(each.startswith(_LONG_WORK) for each in stack.modules)


class _Signs:
    """The signs of progress, each as it stood at the last beat."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._counts: object = None
        self._module_call: object = None
        self._bytes = 0

    def show_progress(self, stack: Stack, collectives: dict[str, int]) -> bool:
        counts, self._counts = self._counts, (_Program.phases, len(sys.modules), collectives)
        signs = [counts != self._counts, self._has_moved_bytes(), self._is_in_new_module(stack)]
        return any(signs) or _is_at_long_work(stack)

    def _has_moved_bytes(self) -> bool:
        before = self._bytes
        with suppress(AttributeError, OSError, RuntimeError, ValueError, psutil.Error):
            counters = self._process.io_counters()  # only Linux tells
            self._bytes = counters.read_chars + counters.write_chars
        return self._bytes - before >= _PROGRESS_BYTES

    def _is_in_new_module(self, stack: Stack) -> bool:
        """That shows a model which runs without an engine. A loop within one `forward` does not."""
        if _MODULE_CALLS not in stack.modules:
            return False
        innermost = stack.modules.index(_MODULE_CALLS)
        forward, _ = stack.places[max(0, innermost - 1)]
        before, self._module_call = self._module_call, (forward, stack.places[innermost:])
        return before != self._module_call
