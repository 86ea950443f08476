"""Host buffers that both a device's copy engine and direct I/O can use."""

import mmap
import threading

import torch

from anyzero.accelerator import Accelerator

CHUNK = 1 << 21
"""How many elements move at a time: enough to hide each transfer's latency."""


def spans(length: int) -> list[slice]:
    return [slice(start, min(start + CHUNK, length)) for start in range(0, length, CHUNK)]


class Staging:
    """It grows to the most that it has been asked for."""

    def __init__(self, accelerator: Accelerator, pinned: bool) -> None:
        self._accelerator, self._pinned = accelerator, pinned
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    @torch.inference_mode(False)
    def take(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised, and valid until the next call."""
        nbytes = length * dtype.itemsize
        if nbytes > self.nbytes:
            memory = host_memory(self._accelerator, nbytes, torch.uint8, self._pinned)
            if memory.data_ptr() % mmap.PAGESIZE:
                padded = nbytes + mmap.PAGESIZE
                memory = host_memory(self._accelerator, padded, torch.uint8, self._pinned)
            self._memory = memory[-memory.data_ptr() % mmap.PAGESIZE :]
        return self._memory[:nbytes].view(dtype)


class PerThread(threading.local):
    def __init__(self, accelerator: Accelerator, pinned: bool) -> None:
        self.first, self.second = Staging(accelerator, pinned), Staging(accelerator, pinned)


def host_memory(
    accelerator: Accelerator, length: int, dtype: torch.dtype, pinned: bool
) -> torch.Tensor:
    if pinned:
        return accelerator.pin_empty(length, dtype=dtype)
    return torch.empty(length, dtype=dtype, device="cpu")
