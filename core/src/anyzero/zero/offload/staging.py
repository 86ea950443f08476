"""Host buffers that both a device's copy engine and direct I/O can use."""

import mmap
import os
import threading
import weakref
from contextlib import suppress

import torch

from anyzero.hal.accelerator import Accelerator

CHUNK = 1 << 20
"""How many elements move at a time: enough to hide each transfer's latency."""


def spans(length: int) -> list[slice]:
    return [slice(start, min(start + CHUNK, length)) for start in range(0, length, CHUNK)]


class Staging:
    """A host buffer that copies pass through. It grows to the most that it has been asked for."""

    def __init__(self, accelerator: Accelerator, pinned: bool, may_be_forked: bool = True) -> None:
        """One that the disk fills between our calls must not be forked, or a read could be lost."""
        self._accelerator, self._pinned = accelerator, pinned and accelerator.has_pinned_memory()
        self._new_pages = fresh_pages if may_be_forked else _unforked_pages
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    @property
    def nbytes(self) -> int:
        return self._memory.nbytes

    @torch.inference_mode(False)
    def take(self, length: int, dtype: torch.dtype) -> torch.Tensor:
        """Uninitialised, and valid until the next call."""
        nbytes = length * dtype.itemsize
        if nbytes > self.nbytes:
            self._memory = self._pinned_pages(nbytes) if self._pinned else self._new_pages(nbytes)
        return self._memory[:nbytes].view(dtype)

    def _pinned_pages(self, nbytes: int) -> torch.Tensor:
        if (memory := pinned_pages(self._accelerator, nbytes)) is not None:
            return memory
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
    return torch.frombuffer(_map_pages(nbytes), dtype=torch.uint8)


@torch.inference_mode(False)
def pinned_pages(accelerator: Accelerator, nbytes: int) -> torch.Tensor | None:
    """Fresh pages that stay pinned while any tensor views them, or `None` if the device cannot.

    torch's own pinned memory comes in powers of two, and so may take twice what was asked for.
    """
    if not nbytes or not accelerator.has_pinned_memory():
        return None
    alignment = max(accelerator.pin_memory_alignment(), mmap.PAGESIZE)
    size = nbytes + -nbytes % alignment
    memory = _map_pages(size + alignment - mmap.PAGESIZE)
    with suppress(AttributeError, OSError):  # or each worker of a data loader would get a copy
        memory.madvise(mmap.MADV_DONTFORK)
    start = -torch.frombuffer(memory, dtype=torch.uint8).data_ptr() % alignment
    view = memoryview(memory)[start : start + nbytes]
    pages = torch.frombuffer(view, dtype=torch.uint8)
    if not accelerator.register_host_memory(pages.data_ptr(), size):
        return None
    weakref.finalize(
        view, _unpin, accelerator, memory, pages.data_ptr(), os.getpid()
    ).atexit = False
    return pages


def host_memory(
    accelerator: Accelerator, length: int, dtype: torch.dtype, pinned: bool
) -> torch.Tensor:
    if not pinned:
        return torch.empty(length, dtype=dtype, device="cpu")
    if (pages := pinned_pages(accelerator, length * dtype.itemsize)) is None:
        return accelerator.pin_empty(length, dtype=dtype)
    return pages.view(dtype)


def _unforked_pages(nbytes: int) -> torch.Tensor:
    memory = _map_pages(nbytes)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_DONTFORK)
    weakref.finalize(view := memoryview(memory), _keep_in_child, memory, os.getpid()).atexit = False
    return torch.frombuffer(view, dtype=torch.uint8)


def _map_pages(nbytes: int) -> mmap.mmap:
    """Huge ones if there are any: they fault in faster, and a disk takes them in fewer requests."""
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _unpin(accelerator: Accelerator, memory: mmap.mmap, address: int, owner: int) -> None:
    """`memory` is kept mapped until this has run."""
    if os.getpid() == owner:
        accelerator.unregister_host_memory(address)
    _keep_in_child(memory, owner)


def _keep_in_child(memory: mmap.mmap, owner: int) -> None:
    if os.getpid() != owner:
        _parents_pages.append(memory)


_parents_pages: list[mmap.mmap] = []
"""A forked child has none of these pages. To unmap them would hit what it has put there since."""
