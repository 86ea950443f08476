"""How a sharded flat becomes whole, whether or not the other ranks want it too."""

from typing import TYPE_CHECKING

import torch

from anyzero._torch_private import in_backward
from anyzero.agreement.board import Kind
from anyzero.comm import DONE, Handle
from anyzero.offload.store import read_into
from anyzero.zero.transport import Transport, as_bytes

if TYPE_CHECKING:
    from anyzero.zero.flat import Flat

_AFTER_FORWARD = 1 << 40


class Sharing:
    def __init__(self, flat: "Flat", transport: Transport) -> None:
        self._flat, self._transport = flat, transport
        self._about = f"a gather of {flat.name}"
        self._number = transport.agreement.enrol(self)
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
        if flat.is_offloaded:
            as_bytes(own).fill_(0xFF)  # NaN, so that the others cannot miss a failed read
            with flat.tiers.putting_off_failure():
                read_into(own, flat.shard)
        self._transport.gather(flat.name, unwanted, own).wait()

    def shard_on_host(self) -> torch.Tensor:
        # Its own stream, because compute may be waiting for the borrower, in a user's collective.
        accelerator, device = self._transport.accelerator, self._transport.device
        accelerator.set_device(device.index or 0)
        with accelerator.stream(stream := accelerator.Stream()):
            stream.wait_event(self._transport.shards_written)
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
