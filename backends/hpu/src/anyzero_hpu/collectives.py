"""Gaudi's HCCL, with a way round each call that it gets wrong."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Call, Handle, Kind, Reduction, TorchCollectives

_REDUCE: dict[Reduction, Callable[[torch.Tensor, int], torch.Tensor]] = {
    Reduction.SUM: torch.sum,
    Reduction.MAX: torch.amax,
    Reduction.MIN: torch.amin,
}


class HcclCollectives(TorchCollectives):
    """HCCL's collectives, with integer reductions and odd counts of bytes done another way."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    def start(self, call: Call) -> Handle:
        input = call.input
        if call.kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER):
            return super().start(call) if input.is_floating_point() else self._reduce_here(call)
        if input.element_size() == 1 and input.numel() % 2:
            return self._copy_widened(call)
        return super().start(call)

    def _reduce_here(self, call: Call) -> Handle:
        """HCCL reduces only floats, which would round large integers, but it copies any bits."""
        ranks, output = dist.get_world_size(call.group), call.output.view(-1)
        terms = output.new_empty(ranks, output.numel())
        kind = Kind.ALL_GATHER if call.kind is Kind.ALL_REDUCE else Kind.ALL_TO_ALL
        handle = self.start(replace(call, kind=kind, output=terms))
        reduce = _REDUCE[call.reduction]
        return _Staged(self._accelerator, handle, terms, lambda: output.copy_(reduce(terms, 0)))

    def _copy_widened(self, call: Call) -> Handle:
        """The bridge makes an odd count of bytes even in place, over whatever lies next to them."""
        input, output = (tensor.view(-1).view(torch.uint8) for tensor in (call.input, call.output))
        sent = input.bfloat16()  # which holds every byte's value exactly
        received = sent if call.output is call.input else sent.new_empty(output.numel())
        handle = super().start(replace(call, input=sent, output=received))
        if call.kind is Kind.SEND:
            return handle
        return _Staged(self._accelerator, handle, received, lambda: output.copy_(received))


@dataclass
class _Staged:
    """A call into a temporary, from which `deliver` fills the caller's tensor."""

    accelerator: Accelerator
    handle: Handle
    temporary: torch.Tensor
    deliver: Callable[[], object] | None

    def wait(self) -> None:
        deliver, self.deliver = self.deliver, None
        if deliver:
            self.handle.wait()
            deliver()
            # The caller may wait on a stream other than the one that allocated it.
            self.accelerator.record_stream(self.temporary, self.accelerator.current_stream())
