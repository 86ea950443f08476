"""Streams and events for a device with one queue. Its work is in order, but may not have run."""

import time
from collections.abc import Callable
from typing import Any, ClassVar


class _OneQueue:
    """The base of null streams and events: to wait for either is to wait for the device."""

    _drain: ClassVar[Callable[[], object]]

    def synchronize(self) -> None:
        type(self)._drain()

    def query(self) -> bool:
        """There is no way to ask without waiting."""
        self.synchronize()
        return True


class NullEvent(_OneQueue):
    """An event of a device with no streams. It keeps time by the host's clock."""

    def __init__(self, enable_timing: bool = False, **options: object) -> None:
        self._is_timed = enable_timing
        self._recorded_at = time.perf_counter()

    def record(self, stream: object = None) -> None:
        if self._is_timed:  # the device has to catch up with the host's clock
            self.synchronize()
        self._recorded_at = time.perf_counter()

    def wait(self, stream: object = None) -> None: ...

    def elapsed_time(self, end_event: "NullEvent") -> float:
        return 1e3 * (end_event._recorded_at - self._recorded_at)


class NullStream(_OneQueue):
    """A stream of a device that has none. All work is already in order, so no wait is needed."""

    Event: ClassVar[type[NullEvent]]

    def __init__(self, device: object = None, priority: int = 0, **options: object) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def wait_stream(self, stream: object) -> None: ...

    def record_event(self, event: NullEvent | None = None) -> NullEvent:
        event = event or self.Event()
        event.record(self)
        return event


def only_stream(synchronize: Callable[[], object]) -> Any:
    """A device's one stream. Its class, and the class of its events, wait with `synchronize`."""
    event_class = type("NullEvent", (NullEvent,), {"_drain": synchronize})
    return type("NullStream", (NullStream,), {"_drain": synchronize, "Event": event_class})()
