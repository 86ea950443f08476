"""Pass arrays through a few host buffers, so that reading, updating and writing run at once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

from anyzero.hal.collectives import Handle
from anyzero.hal.ops import BlockFormat
from anyzero.zero.offload.arrays import Array, FileArray, in_host_memory, read_into, write
from anyzero.zero.offload.staging import Staging
from anyzero.zero.offload.stream_copy import start_copy
from anyzero.zero.offload.tiers import Tiers

SLOTS = 3


class Operand(NamedTuple):
    """An array that an update uses, and whether it reads or writes it."""

    array: Array
    is_read: bool = True
    is_written: bool = True
    format: BlockFormat | None = None
    """If the array holds records, their format. A window's span then counts their values."""

    def span_of(self, span: slice) -> slice:
        if self.format is None:
            return span
        return slice(self.format.nbytes(span.start), self.format.nbytes(span.stop))


class Window(NamedTuple):
    """The same span of several arrays, which one call of an op updates."""

    operands: Sequence[Operand]
    span: slice


class Ring:
    """A few sets of host buffers that take turns: one loads, one is updated and one writes back."""

    def __init__(self, tiers: Tiers, has_own_stream: bool = False) -> None:
        """If it runs in a worker, which `has_own_stream`, it writes to the device on that."""
        self._slots = [_Slot(tiers, has_own_stream) for _ in range(SLOTS)]

    def iterate(self, windows: Sequence[Window]) -> Iterator[list[torch.Tensor]]:
        """Each window's operands in host memory. Asking for the next writes them back."""
        slots = [self._slots[index % SLOTS] for index in range(len(windows))]
        with ExitStack() as at_the_end:
            for slot in self._slots:
                at_the_end.callback(slot.wait)
            if windows:
                slots[0].load(windows[0])
            for index, slot in enumerate(slots):
                if index + 1 < len(windows):
                    slots[index + 1].load(windows[index + 1])
                slot.wait()
                yield slot.tensors
                slot.write_back()


class _Slot:
    """One set of a ring's buffers, with the transfers that fill and empty it."""

    def __init__(self, tiers: Tiers, has_own_stream: bool) -> None:
        self.buffers: list[Staging] = []
        self.tensors: list[torch.Tensor] = []
        self._tiers, self._has_own_stream = tiers, has_own_stream
        self._transfers: list[Handle] = []

    def wait(self) -> None:
        """For all of them, even if one fails."""
        with ExitStack() as waits:
            while self._transfers:
                waits.callback(self._transfers.pop().wait)

    def load(self, window: Window) -> None:
        self.wait()
        tier = self._tiers.optimizer
        while len(self.buffers) < len(window.operands):
            self.buffers.append(Staging(tier.accelerator, tier.is_pinned))
        self.tensors, self._changed = [], []
        for operand, buffer in zip(window.operands, self.buffers, strict=False):
            array, span = operand.array, operand.span_of(window.span)
            if in_host_memory(array):
                self.tensors.append(array[span])
                continue
            length = span.stop - span.start
            padding = array.padding_after(span) if isinstance(array, FileArray) else 0
            values = buffer.take(length + padding, array.dtype)
            self.tensors.append(values[:length])
            if operand.is_read:
                self._transfers.append(self._start_read(values, array, span.start))
            if operand.is_written:
                self._changed.append((values, array, span.start))

    def write_back(self) -> None:
        for values, array, start in self._changed:
            self._transfers.append(self._start_write(values, array, start))

    def _start_read(self, values: torch.Tensor, array: Array, start: int) -> Handle:
        if isinstance(array, FileArray):
            return array.start_read(values, start)
        return self._tiers.inbound.start(partial(read_into, values, array, start))

    def _start_write(self, values: torch.Tensor, array: Array, start: int) -> Handle:
        if isinstance(array, FileArray):
            return array.start_write(values, start)
        if self._has_own_stream:
            target = array[start : start + len(values)]
            return start_copy(target, values, self._tiers.optimizer.accelerator)
        return self._tiers.outbound.start(partial(write, array, start, values))
