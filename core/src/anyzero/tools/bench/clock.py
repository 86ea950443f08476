"""Time work that all ranks do at once."""

import math
import statistics
from collections.abc import Callable
from time import perf_counter

from anyzero.hal.accelerator import Accelerator
from anyzero.mesh.coordinator import Coordinator

_ROUNDS = 3
_MOST_REPEATS = 1000


class Clock:
    """What gives every rank the time of the slowest. All its calls are collective."""

    def __init__(self, accelerator: Accelerator, coordinator: Coordinator, seconds: float) -> None:
        """Each measurement takes about that many seconds."""
        self._accelerator, self._coordinator, self._seconds = accelerator, coordinator, seconds

    def time(self, work: Callable[[], object]) -> float:
        """The seconds of one call, among many in a row. It is the median of a few rounds."""
        self._round(work, 1)  # which may connect, or choose a kernel
        repeats = min(math.ceil(self._seconds / _ROUNDS / self._round(work, 1)), _MOST_REPEATS)
        return statistics.median(self._round(work, repeats) for _ in range(_ROUNDS))

    def _round(self, work: Callable[[], object], repeats: int) -> float:
        self._accelerator.synchronize()
        self._coordinator.exchange(None)
        start = perf_counter()
        for _ in range(repeats):
            work()
        self._accelerator.mark_step()
        self._accelerator.synchronize()
        slowest: float = max(self._coordinator.exchange(perf_counter() - start))
        return slowest / repeats
