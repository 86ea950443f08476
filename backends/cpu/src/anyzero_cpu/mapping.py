"""One file mapped twice: shared, for this rank's part, and copy-on-write, for the whole."""

import mmap
import os
import sys
from contextlib import suppress
from functools import cache

import torch

from anyzero.hal.collectives import SharedBuffer
from anyzero_cpu import memory_file, native

# The top three bits of a page's entry in the page map: present, swapped, and the file's own.
_PRIVATE_IN_MEMORY, _PRIVATE_SWAPPED = 0b100, 0b010
_ENTRY_BYTES = 8
_TOP_BYTE = _ENTRY_BYTES - 1 if sys.byteorder == "little" else 0
_IS_PRIVATE = bytes(top >> 5 in (_PRIVATE_IN_MEMORY, _PRIVATE_SWAPPED) for top in range(256))


class Mapping(SharedBuffer):
    """A shared buffer that is a file in memory, mapped by every rank."""

    def __init__(self, fd: int, local_rank: int, part_bytes: int) -> None:
        path, nbytes, start = f"/proc/self/fd/{fd}", os.fstat(fd).st_size, local_rank * part_bytes
        os.posix_fallocate(fd, start, part_bytes)
        shared = torch.UntypedStorage.from_file(path, True, nbytes)
        self._private = torch.UntypedStorage.from_file(path, False, nbytes)
        self.part = _bytes_of(shared[start : start + part_bytes])

    def whole(self) -> torch.Tensor:
        return _bytes_of(self._private[:])

    def has_private_writes(self) -> bool:
        pages = -(-self._private.nbytes() // mmap.PAGESIZE)
        first, entries = self._private.data_ptr() // mmap.PAGESIZE, bytearray(pages * _ENTRY_BYTES)
        os.preadv(_page_map(os.getpid()), [entries], first * _ENTRY_BYTES)
        return 1 in entries[_TOP_BYTE::_ENTRY_BYTES].translate(_IS_PRIVATE)

    def drop_private_writes(self) -> None:
        native.load().drop_private_pages(self._private.data_ptr(), self._private.nbytes())


@cache
def mappings_work() -> bool:
    """Linux behaves as `Mapping` needs, but a sandbox that imitates it may not."""
    with suppress(*memory_file.UNAVAILABLE, ValueError):
        fd = memory_file.create("anyzero.probe", 1).fd
        try:
            mapping = Mapping(fd, 0, 1)
        finally:
            os.close(fd)
        whole, seen = mapping.whole(), []
        for action in (
            lambda: None,
            lambda: mapping.part.fill_(1),
            lambda: whole.fill_(2),
            mapping.drop_private_writes,
        ):
            action()
            seen.append((int(whole), mapping.has_private_writes()))
        return seen == [(0, False), (1, False), (2, True), (1, False)]
    return False


@cache
def _page_map(pid: int) -> int:
    """It stays open, because a process that has since given up privileges could not open it."""
    return os.open("/proc/self/pagemap", os.O_RDONLY)


def _bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
