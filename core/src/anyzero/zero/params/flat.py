"""A flat: the weights of several parameters, end to end, which one collective can move."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from anyzero._torch_private import in_backward, version
from anyzero.errors import AnyzeroError
from anyzero.hal.accelerator import Accelerator, StoragePool
from anyzero.hal.collectives import DONE, Handle, SharedBuffer
from anyzero.mesh.shard_group import ShardGroup
from anyzero.zero import owners
from anyzero.zero.agreement.interface import RequestKind
from anyzero.zero.offload import arrays
from anyzero.zero.offload.arrays import Array
from anyzero.zero.offload.places import Place
from anyzero.zero.offload.state_offloader import StateOffloader
from anyzero.zero.offload.tiers import Tiers
from anyzero.zero.params import placeholder
from anyzero.zero.params.buffer import MappedBuffer, WholeBuffer
from anyzero.zero.params.local_slice import LocalSlice
from anyzero.zero.plan.blueprint import FlatPlan
from anyzero.zero.plan.policy import Policy
from anyzero.zero.transport import Transport, as_bytes

_AFTER_FORWARD = 1 << 40


@dataclass(frozen=True)
class FlatContext:
    """What all the flats of a model, and their gradients, have in common."""

    policy: Policy
    transport: Transport
    pool: StoragePool
    tiers: Tiers
    offloader: StateOffloader


class Flat(ABC):
    """The weights of the parameters that share a unit, a dtype, trainability and a shard group.

    A rank updates its `shard`, which lies in the `partition` that it keeps between uses.
    `start_gather` begins to fill the `whole` buffer, and `unshard` points the parameters at it.
    `reshard` makes them placeholders again, and `free` gives back the buffer's memory.
    """

    @torch.no_grad()
    def __init__(
        self, plan: FlatPlan, group: ShardGroup, context: FlatContext, whole: WholeBuffer
    ) -> None:
        self.plan, self.group, self.context, self.whole = plan, group, context, whole
        self.parameters, self.layout, self.order = plan.parameters, plan.layout, plan.order
        self.name = str(self.layout)
        self.dtype, self.trainable, self.resident = plan.dtype, plan.trainable, plan.unit is None
        self.places, self.tiers = plan.places, context.tiers
        self.owns_all = not context.policy.shards_optimizer
        """Whether the shard is the whole flat, as it is at stage 0."""
        self._transport = context.transport
        self._is_unsharded = False
        self._summons = Counter[int]()
        """For each parameter's position, how many times it is summoned."""
        self._gathering: Handle = DONE
        self._versions = [version(parameter) for parameter in self.parameters]
        self._given_dtypes = [parameter.dtype for parameter in self.parameters]
        self._empty = whole.tensor.new_empty(0)

        self.shard_range = self._partition_range = slice(0, self.layout.size)
        if not self.owns_all:
            self.shard_range = self.layout.shard(group.shard_index)
            self._partition_range = group.partition_of(self.layout.size)
        initial = self._initial_values(plan.exact_dtype)
        self.shard = self.partition = self._new_partition(initial)
        if self.shard_range != self._partition_range:
            start = self.shard_range.start - self._partition_range.start
            self.shard = self.partition[start : start + self.layout.shard_size]
        # The master comes from the values as given, before they were rounded to `dtype`.
        self.master = self.shard
        if not plan.shares_master:
            own = initial[self.shard_range]
            self.master = self.tiers.optimizer.keep(self.places.optimizer, own, own.dtype)
        if self.resident:
            self.unshard()
        else:
            self.reshard()

    @abstractmethod
    def _new_partition(self, initial: torch.Tensor) -> Array:
        """This rank's partition, filled from the whole values."""

    @property
    def is_offloaded(self) -> bool:
        """Whether its weights are off the device, by the config or by `offload_states`."""
        return getattr(self.partition, "device", None) != self.whole.tensor.device

    # ---- Unsharding and resharding ---------------------------------------------------------------

    @abstractmethod
    def start_gather(self, *, needed: bool = False) -> None:
        """If it is not `needed` yet, it does not go ahead without the other ranks."""

    def wait_for_gather(self) -> None:
        gathering, self._gathering = self._gathering, DONE
        gathering.wait()

    def unshard(self) -> None:
        self.start_gather(needed=True)
        self.wait_for_gather()
        self._is_unsharded = True
        for position, parameter in enumerate(self.parameters):
            if position not in self._summons:
                placeholder.set_values(parameter, self.whole.views[position])

    def reshard(self, may_be_written: bool = False) -> None:
        self.adopt_edits(of_all=may_be_written)
        self._is_unsharded = False
        for position, parameter in enumerate(self.parameters):
            if position not in self._summons:
                placeholder.make_placeholder(parameter, self._empty)

    def free(self, backward_is_due: bool) -> None:
        self.whole.free()

    # ---- The step --------------------------------------------------------------------------------

    def gather_updates(self) -> None:
        """Start bringing the rest of what this rank keeps up to date with the ranks' new shards."""
        if across := self.group.across:
            partition, shard = self.partition[:], self.shard[:]
            self._gathering = self._transport.gather(self.name, partition, shard, across)

    def round_master(self) -> None:
        """Give the shard its master's values."""
        if self.master is not self.shard:
            arrays.write(self.shard, 0, self.master[:])

    def drop_master(self) -> None:
        """Training is over, so the shard is all that is left of the weights."""
        self.master = self.shard

    # ---- One parameter at a time -----------------------------------------------------------------

    def weights_of(self, position: int) -> LocalSlice:
        """This rank's slice of one parameter. Reads come from the master, and writes go to both.

        Writing does not change weights that are already whole.
        """
        copies = [self.master] if self.master is self.shard else [self.master, self.shard]
        return LocalSlice(self.layout.segments[position], self.shard_range, copies)

    @torch.inference_mode(False)
    def assemble(self, local: LocalSlice) -> torch.Tensor:
        """A new, whole tensor from every rank's slice. Collective."""
        segment, group = local.segment, self.group
        values = torch.empty(segment.shape, dtype=local.dtype, device=self._transport.device)
        values.view(-1)[local.span].copy_(local.read())
        if not self.owns_all:
            for index in self.layout.shards_of(segment):
                in_parameter, _ = segment.overlap(self.layout.shard(index))
                part = values.view(-1)[in_parameter]
                self._transport.broadcast(part, group.ranks, group.rank_with(index))
        return values

    @property
    def is_summoned(self) -> bool:
        """Whether all of its parameters are."""
        return len(self._summons) == len(self.parameters)

    def summon(self, position: int) -> None:
        """Give one parameter whole values of its own, which outlast any resharding. Collective."""
        if position not in self._summons:
            self.commit_edits()
            weights = LocalSlice(self.layout.segments[position], self.shard_range, [self.shard])
            placeholder.set_values(self.parameters[position], self.assemble(weights))
        self._summons[position] += 1

    def dismiss(self, position: int) -> bool:
        """Undo one `summon`, and say whether it was the last."""
        self._summons[position] -= 1
        if self._summons[position]:
            return False
        del self._summons[position]
        self._versions[position] = version(self.parameters[position])
        if self._is_unsharded:
            self.unshard()
        else:
            placeholder.make_placeholder(self.parameters[position], self._empty)
        return True

    def refuse_if_summoned(self) -> None:
        if self._summons:
            raise AnyzeroError(
                f"A step inside GatheredParameters would leave {self.name} with stale values. "
                "Step after the `with` block."
            )

    def restore(self) -> None:
        """Make the parameters ordinary ones again, in the dtypes that they came in. Collective."""
        self.commit_edits()
        for position, dtype in enumerate(self._given_dtypes):
            values = self.assemble(self.weights_of(position)).to(dtype)
            placeholder.set_values(self.parameters[position], values)

    # ---- The user's own edits --------------------------------------------------------------------

    def commit_edits(self) -> None:
        """Bring every edit into the shard and the master. Use it inside `Transport.together`."""
        self.adopt_edits()

    def adopt_edits(self, of_all: bool = False) -> None:
        """Keep what was written to unsharded parameters, as by `load_state_dict` or `max_norm`."""
        if not self._is_unsharded:
            return
        for position, parameter in enumerate(self.parameters):
            view = self.whole.views[position]
            is_edited = version(parameter) != self._versions[position]
            is_edited = of_all or is_edited or parameter.data_ptr() != view.data_ptr()
            if is_edited and position not in self._summons:
                if (parameter.shape, parameter.dtype) != (view.shape, view.dtype):
                    raise AnyzeroError(
                        f"{self.layout.segments[position].name} changed its shape or dtype after "
                        "initialize. Make such changes before it, and set precision in the config."
                    )
                self._versions[position] = version(parameter)
                self._adopt(position)

    @torch.no_grad()
    def overwrite(self, position: int, values: torch.Tensor) -> None:
        """Give one parameter new values, which must be the same on all of its copies."""
        self.wait_for_gather()
        self._write_partition(position, values)
        if self.whole.is_allocated:
            self.whole.views[position].copy_(values)
        if self._is_unsharded and position not in self._summons:
            placeholder.set_values(self.parameters[position], self.whole.views[position])

    def _adopt(self, position: int) -> None:
        self.overwrite(position, self.parameters[position].detach().clone())

    def _write_partition(self, position: int, values: torch.Tensor) -> None:
        segment, values = self.layout.segments[position], values.reshape(-1)
        in_parameter, in_partition = segment.overlap(self._partition_range)
        arrays.write(self.partition, in_partition.start, values[in_parameter])
        if self.master is not self.shard:
            # Where a weight is still the rounding of its master, the master keeps its extra digits.
            in_parameter, in_shard = segment.overlap(self.shard_range)
            master = self.master[in_shard]
            weights = values[in_parameter].to(self.dtype).to(master.device)
            exact = torch.where(master.to(self.dtype) == weights, master, weights)
            arrays.write(self.master, in_shard.start, exact)

    def _initial_values(self, exact: torch.dtype) -> torch.Tensor:
        """The whole flat, as the first of the ranks that have a copy of it gave it."""
        copies = self.group.copies
        values = torch.zeros(self.layout.size, dtype=exact, device=self._transport.device)
        for segment, parameter in zip(self.layout.segments, self.parameters, strict=True):
            if earlier_owner := owners.owner_of(parameter):  # zero.Init
                owners.unregister(parameter)
                segment.view(values).copy_(earlier_owner.exact_values())
            elif copies.rank == 0:
                segment.view(values).copy_(parameter)
            parameter.grad = None
        self._transport.broadcast(values, copies)
        return values


class ResidentFlat(Flat):
    """A flat whose weights stay whole: any below stage 3, and the small parameters' at stage 3."""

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

    def __init__(
        self, plan: FlatPlan, group: ShardGroup, context: FlatContext, whole: WholeBuffer
    ) -> None:
        super().__init__(plan, group, context, whole)
        transport = context.transport
        self._is_gathered = False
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
    # Mapped weights that forward writes to cost each rank a copy until the step.
    if not (is_resident or plan.may_be_written) and plan.places.weights is Place.DEVICE:
        partition_bytes = plan.layout.size // group.within.size * plan.dtype.itemsize
        if shared := transport.allocate_shared(partition_bytes, group.within):
            return MappedFlat(plan, group, context, shared)
    whole = WholeBuffer(plan.layout, plan.dtype, transport.device, context.pool)
    return (ResidentFlat if is_resident else GatheredFlat)(plan, group, context, whole)


@cache
def _lending_stream(accelerator: Accelerator, device: torch.device) -> Any:
    """The stream on which partitions are copied out for borrowers.

    Compute may be waiting for the borrower, in a collective of the user's, and so may the
    library's own stream. That comes from a small pool, which the priority keeps this one out of.
    """
    return accelerator.Stream(priority=-1)
