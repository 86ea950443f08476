"""Reuse of large host buffers. Faulting in fresh pages costs more than filling them."""

from contextlib import suppress

import torch

from anyzero.hal.accelerator import StoragePool
from anyzero_cpu import native

_SMALL = 64 << 10  # malloc reuses these by itself
_LOOSEST_FIT = 4  # a spare serves requests down to this fraction of its size

# The package's one private torch call. Older torch lacks it, and relies on huge pages alone.
_swap_memory = getattr(torch.UntypedStorage, "_swap_data_ptr_", None)


class RecyclingPool(StoragePool):
    """A pool that keeps freed memory: of each rough size, no more than was once in use together."""

    def __init__(self) -> None:
        self._spares: list[torch.UntypedStorage] = []

    def allocate(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        if nbytes * _LOOSEST_FIT < _SMALL:  # no spare fits
            storage.resize_(nbytes)
            return
        if spare := self._take(nbytes, nbytes * _LOOSEST_FIT):
            _swap_memory(storage, spare)  # type: ignore[misc]
            return
        self._take(nbytes // _LOOSEST_FIT, nbytes)  # the new buffer will serve in its place
        storage.resize_(nbytes)
        with suppress(ImportError, AttributeError):  # no kernels, or not Linux
            native.load().advise_huge_pages(storage.data_ptr(), nbytes)

    def free(self, storage: torch.UntypedStorage) -> None:
        if _swap_memory and storage.nbytes() >= _SMALL:
            self._spares.append(torch.UntypedStorage(0, device="cpu"))
            _swap_memory(storage, self._spares[-1])
        else:
            storage.resize_(0)

    def cached_bytes(self) -> int:
        return sum(spare.nbytes() for spare in self._spares)

    def clear(self) -> None:
        self._spares.clear()

    def _take(self, least: int, most: int) -> torch.UntypedStorage | None:
        sizes = [(spare.nbytes(), index) for index, spare in enumerate(self._spares)]
        fitting = [(size, index) for size, index in sizes if least <= size <= most]
        return self._spares.pop(min(fitting)[1]) if fitting else None
