"""Streams and events. A device that has none gets null ones that work."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from anyzero.accelerator.devices import Devices


class NullEvent:
    """An event on a device whose work is already in order. It times with the host's clock."""

    def __init__(self, enable_timing: bool = False, **options: object) -> None:
        self._recorded_at = time.perf_counter()

    def record(self, stream: object = None) -> None:
        self._recorded_at = time.perf_counter()

    def wait(self, stream: object = None) -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "NullEvent") -> float:
        return 1e3 * (end_event._recorded_at - self._recorded_at)


class NullStream:
    """The only queue of a device that has one."""

    def __init__(self, device: object = None, priority: int = 0, **options: object) -> None: ...

    def wait_event(self, event: object) -> None: ...

    def wait_stream(self, stream: object) -> None: ...

    def synchronize(self) -> None: ...

    def query(self) -> bool:
        return True

    def record_event(self, event: NullEvent | None = None) -> NullEvent:
        event = event or NullEvent()
        event.record(self)
        return event


_ONLY_STREAM = NullStream()


class Streams(Devices):
    def has_streams(self) -> bool:
        return hasattr(self.module, "Stream")

    @property
    def Stream(self) -> Any:
        return self.module.Stream if self.has_streams() else NullStream

    @property
    def Event(self) -> Any:
        return self.module.Event if self.has_streams() else NullEvent

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        return self.module.stream(stream) if self.has_streams() else nullcontext()

    def current_stream(self, device_index: int | None = None) -> Any:
        return self.module.current_stream(device_index) if self.has_streams() else _ONLY_STREAM

    def default_stream(self, device_index: int | None = None) -> Any:
        return self.module.default_stream(device_index) if self.has_streams() else _ONLY_STREAM

    def record_stream(self, tensor: Any, stream: Any) -> None:
        """Keep the tensor's memory from being reused until `stream` is done with it."""
        if self.has_streams():
            tensor.record_stream(stream)

    def is_synchronized_device(self) -> bool:
        """Whether an operator has finished when its call returns."""
        return False

    def use_host_timers(self) -> bool:
        return self.is_synchronized_device()

    def resolves_data_dependency(self) -> bool:
        return self.is_synchronized_device()

    def handles_memory_backpressure(self) -> bool:
        return self.is_synchronized_device()
