"""Profiler ranges, `torch.compile` and fault detection."""

import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

from anyzero.hal.accelerator.devices import Devices


class _OpenRanges(threading.local):
    def __init__(self) -> None:
        self.stack: list[AbstractContextManager[Any]] = []


_ranges = _OpenRanges()


class Tooling(Devices):
    _compile_backend = "inductor"

    def range_push(self, msg: str, domain: object = None, category: object = None) -> None:
        """Open a named range. By default torch's own profiler shows it."""
        opened = torch.profiler.record_function(msg)
        opened.__enter__()
        _ranges.stack.append(opened)

    def range_pop(self, domain: object = None) -> None:
        if _ranges.stack:
            _ranges.stack.pop().__exit__(None, None, None)

    def get_compile_backend(self) -> str:
        return self._compile_backend

    def set_compile_backend(self, backend: str) -> None:
        known = torch.compiler.list_backends(exclude_tags=())
        if backend not in known:
            raise ValueError(f"torch.compile has no backend {backend!r}; it has {known}.")
        self._compile_backend = backend

    def is_triton_supported(self) -> bool:
        return False

    def prefer_triton_grouped_mm(self) -> bool:
        return False

    def take_faults(self) -> list[str]:
        """The misuses, such as races, that the device has detected since it was last asked."""
        return []
