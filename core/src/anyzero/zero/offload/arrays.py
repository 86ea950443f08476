"""Flat arrays that are sliced as tensors are: in memory or in a file, and plain or encoded."""

import mmap
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch

from anyzero.hal.accelerator import get_host_accelerator
from anyzero.hal.accelerator.interface import builder_for
from anyzero.hal.collectives import Handle
from anyzero.hal.ops import AsyncIOBuilder
from anyzero.hal.ops.codec import BlockFormat
from anyzero.zero.offload.staging import PerThread, spans
from anyzero.zero.records import decode, decode_span, encode, records_around


class SwapFile:
    """A file that holds arrays.

    It has no name, so jobs that share a folder cannot meet, and a killed one leaves nothing.
    """

    def __init__(self, folder: Path, staging: PerThread) -> None:
        self.io = builder_for(get_host_accelerator(), AsyncIOBuilder).load()
        self.staging = staging
        folder.mkdir(parents=True, exist_ok=True)
        self.file = self.io.open_temporary(folder)
        self.nbytes = self._claimed = 0

    def claim(self, nbytes: int) -> None:
        """Take the disk's space for this many bytes of arrays, besides those that it holds."""
        if self.nbytes + nbytes > self._claimed:
            self.file.reserve(self.nbytes + nbytes)
            self._claimed = self.nbytes + nbytes

    def allocate(self, length: int, dtype: torch.dtype) -> "FileArray":
        """It starts as zeros. Its space is given back when all of the file's arrays have gone."""
        array = FileArray(self, self.nbytes, length, dtype)
        self.claim(nbytes := in_whole_pages(array.nbytes))
        self.nbytes += nbytes
        return array


class FileArray:
    """A flat array in a swap file."""

    def __init__(self, swap: SwapFile, offset: int, length: int, dtype: torch.dtype) -> None:
        self.dtype, self.nbytes = dtype, length * dtype.itemsize
        self._swap, self._offset, self._length = swap, offset, length
        self.contents = object()
        """A token that is replaced as each write ends, so that a reader can tell a stale copy."""

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, span: slice) -> torch.Tensor:
        """A copy, in host memory."""
        start, stop, _ = span.indices(self._length)
        values = torch.empty(max(0, stop - start), dtype=self.dtype, device="cpu")
        self.read_into(values, start)
        return values

    def __setitem__(self, span: slice, values: torch.Tensor) -> None:
        start, swap = span.indices(self._length)[0], self._swap
        for part in spans(len(values)):
            ready = values[part]
            if not self._suits_direct_io(ready):
                ready = swap.staging.first.take(len(ready), self.dtype).copy_(ready)
            self.start_write(ready, start + part.start).wait()

    def read_into(self, values: torch.Tensor, start: int) -> None:
        swap = self._swap
        for part in spans(len(values)):
            target = staged = values[part]
            if not self._suits_direct_io(target):
                staged = swap.staging.first.take(len(target), self.dtype)
            self.start_read(staged, start + part.start).wait()
            if staged is not target:
                target.copy_(staged)

    def start_read(self, values: torch.Tensor, start: int) -> Handle:
        """The values must be in host memory, and of this dtype."""
        return self._swap.io.read(values, self._swap.file, self._position(start))

    def start_write(self, values: torch.Tensor, start: int) -> Handle:
        return _Write(self, self._swap.io.write(values, self._swap.file, self._position(start)))

    def padding_after(self, span: slice) -> int:
        """The spare elements that complete the last page. Part of a page would stall direct I/O."""
        is_last = span.stop == self._length
        return -self.nbytes % mmap.PAGESIZE // self.dtype.itemsize if is_last else 0

    def _suits_direct_io(self, values: torch.Tensor) -> bool:
        is_plain = values.is_cpu and values.dtype == self.dtype and values.is_contiguous()
        return is_plain and not values.data_ptr() % mmap.PAGESIZE

    def _position(self, index: int) -> int:
        return self._offset + index * self.dtype.itemsize


class _Write(NamedTuple):
    """A write to an array that has been started."""

    array: FileArray
    handle: Handle

    def wait(self) -> None:
        try:
            self.handle.wait()
        finally:
            self.array.contents = object()


class EncodedArray:
    """An array whose values are kept as the block codec's records. It has whole blocks."""

    def __init__(self, records: "Array", format: BlockFormat, dtype: torch.dtype) -> None:
        self.records, self.format, self.dtype = records, format, dtype

    def __len__(self) -> int:
        return len(self.records) // self.format.block_bytes * self.format.block_size

    @property
    def device(self) -> torch.device | None:
        """That of its records. In a file they have none."""
        return getattr(self.records, "device", None)

    def __getitem__(self, span: slice) -> torch.Tensor:
        """A decoded copy."""
        start, stop, _ = span.indices(len(self))
        span = slice(start, max(start, stop))
        records = self.records[records_around(span, self.format)]
        return decode_span(records, self.format, span, self.dtype)

    def __setitem__(self, span: slice, values: torch.Tensor) -> None:
        """A block that is written in parts is rounded each time, so write whole ones if you can.

        A block that has these values already keeps its record. To encode them again might give
        another, and then reading weights and writing them back would change them.
        """
        format, start = self.format, span.indices(len(self))[0]
        if not len(values):
            return
        place = records_around(slice(start, start + len(values)), format)
        old = self.records[place].to(values.device).view(-1, format.block_bytes)
        before = decode(old.view(-1), format, len(old) * format.block_size, self.dtype)
        after = before.nan_to_num(0, 0, 0)  # or the padding of a block would keep it not finite
        after[start % format.block_size :][: len(values)] = values
        is_kept = (before == after).view(len(old), -1).all(1, keepdim=True)
        new = self._encode(after).view_as(old)
        write(self.records, place.start, old.where(is_kept, new).view(-1))

    def _encode(self, values: torch.Tensor) -> torch.Tensor:
        return encode(values, self.format)


Array: TypeAlias = torch.Tensor | FileArray | EncodedArray


def stored(array: Array) -> torch.Tensor | FileArray:
    """What takes the array's memory, or its space on the disk."""
    return stored(array.records) if isinstance(array, EncodedArray) else array


def in_whole_pages(nbytes: int) -> int:
    """What an array of that size takes in a swap file."""
    return -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE


def in_host_memory(array: Array) -> bool:
    return isinstance(array := stored(array), torch.Tensor) and array.is_cpu


def read_into(values: torch.Tensor, array: Array, start: int = 0) -> torch.Tensor:
    if isinstance(array, FileArray):
        array.read_into(values, start)
        return values
    return values.copy_(array[start : start + len(values)])


def write(array: Array, start: int, values: torch.Tensor) -> None:
    """The values may be of any dtype, and on any device."""
    if isinstance(array, torch.Tensor):
        array[start : start + values.numel()].copy_(values)
    else:
        array[start : start + len(values)] = values


def fill(array: Array, span: slice, value: float) -> None:
    if isinstance(array, torch.Tensor):
        array[span].fill_(value)
    else:
        one = torch.tensor(value, dtype=array.dtype, device="cpu")
        array[span] = one.expand(len(range(len(array))[span]))
