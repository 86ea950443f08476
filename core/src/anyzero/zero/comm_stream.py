"""A side stream for collectives, so that they overlap with compute."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from anyzero.comm import Handle
from anyzero.hal.accelerator import Accelerator


class CommStream:
    """These are the engine's only two stream waits: one as a call starts, and one as it is awaited.

    Buffers are allocated and freed on the compute stream, and never between those two waits, so
    the allocator needs no `record_stream`, which would make it hold on to memory.
    """

    def __init__(
        self, accelerator: Accelerator, around: Callable[[], AbstractContextManager[None]]
    ) -> None:
        """Each start and each wait happens within `around()`."""
        self._accelerator, self._around = accelerator, around
        self._stream = accelerator.Stream()

    def start(self, call: Callable[[], Handle]) -> Handle:
        self.follow_compute()
        with self._around(), self._accelerator.stream(self._stream):
            return _Pending(self, call())

    def finish(self, handle: Handle) -> None:
        with self._around(), self._accelerator.stream(self._stream):
            handle.wait()
        self.lead_compute()

    def follow_compute(self) -> None:
        """Compute wrote the call's input, and may still be reading the memory of its output."""
        self._stream.wait_event(self._accelerator.current_stream().record_event())

    def lead_compute(self) -> None:
        """Compute is about to read the call's output, or to reuse its buffers."""
        self._accelerator.current_stream().wait_event(self._stream.record_event())


@dataclass(frozen=True)
class _Pending:
    lane: CommStream
    handle: Handle

    def wait(self) -> None:
        self.lane.finish(self.handle)
