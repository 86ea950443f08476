"""Stream stores through a few host buffers, so that reading, updating and writing run at once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

from anyzero.comm import Handle
from anyzero.zero.offload.staging import Staging
from anyzero.zero.offload.store import FileArray, Store, in_host_memory, read_into, write
from anyzero.zero.offload.tiers import Tiers

SLOTS = 3


class Operand(NamedTuple):
    store: Store
    is_read: bool = True
    is_written: bool = True


class Job(NamedTuple):
    operands: Sequence[Operand]
    span: slice


class Ring:
    def __init__(self, tiers: Tiers) -> None:
        self._slots = [_Slot(tiers) for _ in range(SLOTS)]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for slot in self._slots for buffer in slot.buffers)

    def stream(self, jobs: Sequence[Job]) -> Iterator[list[torch.Tensor]]:
        """Each job's operands in host memory. They are written back once the next is asked for."""
        slots = [self._slots[index % SLOTS] for index in range(len(jobs))]
        with ExitStack() as at_the_end:
            for slot in self._slots:
                at_the_end.callback(slot.wait)
            if jobs:
                slots[0].load(jobs[0])
            for index, slot in enumerate(slots):
                if index + 1 < len(jobs):
                    slots[index + 1].load(jobs[index + 1])
                slot.wait()
                yield slot.tensors
                slot.store()


class _Slot:
    def __init__(self, tiers: Tiers) -> None:
        self.buffers: list[Staging] = []
        self.tensors: list[torch.Tensor] = []
        self._tiers = tiers
        self._transfers: list[Handle] = []

    def wait(self) -> None:
        """For all of them, even if one fails."""
        with ExitStack() as waits:
            while self._transfers:
                waits.callback(self._transfers.pop().wait)

    def load(self, job: Job) -> None:
        self.wait()
        tier, span, length = self._tiers.optimizer, job.span, job.span.stop - job.span.start
        while len(self.buffers) < len(job.operands):
            self.buffers.append(Staging(tier.accelerator, tier.is_pinned))
        self.tensors, self._start, self._changed = [], span.start, []
        for (store, is_read, is_written), buffer in zip(job.operands, self.buffers, strict=False):
            if in_host_memory(store):
                self.tensors.append(store[span])
                continue
            padding = store.padding_after(span) if isinstance(store, FileArray) else 0
            values = buffer.take(length + padding, store.dtype)
            self.tensors.append(values[:length])
            if is_read:
                self._transfers.append(self._start_read(values, store))
            if is_written:
                self._changed.append((values, store))

    def store(self) -> None:
        for values, store in self._changed:
            self._transfers.append(self._start_write(values, store))

    def _start_read(self, values: torch.Tensor, store: Store) -> Handle:
        if isinstance(store, FileArray):
            return store.start_read(values, self._start)
        return self._tiers.inbound.start(partial(read_into, values, store, self._start))

    def _start_write(self, values: torch.Tensor, store: Store) -> Handle:
        if isinstance(store, FileArray):
            return store.start_write(values, self._start)
        return self._tiers.outbound.start(partial(write, store, self._start, values))
