"""Streams and events. A device that has none gets null ones that work."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from anyzero.hal.accelerator.devices import Devices
from anyzero.hal.accelerator.null_streams import only_stream


class Streams(Devices):
    def has_streams(self) -> bool:
        return hasattr(self.module, "Stream")

    @cached_property
    def _only_stream(self) -> Any:
        return only_stream(self.synchronize)

    @property
    def Stream(self) -> Any:
        return self.module.Stream if self.has_streams() else type(self._only_stream)

    @property
    def Event(self) -> Any:
        return self.module.Event if self.has_streams() else self._only_stream.Event

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        return self.module.stream(stream) if self.has_streams() else nullcontext()

    def current_stream(self, device_index: int | None = None) -> Any:
        return self.module.current_stream(device_index) if self.has_streams() else self._only_stream

    def default_stream(self, device_index: int | None = None) -> Any:
        return self.module.default_stream(device_index) if self.has_streams() else self._only_stream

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
