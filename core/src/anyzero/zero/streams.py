"""The side streams on which collectives run, and the clock of compute's waits for them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

import torch

from anyzero.hal.accelerator import Accelerator
from anyzero.hal.accelerator.interface import priority_stream
from anyzero.hal.collectives import DONE, Handle


@cache
def side_stream(accelerator: Accelerator, device: torch.device, role: str) -> Any:
    """The device's one stream for that role, whose work goes ahead of compute's.

    All engines share it. Streams come from a small pool, so more would be the same ones again.
    """
    return priority_stream(accelerator)


class CommStream:
    """A side stream for collectives, so that they overlap with compute.

    It makes the engine's only two stream waits: one as a call starts, and one as it is awaited.
    Buffers are allocated and freed on the compute stream, and never between those two waits, so
    the allocator needs no `record_stream`, which would make it hold on to memory.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        device: torch.device,
        role: str,
        around: Callable[[str], AbstractContextManager[None]],
    ) -> None:
        """Each start and each wait happens within `around`, which is given its name."""
        self._accelerator, self._around = accelerator, around
        self._has_streams = accelerator.has_streams()
        # A new thread starts on the first device, whichever one it then computes on.
        self._compute = partial(accelerator.current_stream, device.index)
        self._stream = side_stream(accelerator, device, role)
        # A wait on the stream itself would also wait for every call that was started later.
        self._endings = side_stream(accelerator, device, f"the ends of {role}")

    def start(self, name: str, call: Callable[[], Handle]) -> Handle:
        with self._around(name):
            if not self._has_streams:
                return (
                    DONE if (handle := call()) is DONE else _StreamHandle(self, name, handle, None)
                )
            self.follow_compute()
            with self._accelerator.stream(self._stream):
                return _StreamHandle(self, name, call(), self._stream.record_event())

    def finish(self, name: str, handle: Handle, started: Any) -> None:
        with self._around(f"wait for {name}"):
            if not self._has_streams:
                handle.wait()
                return
            self._endings.wait_event(started)
            with self._accelerator.stream(self._endings):
                handle.wait()
            self.lead_compute()

    def follow_compute(self) -> None:
        """Compute wrote the call's input, and may still be reading the memory of its output."""
        self._stream.wait_event(self._compute().record_event())

    def lead_compute(self) -> None:
        """Compute is about to read the call's output, or to reuse its buffers."""
        self._compute().wait_event(self._endings.record_event())


class _StreamHandle:
    """A collective that has been started on a side stream."""

    def __init__(self, stream: CommStream, name: str, handle: Handle, started: Any) -> None:
        self._stream, self._call = stream, (name, handle, started)

    def wait(self) -> None:
        self._stream.finish(*self._call)


class WaitClock:
    """The time for which compute stands still between `start` and `stop`, by the device's clock.

    That is the time that it waits for a side stream, or for a host that is kept waiting. Outside
    `running` it does nothing.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._spans: list[tuple[Any, Any]] | None = None
        self._open = _OpenSpan()

    @contextmanager
    def running(self) -> Iterator[Callable[[], float]]:
        """It gives a function for the milliseconds. Call that once the device is idle."""
        spans: list[tuple[Any, Any]] = []
        outer, self._spans = self._spans, spans
        try:
            yield lambda: sum(start.elapsed_time(end) for start, end in spans)
        finally:
            self._spans = outer
            if outer is not None:
                outer += spans

    def start(self) -> None:
        if self._spans is not None and self._open.start is None:
            self._open.start = self.now()

    def stop(self) -> None:
        start, self._open.start = self._open.start, None
        if self._spans is not None and start is not None:
            self._spans.append((start, self.now()))

    def now(self) -> Any:
        """An event that keeps the time at which compute gets here."""
        return self._accelerator.current_stream().record_event(
            self._accelerator.Event(enable_timing=True)
        )


class _OpenSpan(threading.local):
    """The event at which a thread's present wait began."""

    start: Any = None
