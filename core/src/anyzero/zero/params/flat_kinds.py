"""The three ways in which a flat's weights become whole, and the choice between them."""

from functools import cache, partial
from typing import Any

import torch

from anyzero._torch_private import in_backward
from anyzero.hal.accelerator import Accelerator
from anyzero.hal.collectives import Handle, SharedBuffer
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.agreement.interface import RequestKind
from anyzero.zero.offload import arrays
from anyzero.zero.offload.arrays import Array
from anyzero.zero.offload.places import Place
from anyzero.zero.params import placeholder
from anyzero.zero.params.buffer import MappedBuffer, WholeBuffer
from anyzero.zero.params.flat import Flat, FlatContext
from anyzero.zero.plan.blueprint import FlatPlan
from anyzero.zero.transport import as_bytes

_AFTER_FORWARD = 1 << 40
_COMPARISONS = 2
"""How often a new flat compares its weights by value. TorchScript, a captured graph or a kernel may
write to them without taking `.data` in Python, and code that does so does it from the start."""


class ResidentFlat(Flat):
    """A flat whose weights stay whole: any below stage 3, and the small parameters' at stage 3."""

    _has_aliases = False
    _comparisons_left = _COMPARISONS

    def note_alias(self, position: int, alias: torch.Tensor) -> None:
        self._has_aliases = True  # for good, since the script may keep the alias

    @torch.no_grad()
    def commit_edits(self) -> None:
        super().commit_edits()
        if self.master is self.shard:
            return
        if self._comparisons_left and not self._has_aliases:
            self._comparisons_left -= 1
            self._has_aliases = not _equal(self.shard[:], self.master[:].to(self.dtype))
        if self._has_aliases:
            self._update_master(slice(0, len(self.shard)), self.shard[:])

    def _new_partition(self, initial: torch.Tensor) -> torch.Tensor:
        self.whole.allocate()
        return self.whole.tensor.copy_(initial)[self._partition_range]

    def start_gather(self, *, needed: bool = False) -> None: ...

    def gather_updates(self) -> None:
        if not self.owns_all:
            super().gather_updates()
            self.wait_for_gather()
            whole, own = self.whole.tensor, self.whole.tensor[self._partition_range]
            self._gathering = self._transport.gather(self.name, whole, own, self.group.within)


class GatheredFlat(Flat):
    """A flat that is made whole by copying, whether or not the other ranks want it too."""

    _is_gathered = _is_written_unseen = False
    _comparisons_left = _COMPARISONS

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
                self._is_written_unseen |= not _equal(own, self._partition_on_device())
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


class MappedFlat(Flat):
    """A flat whose partitions lie side by side in shared memory, so it is whole without a copy.

    Other ranks may read the partition at any time, except inside `Transport.together`, so it is
    written only there. The model's own edits stay in this rank's view until they are committed.
    """

    def __init__(
        self, plan: FlatPlan, group: ShardGroup, context: FlatContext, shared: SharedBuffer
    ) -> None:
        self._shared = shared
        whole = MappedBuffer(plan.layout, plan.dtype, context.transport.device, shared)
        super().__init__(plan, group, context, whole)

    def _new_partition(self, initial: torch.Tensor) -> torch.Tensor:
        return self._shared.part.view(self.dtype).copy_(initial[self._partition_range])

    def start_gather(self, *, needed: bool = False) -> None:
        self.whole.allocate()

    @torch.no_grad()
    def commit_edits(self) -> None:
        super().commit_edits()
        if self._shared.has_private_writes():
            view = self._view()
            for position, segment in enumerate(self.layout.segments):
                self._write_partition(position, segment.view(view))
            self._shared.drop_private_writes()

    @torch.no_grad()
    def overwrite(self, position: int, values: torch.Tensor) -> None:
        super().overwrite(position, values)
        if self._shared.has_private_writes():  # which would hide the new values
            self.layout.segments[position].view(self._view()).copy_(values)

    @torch.no_grad()
    def _adopt(self, position: int) -> None:
        parameter, view = self.parameters[position], self.whole.views[position]
        if not parameter.is_set_to(view):
            placeholder.set_values(parameter, view.copy_(parameter.clone()))

    def _view(self) -> torch.Tensor:
        return self._shared.whole().view(self.dtype)


def make_flat(plan: FlatPlan, group: ShardGroup, context: FlatContext) -> Flat:
    """Take over the plan's parameters, in the kind of flat that suits them. Collective."""
    transport, is_resident = context.transport, plan.unit is None
    if not is_resident and plan.places.weights is Place.DEVICE:
        partition_bytes = plan.layout.size // group.within.size * plan.dtype.itemsize
        if shared := transport.allocate_shared(partition_bytes, group.within):
            return MappedFlat(plan, group, context, shared)
    whole = WholeBuffer(plan.layout, plan.dtype, transport.device, context.pool)
    return (ResidentFlat if is_resident else GatheredFlat)(plan, group, context, whole)


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.equal(as_bytes(first), as_bytes(second.to(first.device)))


@cache
def _lending_stream(accelerator: Accelerator, device: torch.device) -> Any:
    """The stream on which partitions are copied out for borrowers.

    Compute may be waiting for the borrower, in a collective of the user's, and so may the
    library's own stream. That comes from a small pool, which the priority keeps this one out of.
    """
    return accelerator.Stream(priority=-1)
