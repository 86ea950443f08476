"""Keep the disk busy with the weights that will be wanted next."""

import ctypes
import mmap
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import cycle, islice
from typing import NamedTuple

import torch

from anyzero.hal.collectives import Handle
from anyzero.zero.offload import staging
from anyzero.zero.offload.arrays import FileArray, in_whole_pages

SLOTS = 16
_SLOTS_IF_DIRECT = 4  # they then only bridge the gap between two arrays
_LARGEST_SHARE = 1 / 16

_Recent = tuple[FileArray | None, FileArray | None]


def read_ahead_bytes(bytes_in_files: int) -> int:
    """The host memory for reading ahead in that many bytes of weights. It is at most 64 MiB."""
    slot = min(staging.CHUNK * torch.float32.itemsize, bytes_in_files * _LARGEST_SHARE / SLOTS)
    return SLOTS * in_whole_pages(max(1, int(slot)))


class _Read(NamedTuple):
    """A chunk of an array, on its way into a slot."""

    array: FileArray
    start: int
    contents: object
    values: torch.Tensor
    handle: Handle

    def has(self, array: FileArray, start: int) -> bool:
        return self.array is array and self.start == start and self.contents is array.contents


class ReadAhead:
    """A ring of host buffers that the disk fills in the order in which arrays were read last time.

    It runs on past the end of an array, and so from one token's last weights into the next token's
    first. A wrong guess costs only time. Only one thread may use it.
    """

    def __init__(self, memory: torch.Tensor) -> None:
        self._slots = cycle(memory.view(SLOTS, -1).unbind())
        self._slot_bytes = memory.nbytes // SLOTS
        self._reads, self._depth = deque[_Read](), SLOTS
        self._expected: Iterator[tuple[FileArray, int]] = iter(())
        # Two arrays of context tell a tied weight's uses apart.
        self._recent: _Recent = (None, None)
        self._successors: dict[_Recent, FileArray] = {}

    def read_into(self, values: torch.Tensor, array: FileArray) -> None:
        """Copy all of the array into `values`, which are like it but may be on any device."""
        self._successors[self._recent] = array
        self._recent = (self._recent[1], array)
        is_direct = values.is_cpu and not values.data_ptr() % mmap.PAGESIZE
        self._depth = _SLOTS_IF_DIRECT if is_direct else SLOTS
        try:
            if is_direct and (in_ring := self._length_in_ring(array)) < len(array):
                self._read_around_ring(values, array, in_ring)
            else:
                self._read_through_ring(values, array)
        except BaseException:
            self._drop_reads()
            raise

    def _read_around_ring(self, values: torch.Tensor, array: FileArray, in_ring: int) -> None:
        """What the ring does not have yet goes straight to its place, which saves a copy."""
        if not in_ring:
            self._drop_reads()
        rest = array.start_read(values[in_ring:], in_ring)
        try:
            self._expect_from(len(array))
            self._read_through_ring(values[:in_ring], array)
        finally:
            rest.wait()

    def _read_through_ring(self, values: torch.Tensor, array: FileArray) -> None:
        done = 0
        while done < len(values):
            if not (self._reads and self._reads[0].has(array, done)):
                self._drop_reads()
                self._expect_from(done)
            read = self._reads.popleft()
            read.handle.wait()
            _copy(values[done : done + len(read.values)], read.values)
            done += len(read.values)
            self._fill_slots()

    def _length_in_ring(self, array: FileArray) -> int:
        length = 0
        for read in self._reads:
            if not read.has(array, length):
                break
            length += len(read.values)
        return length

    def _expect_from(self, start: int) -> None:
        """Read on from that place in the latest array."""
        self._expected = _chunks(self._recent, start, self._successors, self._slot_bytes)
        self._fill_slots()

    def _fill_slots(self) -> None:
        for array, start in islice(self._expected, max(0, self._depth - len(self._reads))):
            slot, contents = next(self._slots).view(array.dtype), array.contents
            length = min(len(slot), len(array) - start)
            padding = array.padding_after(slice(start, start + length))
            handle = array.start_read(slot[: length + padding], start)
            self._reads.append(_Read(array, start, contents, slot[:length], handle))

    def _drop_reads(self) -> None:
        while self._reads:
            with suppress(OSError):  # a read that is needed will meet it again
                self._reads.pop().handle.wait()


def _copy(target: torch.Tensor, source: torch.Tensor) -> None:
    if target.is_cpu:  # torch would start a second team of threads, on the cores that compute
        ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
    else:
        target.copy_(source)


def _chunks(
    recent: _Recent, start: int, successors: Mapping[_Recent, FileArray], chunk_bytes: int
) -> Iterator[tuple[FileArray, int]]:
    """Where each chunk starts: in the rest of the latest array, and in those that followed it."""
    while (array := recent[1]) is not None:
        for position in range(start, len(array), chunk_bytes // array.dtype.itemsize):
            yield array, position
        recent, start = (array, successors.get(recent)), 0
