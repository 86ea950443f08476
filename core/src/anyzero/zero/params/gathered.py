"""A flat that is made whole by copying."""

from functools import cache, partial
from typing import Any

import torch

from anyzero._torch_private import in_backward
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Handle
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.agreement.interface import RequestKind
from anyzero.zero.offload import arrays
from anyzero.zero.offload.arrays import Array
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.flat import COMPARISONS, Flat, FlatContext, have_same_bytes
from anyzero.zero.plan.blueprint import FlatPlan
from anyzero.zero.transport import as_bytes

_AFTER_FORWARD = 1 << 40


class GatheredFlat(Flat):
    """A flat that is made whole by copying, whether or not the other ranks want it too."""

    _is_gathered = _is_written_unseen = False
    _comparisons_left = COMPARISONS

    def __init__(
        self, plan: FlatPlan, group: ShardGroup, context: FlatContext, whole: WholeBuffer
    ) -> None:
        super().__init__(plan, group, context, whole)
        transport = context.transport
        self._about = f"a gather of {self.name}"
        self._number = transport.agreement.enrol(self)
        self._stream = _lending_stream(transport.accelerator, transport.device)

    def _new_partition(self, initial: torch.Tensor) -> Array:
        own = initial[self._partition_range]
        return self.tiers.weights.keep(self.places.weights, own, self.dtype)

    def start_gather(self, *, needed: bool = False) -> None:
        if self._is_gathered or self.is_summoned:
            return
        if self.is_offloaded:  # what starts early is then the slower part: reading the partition
            if not self.whole.is_allocated:
                self.whole.allocate()
                self._gathering = self.tiers.inbound.start(self._load_partition)
            if not needed:
                return
            self.wait_for_gather()
        order = _AFTER_FORWARD - self.order if in_backward() else self.order
        kind = RequestKind.GATHER
        if self._transport.agree(kind, self._about, self._number, order, may_go_alone=True):
            self.whole.allocate()
            self._gathering, self._is_gathered = self._gather_into(self.whole.tensor), True
        elif needed:
            self._borrow()
            self._is_gathered = True

    def wait_for_gather(self) -> None:
        try:
            super().wait_for_gather()
        except OSError:
            self.whole.free()  # so that the next use reads again
            raise

    def reshard(self) -> None:
        if self._is_unsharded and self._comparisons_left:
            self._comparisons_left -= 1
            self.adopt_edits()
            with self.tiers.putting_off_failure():
                own = self.whole.tensor[self._partition_range]
                self._is_written_unseen |= not have_same_bytes(own, self._partition_on_device())
        if self._is_written_unseen:
            self._aliased.update(range(len(self.parameters)))
        super().reshard()

    def free(self, backward_is_due: bool) -> None:
        with self.tiers.putting_off_failure():  # of a read that turned out not to be needed
            self.wait_for_gather()
        self._is_gathered = False
        if not backward_is_due and self.whole.outside_views:  # so they are not autograd's
            self.whole.protect_views()
        self.whole.free()

    @torch.inference_mode(False)
    def serve(self) -> None:
        """Take part in a gather that only other ranks want."""
        unwanted = torch.empty_like(self.whole.tensor)
        try:
            if self.is_offloaded:
                # NaN, for the moment before the others hear of a failure.
                as_bytes(own := unwanted[self._partition_range]).fill_(0xFF)
                arrays.read_into(own, self.partition)
        finally:
            self._gather_into(unwanted).wait()

    def partition_on_host(self) -> torch.Tensor:
        accelerator, device = self._transport.accelerator, self._transport.device
        accelerator.set_device(device.index or 0)
        with accelerator.stream(self._stream):
            self._stream.wait_event(self._transport.shards_written)
            return self.partition[:].cpu()

    def _partition_on_device(self) -> torch.Tensor:
        if not self.is_offloaded:
            return self.partition[:]
        values = torch.empty_like(self.whole.tensor[self._partition_range])
        # By the worker, whose staging buffer is the only one that the memory plan counts.
        self.tiers.inbound.start(partial(arrays.read_into, values, self.partition)).wait()
        return values

    def _load_partition(self) -> None:
        arrays.read_into(self.whole.tensor[self._partition_range], self.partition)

    def _gather_into(self, whole: torch.Tensor) -> Handle:
        """An offloaded partition must be in its place in `whole` already."""
        own = whole[self._partition_range] if self.is_offloaded else self.partition[:]
        return self._transport.gather(self.name, whole, own, self.group.within)

    def _borrow(self) -> None:
        within = self.group.within
        self.whole.allocate()
        whole = as_bytes(self.whole.tensor)
        on_host = whole if whole.is_cpu else torch.empty_like(whole, device="cpu")
        rows = on_host.view(within.size, -1)
        # Starting from the next rank spreads several borrowers over the lenders.
        lenders = ((within.rank + offset) % within.size for offset in range(1, within.size))
        partitions = {within.members[lender]: rows[lender] for lender in lenders}
        try:
            self._transport.agreement.borrow(self._number, self._about, partitions)
        except BaseException:
            self.whole.free()
            raise
        whole.copy_(on_host)
        self._load_partition()


@cache
def _lending_stream(accelerator: Accelerator, device: torch.device) -> Any:
    """The stream on which partitions are copied out for borrowers.

    Compute may be waiting for the borrower, in a collective of the user's, and so may the
    library's own stream. That comes from a small pool, which the priority keeps this one out of.
    """
    return accelerator.Stream(priority=-1)
