"""The most memory that has been in use. `torch.mps` tells only the present figures."""

from contextlib import suppress
from typing import Any

import torch

_NO_STATISTICS = (AttributeError, RuntimeError)  # how an older torch refuses


class Peaks:
    """The allocator's own peaks where torch keeps them, and otherwise the highest samples."""

    def __init__(self, mps: Any) -> None:
        self._mps = mps
        self._allocated = self._reserved = 0

    def sample(self) -> tuple[int, int]:
        """What is allocated now, and what the driver holds."""
        allocated = int(self._mps.current_allocated_memory())
        reserved = int(self._mps.driver_allocated_memory())
        self._allocated = max(self._allocated, allocated)
        self._reserved = max(self._reserved, reserved)
        return allocated, reserved

    def highest(self) -> tuple[int, int]:
        self.sample()
        kept = _statistics() or {}
        return (
            max(self._allocated, kept.get("allocated_bytes.all.peak", 0)),
            max(self._reserved, kept.get("reserved_bytes.all.peak", 0)),
        )

    def reset(self) -> None:
        self._allocated = self._reserved = 0
        with suppress(*_NO_STATISTICS):
            torch.accelerator.reset_peak_memory_stats()

    def are_exact(self) -> bool:
        return _statistics() is not None


def _statistics() -> dict[str, Any] | None:
    try:
        return torch.accelerator.memory_stats()
    except _NO_STATISTICS:
        return None
