"""A flat that is made whole by copying."""

from contextlib import suppress
from functools import partial

import torch

from anyzero._torch_private import in_backward
from anyzero.hal.collectives import DONE, Handle
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero.agreement.interface import Request, RequestKind
from anyzero.zero.offload import arrays
from anyzero.zero.offload.arrays import Array
from anyzero.zero.params.buffer import WholeBuffer
from anyzero.zero.params.flat import COMPARISONS, Flat, FlatContext, have_same_bytes
from anyzero.zero.plan.blueprint import FlatPlan
from anyzero.zero.transport import as_bytes

_AFTER_FORWARD = 1 << 40
_WORDS_AT_ONCE = 1 << 17


class GatheredFlat(Flat):
    """A flat that is made whole by copying, whether or not the other ranks want it too."""

    _is_gathered = _is_written_unseen = False
    _comparisons_left = COMPARISONS
    _checksum: torch.Tensor | None = None
    """That of an offloaded partition as it was unsharded, while comparisons are left."""
    _read_ahead: tuple[Handle, torch.Tensor] | None = None
    """An offloaded partition that is on its way to the device."""

    def __init__(
        self, plan: FlatPlan, group: ShardGroup, context: FlatContext, whole: WholeBuffer
    ) -> None:
        super().__init__(plan, group, context, whole)
        self._about = f"a gather of {self.name}"
        self._number = context.transport.agreement.enrol(self)
        request = partial(Request, RequestKind.GATHER, self._about, self._number, may_go_alone=True)
        self._in_forward = request(order=self.order)
        self._in_backward = request(order=_AFTER_FORWARD - self.order)

    def _new_partition(self, initial: torch.Tensor) -> Array:
        own = initial[self._partition_range]
        return self.tiers.weights.keep(self.places.weights, own, self.dtype)

    @torch.inference_mode(False)
    def read_ahead(self) -> None:
        """Start bringing an offloaded partition to the device, so that its gather can be early."""
        if self.is_offloaded and not (self._read_ahead or self.whole.is_allocated):
            self.wait_for_update()
            self._read_ahead = self._start_reading()

    def start_gather(self, *, needed: bool = False) -> None:
        if self._is_gathered or self.is_summoned:
            return
        self.wait_for_update()
        if self.is_offloaded and not self._place_partition(needed):
            return
        if not needed and self._transport.agreement.is_alone:
            return
        self.whole.allocate()  # before asking, since the others cannot take back their part
        request = self._in_backward if in_backward() else self._in_forward
        if self._transport.ask(request, self._begin_gather):
            return
        if needed:
            self._borrow()
            self._is_gathered = True

    def wait_for_gather(self) -> None:
        try:
            super().wait_for_gather()
        except OSError:
            self.whole.free()  # so that the next use reads again
            raise

    def unshard(self) -> None:
        was_unsharded = self._is_unsharded
        super().unshard()
        if self._comparisons_left and self.is_offloaded and not was_unsharded:
            self._checksum = self._sum_own_bytes()

    def reshard(self) -> None:
        if self._is_unsharded and self._comparisons_left:
            self._comparisons_left -= 1
            self.adopt_edits()
            with self.tiers.putting_off_failure():
                self._is_written_unseen |= self._differs_from_partition()
        if self._is_written_unseen:
            self._aliased.update(range(len(self.parameters)))
        super().reshard()

    def free(self, backward_is_due: bool) -> None:
        if self._read_ahead or self._gathering is not DONE:
            with self.tiers.putting_off_failure():  # of a read that turned out not to be needed
                self._take_read_ahead()
                self.wait_for_gather()
        self._is_gathered = False
        if not backward_is_due and self.whole.outside_views:  # so they are not autograd's
            self.whole.protect_views()
        self.whole.free()

    def overwrite(self, position: int, values: torch.Tensor) -> None:
        with self.tiers.putting_off_failure():
            self._take_read_ahead()  # which would be out of date
        super().overwrite(position, values)

    # ---- For the other ranks ---------------------------------------------------------------------

    @torch.inference_mode(False)
    def serve(self) -> None:
        """Take part in a gather that only other ranks want."""
        self.wait_for_update()
        unwanted = torch.empty_like(self.whole.tensor)
        try:
            if self.is_offloaded:
                # NaN, for the moment before the others hear of a failure.
                as_bytes(own := unwanted[self._partition_range]).fill_(0xFF)
                arrays.read_into(own, self.partition)
        finally:
            self._gather_into(unwanted).wait()

    def serve_aside(self) -> None:
        with self._transport.aside("serving"):
            self.serve()

    def take_in(self) -> None: ...

    def make_up(self) -> None: ...

    def partition_on_host(self) -> torch.Tensor:
        self.wait_for_update()
        with self._transport.aside("lending"):
            return self.partition[:].cpu()

    # ---- Internals -------------------------------------------------------------------------------

    def _begin_gather(self) -> None:
        self._gathering, self._is_gathered = self._gather_into(self.whole.tensor), True

    def _place_partition(self, needed: bool) -> bool:
        """Start putting an offloaded partition in its place in `whole`, and say if it is there."""
        if not self.whole.is_allocated:
            values = None
            with suppress(OSError):  # the read below meets it again, when it is needed
                values = self._take_read_ahead()
            self.whole.allocate()
            if values is not None:
                self.whole.tensor[self._partition_range].copy_(values)
                return True
            own = self.whole.tensor[self._partition_range]
            self._gathering = self.tiers.start_fetch(own, self.partition)
        if needed:
            self.wait_for_gather()
        return needed

    def _take_read_ahead(self) -> torch.Tensor | None:
        if self._read_ahead is None:
            return None
        (reading, values), self._read_ahead = self._read_ahead, None
        reading.wait()
        return values

    def _start_reading(self) -> tuple[Handle, torch.Tensor]:
        """By the worker, whose staging buffer is the only one that the memory plan counts."""
        values = self._empty.new_empty(len(self.partition))
        return self.tiers.start_fetch(values, self.partition), values

    def _differs_from_partition(self) -> bool:
        """An unchanged checksum spares reading an offloaded partition a second time."""
        checksum, self._checksum = self._checksum, None
        if checksum is not None and torch.equal(checksum, self._sum_own_bytes()):
            return False
        own = self.whole.tensor[self._partition_range]
        return not have_same_bytes(own, self._partition_on_device())

    def _sum_own_bytes(self) -> torch.Tensor:
        """Sums by place too, since a write that only reorders values leaves the plain sum."""
        words = as_bytes(self.whole.tensor[self._partition_range]).view(torch.int64)
        by_place = (chunk.cumsum(0).sum() for chunk in words.split(_WORDS_AT_ONCE))
        return torch.stack([words.sum(), *by_place])

    def _partition_on_device(self) -> torch.Tensor:
        if not self.is_offloaded:
            return self.partition[:]
        reading, values = self._start_reading()
        reading.wait()
        return values

    def _load_partition(self) -> None:
        arrays.read_into(self.whole.tensor[self._partition_range], self.partition)

    def _gather_into(self, whole: torch.Tensor) -> Handle:
        """An offloaded partition must be in its place in `whole` already."""
        if self.is_offloaded and self.group.within.size == 1:  # a library would still copy it
            return DONE
        if self.plan.is_absent:
            return DONE
        own = whole[self._partition_range] if self.is_offloaded else self.partition
        assert isinstance(own, torch.Tensor)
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
