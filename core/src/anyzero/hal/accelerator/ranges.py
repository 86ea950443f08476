"""Named ranges in torch's profiler, which cost next to nothing while it is off."""

import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

from anyzero.hal.accelerator._torch_private import is_profiling


class _OpenRanges(threading.local):
    """The ranges that a thread has pushed, and has not yet popped."""

    def __init__(self) -> None:
        self._stack: list[AbstractContextManager[Any] | None] = []

    def push(self, name: str) -> None:
        opened = None
        if is_profiling():
            opened = torch.profiler.record_function(name)
            opened.__enter__()
        self._stack.append(opened)

    def pop(self) -> None:
        if self._stack and (opened := self._stack.pop()):
            opened.__exit__(None, None, None)


torch_ranges = _OpenRanges()
