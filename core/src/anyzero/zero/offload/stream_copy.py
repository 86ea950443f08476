"""A copy between the host and the device that runs on the current stream, beside the CPU's work."""

from typing import Any, NamedTuple

import torch

from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Handle


def start_copy(target: torch.Tensor, source: torch.Tensor, accelerator: Accelerator) -> Handle:
    """The host must keep both, and leave them alone, until it has waited."""
    target.copy_(source, non_blocking=accelerator.has_pinned_memory())
    return _Copy(accelerator.current_stream().record_event())


class _Copy(NamedTuple):
    """A copy that has been queued. Waiting for it blocks the host."""

    done: Any

    def wait(self) -> None:
        self.done.synchronize()
