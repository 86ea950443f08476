"""MPS has one queue. Work on it is in order, but the host still has to wait for it."""

from typing import Any

from anyzero.accelerator.streams import NullEvent, NullStream


class QueueEvent(NullEvent):
    """`torch.mps.Event`, with the arguments that other devices' events take."""

    def __init__(self, mps: Any, enable_timing: bool = False, **options: object) -> None:
        self._mps, self._event = mps, mps.Event(enable_timing)
        self._is_recorded = False

    def record(self, stream: object = None) -> None:
        self._event.record()
        self._is_recorded = True

    def query(self) -> bool:
        return not self._is_recorded or bool(self._event.query())

    def synchronize(self) -> None:
        self._mps.synchronize()

    def elapsed_time(self, end_event: Any) -> float:
        self._mps.synchronize()
        return float(self._event.elapsed_time(end_event._event))


class Queue(NullStream):
    def __init__(self, mps: Any, device: object = None, priority: int = 0) -> None:
        self._mps = mps

    def synchronize(self) -> None:
        self._mps.synchronize()

    def query(self) -> bool:
        """torch cannot ask without waiting."""
        self.synchronize()
        return True

    def record_event(self, event: NullEvent | None = None) -> NullEvent:
        return super().record_event(event or _Marker(self))


class _Marker(NullEvent):
    """The engine records an event for each collective, and one queue needs no work to order."""

    def __init__(self, queue: Queue) -> None:
        super().__init__()
        self._queue = queue

    def synchronize(self) -> None:
        self._queue.synchronize()

    def query(self) -> bool:
        return self._queue.query()
