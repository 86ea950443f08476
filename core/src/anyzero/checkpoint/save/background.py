"""Save from a copy of the state, on a thread, while training goes on."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from queue import SimpleQueue

import torch

from anyzero._text import log_line
from anyzero.checkpoint.failures import failing_together
from anyzero.checkpoint.format.ranges import TensorRange
from anyzero.checkpoint.save.writer import Writer
from anyzero.comm.exiting import unfinished_work
from anyzero.errors import CheckpointError
from anyzero.hal.accelerator import get_accelerator
from anyzero.zero.offload.staging import fresh_pages, pinned_pages

_ALIGNMENT, _COPY_BYTES = 64, 64 << 20
_unreported: set["BackgroundSaver"] = set()
"""Those whose save is running, or has failed without anyone being told."""


class _SaveThread:
    """A thread that is waited for through a lock, and that never begins once it has been.

    Ctrl-C in `Thread.start` leaves it unknown whether the thread runs, and in `Thread.join` it can
    mark a running thread as ended. The next save would then overwrite what this one is writing.
    """

    def __init__(self) -> None:
        self.cleanup = ExitStack()
        """It is closed when the work ends, or is called off."""
        self._running, self._is_called_off = threading.RLock(), False

    def start(self, work: Callable[[], None]) -> None:
        begun = SimpleQueue[bool]()

        def run() -> None:
            with self._running, self.cleanup:
                begun.put(not self._is_called_off)
                if not self._is_called_off:
                    work()

        threading.Thread(target=run, name="anyzero save", daemon=False).start()
        if not begun.get():
            raise CheckpointError(
                "Nothing was saved, because a signal handler waited for this save before it had "
                "begun. Save again."
            )

    def join(self) -> None:
        with self._running, self.cleanup:
            self._is_called_off = True


class BackgroundSaver:
    """The thread that writes one engine's saves, and the host memory that it writes from."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._thread: _SaveThread | None = None
        self._failure: Exception | None = None
        self.processor_seconds = 0.0
        """What the thread of the last save used."""

    @property
    def is_running(self) -> bool:
        return self in _unreported and self._failure is None

    def _snapshot(self, ranges: Sequence[TensorRange]) -> list[TensorRange]:
        """Copy the ranges to host memory, and return ranges that read the copies.

        The buffer is kept for the next save, since fresh pages cost more than the copy does.
        """
        sizes = [each.byte_count + -each.byte_count % _ALIGNMENT for each in ranges]
        if sum(sizes) > len(self._buffer):
            self._buffer = self._buffer.new_empty(0)  # so that the two are never held at once
            self._buffer = _new_buffer(sum(sizes))
        copies = []
        for live, room in zip(ranges, self._buffer[: sum(sizes)].split(sizes), strict=True):
            copy = live._replace(
                read=partial(_read, room.view(live.dtype), live.start), memory=None
            )
            for span in live.split(_COPY_BYTES):
                copy.read(span).copy_(live.read(span))
            copies.append(copy)
        return copies

    def start(self, writer: Writer) -> None:
        """Copy what the writer would read, and run it on a thread. Collective."""
        with failing_together(writer.coordinator):
            copies = self._snapshot(writer.ranges)
        writer = replace(writer, ranges=copies, coordinator=writer.coordinator.for_thread())

        def save() -> None:
            try:
                writer.run()
            except Exception as error:
                self._failure = error
            else:
                self.processor_seconds = time.thread_time()
                _unreported.discard(self)

        self._thread = _SaveThread()
        _unreported.add(self)
        # A disk may take any time. The heartbeats start here and not on the new thread, because
        # Python may refuse to start a thread once the main one has ended.
        self._thread.cleanup.enter_context(writer.coordinator.without_timeout())
        self._thread.start(save)

    def join(self) -> None:
        if self._thread:
            self._thread.join()

    def raise_failure(self) -> None:
        if failure := self._failure:
            self._failure = None
            _unreported.discard(self)
            raise CheckpointError(f"A save in the background failed. {failure}") from failure


def _new_buffer(nbytes: int) -> torch.Tensor:
    """Pinned if it can be, since training waits for the copy."""
    pinned = pinned_pages(get_accelerator(), nbytes)
    # Unpinned, room to grow is free until it is written.
    return fresh_pages(nbytes * 9 // 8) if pinned is None else pinned


def _read(values: torch.Tensor, start: int, span: slice) -> torch.Tensor:
    return values[span.start - start : span.stop - start]


def join_all() -> None:
    """Wait for every engine's save, since any may be writing to the folder that is used next."""
    for saver in list(_unreported):
        saver.join()


@atexit.register
def _report_at_exit() -> None:
    """Exit with status 1 if a save failed unnoticed, or if Ctrl-C ends the wait for one."""
    try:
        for saver in list(_unreported):
            saver.join()
            saver.raise_failure()
    except CheckpointError as error:
        exit_with_error(str(error))
    except KeyboardInterrupt:
        exit_with_error("The program was stopped before its save in the background had ended.")


def exit_with_error(message: str) -> None:
    """For an exit handler, which cannot change the status by raising."""
    try:
        log_line(f"Error: {message}")
        sys.stdout.flush()
    finally:
        os._exit(1)


unfinished_work.append(join_all)
os.register_at_fork(after_in_child=_unreported.clear)  # the threads stay with the parent
