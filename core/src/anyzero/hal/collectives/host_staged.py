"""Collectives for a device that has no library of its own: they go through host memory."""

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
        input = self._accelerator.pin_empty_like(call.input)
        if call.kind is not Kind.RECEIVE:
            input.copy_(call.input)
        in_place = call.output is call.input
        output = input if in_place else self._accelerator.pin_empty_like(call.output)
        handle = self._host.start(replace(call, input=input, output=output))
        return handle if call.kind is Kind.SEND else _CopyBack(handle, output, call.output)

    def overlaps(self, group: Group = None) -> bool:
        return self._host.overlaps(group)

    def close(self) -> None:
        self._host.close()


@dataclass
class _CopyBack:
    """The handle of a call on the host, which then brings its output to the device."""

    handle: Handle
    staged: torch.Tensor | None
    destination: torch.Tensor

    def wait(self) -> None:
        if self.staged is not None:
            self.handle.wait()
            self.destination.copy_(self.staged)
            self.staged = None
