"""Host buffers that both a device's copy engine and direct I/O can use."""

import mmap
import threading
from contextlib import suppress

import torch

from anyzero.hal.accelerator import Accelerator

CHUNK = 1 << 20
"""How many elements move at a time: enough to hide each transfer's latency."""


def spans(length: int) -> list[slice]:
    return [slice(start, min(start + CHUNK, length)) for start in range(0, length, CHUNK)]


class Staging:
    """A host buffer that copies pass through. It grows to the most that it has been asked for."""

    def __init__(self, accelerator: Accelerator, pinned: bool) -> None:
        self._accelerator, self._pinned = accelerator, pinned and accelerator.has_pinned_memory()
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    @torch.inference_mode(False)
    def take(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised, and valid until the next call."""
        nbytes = length * dtype.itemsize
        if nbytes > self.nbytes:
            self._memory = self._pinned_pages(nbytes) if self._pinned else fresh_pages(nbytes)
        return self._memory[:nbytes].view(dtype)

    def _pinned_pages(self, nbytes: int) -> torch.Tensor:
        memory = self._accelerator.pin_empty(nbytes, dtype=torch.uint8)
        if memory.data_ptr() % mmap.PAGESIZE:  # asking for more at once could double the size
            memory = self._accelerator.pin_empty(nbytes + mmap.PAGESIZE, dtype=torch.uint8)
        return memory[-memory.data_ptr() % mmap.PAGESIZE :]


class PerThread(threading.local):
    """Two staging buffers for each thread that uses it."""

    def __init__(self, accelerator: Accelerator, pinned: bool) -> None:
        self.first, self.second = Staging(accelerator, pinned), Staging(accelerator, pinned)


@torch.inference_mode(False)
def fresh_pages(nbytes: int) -> torch.Tensor:
    """Huge ones if there are any: they fault in faster, and a disk takes them in fewer requests."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def host_memory(
    accelerator: Accelerator, length: int, dtype: torch.dtype, pinned: bool
) -> torch.Tensor:
    if pinned:
        return accelerator.pin_empty(length, dtype=dtype)
    return torch.empty(length, dtype=dtype, device="cpu")
