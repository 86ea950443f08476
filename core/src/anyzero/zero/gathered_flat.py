"""A flat that is made whole by copying, whether or not the other ranks want it too."""

from functools import cache
from typing import TYPE_CHECKING, Any

import torch

from anyzero._torch_private import in_backward
from anyzero.comm import Handle
from anyzero.hal.accelerator import Accelerator
from anyzero.zero.agreement.board import Kind
from anyzero.zero.offload.store import Store, read_into
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.flat import Flat
from anyzero.zero.plan.blueprint import FlatPlan
from anyzero.zero.transport import as_bytes

if TYPE_CHECKING:
    from anyzero.zero.model import ShardedModel

_AFTER_FORWARD = 1 << 40


class GatheredFlat(Flat):
    def __init__(self, spec: FlatPlan, model: "ShardedModel", whole: WholeBuffer) -> None:
        super().__init__(spec, model, whole)
        transport = model.transport
        self._is_gathered = False
        self._about = f"a gather of {self.name}"
        self._number = transport.agreement.enrol(self)
        self._stream = _lending_stream(transport.accelerator, transport.device)

    def _keep(self, initial: torch.Tensor) -> Store:
        return self.tiers.weights.keep(self.places.weights, initial[self._kept], self.dtype)

    def fetch(self, *, needed: bool = False) -> None:
        """If it is not `needed` yet, it does not go ahead without the other ranks."""
        if self._is_gathered or self.is_lent:
            return
        if self.is_offloaded:  # what starts early is then the slower part: reading its own piece
            if not self.whole.is_allocated:
                self.whole.allocate()
                self._arrival = self.tiers.inbound.start(self._load_piece)
            if not needed:
                return
            self.await_arrival()
        order = _AFTER_FORWARD - self.order if in_backward() else self.order
        if self._transport.agree(Kind.GATHER, self._about, self._number, order, may_go_alone=True):
            self.whole.allocate()
            self._arrival, self._is_gathered = self._gather_into(self.whole.tensor), True
        elif needed:
            self._borrow()
            self._is_gathered = True

    def await_arrival(self) -> None:
        try:
            super().await_arrival()
        except OSError:
            self.whole.free()  # so that the next use reads again
            raise

    def drop(self, backward_is_due: bool) -> None:
        with self.tiers.putting_off_failure():  # of a read that turned out not to be needed
            self.await_arrival()
        self._is_gathered = False
        if not backward_is_due and self.whole.outside_views:  # so they are not autograd's
            self.whole.has_escaped = True
        self.whole.free()

    @torch.inference_mode(False)
    def serve(self) -> None:
        """Take part in a gather that only other ranks want."""
        unwanted = torch.empty_like(self.whole.tensor)
        try:
            if self.is_offloaded:
                # NaN, for the moment before the others hear of a failure.
                as_bytes(own := unwanted[self._kept]).fill_(0xFF)
                read_into(own, self.piece)
        finally:
            self._gather_into(unwanted).wait()

    def shard_on_host(self) -> torch.Tensor:
        accelerator, device = self._transport.accelerator, self._transport.device
        accelerator.set_device(device.index or 0)
        with accelerator.stream(self._stream):
            self._stream.wait_event(self._transport.shards_written)
            return self.piece[:].cpu()

    def _load_piece(self) -> None:
        read_into(self.whole.tensor[self._kept], self.piece)

    def _gather_into(self, whole: torch.Tensor) -> Handle:
        """An offloaded piece must be in its place in `whole` already."""
        own = whole[self._kept] if self.is_offloaded else self.piece[:]
        return self._transport.gather(self.name, whole, own, self._transport.grid.within)

    def _borrow(self) -> None:
        grid = self._transport.grid
        self.whole.allocate()
        whole = as_bytes(self.whole.tensor)
        on_host = whole if whole.is_cpu else torch.empty_like(whole, device="cpu")
        rows, first = on_host.view(grid.size, -1), grid.rank - grid.seat
        # Starting from the next seat spreads several borrowers over the lenders.
        seats = ((grid.seat + offset) % grid.size for offset in range(1, grid.size))
        pieces = {first + seat: rows[seat] for seat in seats}
        try:
            self._transport.agreement.borrow(self._number, self._about, pieces)
        except BaseException:
            self.whole.free()
            raise
        whole.copy_(on_host)
        self._load_piece()


@cache
def _lending_stream(accelerator: Accelerator, device: torch.device) -> Any:
    """Compute may be waiting for the borrower, in a collective of the user's, and so may the
    library's own stream. That comes from a small pool, which the priority keeps this one out of."""
    return accelerator.Stream(priority=-1)
