"""How a sharded flat becomes whole, whether or not the other ranks want it too."""

from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from anyzero._torch_private import in_backward
from anyzero.accelerator import Accelerator
from anyzero.agreement.board import Kind
from anyzero.comm import DONE, Handle
from anyzero.offload.store import read_into
from anyzero.zero.transport import Transport, as_bytes

if TYPE_CHECKING:
    from anyzero.zero.flat import Flat

_AFTER_FORWARD = 1 << 40


@cache
def _lending_stream(accelerator: Accelerator, device: torch.device) -> Any:
    """Compute may be waiting for the borrower, in a collective of the user's, and so may the
    library's own stream. That comes from a small pool, which the priority keeps this one out of."""
    return accelerator.Stream(priority=-1)


class Sharing:
    def __init__(self, flat: "Flat", transport: Transport) -> None:
        self._flat, self._transport = flat, transport
        self._about = f"a gather of {flat.name}"
        self._number = transport.agreement.enrol(self)
        self._stream = _lending_stream(transport.accelerator, transport.device)
        transport.agreement.has_shards = True

    def start_gather(self, *, needed: bool) -> Handle | None:
        """Allocate the whole weights and start filling them. If not `needed`, it may do neither."""
        flat, transport = self._flat, self._transport
        order = _AFTER_FORWARD - flat.order if in_backward() else flat.order
        if transport.agree(Kind.GATHER, self._about, self._number, order, may_go_alone=True):
            flat.whole.allocate()
            return transport.gather(flat.name, flat.whole.tensor, self._own_part(flat.whole.tensor))
        if not needed:
            return None
        self._borrow()
        return DONE

    @torch.inference_mode(False)
    def serve(self) -> None:
        flat = self._flat
        unwanted = torch.empty_like(flat.whole.tensor)
        own = self._own_part(unwanted)
        try:
            if flat.is_offloaded:
                as_bytes(own).fill_(0xFF)  # NaN, for the moment before the others hear of a failure
                read_into(own, flat.shard)
        finally:
            self._transport.gather(flat.name, unwanted, own).wait()

    def shard_on_host(self) -> torch.Tensor:
        accelerator, device = self._transport.accelerator, self._transport.device
        accelerator.set_device(device.index or 0)
        with accelerator.stream(self._stream):
            self._stream.wait_event(self._transport.shards_written)
            return self._flat.shard[:].cpu()

    def _own_part(self, whole: torch.Tensor) -> torch.Tensor:
        """Where a gather finds this rank's shard. An offloaded one is put in its place first."""
        flat = self._flat
        return whole[flat.owned] if flat.is_offloaded else flat.shard[:]

    def _borrow(self) -> None:
        flat, transport = self._flat, self._transport
        flat.whole.allocate()
        whole = as_bytes(flat.whole.tensor)
        on_host = whole if whole.is_cpu else torch.empty_like(whole, device="cpu")
        try:
            transport.agreement.borrow(self._number, self._about, on_host.view(transport.ranks, -1))
        except BaseException:
            flat.whole.free()
            raise
        whole.copy_(on_host)
        read_into(flat.whole.tensor[flat.owned], flat.shard)
