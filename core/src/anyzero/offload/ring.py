"""Stream stores through a few host buffers, so that reading, updating and writing run at once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch

from anyzero.comm import DONE, Handle
from anyzero.offload.staging import Staging
from anyzero.offload.store import Store, in_host_memory, read_into, write
from anyzero.offload.tiers import Tiers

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
        self._transfer: Handle = DONE

    def wait(self) -> None:
        transfer, self._transfer = self._transfer, DONE
        transfer.wait()

    def load(self, job: Job) -> None:
        self.wait()
        tier, span = self._tiers.optimizer, job.span
        while len(self.buffers) < len(job.operands):
            self.buffers.append(Staging(tier.accelerator, tier.is_pinned))
        self.tensors, self._start, self._staged = [], span.start, []
        for operand, buffer in zip(job.operands, self.buffers, strict=False):
            if in_host_memory(operand.store):
                self.tensors.append(operand.store[span])
            else:
                self.tensors.append(buffer.take(span.stop - span.start, operand.store.dtype))
                self._staged.append((operand, self.tensors[-1]))
        if wanted := [(o.store, values) for o, values in self._staged if o.is_read]:
            self._transfer = self._tiers.inbound.start(partial(_read_all, wanted, self._start))

    def store(self) -> None:
        if changed := [(o.store, values) for o, values in self._staged if o.is_written]:
            self._transfer = self._tiers.outbound.start(partial(_write_all, changed, self._start))


def _read_all(pairs: list[tuple[Store, torch.Tensor]], start: int) -> None:
    for store, values in pairs:
        read_into(values, store, start)


def _write_all(pairs: list[tuple[Store, torch.Tensor]], start: int) -> None:
    for store, values in pairs:
        write(store, start, values)
