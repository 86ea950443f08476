"""Collectives for a device that has no library of its own: they go through host memory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from anyzero.hal.collectives.interface import Call, Collectives, Group, Handle, Kind


class _Device(Protocol):
    """The two members of an `Accelerator` that staging needs."""

    def synchronize(self) -> None: ...

    def pin_empty_like(self, tensor: torch.Tensor) -> torch.Tensor: ...


class HostStagedCollectives(Collectives):
    """Collectives that run on a host copy of the input, and copy the output back on `wait`."""

    def __init__(self, accelerator: _Device, host: Collectives) -> None:
        """`host` handles host tensors, as `get_host_accelerator().create_collectives()` does."""
        self._accelerator, self._host = accelerator, host

    def start(self, call: Call) -> Handle:
        if call.kind is Kind.BARRIER:
            self._accelerator.synchronize()
            return self._host.start(call)
        staged = self._stage(call)
        return _CopyBack(self._host.start(staged), [(call, staged)])

    def start_uneven(
        self, call: Call, output_sizes: Sequence[int], input_sizes: Sequence[int]
    ) -> Handle:
        staged = self._stage(call)
        handle = self._host.start_uneven(staged, output_sizes, input_sizes)
        return _CopyBack(handle, [(call, staged)])

    def start_batch(self, calls: Sequence[Call]) -> Handle:
        staged = [self._stage(call) for call in calls]
        return _CopyBack(self._host.start_batch(staged), list(zip(calls, staged, strict=True)))

    def overlaps(self, group: Group = None) -> bool:
        return self._host.overlaps(group)

    def close(self) -> None:
        self._host.close()

    def _stage(self, call: Call) -> Call:
        input = self._accelerator.pin_empty_like(call.input)
        if call.kind is not Kind.RECEIVE:
            input.copy_(call.input)
        in_place = call.output is call.input
        output = input if in_place else self._accelerator.pin_empty_like(call.output)
        return replace(call, input=input, output=output)


@dataclass
class _CopyBack:
    """The handle of calls on the host, which then brings their outputs to the device."""

    handle: Handle
    calls: list[tuple[Call, Call]]
    """Each as it was made, and as it was staged."""

    def wait(self) -> None:
        if self.calls:
            self.handle.wait()
            for call, staged in self.calls:
                if call.kind is not Kind.SEND:
                    call.output.copy_(staged.output)
            self.calls = []
